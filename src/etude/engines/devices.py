"""Hands this process's devices over to the next engine."""

import gc
import os
import subprocess
import sys
from itertools import takewhile

from etude.engines.runtime import return_freed_memory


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


def free_devices() -> None:
    """Models hold reference cycles, and torch keeps freed GPU memory from other processes."""
    gc.collect()
    return_freed_memory()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
