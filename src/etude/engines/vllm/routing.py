"""Chooses a replica for each call, so that it finds its prompt in that replica's cache."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

_REMEMBERED = 100_000
_SLACK = 16


class Router:
    """A prompt that repeats or continues an earlier one follows it. Others go where it is quiet.

    So a group, and a rollout's later turns, stay together, while a system prompt that all tasks
    share draws nobody.
    """

    def __init__(self, replicas: int) -> None:
        self._running = [0] * replicas
        self._sent = [0] * replicas
        self._homes: OrderedDict[int, int] = OrderedDict()  # by the hash of a whole prompt

    @contextmanager
    def replica_for(self, prompt_ids: list[int]) -> Iterator[int]:
        replica = self._choose(prompt_ids) if len(self._running) > 1 else 0
        self._running[replica] += 1
        self._sent[replica] += 1
        try:
            yield replica
        finally:
            self._running[replica] -= 1

    def _choose(self, prompt_ids: list[int]) -> int:
        running, homes = self._running, self._homes
        prefixes = list(accumulate(prompt_ids, lambda *pair: hash(pair), initial=0))
        quietest = min(range(len(running)), key=lambda at: (running[at], self._sent[at]))
        replica = next((homes[key] for key in reversed(prefixes) if key in homes), quietest)
        # Where every task opens with one prompt, the other replicas must not stand idle.
        if running[replica] >= 2 * running[quietest] + _SLACK:
            replica = quietest
        homes[prefixes[-1]] = replica
        homes.move_to_end(prefixes[-1])
        if len(homes) > _REMEMBERED:
            homes.popitem(last=False)
        return replica
