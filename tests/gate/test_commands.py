"""Promoting, rolling back, scoring and serving."""

import json
import shutil
import subprocess
import sys
import threading
import urllib.request

import pytest

import etude
from etude.cli.main import main
from etude.schema.errors import (
    CheckFailed,
    Conflict,
    Damaged,
    Insecure,
    InvalidValue,
    MissingValue,
    NotFound,
    ProcessFailed,
    UnknownName,
    WouldOverwrite,
)
from etude.schema.version import Version
from tests.support.processes import wait_until, words_in
from tests.support.stage import chat

NOTE_DEPLOYMENT = (
    'echo "$ETUDE_EVENT:${ETUDE_CHAMPION}:$(basename "$ETUDE_CHECKPOINT")" >> deployed'
)


def fails(capfd, kind, *arguments, status=2):
    with pytest.raises(SystemExit, match=str(status)) as stop:
        main(list(arguments))
    assert isinstance(stop.value.__context__, kind)
    return capfd.readouterr().err


def scores(capfd, *arguments):
    capfd.readouterr()
    main(["eval", *arguments])
    return json.loads(capfd.readouterr().out)


def test_promotion_waits_and_each_rollback_undoes_one(waiting, webhook, capfd):
    waiting.set(gate={"on_promote": NOTE_DEPLOYMENT, "webhook": webhook.url})
    first = waiting.run().version_id
    assert "v1 waits for `etude promote`. There is no champion." in capfd.readouterr().out
    fails(capfd, NotFound, "rollback")
    main(["promote"])
    fails(capfd, NotFound, "promote")
    waiting.prefer("abcdefghij")
    second = waiting.run().version_id
    assert waiting.champion == first
    main(["promote"])
    assert waiting.champion == second
    main(["rollback"])
    assert waiting.champion == first
    main(["rollback"])
    assert waiting.champion is None
    assert waiting.history.shipped.card.id == Version.read(waiting.files.checkpoint("v0")).id
    assert words_in(waiting.root / "deployed") == [
        f"promoted:{first}:checkpoint",
        f"promoted:{second}:checkpoint",
        f"rolled_back:{first}:checkpoint",
        "rolled_back::checkpoint",
    ]
    assert [(post["event"], post["version"]) for post in webhook.posts] == [
        ("promoted", first),
        ("waiting", second),
        ("promoted", second),
        ("rolled_back", second),
        ("rolled_back", first),
    ]


def test_no_run_undoes_a_rollback(promoted):
    version = promoted.champion
    main(["rollback"])
    assert "has been rolled back" in (promoted.files.report / "index.html").read_text()
    promoted.set(evaluate={"pass_reward": 0.5})
    assert (promoted.run().outcome, promoted.champion) == ("passed", None)
    main(["promote"])
    assert promoted.champion == version


def test_a_failed_command_is_run_again_until_it_succeeds(waiting, capfd):
    waiting.set(gate={"promote": "auto", "on_promote": f"test -e ready && {NOTE_DEPLOYMENT}"})
    with pytest.raises(ProcessFailed, match=r"gate\.on_promote .*status 1"):
        waiting.run()
    assert "gate.on_promote" in fails(capfd, ProcessFailed, "promote", status=1)
    (waiting.root / "ready").touch()
    main(["promote"])
    waiting.run()
    assert words_in(waiting.root / "deployed") == [f"promoted:{waiting.champion}:checkpoint"]


def test_retrying_a_rollbacks_command_does_not_promote_again(promoted, capfd):
    promoted.set(gate={"on_promote": f"test -e ready && {NOTE_DEPLOYMENT}"})
    assert "gate.on_promote" in fails(capfd, ProcessFailed, "rollback", status=1)
    (promoted.root / "ready").touch()
    main(["promote"])
    assert promoted.champion is None
    assert words_in(promoted.root / "deployed") == ["rolled_back::checkpoint"]


