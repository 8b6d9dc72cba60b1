"""Hands this process's devices over to the next engine."""

import gc
import sys

from etude.engines.runtime import return_freed_memory


def free_devices() -> None:
    """Models hold reference cycles, and torch keeps freed GPU memory from other processes."""
    gc.collect()
    return_freed_memory()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
