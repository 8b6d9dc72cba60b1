import pytest

import etude
from etude.schema.errors import UnknownName
from tests.support.stage import chat

PROMPT = etude.PromptTemplate("say {word}")


@etude.rollout
def agent(task, llm, prompt: etude.PromptTemplate, critic: etude.LLM):
    chat(llm, [{"role": "user", "content": prompt.format(**task)}])
    chat(critic)
    return 0.5


def test_a_step_runs_one_rollout_and_records_its_calls(served):
    resources = {"llm": served, "critic": served, "prompt": PROMPT}
    found = etude.Runner(agent).step({"word": "hi"}, resources=resources)
    assert found.rollout.reward == 0.5
    assert [(call.agent, call.auxiliary) for call in found.calls] == [
        (None, False),
        ("critic", True),
    ]
    assert "user:      say hi" in str(found)


def test_a_step_names_what_it_lacks():
    with pytest.raises(UnknownName, match="'critic'"):
        etude.Runner(agent).step({}, resources={"prompt": PROMPT})
    assert "etude.LLM(" in etude.Runner(lambda llm: 1).step({}).rollout.error


def test_iter_runs_each_rollout_with_its_own_version_of_the_resources(served, tmp_path):
    with etude.open_store(tmp_path / "store.db") as store:
        ids = []
        for name, text in [("a", "one {word}"), ("b", "two {word}")]:
            llm = etude.LLM(served.base_url, name, served.api_key)
            store.publish({"llm": llm, "critic": llm, "prompt": etude.PromptTemplate(text)})
            ids += store.enqueue([{"word": "hi"}])
        ended = list(etude.Runner(agent, tmp_path / "store.db").iter(idle_seconds=0))
        first_calls = [transcript.calls[0] for transcript in store.transcripts(ids)]
    assert sorted(rollout.rollout_id for rollout in ended) == sorted(ids)
    assert [(call.model, call.messages[0]["content"]) for call in first_calls] == [
        ("a", "one hi"),
        ("b", "two hi"),
    ]
