"""What `etude doctor` predicts, against the most that torch then allocates."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from etude.config.components import AlgorithmSettings, SamplerSettings, TrainerSettings
from etude.config.settings import RunnerSettings, Settings
from etude.engines.embedded.sampler import EmbeddedEngine
from etude.engines.embedded.shape import read_shape
from etude.engines.registry import sampler_of, trainer_of
from etude.engines.runtime import free_devices
from etude.engines.sizing import Devices
from etude.schema.sampling import Decoding
from tests.gpu.models import (
    DEVICE,
    embedded_trainer,
    model_settings,
    random_ids,
    sample_of,
    verl_trainer,
)

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it reads a GPU's allocator")

# A loss runs in verl's rank, so it can tell that process's peak.
TELLING_LOSS = """
import torch

def loss(inputs):
    peak = torch.full_like(inputs.logprobs, torch.cuda.max_memory_allocated())
    return {"loss": -inputs.logprobs, "peak": peak}
"""


def longest_samples(model, count=2):
    """For two passes, since the second meets the first one's gradients."""
    length = model.max_model_len
    samples = [sample_of(random_ids(seed, length), 1) for seed in range(count)]
    return [replace(sample, advantages=[1.0] * length) for sample in samples]


def check(backend, model, peak, note):
    run = Settings(task={"agent": "a.py:f"}, model=model)
    devices = Devices(1, torch.cuda.get_device_properties(0).total_memory)
    shape = read_shape(model, Path(model.path))
    estimate = backend.requirements(RunnerSettings()).estimate(shape, run, devices)
    predicted = sum((estimate.fixed | estimate.peak).values()) - devices.runtime["CUDA"]
    note(predicted_gib=predicted / 2**30, measured_gib=peak / 2**30)
    assert predicted == pytest.approx(peak, rel=0.15)


def test_what_cuda_itself_takes(note):
    free, total = torch.cuda.mem_get_info()
    script = (
        "import torch; torch.eye(9).cuda().matrix_power(2); print(torch.cuda.mem_get_info()[0])"
    )
    taken = free - int(subprocess.check_output([sys.executable, "-c", script]))
    note(measured_gib=taken / 2**30)
    assert 0 < taken < 1.15 * Devices(1, total).runtime["CUDA"]


@pytest.fixture
def peak_allocated():
    free_devices()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda: torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("name", ["qwen2.5-1.5b", "smollm2-360m"])
@pytest.mark.parametrize(
    ("lora", "dtype", "length"),
    [
        ({}, "auto", 1024),
        ({}, "auto", 4096),
        ({}, "auto", 32768),
        ({}, "float32", 4096),
        (None, "auto", 4096),
    ],
    ids=str,
)
def test_embedded_trainer(random_model, tmp_path, note, request, name, lora, dtype, length):
    options = {"lora": lora, "dtype": dtype, "max_model_len": length}
    model = model_settings(random_model(name), tmp_path, **options)
    peak = request.getfixturevalue("peak_allocated")
    trainer = embedded_trainer(model, tmp_path)
    trainer.step([sample_of([2, 3], 1)], 1)
    trainer.step(longest_samples(model), 2)
    check(trainer_of(TrainerSettings.of()), model, peak(), note)


@pytest.mark.parametrize("name", ["qwen2.5-1.5b", "smollm2-360m"])
def test_embedded_sampler(random_model, tmp_path, note, request, name):
    model, settings = model_settings(random_model(name), tmp_path), SamplerSettings.of()
    peak = request.getfixturevalue("peak_allocated")
    with closing(EmbeddedEngine(model, settings, Path())) as engine:
        sampler, prompt = engine.load(tmp_path)[1], random_ids(0, model.max_model_len - 4)
        for future in [sampler.submit(prompt, Decoding(1, 1, 4, seed)) for seed in range(256)]:
            future.result()
    check(sampler_of(settings), model, peak(), note)


@pytest.mark.parametrize(
    ("name", "lora", "recomputes"),
    [("qwen2.5-1.5b", None, True), ("qwen2.5-1.5b", {}, True), ("smollm2-360m", None, False)],
    ids=str,
)
def test_verl(random_model, verl_python, tmp_path, note, name, lora, recomputes):
    model = model_settings(random_model(name), tmp_path, lora=lora, max_model_len=2048)
    (tmp_path / "telling.py").write_text(TELLING_LOSS)
    algorithm = AlgorithmSettings.of(loss="telling.py:loss")
    settings = {"batch_tokens": 4096, "gradient_checkpointing": recomputes}
    with verl_trainer(model, tmp_path, verl_python, algorithm, **settings) as trainer:
        for step in (1, 2, 3):
            peak = trainer.step(longest_samples(model, 4), step)["peak"]
    check(trainer_of(TrainerSettings.of(name="verl", **settings)), model, peak, note)
