"""Resources, secrets, endpoints and commands, as params.yaml names them."""

import os
from dataclasses import replace

import pytest

import etude
from etude.config.environment import load_env_file
from etude.rollouts.gateway.token_model import TokenModel
from etude.schema.errors import InputError
from etude.schema.resources import read_resources

SECRET = "sk-0123456789abcdef"
NEVER_CALLED = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}


@pytest.fixture
def endpoint(served, monkeypatch):
    monkeypatch.setenv("SERVED", served.api_key)
    return {
        "name": "openai",
        "base_url": served.base_url,
        "model": "tiny",
        "api_key": "${oc.env:SERVED}",
    }


def test_a_template_is_saved_with_v0_and_inherited(project):
    (project.root / "prompt.txt").write_bytes(b"\xef\xbb\xbfsay\r\n{{ question }}\r\n")
    project.set(resources={"prompt": {"file": "prompt.txt", "engine": "jinja"}})
    project.prepare()
    project.make("v1")
    wanted = {"prompt": etude.PromptTemplate("say\n{{ question }}", "jinja")}
    assert read_resources(project.files.checkpoint("v1")) == wanted


def test_an_endpoint_that_gives_ids_is_trained_from(project, endpoint):
    project.set(versions={"v1": {"from": "v0", "sampler": endpoint}})
    project.prepare()
    project.make("v1")
    assert set(etude.load("v1", project=project.root).calls.model) == {"tiny"}
    steps = (project.files.rounds("v1") / "steps.jsonl").read_text()
    assert '"clip_fraction": 0.0' in steps.splitlines()[0]


def test_an_endpoint_without_ids_is_refused_by_setup(project, endpoint, monkeypatch):
    begin = TokenModel.begin
    monkeypatch.setattr(
        TokenModel,
        "begin",
        lambda self, q, *rest: begin(self, replace(q, top_logprobs=None), *rest),
    )
    project.set(versions={"v1": {"from": "v0", "sampler": endpoint}})
    with pytest.raises(InputError, match="no token ids or no log-probabilities"):
        project.prepare()


def test_the_script_of_a_command_is_its_code(project):
    project.set(task={"agent": None, "command": "sh agent.sh 2>> log.txt"})
    plans = set()
    for reward in (0, 1):
        (project.root / "agent.sh").write_text(f"echo {reward}")
        project.stage("plan")
        plans.add(project.files.plan("evaluate").read_text())
    project.prepare()
    project.stage("evaluate", "v0")
    project.stage("plan")
    plans.add(project.files.plan("evaluate").read_text())
    assert (len(plans), project.json("runs/v0/eval/metrics.json")["reward"]) == (2, 1)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"auxiliary_models": {"j": NEVER_CALLED | {"api_key": SECRET}}}, "oc.env:NAME"),
        ({"auxiliary_models": {"j": NEVER_CALLED | {"api_key": "${oc.env:NO}"}}}, "NO is not set"),
        ({"auxiliary_models": {"j": NEVER_CALLED | {"apikey": SECRET}}}, "Did you mean 'api_key'"),
        ({"auxiliary_models": {"llm": NEVER_CALLED}}, "'llm' cannot be a name"),
        ({"tracking": {"experiment": "${oc.env:MY_KEY}"}}, "holds the value of MY_KEY"),
        ({"resources": {"p": {"file": "none.txt"}}}, "none.txt cannot be read"),
        ({"resources": {"p": {"template": "{a.b}"}}}, "not a plain name"),
        ({"task": {"command": "true"}}, "either `agent` or `command`"),
        ({"task": {"agent": None, "command": "node agnet.js"}}, "agnet.js does not exist"),
        ({"task": {"judge": "probe_agent.py:solve"}}, "cannot use `llm`"),
        ({"collect": {"trained_agents": "("}}, "not a regular expression"),
        ({"runners": {"name": "external", "host": "0.0.0.0"}}, "needs a token"),
        ({"sampler": {"name": "openai", **NEVER_CALLED}}, "Use `algorithm: apo`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plan_refuses_it_with_its_place_and_shows_no_secret(
    project, monkeypatch, sections, message
):
    monkeypatch.setenv("MY_KEY", SECRET)
    project.set(**sections)
    with pytest.raises(InputError, match=rf"params\.yaml, line \d+: .*{message}") as refusal:
        project.stage("plan")
    assert SECRET not in str(refusal.value)
    assert not project.files.plans.exists()


def test_the_role_decides_who_runs_the_agent_and_reruns_nothing(project, monkeypatch):
    project.stage("plan")
    before = project.json("runs/plan/evaluate.json")
    monkeypatch.setenv("ETUDE_ROLE", "trainer")
    project.stage("plan")
    assert project.json("runs/plan/evaluate.full.json")["runners"]["name"] == "external"
    assert project.json("runs/plan/evaluate.json") == before
    monkeypatch.setenv("ETUDE_ROLE", "runner")
    with pytest.raises(InputError, match="Run `etude runner`"):
        project.stage("plan")


def test_the_env_file_adds_variables_and_never_shows_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SET": "first"})
    (tmp_path / ".env").write_text("SET=second\nexport NEW='a b'\n", encoding="utf-16")
    load_env_file(tmp_path)
    assert os.environ == {"SET": "first", "NEW": "a b"}
    (tmp_path / ".env").write_text(f"A=1\n\n{SECRET}\n")
    with pytest.raises(InputError, match=r"line 3: expected NAME=value, with any quotes closed\.$"):
        load_env_file(tmp_path)


def test_thinking_that_the_template_cannot_do_is_refused_by_setup(project):
    project.set(model={"enable_thinking": True})
    with pytest.raises(InputError, match=r"model\.enable_thinking"):
        project.prepare()
