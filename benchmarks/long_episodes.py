"""The memory of a training step on long episodes, against their tokens.

SmolLM2-135M with its default adapter trains on a group of two chat episodes of random tokens. Each
size has a new process, and its figure is the peak above that of a step on one short turn.
"""

import multiprocessing
import random
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.config.components import AlgorithmSettings, TrainerSettings
from etude.config.settings import ModelSettings, TrainSettings
from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.engines.embedded.weights import save_new_adapter
from etude.engines.hub import model_folder, pin
from etude.schema.records import Sample

ACTION_TOKENS = 8
SIZES = [(12, 24), (25, 24), (50, 24), (50, 56)]  # steps, and the tokens of an observation


def episode(name, steps, observation, advantage):
    rng, mask = random.Random(name), ([False] * observation + [True] * ACTION_TOKENS) * steps
    ones = [1.0] * len(mask)
    return Sample(
        *(name, name, "group"),
        input_ids=[rng.randrange(100, 40_000) for _ in mask],
        loss_mask=mask,
        loss_weight=ones,
        temperature=ones,
        top_p=ones,
        advantages=[advantage] * len(mask),
    )


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(steps, observation):
    model = pin(ModelSettings(path="HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"), Path())
    with TemporaryDirectory() as folder:
        save_new_adapter(model, model_folder(model, Path()), 0, Path(folder))
        settings = AlgorithmSettings.of(), TrainerSettings.of(), TrainSettings()
        trainer = EmbeddedTrainer(model, *settings, Path(), Path(folder))
    trainer.step([episode("short", 1, 1, 1.0)], 1)
    before = peak_mb()
    trainer.step(
        [episode("won", steps, observation, 1.0), episode("lost", steps, observation, -1.0)], 2
    )
    return peak_mb() - before


if __name__ == "__main__":
    print("Steps | Tokens of an episode | Memory | For each token")
    for steps, observation in SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            memory = process.submit(measure, steps, observation).result()
        tokens = steps * (observation + ACTION_TOKENS)
        print(f"{steps} | {tokens:,} | {memory:,.0f} MB | {memory / tokens:.2f} MB", flush=True)
