"""Versions that share a base model, against one on its own: python benchmarks/adapters.py

Times are the process's CPU seconds, and the median of passes that take turns. Each pass has new
questions under one system prompt, which is cached.
"""

import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
import torch
from safetensors.torch import load_file, save_file

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.embedded.weights import save_new_adapter
from etude.engines.hub import model_folder
from etude.engines.loading import open_model
from etude.engines.pool import ModelPool
from etude.engines.runtime import free_devices
from etude.schema.sampling import Decoding, LogitControls
from etude.schema.version import seal

MODEL = ModelSettings(path="HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", max_model_len=512)
SETTINGS = MODEL, SamplerSettings.of(cache_mb=64), Decoding(1.0, 1.0, 16)
# With no end token, so that every reply is as long.
DECODING = Decoding(1.0, 1.0, 8, controls=LogitControls(logit_bias=((2, -100.0),)))
SYSTEM = random.Random(0).choices(range(100, 40_000), k=128)
REPEATS, PROMOTIONS = 5, 40


def checkpoint_in(folder, seed):
    save_new_adapter(MODEL, model_folder(MODEL, Path()), seed, folder)
    tensors = load_file(file := folder / "adapter" / "adapter_model.safetensors")
    save_file({name: t + 0.003 * torch.randn_like(t) for name, t in tensors.items()}, file)
    seal(folder, base_model=MODEL.path, base_revision="0", parent=None, step=0, cursor=0)
    return folder


def seconds_for(models):
    """Of one call to each of these at once."""
    prompts = [SYSTEM + random.choices(range(100, 40_000), k=8) for _ in models]
    began = time.process_time()
    futures = [m.sampler.submit(p, DECODING) for m, p in zip(models, prompts, strict=True)]
    for future in futures:
        future.result()
    return time.process_time() - began


def megabytes():
    free_devices()  # as a server does when it has closed a version
    return psutil.Process().memory_info().rss / 2**20


def compare(cases):
    for models in cases.values():
        seconds_for(models)
    passes = [[seconds_for(models) for models in cases.values()] for _ in range(REPEATS)]
    for name, times in zip(cases, zip(*passes, strict=True), strict=True):
        print(f"{name}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})", flush=True)


def speed(v1, v2):
    with ExitStack() as stack:
        alone = [stack.enter_context(open_model(*SETTINGS, Path(), at)) for at in (v1, v2)]
        only = stack.enter_context(ModelPool(Path()).open(*SETTINGS, v1))
        pool = ModelPool(Path())
        champion, canary = (stack.enter_context(pool.open(*SETTINGS, at)) for at in (v1, v2))
        compare(
            {
                "1 call, one version outside a pool": alone[:1],
                "1 call, one version in a pool": [only],
                "1 call, to the canary": [canary],
                "16 calls, one version outside a pool": alone[:1] * 16,
                "16 calls, one version in a pool": [only] * 16,
                "16 calls, half to the canary": [champion, canary] * 8,
                "16 calls, half to each of two engines": alone * 8,
            }
        )


def promotions(v1, v2):
    pool, serving, sizes = ModelPool(Path()), ExitStack(), []
    model = serving.enter_context(pool.open(*SETTINGS, v1))
    first = model.sampler.submit(SYSTEM, DECODING).result()
    one = megabytes()
    for number, checkpoint in enumerate([v2, v1] * (PROMOTIONS // 2), 1):
        with serving:
            serving = ExitStack()
            model = serving.enter_context(pool.open(*SETTINGS, checkpoint))
            if number == 1:
                print(f"A second version takes {megabytes() - one:.0f} MB.")
        sizes.append(round(megabytes()))
    print(f"{one:.0f} MB, and after every 10 promotions {sizes[9::10]}.")
    with serving:
        last = model.sampler.submit(SYSTEM, DECODING).result()
    drift = max(abs(a - b) for a, b in zip(first.logprobs, last.logprobs, strict=True))
    print(f"After {PROMOTIONS} promotions, log-probabilities have moved by {drift:.1e} at most.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = [checkpoint_in(Path(folder, str(seed)), seed) for seed in (1, 2)]
        promotions(*checkpoints)
        speed(*checkpoints)
