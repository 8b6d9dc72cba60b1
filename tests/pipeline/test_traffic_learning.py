"""From a log to a version that waits for its owner, with a tiny real model."""

import json
from dataclasses import replace
from itertools import cycle

import pytest

from etude.cli import compare
from etude.config.settings import ModelSettings
from etude.engines.hub import pin
from etude.export.conversations import export_preferences, export_sft
from etude.gate.decision import Decision
from etude.gate.promotion import promote
from etude.history.folder import History
from etude.history.lookup import version_to_ship
from etude.schema.errors import NotEnoughData
from etude.schema.tables import SAMPLES, read_transcripts
from etude.schema.traffic import IMPORTED, Feedback, ServedCall
from tests.support.constrained import ask, calls_of, opened, with_schema
from tests.support.episodes import START, add, said, served, users_in
from tests.support.projects import ProbeProject

SCHEMA = {"type": "object", "properties": {"team": {"enum": [*"xyz"]}}, "required": ["team"]}
ASKED = with_schema(SCHEMA)
USERS = [*users_in("train", 8), *users_in("val", 2), *users_in("test", 2)]


@pytest.fixture
def project(tmp_path, byte_model):
    with ProbeProject(tmp_path / "project", byte_model()) as made:
        made.params["task"] = "traffic"
        made.set(
            traffic={"wait_hours": 0},
            algorithm={"preset": "feedback", "reward_model": None, "episodes_per_step": 4},
            evaluate={"max_tokens": 30},
            tracking={"monitors": []},
        )
        yield made


def serve(folder, count, day=0, checkpoint=None):
    """Greedy replies, as `etude serve --record` keeps them."""
    questions = [[{"role": "user", "content": f"{day} ask {n}"}] for n in range(count)]
    with opened(folder, checkpoint) as model:
        replies = ask(model, [ASKED | {"messages": m, "temperature": 0} for m in questions])
    about = {"version": "base", "options": {"temperature": 0}}
    about["tokenizer"] = pin(ModelSettings(path=str(folder)), folder).revision
    return [
        ServedCall(
            f"{day}-{call.rollout_id}",
            replace(
                call, messages=m, response=r.message.to_json(), started_at=START + day, **ASKED
            ),
            user=user,
            **about,
        )
        for call, m, r, user in zip(calls_of(replies), questions, replies, cycle(USERS))
    ]


def team(recorded):
    return json.loads(recorded.call.response["content"])["team"]


def test_dislikes_move_the_model_and_the_version_waits_for_its_owner(project, byte_model):
    calls = serve(byte_model(), 48)
    usual = max("xyz", key=[*map(team, calls)].count)
    add(
        project.files,
        calls,
        [Feedback(START, c.receipt, score=float(team(c) != usual)) for c in calls],
    )
    project.run_all()

    samples = list(SAMPLES.read(project.files.samples("v1") / "samples.parquet"))
    trained = [c.call for c in calls if c.user in USERS[:8]]
    sampled = [call.prompt_ids + call.completion_ids for call in trained]
    assert sorted(sample.input_ids for sample in samples) == sorted(sampled)
    after = serve(byte_model(), 48, checkpoint=project.files.checkpoint("v1"))
    assert [*map(team, after)].count(usual) < [*map(team, calls)].count(usual) / 2

    history, metrics = History.of(project.files), project.json("report/metrics.json")
    assert Decision.read(project.files.report).outcome == "undecided"
    assert metrics["gain"] <= 0 < metrics["gain_at_most"] and metrics["unknown"] > 0
    assert history.champion is None and version_to_ship(project.files) is None
    assert promote(history).card.name == "v1"

    # The next night starts from the champion, and replays some of what that has seen.
    later = serve(byte_model(), 12, day=1)
    add(project.files, later, [Feedback(START, call.receipt, score=1.0) for call in later])
    add(project.files, [], [Feedback(START + 1, calls[0].receipt, correction=said("z"))])
    project.set(start="champion", algorithm={"replay": 0.25})
    project.prepare()
    project.stage("collect", "v1")
    found = read_transcripts(project.files.rollouts("v1"))
    asked = [t.calls[0].messages[0]["content"] for t in found if t.rollout.reward is not None]
    days = [question[0] for question in asked]
    assert (days.count("1"), days.count("0")) == (8, 16 + 1)
    assert "0 ask 0" in asked  # which has been corrected since


def test_imported_replies_and_corrections_are_spelt_anew_under_the_grammar(project, byte_model):
    def imported(served):
        bare = {
            "prompt_ids": [],
            "completion_ids": [],
            "logprobs": [],
            "forced": [],
            "sampling": {},
        }
        call = replace(served.call, response=said('{ "team":"x" }'), **bare)
        return replace(served, call=call, version=f"{IMPORTED}gpt", tokenizer="")

    calls = list(map(imported, serve(byte_model(), 12)))
    corrections = cycle(["y", "no such team"])
    add(
        project.files,
        calls,
        [Feedback(START, c.receipt, correction=said(next(corrections))) for c in calls],
    )
    project.prepare()
    project.make("v1")
    found = read_transcripts(project.files.rollouts("v1"))
    kinds = {(t.rollout.reward, c.response["content"]) for t in found for c in t.calls}
    assert kinds == {(0.0, '{"team": "x"}'), (None, '{"team": "y"}')}
    assert all(not c.logprobs and sum(c.chosen) == 1 for t in found for c in t.calls)
    assert project.json("runs/v1/samples/ledger.json")["left_out"] == {"breaks_schema": 4}


