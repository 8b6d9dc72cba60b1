"""Token sequences as a tree, in which each distinct prefix is one node."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RayRankGroup = NDArray[np.int64]
ROOT = -1


@dataclass(frozen=True)
class Branch:
    """A sequence's nodes from the root, of which the last `len(tokens)` are yet to be computed."""

    path: RayRankGroup
    tokens: Sequence[int]

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)


class TokenTree:
    """Nodes are numbered from 0, and the numbers of removed ones are used again."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._edges)

    def match(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """The nodes of the longest run of `tokens` that the tree has below `parent`."""
        nodes = []
        for token in tokens:
            child = self._children.get((parent, token))
            if child is None:
                break
            nodes.append(parent := child)
        return nodes

    def extend(self, tokens: Sequence[int], path: RayRankGroup | None = None) -> Branch:
        """Adds `tokens` below the end of `path`, or below the root."""
        top = ROOT if path is None else int(path[-1])
        nodes = self.match(tokens, top)
        new_tokens = tokens[len(nodes) :]
        for token in new_tokens:
            node = self._free.pop() if self._free else len(self._edges)
            edge = (nodes[-1] if nodes else top, token)
            self._children[edge], self._edges[node] = node, edge
            nodes.append(node)
        below = np.array(nodes, dtype=np.int64)
        return Branch(below if path is None else np.concatenate([path, below]), new_tokens)

    def remove(self, nodes: Iterable[int]) -> None:
        """The caller must remove a node's descendants with it."""
        for node in nodes:
            del self._children[self._edges.pop(node)]
            self._free.append(node)


def shared_trunk(paths: Sequence[RayRankGroup]) -> RayRankGroup:
    trunk = paths[0][: min(map(len, paths))]
    for path in paths[1:]:
        if len(differences := np.flatnonzero(path[: len(trunk)] != trunk)):
            trunk = trunk[: differences[0]]
    return trunk


def pack(sequences: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
    """Groups the sequences' indices into trees of at most `budget` nodes.

    Sorting puts relatives side by side. A sequence longer than the budget starts a tree that
    takes only its own prefixes and copies.
    """
    packs: list[list[int]] = []
    previous: Sequence[int] = []
    size = 0
    for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
        sequence = sequences[index]
        added = len(sequence) - _shared_length(previous, sequence)
        if not packs or (added and size + added > budget):
            packs.append([])
            size, added = 0, len(sequence)
        packs[-1].append(index)
        size, previous = size + added, sequence
    return packs


def pack_whole(units: Sequence[Sequence[Sequence[int]]], budget: int) -> list[list[int]]:
    """The same for units of several sequences, which are never parted."""
    packs: list[list[int]] = []
    tree = TokenTree()
    for index in sorted(range(len(units)), key=lambda index: min(map(list, units[index]))):
        for sequence in units[index]:
            tree.extend(sequence)
        if not packs or len(tree) > budget:
            packs.append([])
            tree = TokenTree()
            for sequence in units[index]:
                tree.extend(sequence)
        packs[-1].append(index)
    return packs


def _shared_length(left: Sequence[int], right: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))
