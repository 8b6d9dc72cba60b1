"""Deals a step's samples among the ranks."""

import math
from collections.abc import Sequence


def deal(lengths: Sequence[int], ranks: int, multiple: int = 1) -> list[list[int | None]]:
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
