"""The commands that read or serve a run."""

import openai
import pytest

import etude
from etude.cli.main import main
from etude.schema.errors import Ambiguous, Insecure, UnknownName
from tests.support.stage import chat


@pytest.fixture
def trained(project, monkeypatch):
    project.prepare()
    project.make("v1")
    monkeypatch.chdir(project.root)
    return project


def refusal(capsys, kind, *arguments):
    with pytest.raises(SystemExit, match="2") as stop:
        main(list(arguments))
    assert isinstance(stop.value.__context__, kind)
    return capsys.readouterr().err


def test_show_lists_a_versions_rollouts_and_prints_one(trained, capfd):
    frames = etude.load("v1")
    capfd.readouterr()
    main(["show", "v1"])
    ids = [line.split()[0] for line in capfd.readouterr().out.splitlines()]
    assert ids == frames.rollouts.rollout_id.tolist()
    main(["show", ids[0]])
    printed = capfd.readouterr().out
    assert "user:      train " in printed
    assert f"Result: succeeded, reward {frames.rollouts.reward[0]:g}" in printed
    assert ": 8 " in refusal(capfd, Ambiguous, "show", ids[0][:16])
    assert "'v1'" in refusal(capfd, UnknownName, "show", "vv1")


def test_dev_runs_training_tasks_and_changes_nothing(trained, capsys):
    before = trained.snapshot()
    main(["dev", "--tasks", "2", "--version", "v1"])
    printed = capsys.readouterr().out
    assert printed.count("user:      train ") == printed.count("Rewards for task") == 2
    assert trained.snapshot() == before
    assert "'v7'" in refusal(capsys, UnknownName, "dev", "--version", "v7")


def test_serve_answers_with_the_weights_that_the_pipeline_samples(trained):
    trained.stage("evaluate", "v1")
    recorded = etude.load("v1", split="val")
    question = [{"role": "user", "content": recorded.rollouts.task[0].split('"')[3]}]
    with trained.serving("--version", "v1", ETUDE_TOKEN="the-t0ken") as url:
        reply = chat(etude.LLM(url, "any", "the-t0ken"), question, logprobs=True)
        with pytest.raises(openai.AuthenticationError):
            chat(etude.LLM(url, "any"))
    served = [token.logprob for token in reply.choices[0].logprobs.content]
    assert served == pytest.approx(list(recorded.calls.logprobs[0]), abs=1e-4)


@pytest.mark.parametrize("command", ["store", "serve"])
def test_a_server_that_others_could_reach_demands_a_token(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "ETUDE_TOKEN" in refusal(capsys, Insecure, command, "--host", "0.0.0.0")


@pytest.mark.parametrize("agent", [["--command", "echo 3"], ["--agent", "mine.py:three"]])
def test_a_runner_needs_no_project_and_keeps_to_its_queue(project, monkeypatch, agent):
    (project.root / "params.yaml").unlink()
    (project.root / "mine.py").write_text("def three(): return 3")
    monkeypatch.chdir(project.root)
    with etude.open_store("s.db") as store:
        store.publish({"llm": etude.LLM("http://127.0.0.1:1/v1", "never-called")})
        for queue in "ab":
            store.enqueue([{}], queue=queue)
        main(["runner", "--store", "s.db", "--queue", "b", "--idle-seconds", "0", *agent])
        assert [r.reward for queue in "ab" for r in store.query(queue=queue)] == [None, 3]
