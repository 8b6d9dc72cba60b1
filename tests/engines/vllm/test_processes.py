"""The servers that Etude starts, with a stand-in in vLLM's place."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from etude.cluster.replicas import ReplicaActor, ReplicaConfig
from etude.config.components import SamplerSettings
from etude.engines.pool import ModelPool
from etude.engines.registry import sampler_of
from etude.engines.resident import keeping_engines
from etude.engines.vllm import launch
from etude.engines.vllm.engine import VllmEngine
from etude.engines.vllm.server import Adapter, ServerError
from etude.schema.errors import EtudeError
from etude.schema.files import read_jsonl
from etude.schema.queries import Query
from etude.schema.sampling import Decoding
from etude.utils.ray import ProjectLocation
from tests.engines.vllm.http_server import answering
from tests.engines.vllm.opening import open_policy
from tests.support.processes import free_port, is_gone, wait_until
from tests.support.projects import REPOSITORY

ONE_TOKEN = Decoding(1, 1, max_tokens=1)
OWNER = """
import sys, time
from pathlib import Path
from etude.config.components import SamplerSettings
from etude.engines.vllm.launch import started

arguments = ["-m", "vllm.entrypoints.cli.main"]
with started(Path(sys.executable), arguments, [[], []], SamplerSettings.of(name="vllm")):
    print("ready", flush=True)
    time.sleep(300)
