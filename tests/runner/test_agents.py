"""The forms that an agent, its judge, its hooks and its resources may take."""

import asyncio
import contextlib
import json
import shlex
import sys
from functools import partial

import openai
import pytest

import etude
from etude.runner.agent.command import CommandAgent
from etude.runner.agent.harness import Hooks
from etude.schema.errors import InvalidCode, UnknownName
from etude.schema.records import Status
from tests.support.stage import chat, recording_gateway, run_agent

# The standard library alone, as an agent in any language would do it.
SCRIPT = """
import asyncio
import contextlib
import json, os, sys, urllib.request
task = json.load(sys.stdin)
body = {"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": "hi"}]}
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps(body).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
print("said", urllib.request.urlopen(request).read())
prompt = json.loads(os.environ["ETUDE_RESOURCES"])["prompt"]["template"]
metrics = {"prompt": len(prompt), "has_token": "ETUDE_TOKEN" in os.environ}
print(json.dumps({"reward": task["n"], "metrics": metrics}))
"""


class Phases:
    def training_rollout(self, task):
        return 1.0

    async def validation_rollout(self, rollout):
        return {"val": 2.0, "test": 3.0}[rollout.split]


@pytest.mark.parametrize("agent", [Phases, Phases()], ids=["class", "instance"])
@pytest.mark.parametrize(("split", "reward"), [("train", 1), ("val", 2), ("test", 3)])
def test_a_class_has_a_method_for_training_and_one_for_held_out_tasks(staged, agent, split, reward):
    [found] = run_agent(staged, agent, split=split)
    assert found.rollout.reward == reward


def test_a_judge_scores_the_response_against_the_task_as_it_was_given(staged):
    def agent(task):
        task["n"] = 99
        return {"response": "four", "metrics": {"turns": 2}}

    async def judge(task, response):
        return {"reward": len(response) + task["n"], "metrics": {"length": 4}}

    [found] = run_agent(staged, agent, judge=judge)
    assert (found.rollout.reward, found.rollout.metrics) == (4, {"turns": 2, "length": 4})


def test_a_judge_that_fails_or_abstains_gives_no_reward_whatever_the_steps_earned(staged):
    def agent():
        etude.emit_reward(1)
        return "text"

    found = run_agent(staged, agent, 2, judge=lambda task: None if task["n"] else 1 / 0)
    assert [(t.rollout.status, t.rollout.reward) for t in found] == [
        (Status.ERRORED, None),
        (Status.SUCCEEDED, None),
    ]


def test_resources_are_passed_by_name_in_the_version_that_was_queued(staged):
    @etude.rollout
    def agent(task, prompt: etude.PromptTemplate, resources):
        return float(prompt.format(**task) == "n is 0" and resources == {"prompt": prompt})

    staged.publish({"prompt": etude.PromptTemplate("n is {n}")})
    assert run_agent(staged, agent)[0].rollout.reward == 1


def yields(task):
    yield 1


@pytest.mark.parametrize(
    ("agent", "judge", "kind", "hint"),
    [
        (yields, None, InvalidCode, "`return`"),
        (lambda self, task: 0, None, UnknownName, "'self'.*training_rollout"),
        (object(), None, InvalidCode, "<object .*training_rollout"),
        (partial, None, InvalidCode, r"partial\(\).*instance"),
        (lambda: 0, lambda llm: 0, InvalidCode, "`llm`"),
        (lambda: 0, "judge.py", InvalidCode, "'judge.py'"),
    ],
)
def test_what_could_not_be_called_is_refused_with_its_hint(agent, judge, kind, hint):
    with pytest.raises(kind, match=hint):
        etude.Runner(agent, judge=judge)


