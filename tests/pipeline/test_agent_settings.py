"""Resources, secrets, endpoints and commands, as params.yaml names them."""

import os
from dataclasses import replace

import pytest

import etude
from etude.config.environment import load_env_file
from etude.engines.token_model import TokenModel
from etude.schema.errors import (
    Conflict,
    Inaccessible,
    Insecure,
    InvalidCode,
    InvalidValue,
    Malformed,
    MissingValue,
    NotFound,
    UnknownName,
    Unsupported,
    WrongServer,
)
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
    with pytest.raises(WrongServer, match="`return_token_ids`"):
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
    ("sections", "kind", "message"),
    [
        (
            {"auxiliary_models": {"j": NEVER_CALLED | {"api_key": SECRET}}},
            InvalidValue,
            "oc.env:NAME",
        ),
        (
            {"auxiliary_models": {"j": NEVER_CALLED | {"api_key": "${oc.env:NO}"}}},
            MissingValue,
            r"\bNO\b",
        ),
        ({"auxiliary_models": {"j": NEVER_CALLED | {"apikey": SECRET}}}, UnknownName, "'api_key'"),
        ({"auxiliary_models": {"llm": NEVER_CALLED}}, InvalidValue, "'llm'"),
        (
            {"auxiliary_models": {"j": NEVER_CALLED, "k": NEVER_CALLED | {"aliases": ["j"]}}},
            InvalidValue,
            "'j'",
        ),
        ({"evaluate": {"baseline": NEVER_CALLED | {"aliases": ["a"]}}}, InvalidValue, "aliases"),
        ({"tracking": {"experiment": "${oc.env:MY_KEY}"}}, Insecure, "MY_KEY"),
        ({"sampler": {"api_key": SECRET}}, InvalidValue, "sampler.api_key"),
        ({"sampler": {"base_url": f"http://u:{SECRET}@h/v1"}}, InvalidValue, "sampler.base_url"),
        ({"sampler": {"args": ["--token", SECRET]}}, Insecure, "MY_KEY"),
        ({"resources": {"p": {"file": "none.txt"}}}, Inaccessible, "none.txt"),
        ({"resources": {"p": {"template": "{a.b}"}}}, Malformed, "{a.b}"),
        ({"task": {"command": "true"}}, InvalidValue, "`agent`.*`command`"),
        ({"task": {"agent": None, "command": "node agnet.js"}}, NotFound, "agnet.js"),
        ({"task": {"judge": "probe_agent.py:solve"}}, InvalidCode, "`llm`"),
        ({"collect": {"trained_agents": "("}}, InvalidValue, "collect.trained_agents"),
        ({"runners": {"name": "external", "host": "0.0.0.0"}}, Insecure, "ETUDE_TOKEN"),
        ({"sampler": {"name": "openai", **NEVER_CALLED}}, Unsupported, "`algorithm: apo`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plan_refuses_it_with_its_place_and_shows_no_secret(
    project, monkeypatch, sections, kind, message
):
    monkeypatch.setenv("MY_KEY", SECRET)
    project.set(**sections)
    with pytest.raises(kind, match=rf"params\.yaml, line \d+: .*{message}") as refusal:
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
    with pytest.raises(Conflict, match="`etude runner`"):
        project.stage("plan")


def test_the_env_file_adds_variables_and_never_shows_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SET": "first"})
    (tmp_path / ".env").write_text("SET=second\nexport NEW='a b'\n", encoding="utf-16")
    load_env_file(tmp_path)
    assert os.environ == {"SET": "first", "NEW": "a b"}
    (tmp_path / ".env").write_text(f"A=1\n\n{SECRET}\n")
    with pytest.raises(Malformed, match=r"line 3: .*NAME=value"):
        load_env_file(tmp_path)


def test_thinking_that_the_template_cannot_do_is_refused_by_setup(project):
    project.set(model={"enable_thinking": True})
    with pytest.raises(InvalidValue, match=r"model\.enable_thinking"):
        project.prepare()
