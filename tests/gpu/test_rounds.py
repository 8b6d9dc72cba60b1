"""A round at full size: a sampler's log-probabilities against a trainer's, and their speed."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch

from etude.config.components import SamplerSettings
from etude.engines.embedded.sampler import EmbeddedEngine
from etude.engines.runtime import free_devices
from etude.engines.vllm.engine import VllmEngine
from etude.schema.sampling import Decoding
from tests.gpu.models import (
    DEVICE,
    embedded_trainer,
    model_settings,
    random_ids,
    sample_of,
    verl_trainer,
)

MODEL = "qwen2.5-1.5b"
TASKS, GROUP, SYSTEM, QUESTION, REPLY = (
    (32, 8, 400, 50, 64) if DEVICE == "cuda" else (2, 4, 9, 5, 6)
)
LIMITS = {"float32": 1e-4, "bfloat16": 0.05}


def sample_round(sampler, note):
    """Samples that hold the sampler's log-probabilities."""
    prompts = [random_ids(0, SYSTEM) + random_ids(task, QUESTION) for task in range(1, TASKS + 1)]
    prompts = [prompt for prompt in prompts for _ in range(GROUP)]
    sampler.submit([2, 3], Decoding(1, 1, 2)).result()
    began = time.perf_counter()
    futures = [sampler.submit(p, Decoding(1, 1, REPLY, seed)) for seed, p in enumerate(prompts)]
    replies = [future.result() for future in futures]
    tokens = sum(len(reply.token_ids) for reply in replies)
    note(sampled_tokens_a_second=tokens / (time.perf_counter() - began))
    return [
        replace(sample_of(p + r.token_ids, len(p)), logprobs=[0.0] * len(p) + r.logprobs)
        for p, r in zip(prompts, replies, strict=True)
    ]


def sample_embedded(model, checkpoint, note, **settings):
    with closing(EmbeddedEngine(model, SamplerSettings.of(**settings), Path())) as engine:
        return sample_round(engine.load(checkpoint)[1], note)


def check_trainer(trainer, samples, dtype, note):
    scores = trainer.compute_logprobs(samples)["logprobs"]
    pairs = (
        zip(s.at_sampled(s.logprobs), own, strict=True)
        for s, own in zip(samples, scores, strict=True)
    )
    gaps = [abs(sampled - own) for tokens in pairs for sampled, own in tokens]
    trainer.step(samples[:GROUP], 1)
    began = time.perf_counter()
    tokens = trainer.step(samples, 2)["tokens"]
    note(trained_tokens_a_second=tokens / (time.perf_counter() - began))
    note(mean_gap=fmean(gaps), largest_gap=max(gaps))
    assert fmean(gaps) < LIMITS[dtype]


@pytest.mark.parametrize(
    ("dtype", "batch_tokens"), [("float32", 1024), ("bfloat16", 1024), ("bfloat16", 8192)]
)
def test_embedded_against_itself(random_model, tmp_path, note, dtype, batch_tokens):
    model = model_settings(random_model(MODEL), tmp_path, dtype=dtype)
    samples = sample_embedded(model, tmp_path, note, batch_tokens=batch_tokens)
    check_trainer(
        embedded_trainer(model, tmp_path, batch_tokens=batch_tokens), samples, dtype, note
    )


@pytest.mark.parametrize("batch_rows", [None, 8], ids=["trees", "rows"])
def test_embedded_against_verl(random_model, verl_python, tmp_path, note, batch_rows):
    model = model_settings(random_model(MODEL), tmp_path, dtype="bfloat16")
    samples = sample_embedded(model, tmp_path, note)
    settings = {"batch_tokens": 4096, "batch_rows": batch_rows}
    with verl_trainer(model, tmp_path, verl_python, **settings) as trainer:
        check_trainer(trainer, samples, "bfloat16", note)


def test_vllm_against_embedded_and_its_memory_is_then_free(
    random_model, vllm_python, tmp_path, note
):
    model = model_settings(random_model(MODEL), tmp_path, dtype="bfloat16")
    settings = SamplerSettings.of(name="vllm", python=str(vllm_python))
    free_devices()
    free, total = torch.cuda.mem_get_info()
    with VllmEngine(model, settings, Path(), persistent=True, sleeps=True) as engine:
        sampler = engine.load(tmp_path)[1]
        sampler.submit([2, 3], Decoding(1, 1, 2)).result()
        engine.offload()
        note(asleep_gib=(asleep := free - torch.cuda.mem_get_info()[0]) / 2**30)
        assert asleep < 0.1 * total
        engine.onload()
        samples = sample_round(engine.load(tmp_path)[1], note)
    assert torch.cuda.mem_get_info()[0] > free - 0.02 * total
    check_trainer(embedded_trainer(model, tmp_path), samples, "bfloat16", note)
