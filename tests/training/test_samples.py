from etude.algorithms.base import TrainingSignal
from etude.schema.records import Ledger, Status
from etude.schema.transcripts import to_conversations
from etude.training.samples import merge_calls
from tests.support.records import adapted, make_call, make_rollout


def test_turns_merge_with_loss_on_sampled_tokens_only():
    calls = [
        make_call("r", 0, [1, 2], [3, 4], logprobs=[-1.0, -2.0]),
        make_call("r", 1, [1, 2, 3, 4, 5], [6], logprobs=[-3.0], temperature=0.5, top_p=0.9),
    ]
    [sample] = merge_calls(make_rollout("r"), calls, TrainingSignal(2.0))
    assert sample.input_ids == [1, 2, 3, 4, 5, 6]
    assert sample.loss_mask == sample.loss_weight == [0, 0, 1, 1, 0, 1]
    assert sample.call_index == [-1, -1, 0, 0, -1, 1]
    assert sample.logprobs == [0, 0, -1, -2, 0, -3]
    assert sample.advantages == [0, 0, 2, 2, 0, 2]
    assert (sample.temperature[-1], sample.top_p[-1]) == (0.5, 0.9)


def test_a_history_that_differs_by_one_id_starts_a_new_sample():
    calls = [make_call("r", 0, [1, 2], [3, 4]), make_call("r", 1, [1, 2, 3, 9, 5], [6])]
    first, second = merge_calls(make_rollout("r"), calls, TrainingSignal(1.0))
    assert (first.input_ids, second.input_ids) == ([1, 2, 3, 4], [1, 2, 3, 9, 5, 6])
    assert second.loss_mask == [0, 0, 0, 0, 0, 1]


def test_every_rollout_is_trained_on_or_left_out_with_a_reason():
    rollouts = [
        make_rollout("good", 1.0),
        make_rollout("bad", 0.0, status=Status.FAILED),
        make_rollout("silent", 0.0),
        make_rollout("greedy", 0.0),
        make_rollout("unsure", None),
        make_rollout("crashed", None, status=Status.ERRORED),
        make_rollout("hung", None, "lonely", Status.TIMED_OUT),
        make_rollout("survivor", 1.0, "lonely"),
        make_rollout("same", 1.0, "tied"),
        make_rollout("again", 1.0, "tied"),
    ]
    calls = {
        r.rollout_id: [make_call(r.rollout_id, 0, [1], [2], trainable=r.rollout_id != "greedy")]
        for r in rollouts
        if r.rollout_id != "silent"
    }
    calls["good"].append(make_call("good", 1, [7], [8]))
    samples, ledger = adapted(rollouts, calls)
    assert [(s.rollout_id, s.input_ids) for s in samples] == [
        ("good", [1, 2]),
        ("good", [7, 8]),
        ("bad", [1, 2]),
    ]
    left_out = {"no_trainable_calls": 2, "no_reward": 1, "errored": 1, "timed_out": 1}
    left_out |= {"alone_in_group": 1, "tied_rewards": 2}
    assert ledger == Ledger(requested=10, trained=2, left_out=left_out, prefix_breaks=1)


def test_a_conversation_ends_where_the_agent_changes_its_history():
    a, b, c, d, e, f = ({"role": "user", "content": letter} for letter in "abcdef")
    turns = [([a], b), ([a, b, c], d), ([a, e], f)]
    calls = [make_call("r", 0, [], [], messages=m, response=r) for m, r in turns]
    assert to_conversations(calls) == [{"messages": [a, b, c, d]}, {"messages": [a, e, f]}]
