import json
import subprocess
import sys
from pathlib import Path

import pytest

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.vllm.checks import check_server, check_settings, check_values
from etude.engines.vllm.settings import arguments, share_gpus
from etude.schema.errors import (
    Conflict,
    InvalidValue,
    NotEnoughHardware,
    NotInstalled,
    Outage,
    TooLarge,
    Unsupported,
    WrongServer,
)
from tests.engines.vllm.http_server import answering
from tests.engines.vllm.opening import open_policy
from tests.support.processes import free_port


def settings(model=None, **sampler):
    return ModelSettings(path="org/m", **model or {}), SamplerSettings.of(name="vllm", **sampler)


@pytest.mark.parametrize(
    ("model", "sampler", "kind", "hint"),
    [
        ({}, {"args": ["--host", "0.0.0.0"]}, Conflict, "--host"),
        ({}, {"args": ["--api_key=hidden"]}, Conflict, "--api_key,"),
        (
            {},
            {"args": ["--distributed-executor-backend", "ray"]},
            Conflict,
            "--distributed-executor-backend.*sampler.base_url",
        ),
        ({}, {"args": ["--logprobs-mode=raw_logprobs"]}, Conflict, "--logprobs-mode"),
        ({}, {"args": ["-tp", "2"]}, Conflict, "sampler.tensor_parallel"),
        ({}, {"args": ["--max-num-seqs 8"]}, InvalidValue, "--max-num-seqs"),
        ({"lora": {"rank": 600}}, {}, TooLarge, "model.lora.rank"),
        (
            {"lora": None},
            {"base_url": "http://127.0.0.1:1/v1"},
            Unsupported,
            "model.lora.*sampler.base_url",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(model, sampler, kind, hint):
    with pytest.raises(kind, match=hint):
        check_values(*settings(model, **sampler))


def test_a_missing_vllm_and_float32_adapters_on_a_gpu_are_refused(tmp_path, monkeypatch):
    with pytest.raises(NotInstalled, match="make env-vllm"):
        check_settings(*settings(), tmp_path)
    (tmp_path / "vllm.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(Unsupported, match=r"model\.dtype"):
        check_settings(*settings({"dtype": "float32"}), tmp_path)


def test_the_checks_load_no_torch():
    code = "import sys, etude.engines.vllm.checks; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("visible", "device", "shares"),
    [
        (None, "auto", [["0"], ["1"]]),
        (None, "cuda:1", [["1"], ["2"]]),
        ("GPU-b, GPU-a", "cuda", [["GPU-b"], ["GPU-a"]]),
        ("0,1", "cpu", [[], []]),
        ("", "auto", [[], []]),
        ("3", "auto", None),
        ("0,-1,1", "auto", None),
        ("", "cuda", None),
    ],
)
def test_gpus_are_shared_out(visible, device, shares, tmp_path, monkeypatch):
    (lister := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "echo 'GPU 0: a card'\n" * 3)
    lister.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if shares:
        assert share_gpus(*settings({"device": device}, replicas=2)) == shares
    else:
        with pytest.raises(NotEnoughHardware, match=r"sampler\.replicas \(2\)"):
            share_gpus(*settings({"device": device}, replicas=2))


def test_the_model_settings_reach_the_server():
    model = {"dtype": "bfloat16", "quantization": {"load_in_4bit": True}}
    line = " ".join(arguments(*settings(model, args=["--seed", "1"]), Path("m"), 24, on_gpu=True))
    for part in ("--dtype bfloat16", "--quantization bitsandbytes", "-rank 32", "--seed 1"):
        assert part in line
    assert "--enforce-eager" not in line


@pytest.mark.parametrize(
    ("card", "kind", "problem"),
    [
        # Passing the test of the name, these fail the next one.
        ({"id": "x", "root": "org/m"}, WrongServer, "`sampler.name: openai`"),
        ({"id": "org/m", "root": "/copy"}, WrongServer, "`sampler.name: openai`"),
        (
            {"id": "x", "root": "/hub/models--org--m/snapshots/abc"},
            WrongServer,
            "`sampler.name: openai`",
        ),
        (
            {"id": "org/m", "root": "/hub/models--org--m/snapshots/def"},
            WrongServer,
            "snapshots/def.* org/m",
        ),
        ({"id": "org/m", "parent": "another"}, WrongServer, "nothing.*--served-model-name"),
        ("text", WrongServer, "lists no models"),
    ],
)
def test_an_attached_server_is_known_by_its_model(card, kind, problem, tmp_path):
    listing = (200, [json.dumps({"data": [card]})])
    with answering(lambda *_: listing) as server, pytest.raises(kind, match=problem):
        check_server(*settings({"revision": "abc"}, base_url=server.base_url), tmp_path)


def test_an_attached_server_must_be_up_and_cannot_take_full_weights(model, root):
    _, sampler = settings(base_url=f"http://127.0.0.1:{free_port()}", max_retries=0)
    with pytest.raises(Outage, match=r"sampler\.base_url"):
        check_server(model, sampler, root)
    opening = open_policy(model, sampler, root, root / "runs" / "full")
    with pytest.raises(Unsupported, match=r"sampler\.base_url"), opening:
        pass
