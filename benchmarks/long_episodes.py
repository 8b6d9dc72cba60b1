"""The memory of a training step on one long episode, against what `etude doctor` predicts.

SmolLM2-135M with its default adapter trains on a chat episode of random tokens. Each length has a
new process, and its figure is that process's peak.
"""

import multiprocessing
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.config.settings import ModelSettings, Settings
from etude.engines.embedded.shape import read_shape
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.trainer_memory import trainer_memory
from etude.engines.embedded.weights import save_new_adapter
from etude.engines.hub import model_folder, pin
from etude.engines.sizing import Devices
from etude.schema.records import Sample

OBSERVATION, ACTION = 24, 8  # tokens
LENGTHS = (1024, 4096, 16_000)


def episode(tokens):
    rng, turn = random.Random(tokens), [False] * OBSERVATION + [True] * ACTION
    mask = turn * (tokens // len(turn))
    ones = [1.0] * len(mask)
    return Sample(
        *("sample", "rollout", "group"),
        input_ids=[rng.randrange(100, 40_000) for _ in mask],
        loss_mask=mask,
        loss_weight=ones,
        temperature=ones,
        top_p=ones,
        advantages=ones,
    )


def measure(tokens):
    path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = pin(ModelSettings(path=path, device="cpu"), Path())
    # Past what it was made for, which changes its answers and not its memory.
    model = model.model_copy(update={"max_model_len": tokens})
    base, run = model_folder(model, Path()), Settings(task={"agent": "a.py:f"}, model=model)
    estimate = trainer_memory(run.trainer, read_shape(model, base), run, Devices(1, None))
    with TemporaryDirectory() as folder:
        save_new_adapter(model, base, 0, Path(folder))
        trainer = EmbeddedTrainer(
            model, run.algorithm, run.trainer, run.train, Path(), Path(folder)
        )
    trainer.step([episode(OBSERVATION + ACTION)], 1)
    began = time.perf_counter()
    trainer.step([episode(tokens)], 2)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20, sum((estimate.fixed | estimate.peak).values()) / 2**30, seconds


if __name__ == "__main__":
    print("Tokens | Peak | Predicted | Time")
    for tokens in [*map(int, sys.argv[1:])] or LENGTHS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak, predicted, seconds = process.submit(measure, tokens).result()
        print(f"{tokens:,} | {peak:.2f} GiB | {predicted:.2f} GiB | {seconds:.0f} s", flush=True)
