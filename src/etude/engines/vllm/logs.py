"""Explains a server's failure from its log."""

import re
from pathlib import Path

from etude.config.secrets import Redactor
from etude.schema.errors import OUT_OF_MEMORY

_LINES_SHOWN = 25
_LONGEST_LINE = 400
# What vLLM puts before a message: the process, and then the level, the time and the place.
_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) )*([A-Z]+ [\d-]+ [\d:]+ \[[^]]*\] )?")
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")

_SMALLER = "lower model.max_model_len, or raise sampler.tensor_parallel."
_HINTS = {
    r"is less than desired [GC]PU memory utilization": (
        "Another process holds some of the memory. Lower sampler.gpu_memory_utilization, or end it."
    ),
    r"No available memory for the cache|available KV cache memory": (
        "The weights leave too little memory for the cache. Raise sampler.gpu_memory_utilization, "
        + _SMALLER
    ),
    OUT_OF_MEMORY.pattern: (
        "It ran out of memory. Lower sampler.gpu_memory_utilization, give a low --max-num-seqs in "
        "sampler.args, " + _SMALLER
    ),
    r"Failed to infer device type": "This vLLM found no GPU. Check model.device and the driver.",
    r"Unknown quantization method": (
        "This vLLM lacks the method in model.quantization. Install its plugin, or sample the "
        "weights as they are with `sampler.args: [--quantization, None]`."
    ),
    r"unrecognized arguments": "Check sampler.args, and the version of vLLM.",
}


def read_log(path: Path) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", path.read_text(encoding="utf-8", errors="replace"))


def explain(path: Path, key: str) -> str:
    """The log's end, and what to change if the cause is a known one."""
    text = Redactor().also(key)(read_log(path))
    lines = [line for raw in text.splitlines() if (line := _PREFIX.sub("", raw).rstrip())]
    # A worker's error is the cause, and the server's own long traceback comes after it.
    earlier = [line for line in lines[:-_LINES_SHOWN] if _EXCEPTION.match(line)]
    causes = list(dict.fromkeys(earlier))[:3]
    shown = [*causes, *["..."] * bool(causes), *lines[-_LINES_SHOWN:]]
    fixes = [hint for pattern, hint in _HINTS.items() if re.search(pattern, text)]
    heading = f"From its log, {path}:" if lines else "Its log is empty."
    return "\n".join([heading, *(f"  {line[:_LONGEST_LINE]}" for line in shown), *fixes[:1]])