def test_a_rollback_undoes_half_a_deployment_whatever_params_says(waiting, caplog):
    waiting.set(gate={"promote": "auto", "on_promote": f"{NOTE_DEPLOYMENT}; test -e ready"})
    with pytest.raises(ProcessFailed, match=r"gate\.on_promote"):
        waiting.run()
    (waiting.root / "ready").touch()
    waiting.set(train={"lrr": 1})
    main(["rollback"])
    assert words_in(waiting.root / "deployed")[1:] == ["rolled_back::checkpoint"]
    assert "the last run's `gate` settings" in caplog.text


def test_a_clone_can_roll_back_as_far_as_it_has_versions(promoted, capfd):
    first = promoted.champion
    promoted.prefer("abcdefghij")
    promoted.run()
    for _ in range(2):
        shutil.rmtree(promoted.history.folder)
        promoted.stage("plan")
        if promoted.champion != first:
            main(["rollback"])
        promoted.run()
        main(["gc"])
    assert promoted.champion == first
    assert "versions" in fails(capfd, Damaged, "rollback")


def test_a_clone_that_has_not_pulled_does_not_run(promoted):
    (promoted.root / "dvc.lock").write_text(
        "stages:\n  track:\n    outs:\n    - path: runs/_history\n"
    )
    promoted.command(sys.executable, "stages/plan.py")
    shutil.rmtree(promoted.history.folder)
    shutil.rmtree(promoted.files.history_backup)
    assert "`dvc pull`" in promoted.command(sys.executable, "stages/plan.py", status=2)


def test_a_webhook_that_is_down_gets_its_news_later(waiting, webhook, monkeypatch, caplog):
    monkeypatch.setenv("HOOK", webhook.url)
    caplog.set_level("INFO")
    webhook.status = 503
    waiting.set(gate={"promote": "auto", "webhook": "${oc.env:HOOK}"})
    waiting.run()
    assert "it answered 503" in caplog.text
    webhook.status = 200
    waiting.set(train={"lr": 1e-7})
    for _ in range(2):
        reason = waiting.run().reason
    assert [post["event"] for post in webhook.posts] == ["promoted", "refused"]
    assert webhook.posts[1]["text"] == f"project: {reason}"
    assert not any(b"s3cret" in data for data in waiting.snapshot("**/*").values())
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("edit", "kind", "message"),
    [
        ({"gate": {"webhook": "hooks.example"}}, InvalidValue, r"line \d+: gate.webhook .*http"),
        ({"gate": {"webhook": "${oc.env:UNSET_HOOK}"}}, MissingValue, "UNSET_HOOK"),
        ({"gate": {"guards": {"length": {"max_ris": 1}}}}, UnknownName, "'max_rise'"),
        ({"gate": {"guards": {"length": {}}}}, InvalidValue, "min, max"),
        ({"gate": {"reward_range": [1, 0]}}, InvalidValue, "reward_range"),
        ({"gate": {"margin": -0.1}}, InvalidValue, "gate.margin .*-0.1"),
        ({"evaluate": {"baseline": "gpt"}}, InvalidValue, "evaluate.baseline.*`champion`"),
        ({"evaluate": {"baseline": {"model": "m", "base_ur": ""}}}, UnknownName, "'base_url'"),
        ({"versions": {"baseline": {"from": "v0"}}}, InvalidValue, "'baseline'"),
    ],
)
def test_bad_settings_stop_the_plan(project, edit, kind, message):
    project.set(**edit)
    with pytest.raises(kind, match=message):
        project.stage("plan")


