"""The `verl:` section against real verl: its Hydra configuration, its classes and its engine."""

import json
import subprocess
from fnmatch import fnmatchcase

import pytest
import torch
import yaml
from safetensors.torch import load_file

from etude.config.verl.keys import RULES, is_unlisted
from etude.engines.machine import package_folder
from etude.engines.verl.keys import VerlSchema
from etude.schema.errors import UnknownName
from tests.support.verl_settings import USUAL

COMPOSE = """
import json, sys
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
with initialize_config_dir(sys.argv[1], version_base=None):
    print(json.dumps(OmegaConf.to_container(compose("ppo_trainer"))))
"""
SHARDING = {
    "offload_policy": False,
    "reshard_after_forward": False,
    "fsdp_size": -1,
    "forward_prefetch": True,
    "seed": 1,
    "full_determinism": False,
    "use_no_sync_for_gradient_accumulation": True,
    "wrap_policy": {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]},
}


@pytest.fixture(scope="module")
def package(verl_python):
    return package_folder("verl", verl_python)


@pytest.fixture
def on_verl(project, verl_python):
    project.set(trainer={"preset": "verl", "python": str(verl_python)})
    return project


def dotted(values, prefix=""):
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield prefix + name


def test_the_keys_that_are_read_are_those_that_hydra_composes(verl_python, package):
    command = [verl_python, "-c", COMPOSE, package / "trainer/config"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    composed = set(dotted(json.loads(printed.stdout)))
    assert VerlSchema.read(package).keys == composed - {"model_engine"}


def test_every_rule_is_for_a_key_of_verls(package):
    keys = VerlSchema.read(package).keys
    stray = [r for r in RULES if not (is_unlisted(r) or any(fnmatchcase(k, r) for k in keys))]
    assert stray == []


def test_every_key_of_the_engines_sections_has_a_rule(package):
    sections = ("actor.optim", "actor.fsdp_config", "ref", "model")
    starts = tuple(f"actor_rollout_ref.{section}." for section in sections)
    keys = [key for key in VerlSchema.read(package).keys if key.startswith(starts)]
    unruled = [key for key in keys if not any(fnmatchcase(key, rule) for rule in RULES)]
    assert unruled == ["actor_rollout_ref.model.override_config"]


def test_usual_settings_are_planned_and_a_misspelt_one_is_not(on_verl):
    on_verl.set(**yaml.safe_load(USUAL))
    on_verl.stage("plan")
    assert on_verl.json("runs/plan/v1/train.json")["train"]["minibatches"] == 3
    on_verl.set(verl={"actor_rollout_ref.actor.ppo_minibatch_size": 8})
    message = r"params.yaml, line \d+: .*'actor_rollout_ref.actor.ppo_mini_batch_size'"
    with pytest.raises(UnknownName, match=message):
        on_verl.stage("plan")


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
def test_verl_trains_with_the_keys_that_go_to_its_engine(on_verl, rank):
    actor = {
        "use_kl_loss": True,
        "ppo_mini_batch_size": 8,
        "fsdp_config": SHARDING | {"model_dtype": "bf16" if rank else "fp32"},
        # So large that, if it arrives, no weight moves.
        "optim.override_optimizer_config": {"eps": 1e30, "foreach": False},
    }
    model = {"lora_rank": rank, "enable_activation_offload": True}
    reference = {"fsdp_config": SHARDING | {"model_dtype": "bf16"}}
    on_verl.set(verl={"actor_rollout_ref": {"actor": actor, "ref": reference, "model": model}})
    on_verl.prepare()
    on_verl.make("v1")
    [step] = map(json.loads, (on_verl.root / "runs/v1/rounds/steps.jsonl").read_text().splitlines())
    assert step["grad_norm"] > 0
    start = "runs/v0/checkpoint/adapter" if rank else on_verl.params["model"]["path"]
    [before] = (on_verl.root / start).glob("*.safetensors")
    [after] = on_verl.root.glob("runs/v1/checkpoint/*/*.safetensors")
    torch.testing.assert_close(load_file(after), load_file(before), atol=1e-12, rtol=0)


def test_doctor_finds_verls_environment_sound(on_verl):
    assert "verl 0.9.1, torch" in on_verl.command("etude", "doctor")