def test_the_reward_model_labels_disliked_and_unrated_requests(project, byte_model):
    topics = {"weather": "will it rain on day {}", "music": "play song number {} loudly"}
    form = with_schema({"enum": [*topics, "taxes"]})
    [pattern], calls, thumbs = serve(byte_model(), 1), [], []
    for number, (topic, user) in enumerate(zip([*topics] * 45, cycle(USERS[:9] + USERS[10:]))):
        reply = "weather" if number % 3 else "taxes"
        asked = [{"role": "user", "content": topics[topic].format(number)}]
        call = replace(pattern.call, messages=asked, response=said(json.dumps(reply)), **form)
        calls.append(replace(pattern, receipt=str(number), call=call, user=user, tokenizer=""))
        thumbs += [Feedback(START, str(number), score=float(reply == topic))] * (number < 70)
    add(project.files, calls, thumbs)
    del project.params["algorithm"]
    project.set()
    project.prepare()
    project.stage("collect", "v1")
    found = read_transcripts(project.files.rollouts("v1"))
    labelled = [t.calls[0] for t in found if t.rollout.metrics["model_labelled"]]
    labels = {(c.messages[0]["content"][:4], c.response["content"]) for c in labelled}
    assert labels == {("will", '"weather"'), ("play", '"music"')}
    assert any(
        int(c.messages[0]["content"].split()[-2]) >= 70
        for c in labelled
        if "play" in str(c.messages)
    )
    export_sft(project.files, "v1", out := project.files.root / "sft.jsonl", None)
    liked = [t for t in found if t.rollout.reward == 1]
    assert len(out.read_text().splitlines()) == len(liked)
    with pytest.raises(NotEnoughData):
        export_preferences(project.files, "v1", project.files.root / "pairs.jsonl", None)


def odd_traffic(user):
    """One episode of each shape that is not a plain question with its answer."""
    tool = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
    use = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    asked, used = {"role": "user", "content": "look"}, said("") | {"tool_calls": [use]}
    result = {"role": "tool", "tool_call_id": "1", "content": "here"}

    def call(name, about=None, **changes):
        made = served(f"{user}-{name}", reply=name, user=user, **about or {})
        return replace(made, call=replace(made.call, **changes))

    chat = {"session": user}
    calls = [
        call(
            "use", chat, messages=[asked], tools=[tool], response=used, finish_reason="tool_calls"
        ),
        call("lost", chat, messages=[asked, used, result], tools=[tool]),
        call("cut", finish_reason="length"),
        call("empty", response=said("")),
        call("prefilled", {"options": {"prefill": "pre"}}),
        call("plain", messages=[{"role": "prompt", "content": "once upon"}]),
    ]
    scores = {"cut": 1.0, "empty": 0.0, "prefilled": 1.0, "plain": 1.0}
    feedback = [Feedback(START, f"{user}-{name}", score=score) for name, score in scores.items()]
    return calls, [*feedback, Feedback(START, session=user, correction=said("found"))]


def test_odd_traffic_is_trained_on_scored_compared_and_exported(project):
    for user in [USERS[0], *USERS[-3:]]:
        add(project.files, *odd_traffic(user))
    project.set(evaluate={"max_tokens": 4})
    project.run_all()
    assert project.json("runs/v1/samples/ledger.json")["left_out"] == {"unsupported_request": 1}
    assert Decision.read(project.files.report).outcome == "undecided"

    names = ["v0", "v1"]
    sheets = compare.sheets(compare.answers(project.files, names, 5, 0), names, 100)
    shown = "\n".join(line for sheet in sheets for line in sheet)
    assert "v1: score unknown" in shown and "found" in shown and "reward" not in shown

    def exported(export):
        export(project.files, "v1", out := project.files.root / export.__name__, None)
        return list(map(json.loads, out.read_text().splitlines()))

    replies = [row["messages"][-1]["content"] for row in exported(export_sft)]
    assert sorted(replies) == ["found", "prefilled"]
    [pair] = exported(export_preferences)
    assert [pair[side][-1]["content"] for side in ("chosen", "rejected")] == ["found", "lost"]


def test_a_file_of_good_and_bad_examples_trains_with_no_traffic(project):
    rows = [
        {"prompt": f"ask {n}", "completion": "yes" if n % 2 else "no", "label": bool(n % 2)}
        for n in range(30)
    ]
    (project.files.root / "examples.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    project.params |= {
        "task": "chat",
        "data": {"path": "examples.jsonl"},
        "algorithm": {"preset": "feedback", "file": "examples.jsonl"},
    }
    project.set(evaluate={"max_tokens": 4, "val_tasks": 4, "test_tasks": 4})
    project.run_all()
    samples = SAMPLES.read(project.files.samples("v1") / "samples.parquet")
    assert {sample.advantages[-1] for sample in samples} == {-0.5, 0.5}
