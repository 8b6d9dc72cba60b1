"""Seeded one-step word problems. No wording is shared between splits."""

import random
from collections.abc import Iterator
from itertools import cycle

from etude.agents.wordings import WORDINGS
from etude.schema.records import Json, Split

_NAMES = (
    "Ada",
    "Bo",
    "Cleo",
    "Dara",
    "Emil",
    "Farah",
    "Gil",
    "Hugo",
    "Ines",
    "Jin",
    "Kofi",
    "Lena",
)
_THINGS = ("acorns", "badges", "buttons", "candles", "crayons", "lemons", "magnets", "tickets")
# Each operation's wordings are dealt out in this order.
_DEAL: tuple[Split, ...] = ("train", "test", "train", "val", "train", "train")


def wordings_of(split: Split, operation: str) -> list[str]:
    dealt = zip(WORDINGS[operation], cycle(_DEAL))
    return [wording for wording, owner in dealt if owner == split]


def generate(split: Split, seed: int) -> Iterator[Json]:
    """An endless stream in which the operations, and then their wordings, take turns."""
    rng = random.Random(seed)
    wordings = {operation: cycle(wordings_of(split, operation)) for operation in WORDINGS}
    for operation in cycle(WORDINGS):
        small = rng.randint(12, 99)
        large = small * rng.randint(11, 60) if operation == "/" else rng.randint(101, 999)
        answers = {"+": large + small, "-": large - small, "*": large * small, "/": large // small}
        name, other = rng.sample(_NAMES, 2)
        question = next(wordings[operation]).format(
            a=large, b=small, name=name, other=other, things=rng.choice(_THINGS)
        )
        yield {"question": question, "answer": answers[operation], "operation": operation}
