"""Plan and setup for runs that use verl or vLLM. Neither is started."""

import logging
import socket

import pytest

from etude.config.plans import TrainPlan
from etude.engines.embedded import weights
from etude.schema.errors import (
    Conflict,
    NotEnoughHardware,
    NotFound,
    NotInstalled,
    Outage,
    TooLarge,
    UnknownName,
    Unsupported,
)
from tests.support.interpreters import python_with


@pytest.fixture
def verl(tmp_path):
    return {"preset": "verl", "python": python_with("verl", tmp_path)}


@pytest.fixture
def vllm(tmp_path):
    return {"preset": "vllm", "python": python_with("vllm", tmp_path)}


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


def test_a_versions_keys_reach_its_train_plan_alone(project, verl, caplog):
    keys = {
        "actor_rollout_ref.actor": {"optim.lr": 0.5, "fsdp_config.reshard_after_forward": False}
    }
    project.set(
        verl={"trainer.save_freq": 5},
        versions={"v2": {"from": "v1", "trainer": verl, "verl": keys}},
    )
    with caplog.at_level(logging.INFO, "etude"):
        project.stage("plan")
    first, second = (TrainPlan.read(project.files.plan("train", name)) for name in ("v1", "v2"))
    assert (first.train.lr, first.verl_engine) == (0.005, {})
    assert second.train.lr == 0.5
    assert second.verl_engine == {"fsdp_config": {"reshard_after_forward": False}}
    assert caplog.text.count("trainer.save_freq has no effect here") == 1


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        ("actor_rollout_ref.actor.optim.lrr", UnknownName, "'actor_rollout_ref.actor.optim.lr'"),
        ("actor_rollout_ref.acotr.optim.lr", UnknownName, "'actor_rollout_ref.actor.optim.lr'"),
        ("actor_rollout_ref.actor.lr", UnknownName, "'actor_rollout_ref.actor.optim.lr'"),
        ("trainer.zzz", UnknownName, "nnodes, save_freq"),
        ("trainer", UnknownName, "'trainer'.*section"),
        ("actor_rollout_ref.rollout.engine_kwargs.vllm.swap_space", Unsupported, "sampler.args"),
        ("actor_rollout_ref.actor.clip_ratio_c", Unsupported, "clip_ratio_c.*dual clip"),
        ("actor_rollout_ref.actor._target_", UnknownName, "'actor_rollout_ref.actor._target_'"),
        # Etude has a rule for it, but this verl has no such key.
        ("data.train_batch_size", UnknownName, "'data.train_batch_size'"),
    ],
)
def test_any_other_key_stops_the_plan(project, verl, key, kind, message):
    project.set(trainer=verl, verl={key: 2})
    with pytest.raises(kind, match=rf"params.yaml, line \d+: .*{message}"):
        project.stage("plan")


def test_verls_keys_need_no_verl_unless_it_trains(project):
    project.set(verl={"data.train_batch_size": 3})
    project.stage("plan")
    assert project.json("runs/plan/v1/collect.json")["collect"]["tasks"] == 3
    project.set(verl={"data.train_bacth_size": 3})
    with pytest.raises(Unsupported, match=r"'data\.train_batch_size'"):
        project.stage("plan")


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ({"trainer": "verl"}, NotInstalled, "trainer.python .*env-verl"),
        (
            {"trainer": {"preset": "verl", "python": "./absent"}},
            NotFound,
            "trainer.python .*absent",
        ),
        ({"sampler": "vllm"}, NotInstalled, "sampler.python .*env-vllm"),
        ({"sampler": {"preset": "vllm", "args": ["--port=1"]}}, Conflict, "--port"),
        (
            {"sampler": "vllm", "collect": {"temperature": 3}},
            TooLarge,
            r"\b2\. .*collect.temperature",
        ),
    ],
)
def test_a_versions_engine_is_checked_and_blamed_on_its_line(project, line, kind, message):
    project.set(versions={"v2": {"from": "v1", **line}})
    with pytest.raises(kind, match=message) as refusal:
        project.stage("plan")
    blamed = int(str(refusal.value).partition(", line ")[2].partition(":")[0])
    assert blamed > (project.root / "params.yaml").read_text().splitlines().index("  v2:")


def test_verl_needs_its_gpus_and_unquantized_weights(project, verl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    project.set(trainer=verl | {"devices": 4})
    project.stage("plan")
    project.set(model={"device": "auto"})
    with pytest.raises(NotEnoughHardware, match=r"\b4 GPUs.* 2 .*trainer\.devices"):
        project.stage("plan")
    project.set(model={"quantization": {"load_in_4bit": True}})
    with pytest.raises(Unsupported, match=r"model\.quantization"):
        project.stage("plan")


def test_setup_loads_no_weights_for_other_engines_and_makes_the_same_v0(
    project, verl, vllm, monkeypatch
):
    project.set(model={"dtype": "bfloat16"})
    project.prepare()
    embedded = project.snapshot("runs/v0/**/*")
    forbid(monkeypatch, weights, "load_weights")
    project.set(trainer=verl, sampler=vllm | {"cache_mb": 0.001})
    project.prepare()
    assert project.snapshot("runs/v0/**/*") == embedded
    assert any(name.endswith("adapter_model.safetensors") for name in embedded)


def test_setup_sizes_the_cache_only_if_some_version_samples_with_it(project, vllm):
    project.set(sampler=vllm | {"cache_mb": 0.001})
    project.prepare()
    project.set(versions={"v2": {"from": "v1", "sampler": {"name": "embedded"}}})
    with pytest.raises(TooLarge, match=r"sampler\.cache_mb"):
        project.prepare()


def test_a_version_on_engines_that_setup_does_not_try_leaves_its_plan(project, verl, vllm):
    project.stage("plan")
    before = project.json("runs/plan/setup.json")
    project.set(versions={"v2": {"from": "v1", "trainer": verl, "sampler": vllm}})
    project.stage("plan")
    assert project.json("runs/plan/setup.json") == before


def test_setup_tries_a_versions_attached_server(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        attached = {"preset": "vllm", "base_url": url, "max_retries": 0}
        project.set(versions={"v2": {"from": "v1", "sampler": attached}})
        project.stage("plan")
        with pytest.raises(Outage, match=r"sampler\.base_url"):
            project.stage("setup")