def test_a_command_gets_its_task_and_a_model_and_prints_its_reward(staged, tmp_path, monkeypatch):
    monkeypatch.setenv("ETUDE_TOKEN", "the-stores-own-1")
    (tmp_path / "agent.py").write_text(SCRIPT)
    staged.publish({"prompt": etude.PromptTemplate("abc")})
    found = run_agent(staged, CommandAgent(f"{shlex.quote(sys.executable)} agent.py", tmp_path), 2)
    assert [t.rollout.reward for t in found] == [0, 1]
    assert found[0].rollout.metrics == {"prompt": 3, "has_token": 0}
    assert [[call.trainable for call in t.calls] for t in found] == [[True], [True]]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("echo 1; echo $OPENAI_API_KEY broke >&2; exit 3", "status 3: [secret] broke"),
        ("echo 1; echo done", "last line must be its reward, not 'done'"),
        ("no-such-program", "status 127"),
        ("echo NaN", "returned nan"),
    ],
)
def test_a_command_that_fails_has_no_reward_and_says_why(staged, tmp_path, line, error):
    [found] = run_agent(staged, CommandAgent(line, tmp_path))
    assert found.rollout.reward is None
    assert error in found.rollout.error


@pytest.mark.parametrize(
    ("line", "response"),
    [("echo a; echo 4", "a\n4"), (f"echo a; echo '{json.dumps({'response': [4]})}'", [4])],
)
def test_a_commands_output_goes_to_its_judge(staged, tmp_path, line, response):
    judge = partial(lambda response, wanted: response == wanted, wanted=response)
    assert run_agent(staged, CommandAgent(line, tmp_path), judge=judge)[0].rollout.reward == 1


def test_hooks_surround_every_attempt_and_only_the_first_can_fail_it(staged, caplog):
    events = []

    class Sandbox:
        def before_rollout(self, task):
            events.append("before")
            assert task["n"] == 0

        async def after_rollout(self, rollout):
            events.append(rollout.status)
            raise OSError("left behind")

    def agent(llm):
        events.append("agent")
        return chat(llm) and 1

    first, second = run_agent(staged, agent, 2, hooks=[Sandbox], concurrency=1)
    assert events == ["before", "agent", "succeeded", "before", "errored"]
    assert first.rollout.reward == 1
    assert "a hook failed with AssertionError" in second.rollout.error
    assert "left behind" in caplog.text


def test_a_hook_with_neither_method_is_refused():
    with pytest.raises(InvalidCode, match=r"before_rollout.*after_rollout"):
        Hooks([print])


@pytest.mark.parametrize(
    ("error", "status"), [(etude.PolicyFailure, Status.FAILED), (OSError, Status.ERRORED)]
)
def test_an_error_in_a_task_group_counts_as_itself(staged, error, status):
    async def fail():
        raise error("the cause")

    async def agent():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    [found] = run_agent(staged, agent)
    assert (found.rollout.status, found.rollout.attempts) == (status, 1)
    assert "the cause" in found.rollout.error


def test_a_judges_outage_is_not_blamed_on_a_full_context_that_the_agent_got_over(staged):
    def agent(llm):
        with contextlib.suppress(openai.BadRequestError):
            chat(llm, [{"role": "user", "content": "x" * 64}])
        return {"response": "x", "turns": 1}

    [found] = run_agent(staged, agent, judge=lambda response: {}[response])
    assert (found.rollout.status, found.rollout.reward) == (Status.ERRORED, None)
    assert "KeyError: 'x'" in found.rollout.error


def test_a_retry_waits_for_the_last_attempts_hook(policy, tmp_path):
    events = []

    class Sandbox:
        def before_rollout(self):
            events.append("before")

        async def after_rollout(self):
            await asyncio.sleep(0.3)
            events.append("after")

    with recording_gateway(tmp_path / "retried.db", policy, max_attempts=2) as store:
        run_agent(store, lambda: 1 / 0, hooks=Sandbox)
    assert events == ["before", "after"] * 2


def test_no_part_of_a_secret_survives_in_a_long_error(staged, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "sk-" + "7" * 60)
    [found] = run_agent(staged, lambda: f"{secret} " * 500)
    assert "[secret]" in found.rollout.error
    assert "777" not in found.rollout.error
