"""Makes each Python process of a run log its peak memory and its time in model arithmetic.

That time is the calling thread's on a processor, so waiting for Python's lock is no part of it.
"""

import atexit
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import wrapt

ARITHMETIC = {
    "etude.engines.embedded.decoders": "TreeDecoder.step",
    "etude.engines.embedded.trainer": "EmbeddedTrainer.step",
}
HOST = "etude.pipeline.executors.dvc.script"
spent: list[float] = []
began = time.perf_counter()


def timed(function: Any, _: Any, arguments: Any, options: Any) -> Any:
    before = time.thread_time()
    try:
        return function(*arguments, **options)
    finally:
        spent.append(time.thread_time() - before)


@atexit.register
def log() -> None:
    entry = {
        "name": "resident" if HOST in sys.orig_argv[:4] else Path(sys.argv[0]).stem,
        "seconds": time.perf_counter() - began,
        "arithmetic": sum(spent),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }
    with Path(os.environ["CLOCK_LOG"]).open("a") as file:
        print(json.dumps(entry), file=file)


for module, method in ARITHMETIC.items():
    wrapt.register_post_import_hook(
        lambda found, method=method: wrapt.wrap_function_wrapper(found, method, timed), module
    )
