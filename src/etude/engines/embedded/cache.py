"""Which prefixes stay in the sampler's memory."""

from collections.abc import Sequence

import numpy as np

from etude.engines.embedded.tree import Branch, RayRankGroup, TokenTree


class PrefixCache:
    """A tree of at most `capacity` nodes. Those that no request holds leave, oldest first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._tree = TokenTree()
        self._holders = np.zeros(capacity, dtype=np.int64)
        self._depth = np.zeros(capacity, dtype=np.int64)
        self._released_at = np.zeros(capacity, dtype=np.int64)  # 0 marks an unused number
        self._clock = 0
        self._held = 0

    def __len__(self) -> int:
        return len(self._tree)

    def room_after(self, tokens: Sequence[int]) -> int:
        """How many more nodes could be held once `tokens` are."""
        shared = np.count_nonzero(self._holders[self._tree.match(tokens)])
        return self.capacity - self._held - (len(tokens) - int(shared))

    def hold(self, tokens: Sequence[int], path: RayRankGroup | None = None) -> Branch:
        """Adds `tokens` below a held `path`, and keeps them until they are released."""
        cached = self._tree.match(tokens) if path is None else self._tree.match(tokens, path[-1])
        self._change_holders(cached, 1)
        self._evict(len(self._tree) + len(tokens) - len(cached) - self.capacity)
        branch = self._tree.extend(tokens, path)
        new = branch.path[branch.start :]
        self._depth[new] = np.arange(branch.start, len(branch.path))
        self._change_holders(new, 1)
        return branch

    def release(self, path: RayRankGroup) -> None:
        self._clock += 1
        self._released_at[path] = self._clock
        self._change_holders(path, -1)

    def _change_holders(self, nodes: RayRankGroup | list[int], change: int) -> None:
        before = self._holders[nodes]
        self._holders[nodes] = before + change
        self._held += int(np.count_nonzero(before + change) - np.count_nonzero(before))

    def _evict(self, needed: int) -> None:
        if needed <= 0:
            return
        idle = np.flatnonzero((self._holders == 0) & (self._released_at > 0))
        # A parent is never older than its child, so this order takes children first.
        order = idle[np.lexsort((-self._depth[idle], self._released_at[idle]))]
        # More than is needed, so that the sort is rare.
        leaving = order[: max(needed, self.capacity // 16)]
        self._tree.remove(leaving.tolist())
        self._released_at[leaving] = 0