def test_eval_scores_one_version_or_endpoint_as_the_pipeline_does(
    promoted, served, capfd, monkeypatch
):
    before = promoted.snapshot()
    trained, start = (promoted.json(f"runs/{name}/eval/metrics.json") for name in ("v1", "v0"))
    assert scores(capfd, "champion", "--out", "scored")["reward"] == trained["reward"]
    assert (promoted.root / "scored/calls.parquet").exists()
    assert scores(capfd, "base")["reward"] == start["reward"]
    monkeypatch.setenv("HOSTED", served.api_key)
    # An endpoint is sent no temperature that is not written.
    promoted.set(evaluate={"temperature": 0})
    endpoint = ("--base-url", served.base_url, "--model", "tiny", "--key-variable", "HOSTED")
    assert scores(capfd, *endpoint)["reward"] == start["reward"]
    assert promoted.snapshot() == before
    for arguments, kind, message in [
        ((), Conflict, "--base-url and --model"),
        (("v1", *endpoint), Conflict, "--base-url and --model"),
        (("v7",), UnknownName, "'v7'"),
        (("v1", "--check"), Conflict, "--check"),
        (("v1", "--out", "scored"), WouldOverwrite, "scored"),
        (("--base-url", "localhost", "--model", "m"), InvalidValue, "--base-url: "),
        ((*endpoint[:-1], served.api_key), Insecure, "--key-variable"),
    ]:
        assert message in fails(capfd, kind, "eval", *arguments)


def test_a_look_at_the_test_tasks_is_a_try_unless_it_is_the_champions(waiting, capfd):
    result = scores(capfd, "v1", "--split", "test")
    assert result["try"] == 2
    assert result["reward"] == pytest.approx(waiting.json("report/metrics.json")["best_reward"])
    main(["promote"])
    assert "try" not in scores(capfd, "v1", "--split", "test")


def test_the_check_fails_once_the_champion_has_fallen(promoted, capfd, monkeypatch):
    promoted.set(data={"seed": 5})
    result = scores(capfd, "champion", "--check")
    assert (result["change"], result["fallen"], result["tasks"]) == (0, None, 40)
    agent = promoted.root / "agent.py"
    agent.write_text(agent.read_text().replace('"digit":', '"new": 1, "digit":'))
    promoted.__exit__()
    promoted.set(gate={"guards": {"new": {"max_drop": 0.01, "min": 0.5}}})
    assert scores(capfd, "champion", "--check")["fallen"] is None
    monkeypatch.setenv("PROBE_DRIFT", "1")
    assert "reward" in fails(capfd, CheckFailed, "eval", "champion", "--check", status=1)


def test_a_server_follows_the_champion_and_drops_no_request(promoted, capfd):
    first = promoted.champion
    with subprocess.Popen(
        ["etude", "serve", "--version", "champion", "--port", "0"],
        env=promoted.environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        url = next(line for line in server.stderr if " is at " in line).split()[-1]
        replies, is_over = [], threading.Event()

        def ask():
            question = [{"role": "user", "content": "val 1"}]
            return chat(etude.LLM(url, "any"), question).choices[0].message.content

        def keep_asking():
            while not is_over.wait(0.02):
                replies.append(None)
                replies[-1] = ask()

        def serves(version):
            with urllib.request.urlopen(url.removesuffix("v1") + "health") as response:
                return json.load(response)["version"] == version

        (client := threading.Thread(target=keep_asking)).start()
        try:
            assert (serves(first), ask().isdigit()) == (True, True)
            promoted.prefer("abcdefghij")
            second = promoted.run().version_id
            wait_until(lambda: serves(second))
            assert ask().isalpha()
            main(["rollback"])
            wait_until(lambda: serves(first))
            assert ask().isdigit()
        finally:
            is_over.set()
            client.join()
            server.terminate()
    assert None not in replies
    assert server.returncode == 0


@pytest.mark.parametrize("command", ["promote", "rollback", "serve --version champion"])
def test_a_folder_with_no_champion_is_told_so_and_left_empty(command, tmp_path, capfd):
    assert "Train" in fails(capfd, NotFound, *command.split(), "--project", str(tmp_path))
    assert not list(tmp_path.iterdir())