"""


class StandIn:
    def __init__(self, folder, model, root):
        self.folder, self._model, self._root = folder, model, root
        (package := folder / "vllm" / "entrypoints" / "cli").mkdir(parents=True)
        (folder / "vllm" / "__init__.py").touch()
        (package / "main.py").write_text("from tests.engines.vllm.stand_in import main\nmain()\n")
        self.plan()
        self.pool = ModelPool(root)

    def plan(self, **plan):
        (self.folder / "plan.json").write_text(json.dumps(plan))

    def open(self, version=None, device="cpu", **settings):
        model = self._model.model_copy(update={"device": device})
        checkpoint = version and self._root / "runs" / version
        return open_policy(
            model, SamplerSettings.of(name="vllm", **settings), self._root, checkpoint
        )

    def pooled(self, version, **settings):
        model, sampler, checkpoint = self._version(version, **settings)
        return self.pool.open(model, sampler, ONE_TOKEN, checkpoint)

    def has_room_for(self, version, **settings):
        return self.pool.has_room_for(*self._version(version, **settings))

    def _version(self, version, name="vllm", **settings):
        checkpoint = version and self._root / "runs" / version
        return self._model, SamplerSettings.of(name=name, **settings), checkpoint

    def ask(self, model):
        """The name that the server was asked under, and the adapters that it had."""
        model.sampler.submit([3], ONE_TOKEN).result()
        return tuple(json.loads((self.folder / "calls.jsonl").read_text().splitlines()[-1]))

    def fail(self, **settings):
        with pytest.raises(EtudeError) as failure, self.open(**settings):
            pass
        return str(failure.value)

    @property
    def starts(self):
        path = self.folder / "starts.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def controls(self):
        return read_jsonl(self.folder / "controls.jsonl")

    def sample(self, *versions):
        """As the stages of one run do, on a GPU. Gives the process that served each."""
        model, served_by = self._model.model_copy(update={"device": "cuda"}), []
        backend = sampler_of(SamplerSettings.of(name="vllm"), self._root)
        for version in versions:
            with backend.open(model, ONE_TOKEN) as load:
                sampler = load(version and self._root / "runs" / version).sampler
                served_by += sampler.submit([3], ONE_TOKEN).result().token_ids
        return served_by

    def is_gone(self):
        return all(is_gone(pid) for start in self.starts for pid in start["pids"])


@pytest.fixture
def vllm(tmp_path, model, root, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{REPOSITORY}")
    monkeypatch.setenv("STAND_IN", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield (stand_in := StandIn(tmp_path, model, root))
    assert stand_in.is_gone()


def value(start, flag):
    return start["argv"][start["argv"].index(flag) + 1]


def test_replicas_have_their_own_gpus_and_the_adapter_and_share_the_tasks(vllm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2,5,4,1")
    with vllm.open("v1", device="auto", replicas=2, tensor_parallel=2) as (_, sampler):
        served_by = [sampler.submit([n], ONE_TOKEN).result().token_ids[0] for n in (3, 4, 4, 3)]
    assert served_by[0] == served_by[3] != served_by[1] == served_by[2]
    assert {start["env"]["CUDA_VISIBLE_DEVICES"] for start in vllm.starts} == {"7,2", "5,4"}
    for start in vllm.starts:
        assert value(start, "--tensor-parallel-size") == "2"
        assert value(start, "--distributed-executor-backend") == "mp"
    assert vllm.is_gone()
    assert list(vllm.folder.glob("etude-vllm-*")) == []


def test_a_server_is_private(vllm, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "0.0.0.0")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with vllm.open(start_seconds=60):
        [start] = vllm.starts
    env = start["env"]
    assert value(start, "--host") == env["VLLM_HOST_IP"] == "127.0.0.1"
    assert env["VLLM_API_KEY"] not in " ".join(start["argv"])
    assert env["VLLM_NO_USAGE_STATS"] == "1"
    assert "VLLM_SERVER_DEV_MODE" not in env


def test_full_weights_are_served_from_the_checkpoint(vllm, root):
    with vllm.open("full") as (_, sampler):
        assert sampler.submit([3], ONE_TOKEN).result().finish_reason == "length"
    [start] = vllm.starts
    assert value(start, "serve") == str(root / "runs" / "full" / "model")
    assert "--enable-lora" not in start["argv"]


def test_a_slow_start_is_waited_for(vllm):
    vllm.plan(waits=True)
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        opening = thread.submit(stack.enter_context, vllm.open())
        wait_until(lambda: vllm.starts)
        assert not opening.done()
        (vllm.folder / "go").touch()
        _, sampler = opening.result()
        assert sampler.submit([3], ONE_TOKEN).result().token_ids == vllm.starts[0]["pids"][:1]


def test_a_server_that_never_gets_healthy_meets_the_deadline(vllm):
    (vllm.folder / "sick").touch()
    assert "not ready within sampler.start_seconds (0.5)" in vllm.fail(start_seconds=0.5)


def test_a_crash_shows_its_cause_and_ends_the_other_replicas(vllm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    cause = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: no such layer"
    log = "\n".join([cause, *["a frame"] * 100, "the last words, with {key}"])
    vllm.plan(only_on="1", status=3, log=log, waits=True)
    message = vllm.fail(device="cuda", replicas=2)
    assert "status 3" in message
    assert "\n  ValueError: no such layer\n" in message
    assert message.endswith("the last words, with [secret]")
    [kept] = vllm.folder.glob("etude-vllm-*/1.log")
    assert str(kept) in message


@pytest.mark.parametrize(
    ("log", "hint"),
    [
        ("CUDA out of memory", "Lower sampler.gpu_memory_utilization"),
        ("is less than desired GPU memory utilization", "Lower sampler.gpu_memory_utilization"),
        ("No available memory for the cache blocks", "lower model.max_model_len"),
    ],
)
def test_a_lack_of_memory_names_the_settings(vllm, log, hint):
    vllm.plan(status=1, log=log)
    assert hint in vllm.fail().splitlines()[-1]


def test_a_death_while_sampling_is_explained(vllm):
    vllm.plan(dies_sampling=True)
    explained = r"(?s)while sampling.*CUDA out of memory.*lower model.max_model_len"
    with pytest.raises(EtudeError, match=explained), vllm.open(max_retries=100) as (_, sampler):
        assert isinstance(sampler.submit([3], ONE_TOKEN).exception(), ServerError)


def test_a_stranger_on_the_port_is_never_taken_for_our_server(vllm, monkeypatch):
    paths = []

    def stranger(request, _):
        paths.append(request["path"])
        if request["path"] == "/v1/models":
            (vllm.folder / "go").touch()
        return 200, [json.dumps({"data": [{"id": "etude"}]})]

    vllm.plan(waits=True)
    with answering(stranger) as taken:
        ports = [taken.server_port]
        monkeypatch.setattr(launch, "_free_port", lambda: ports.pop() if ports else free_port())
        with vllm.open("v1") as (_, sampler):
            served_by = sampler.submit([3], ONE_TOKEN).result().token_ids
        first, second = vllm.starts
        assert served_by == second["pids"][:1]
        assert first["env"]["VLLM_API_KEY"] != second["env"]["VLLM_API_KEY"]
        monkeypatch.setattr(launch, "_free_port", lambda: taken.server_port)
        assert "Address already in use" in vllm.fail()
    assert set(paths) == {"/health", "/v1/models"}


def test_a_failure_in_the_stage_ends_the_servers_and_is_not_hidden(vllm):
    with pytest.raises(ZeroDivisionError), vllm.open():
        raise ZeroDivisionError
    assert vllm.is_gone()


def test_servers_do_not_outlive_a_killed_owner(vllm):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() == b"ready\n"
            assert not vllm.is_gone()
        finally:
            owner.kill()
    assert wait_until(vllm.is_gone)


def test_servers_stay_up_from_one_adapter_to_the_next(vllm, model, root):
    with VllmEngine(model, SamplerSettings.of(name="vllm"), root) as engine:
        for version in ("v1", "v2", "v1"):
            _, sampler = engine.load(root / "runs" / version)
            [start] = vllm.starts
            assert sampler.submit([3], ONE_TOKEN).result().token_ids == start["pids"][:1]


def test_a_run_starts_vllm_once_and_it_sleeps_between_its_stages(vllm, root, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with keeping_engines():
        assert len(set(vllm.sample("full", "full", None))) == 1
        assert not vllm.is_gone()
    [start] = vllm.starts
    assert value(start, "serve") == str(root / "base")
    assert {"--enable-sleep-mode", "--middleware"} <= {*start["argv"]}
    asked = [path.partition("?")[0] for path, _ in vllm.controls]
    reload = ["/collective_rpc", "/reset_prefix_cache"]
    assert asked == [*reload, "/sleep", "/wake_up", "/sleep", "/wake_up", *reload, "/sleep"]
    loaded = [body["kwargs"]["weights_path"] for _, body in vllm.controls if body]
    assert loaded == [str(root / "runs/full/model"), str(root / "base")]


@pytest.mark.parametrize("refused", ["/sleep", "/wake_up", "/collective_rpc", "the flag"])
def test_a_refusal_costs_a_restart(vllm, root, monkeypatch, caplog, refused):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    vllm.plan(refused=[refused], cannot_sleep=refused == "the flag")
    with keeping_engines():
        first, second = vllm.sample(None, "full")
        assert is_gone(first)
    assert second == vllm.starts[-1]["pids"][0]
    is_from_checkpoint = value(vllm.starts[-1], "serve") == str(root / "runs/full/model")
    assert is_from_checkpoint == (refused == "/collective_rpc")
    assert "Warning" in caplog.text


def test_a_canary_and_a_promotion_need_no_restart(vllm, root):
    v1, v2 = (Adapter.read(root / "runs" / name / "adapter").name for name in ("v1", "v2"))
    with ExitStack() as first, ExitStack() as second:
        base = first.enter_context(vllm.pooled(None))
        champion = first.enter_context(vllm.pooled("v1"))
        assert vllm.has_room_for("v2")
        (vllm.folder / "refuses").touch()
        with pytest.raises(ServerError, match="no such layer"), vllm.pooled("v2"):
            pass
        (vllm.folder / "refuses").unlink()
        canary = second.enter_context(vllm.pooled("v2"))
        # As for a version that differs only in its prompts.
        with vllm.pooled("v1") as twin:
            assert vllm.ask(twin) == (v1, [v1, v2])
        asked = [vllm.ask(each) for each in (base, champion, canary)]
        assert asked == [(name, [v1, v2]) for name in ("etude", v1, v2)]
        first.close()
        assert vllm.ask(canary) == (v2, [v2])
    [start] = vllm.starts
    assert (value(start, "--max-loras"), value(start, "--max-lora-rank")) == ("4", "8")


def test_servers_that_cannot_take_a_version_leave_it_no_room(vllm, root, tmp_path):
    wide = shutil.copytree(root / "runs" / "v2", tmp_path / "wide")
    (wide / "adapter" / "adapter_config.json").write_text('{"r": 9}')
    others = [{"version": "full"}, {"version": wide}, {"version": "v2", "tensor_parallel": 2}]
    others.append({"version": "v2", "name": "embedded"})
    with vllm.pooled("v1"):
        assert not any(vllm.has_room_for(**other) for other in others)
    assert all(vllm.has_room_for(**other) for other in others)
    with vllm.pooled("v1", args=(args := ["--max-lora-rank=16"])):
        assert vllm.has_room_for(wide, args=args)
    with vllm.pooled("full") as model:
        assert vllm.ask(model) == ("etude", [])
        assert not vllm.has_room_for("v1")


def test_a_replica_whose_server_dies_starts_another(vllm, model, root, monkeypatch):
    monkeypatch.setattr(ProjectLocation, "enter", lambda *_: root)
    sampler = SamplerSettings.of(name="vllm", max_retries=0)
    replica = ReplicaActor(
        ReplicaConfig(ProjectLocation(root, {}), model, sampler, ONE_TOKEN, True, 1)
    )

    async def ask():
        assert await replica.take("base", None) is None
        return await replica.answer("base", Query(prompt=[3]), 0)

    async def lose_one():
        await ask()
        os.kill(pid := vllm.starts[0]["pids"][0], signal.SIGKILL)
        # Until its last thread has ended, its parent takes it for alive.
        wait_until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        return await ask(), await ask(), await replica.leave()

    lost, reply, error = asyncio.run(lose_one())
    assert (lost, reply.completion_ids, error) == (None, vllm.starts[1]["pids"][:1], None)


def test_a_clusters_replicas_are_cut_to_this_machines_gpus(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
    sampler = SamplerSettings.of(name="vllm", replicas=16, tensor_parallel=2)
    assert (
        sampler_of(sampler).fitting_here(model.model_copy(update={"device": "auto"})).replicas == 2
    )
