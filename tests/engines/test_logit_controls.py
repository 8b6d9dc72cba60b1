"""Grammars, penalties and cuts: the sampler, the trainer and a plain reference agree."""

import json
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path

import pytest
import torch
from scipy.stats import chisquare

from etude.algorithms.base import TrainingSignal
from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded import scoring
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.schema.errors import Mismatch
from etude.schema.tables import SAMPLES
from etude.training.samples import merge_calls
from tests.engines.test_gradients import moved_checkpoint
from tests.support import constrained
from tests.support.constrained import ONLY_MASKS, REQUESTS, ask, calls_of, opened, with_schema
from tests.support.records import make_call, make_rollout
from tests.support.reference import recorded_logprobs, stock_model

LORA = {"rank": 4, "alpha": 8}
LABEL = {"properties": {"intent": {"enum": ["card", "refund"]}}, "required": ["intent"]}
LABEL = with_schema(LABEL | {"type": "object"})


def trainer_of(folder, checkpoint, lora=LORA, batch_tokens=4096, **algorithm):
    model = ModelSettings(path=str(folder), device="cpu", lora=lora)
    moved_checkpoint(model, checkpoint)
    settings = AlgorithmSettings.of(**algorithm), TrainerSettings.of(batch_tokens=batch_tokens)
    return EmbeddedTrainer(model, *settings, TrainSettings(), Path(), checkpoint)


@pytest.mark.parametrize(
    ("architecture", "requests", "options"),
    [
        ("llama", REQUESTS, {"entropy": 0.05}),
        ("llama", ONLY_MASKS, {}),
        ("llama", REQUESTS, {"lora": None, "batch_tokens": 1}),
        ("lfm2", REQUESTS, {}),
    ],
    ids=["entropy", "frozen head", "full weights", "plain"],
)
def test_the_ratio_is_one_and_the_gradient_is_that_of_the_masked_distribution(
    byte_model, tmp_path, monkeypatch, architecture, requests, options
):
    folder, checkpoint = byte_model(architecture), tmp_path / "checkpoint"
    monkeypatch.setitem(scoring.LOGITS_AT_ONCE, "cpu", 20_000)
    trainer = trainer_of(folder, checkpoint, **options)
    with opened(folder, checkpoint, lora=options.get("lora", LORA)) as model:
        calls, tokenizer = calls_of(ask(model, requests * 3)), model.chat.tokenizer
    SAMPLES.write(tmp_path / "samples.parquet", constrained.samples_of(calls))
    samples = list(SAMPLES.read(tmp_path / "samples.parquet"))

    plain = stock_model(folder, checkpoint, attn_implementation="eager")
    scores = trainer.compute_logprobs(samples)["logprobs"]
    for call, score in zip(calls, scores, strict=True):
        expected = recorded_logprobs(plain, tokenizer, call)[0].tolist()
        assert call.logprobs == pytest.approx(expected, abs=1e-4)
        assert score == pytest.approx([*compress(expected, call.chosen)], abs=1e-4)
        assert set(compress(expected, call.forced)) <= {0.0}
    assert sum(sum(call.forced) for call in calls) > 50

    assert trainer.backward(samples)["logprob_gap"] < 1e-5
    wanted = constrained.reference_gradients(plain, tokenizer, calls, options.get("entropy", 0))
    assert max(gradient.abs().max() for gradient in wanted.values()) > 1e-2
    found = {name: p.grad for name, p in trainer.weights.trainable().items()}
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_the_turns_of_one_sample_keep_their_own_grammars(byte_model, tmp_path):
    with opened(folder := byte_model()) as model:
        [first] = ask(model, [REQUESTS[2]])
        ids = first.prompt_ids + first.completion_ids
        said = [{"role": "user", "content": "hello"}, first.message.to_json()]
        [second] = ask(model, [{"messages": said} | LABEL])
    one, other = calls_of([first, second])
    calls = [one, replace(other, index=1, prompt_ids=[*ids, 5, 6])]
    [merged] = merge_calls(make_rollout("r"), calls, TrainingSignal(1.0))
    apart = [s for c in calls for s in merge_calls(make_rollout("r"), [c], TrainingSignal(1.0))]
    whole, *parts = trainer_of(folder, tmp_path).compute_logprobs([merged, *apart])["logprobs"]
    assert whole == pytest.approx(parts[0] + parts[1], abs=1e-5)


def test_forced_tokens_take_no_pass_of_the_model(byte_model):
    passes = []

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel())

    with opened(byte_model()) as model, torch.nn.modules.module.register_module_forward_hook(count):
        [reply] = ask(model, [LABEL])
        assert len(passes) == reply.forced.count(False) < len(reply.forced) - 5
        passes.clear()
        [certain] = ask(model, [with_schema({"const": {"a": [1]}})])
    assert (json.loads(certain.message.content), passes) == ({"a": [1]}, [])


def test_labels_are_drawn_as_often_as_their_recorded_probability_says(byte_model):
    with opened(byte_model()) as model:
        replies = ask(model, [with_schema({"enum": [1, 2, 3, 4]})] * 600)
    chances = {r.message.content: torch.tensor(r.logprobs).double().sum().exp() for r in replies}
    counts = Counter(reply.message.content for reply in replies)
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)
    expected = [600 * chances[label] / sum(chances.values()) for label in counts]
    assert chisquare(list(counts.values()), expected).pvalue > 0.01


def test_a_greedy_reply_and_its_alternatives_keep_to_the_grammar(byte_model):
    asked = with_schema({"enum": [1, 2]}) | {"logprobs": True, "top_logprobs": 5}
    with opened(byte_model()) as model:
        greedy, sampled = ask(model, [asked | {"temperature": 0}, asked])
    likeliest = sampled.token_details[0]["top_logprobs"]
    assert sorted(each["token"] for each in likeliest) == ["1", "2"]
    assert greedy.message.content == likeliest[0]["token"]


def test_imitation_keeps_the_grammar_alone_and_a_reward_goes_to_a_chosen_token():
    sampling = {"top_p": 1.0, "grammar": "g", "top_k": 2}
    call = make_call("r", 0, [5], [6, 7, 8], forced=[True, False, True], sampling=sampling)
    [imitated] = merge_calls(make_rollout("r"), [call], TrainingSignal(), "call")
    assert imitated.controls == [{"start": 1, "end": 4, "grammar": "g"}]
    assert imitated.loss_weight == [0, 0, 1, 0]
    [rewarded] = merge_calls(make_rollout("r"), [call], TrainingSignal(reward=2.0))
    assert rewarded.at_sampled(rewarded.rewards) == [2.0]


def test_a_sampler_that_ignored_the_grammar_is_found_out(byte_model, tmp_path):
    call = make_call("0", 0, [5], [6, 7], sampling={"top_p": 1.0, "grammar": 'start: "a" | "b"'})
    with pytest.raises(Mismatch):
        trainer_of(byte_model(), tmp_path).backward(constrained.samples_of([call]))
