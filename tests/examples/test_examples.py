"""Each example on its real library, through the real runner, gateway, store and sampler."""

import re
import sys
from itertools import compress
from pathlib import Path
from unittest.mock import Mock

import pytest

from etude.config.components import SamplerSettings
from etude.config.compose import compose
from etude.config.references import resolve
from etude.config.settings import ModelSettings
from etude.engines.loading import open_model
from etude.runner.agent.command import CommandAgent
from etude.schema.records import Status
from etude.schema.sampling import Decoding
from tests.examples.parrot import END, call, save_parrot
from tests.support.records import adapted
from tests.support.stage import recording_gateway, run_agent

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = sorted(path.name for path in REPOSITORY.glob("examples/with_*"))
MAX_TURNS, MAX_TOKENS = 4, 40

QUESTION = "How many eggs are in 12 boxes of 34?"
# The model is torn between these two, so a group's rewards differ.
RIGHT = (call(expression="12*34"), "408", "There are 408.")
WRONG = (call(expression="12+34"), "46", "There are 46.")
ENDLESS = ("Again", *[call(expression="1+1"), "2"] * 2, call(expression="1+1"))
MALFORMED = ("misnamed", "mistyped", "unknown", "broken")
BAD_REPLIES = {
    "misnamed": call(sum="5+6"),
    "mistyped": call(expression=[5]),
    "undefined": call(expression="5/0"),
    "unknown": call("abacus", expression="5+6"),
    "broken": '<tool_call>\n{"name": oops\n</tool_call>',
    "silent": "",
    "rambling": "so" + " on" * MAX_TOKENS,
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    save_parrot([(QUESTION, *RIGHT), (QUESTION, *WRONG), ENDLESS, *BAD_REPLIES.items()], folder)
    settings = ModelSettings(path=str(folder), device="cpu", max_model_len=4096)
    decoding = Decoding(temperature=0.5, top_p=1.0, max_tokens=MAX_TOKENS)
    with open_model(settings, SamplerSettings.of(cache_mb=32), decoding, folder, None) as model:
        yield model


@pytest.fixture(autouse=True)
def agentscope_on_the_path(monkeypatch):
    """Last, so that Etude's own pins win. `make examples` fills the folder."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(REPOSITORY / ".venv/agentscope")])


@pytest.fixture
def run(policy, tmp_path):
    def with_agent(agent, question, answer, count=1):
        task = {"question": question, "answer": answer}
        with recording_gateway(tmp_path / "store.db", policy, max_attempts=1) as store:
            return run_agent(store, agent, count, task=task)

    return with_agent


def agent_in(example):
    if example.endswith(".mjs"):
        return CommandAgent(f"node examples/{example}", REPOSITORY)
    return resolve(f"examples/{example}:solve", REPOSITORY)


@pytest.mark.parametrize("example", EXAMPLES)
def test_tool_calls_are_trained_and_their_results_are_not(run, policy, example):
    group = run(agent_in(example), QUESTION, 408, count=8)
    rollouts = [transcript.rollout for transcript in group]
    assert {(r.status, r.error) for r in rollouts} == {(Status.SUCCEEDED, None)}
    assert {rollout.reward for rollout in rollouts} == {0.0, 1.0}

    calls = {transcript.rollout.rollout_id: transcript.calls for transcript in group}
    samples, ledger = adapted(rollouts, calls)
    assert (ledger.trained, ledger.prefix_breaks) == (8, 0)
    for rollout, sample in zip(rollouts, samples, strict=True):
        request, result, answer = RIGHT if rollout.reward else WRONG
        tokens = list(zip(sample.input_ids, sample.loss_mask, strict=True))
        made = calls[rollout.rollout_id]
        said = [token for call in made for token in call.completion_ids]
        chosen = [flag for call in made for flag in call.chosen]  # all, unless the tool is strict
        given = policy.chat.tokenizer.decode([token for token, is_on in tokens if not is_on])
        assert policy.chat.tokenizer.decode(said) == request + END + answer + END
        assert sample.at_sampled(sample.input_ids) == list(compress(said, chosen))
        # Only the tool can have put this there.
        assert f"<tool_response>{result}</tool_response>" in given
        assert "Evaluate arithmetic" in given


@pytest.mark.parametrize("kind", BAD_REPLIES)
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_bad_reply_is_scored_low_and_is_no_error(run, policy, example, kind):
    [transcript] = run(agent_in(example), kind, 123456789)
    assert_blames_the_model(transcript.rollout)
    said = policy.chat.tokenizer.decode(transcript.calls[0].completion_ids)
    taught = policy.chat.encode(BAD_REPLIES[kind] + END)[:MAX_TOKENS]
    # The Agents SDK's tools are strict, so the grammar lets no such call be made.
    is_ruled_out = example == "with_openai_agents.py" and kind in MALFORMED
    assert (said == policy.chat.tokenizer.decode(taught)) != is_ruled_out


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_model_that_never_stops_calling_is_cut_off_and_scored_low(run, example):
    # The tool's result is the answer, which the model never gives.
    [transcript] = run(agent_in(example), ENDLESS[0], 2)
    assert_blames_the_model(transcript.rollout)
    assert len(transcript.calls) == MAX_TURNS


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_full_context_is_scored_whatever_the_framework_raises(run, example):
    [transcript] = run(agent_in(example), "z" * 5000, 0)
    assert (transcript.rollout.status, transcript.rollout.reward) == (Status.CONTEXT_EXCEEDED, -1)


def test_nothing_goes_to_langsmith_even_where_its_tracing_is_on(run):
    import langsmith

    uploader, solve = Mock(spec=langsmith.Client), agent_in("with_langgraph.py")

    async def traced(task, llm):
        with langsmith.tracing_context(enabled=True, client=uploader):
            return await solve(task, llm)

    [transcript] = run(traced, QUESTION, 408)
    assert (len(transcript.calls), uploader.method_calls) == (2, [])


def test_the_agents_sdk_exports_no_trace(run):
    import agents

    uploader = Mock(spec=agents.TracingProcessor)
    agents.set_trace_processors([uploader])
    [transcript] = run(agent_in("with_openai_agents.py"), QUESTION, 408)
    assert (len(transcript.calls), uploader.method_calls) == (2, [])


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_readme_gives_settings_that_name_the_example(example, tmp_path):
    readme = (REPOSITORY / "examples/README.md").read_text()
    [settings] = re.findall(r"```yaml\n(.*?)```", readme, re.DOTALL)
    [line] = re.findall(rf"`((?:agent|command): [^`]*{example}[^`]*)`", readme)
    (tmp_path / "params.yaml").write_text(re.sub(r"agent: \S+", line, settings))
    task = compose(tmp_path).settings.task
    named = (
        resolve(task.agent, REPOSITORY) if task.agent else CommandAgent(task.command, REPOSITORY)
    )
    assert named == agent_in(example)


def assert_blames_the_model(rollout):
    outcome = (rollout.status, rollout.reward)
    assert outcome in [(Status.SUCCEEDED, 0.0), (Status.FAILED, -1.0)], rollout.error
