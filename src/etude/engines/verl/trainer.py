"""Takes optimizer steps through verl's ranks."""

import logging
import math
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from etude.algorithms.registry import algorithm_of
from etude.chat.stopping import save_stop_ids, stop_ids
from etude.engines.machine import first_gpu, interpreter, visible_gpus
from etude.engines.verl.job import VerlJob
from etude.engines.verl.ranks import LOOPBACK, Ranks, started
from etude.schema.errors import NotEnoughHardware, NotInstalled
from etude.schema.records import Sample
from etude.schema.version import MODEL_FOLDER

log = logging.getLogger(__name__)


class RankGroup(Protocol):
    """The ranks of one machine, or of several."""

    def __len__(self) -> int: ...

    def ask(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]: ...

    def save(self, checkpoint: Path) -> None: ...


class VerlTrainer:
    """A trainer that deals each step's samples among verl's ranks."""

    def __init__(self, job: VerlJob, ranks: RankGroup) -> None:
        self._job, self._ranks = job, ranks
        self._algorithm = algorithm_of(job.algorithm, job.root)

    def step(self, samples: Sequence[Sample], global_step: int) -> dict[str, float]:
        samples, of_pairs = self._algorithm.separate(samples, lambda: self.score(samples))
        total = sum(sum(sample.loss_weight) for sample in samples)
        shares = [(_pick(samples, share), total, global_step) for share in self._deal(samples)]
        answers = self._ranks.ask("step", shares)
        means: Counter[str] = Counter()
        for parts, _ in answers:
            means.update(parts)
        tokens = sum(sum(sample.loss_mask) for sample in samples)
        return {**means, **of_pairs, "tokens": tokens, **answers[0][1]}

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        shares = self._deal(samples)
        answers = self._ranks.ask("score", [(_pick(samples, share),) for share in shares])
        found = {
            index: logprobs
            for share, answer in zip(shares, answers, strict=True)
            for index, logprobs in zip(share, answer, strict=True)
        }
        return [found[index] for index in range(len(samples))]

    def compute_logprobs(self, samples: Sequence[Sample]) -> dict[str, list[list[float]]]:
        return {"logprobs": self.score(samples)}

    def save(self, checkpoint: Path) -> None:
        self._ranks.save(checkpoint)
        if (checkpoint / MODEL_FOLDER).is_dir():
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self._job.base, trust_remote_code=False)
            tokenizer.save_pretrained(checkpoint / MODEL_FOLDER)
            save_stop_ids(checkpoint / MODEL_FOLDER, stop_ids(self._job.base, tokenizer))

    def _deal(self, samples: Sequence[Sample]) -> list[list[int | None]]:
        lengths = [len(sample.input_ids) for sample in samples]
        return balance_batch(lengths, len(self._ranks), self._job.trainer.batch_rows or 1)


def _pick(samples: Sequence[Sample], share: list[int | None]) -> list[Sample | None]:
    return [None if index is None else samples[index] for index in share]


@contextmanager
def open_verl(job: VerlJob, root: Path) -> Iterator[VerlTrainer]:
    with launched(job, root, LOOPBACK) as ranks:
        for warning in ranks.start(job):
            log.warning("Warning: %s", warning)
        yield VerlTrainer(job, ranks)


@contextmanager
def launched(job: VerlJob, root: Path, network: str | None) -> Iterator[Ranks]:
    """This machine's ranks, before they have loaded anything."""
    python = interpreter("verl", job.trainer.python, root)
    gpus = _gpus(job, python)
    count = len(gpus) or job.trainer.devices or 1
    log.info("Starting verl on %s.", f"GPU {', '.join(gpus)}" if gpus else f"CPU x {count}")
    with started(python, count, gpus, network) as ranks:
        yield ranks


def _gpus(job: VerlJob, python: Path) -> list[str]:
    """The ranks' GPUs, as CUDA_VISIBLE_DEVICES names them. With none, verl runs on the CPU."""
    device, wanted = job.model.device, job.trainer.devices
    if device == "cpu":
        return []
    # verl's torch is asked, since Etude's own may be a CPU build.
    script = "import torch; print(torch.cuda.device_count())"
    asked = subprocess.run([python, "-P", "-c", script], capture_output=True, text=True)
    if asked.returncode:
        raise NotInstalled(f"{python} cannot import torch: {asked.stderr.strip()[-300:]}")
    count = int(asked.stdout.split()[-1])
    # On a machine with GPUs, a torch that sees none is a fault and no reason for a dry run.
    if device == "auto" and not count and not visible_gpus():
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else [*map(str, range(count))])[:count]
    first = first_gpu(device)
    wanted = wanted or (1 if ":" in device else max(count, 1))
    if first + wanted > count:
        raise NotEnoughHardware(
            f"trainer.devices and model.device ask for {first + wanted} GPUs, but verl's torch "
            f"sees {count}. Lower trainer.devices, run `etude doctor`, or set model.device to "
            "`cpu` for a dry run."
        )
    return names[first : first + wanted]


def balance_batch(lengths: Sequence[int], ranks: int, multiple: int = 1) -> list[list[int | None]]:
    """Each rank's samples, by index, with about as many tokens as any other's.

    Every rank must make as many passes as the others, so None stands for a row with no weight.
    """
    rows = math.ceil(len(lengths) / (ranks * multiple)) * multiple
    shares: list[list[int | None]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        rank = min((r for r in range(ranks) if len(shares[r]) < rows), key=tokens.__getitem__)
        shares[rank].append(index)
        tokens[rank] += lengths[index]
    return [share + [None] * (rows - len(share)) for share in shares]
