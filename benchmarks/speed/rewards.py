"""The rewards that every side uses. A peer's environment has no Etude to import."""

import re
import runpy
import zlib
from pathlib import Path
from typing import Any

_ARITHMETIC = Path(__file__).resolve().parents[2] / "src/etude/agents/arithmetic.py"
_calculate = runpy.run_path(str(_ARITHMETIC))["calculate"]


def short(reply: str, answer: Any) -> float:
    call = re.fullmatch(r"calc\((.*)\)", reply.strip())
    try:
        return float(call is not None and _calculate(call[1]) == int(answer))
    except ValueError:
        return 0.0


def long(reply: str, answer: Any) -> float:
    """A small model solves few of these, so a hash of the reply keeps any group from tying."""
    numbers = re.findall(r"-?\d+", reply.replace(",", ""))
    is_right = numbers[-1:] == [answer.rpartition("#### ")[2].replace(",", "")]
    return is_right + zlib.crc32(reply.encode()) / 2**32 / 10
