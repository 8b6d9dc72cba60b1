"""Shares the visible GPUs out among the replicas, without loading CUDA."""

import os
import subprocess
from itertools import takewhile

from etude.config.settings import ModelSettings, SamplerSettings
from etude.schema.errors import NotEnoughHardware


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores all that follows an entry such as -1.
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda n: n.isdecimal() or n.startswith(("GPU-", "MIG-")), names))
    try:
        found = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in found.stdout.splitlines())
    return [str(number) for number in range(count)]


def first_gpu(device: str) -> int:
    """Its place among the visible ones."""
    return int(device.partition(":")[2] or 0)


def share_gpus(model: ModelSettings, sampler: SamplerSettings) -> list[list[str]]:
    """Each replica's own GPUs; none for any of them on CPU."""
    gpus = [] if model.device == "cpu" else visible_gpus()
    if not gpus and not model.device.startswith("cuda"):
        return [[] for _ in range(sampler.replicas)]
    gpus, each = gpus[first_gpu(model.device) :], sampler.tensor_parallel
    if len(gpus) < sampler.replicas * each:
        raise NotEnoughHardware(
            f"sampler.replicas ({sampler.replicas}) times sampler.tensor_parallel ({each}) is more "
            f"than the {len(gpus)} GPUs visible to model.device ({model.device}). Lower them, or "
            "check CUDA_VISIBLE_DEVICES."
        )
    return [gpus[number * each :][:each] for number in range(sampler.replicas)]


def fitting_here(model: ModelSettings, sampler: SamplerSettings) -> SamplerSettings:
    """With no more replicas than this machine has room for, since they may be a cluster's."""
    if sampler.replicas == 1:
        return sampler
    gpus = [] if model.device == "cpu" else visible_gpus()
    room = len(gpus[first_gpu(model.device) :]) // sampler.tensor_parallel
    return sampler.model_copy(update={"replicas": max(1, min(sampler.replicas, room))})
