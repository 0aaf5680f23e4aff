"""Adds up the gradient of a tensor that is used several times, in eager's order.

Autograd adds each use's share to a running sum, latest use first. Take an `x` that a graphed
function uses twice, with shares a and b, and that later code uses too, with share c. Eager gives
(c + a) + b. A replayed backward that returned a + b would give c + (a + b), which rounds
differently. Nothing tells a node whether such a sum has begun. So the replayed node has an edge for
each use, and returns the shares apart.

Results with separate histories get a node each. If their uses of a tensor alternate, no order of
those nodes is eager's. Then each share passes through an alias of its own, made in the uses' order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.history import edges_of, leaf_at

Tensor = torch.Tensor
Edge = tuple[Any, int]
"""A node, and the position of one of its inputs."""
Turn = tuple[int, int]
"""Sorts edges in the order in which autograd adds their shares."""
Shares = list[Tensor | None]
"""One for each edge to a leaf, in turn. None if no gradient came that way."""

# Each share costs a copy and an eager addition, and all are held at once. A weight that a long loop
# uses would lose what the graph gains, so beyond these the graph adds a leaf's shares itself.
_MOST_SHARES = 64
_MOST_BYTES = 1 << 29


class Uses:
    """The edges to those leaves of a tape whose shares are kept apart, by each leaf's number."""

    def __init__(
        self, edges: dict[int, list[Edge]], places: dict[int, list[int]] | None = None
    ) -> None:
        self._edges = edges
        self._places = places or {}  # of a part's edges, among those of the whole tape
        self.further = [number for number, found in edges.items() for _ in found[1:]]
        """The leaf of each edge that a replayed node has after its first one for every leaf."""

    @classmethod
    def of(cls, nodes: Iterable[Any], leaves: Sequence[Tensor]) -> Uses:
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        edges: dict[int, list[Edge]] = {}
        for node in nodes:
            for slot, (earlier, _) in enumerate(edges_of(node)):
                if (leaf := leaf_at(earlier)) is not None:
                    edges.setdefault(numbers[id(leaf)], []).append((node, slot))
        chosen, count, nbytes = {}, 0, 0
        for number, found in sorted(edges.items(), key=lambda item: (len(item[1]), item[0])):
            more = len(found) * leaves[number].nbytes
            if 1 < len(found) <= _MOST_SHARES - count and more <= _MOST_BYTES - nbytes:
                chosen[number], count, nbytes = found, count + len(found), nbytes + more
        return cls({number: sorted(found, key=_turn) for number, found in chosen.items()})

    def within(self, nodes: Iterable[Any], leaves: Sequence[int]) -> Uses:
        """Return the uses in one part of the tape, which has these nodes and these leaves."""
        own = set(nodes)
        edges, places = {}, {}
        for at, number in enumerate(leaves):
            if found := self._edges.get(number):
                places[at] = [place for place, (node, _) in enumerate(found) if node in own]
                edges[at] = [found[place] for place in places[at]]
        return Uses(edges, places)

    def own_shares(self, gradients: Sequence[Any]) -> list[Any]:
        """Cut a part's gradients, which the whole tape gave, down to this part's shares."""
        return [
            tuple(map(each.__getitem__, self._places[at])) if type(each) is tuple else each
            for at, each in enumerate(gradients)
        ]

    def turns(self, leaves: int) -> list[Turn | None]:
        """Return the turn of each edge of a replayed node. None is for a leaf's whole sum."""
        first = [self._edges[at][0] if at in self._edges else None for at in range(leaves)]
        further = [edge for found in self._edges.values() for edge in found[1:]]
        return [edge and _turn(edge) for edge in first + further]

    @contextmanager
    def diverted(self) -> Iterator[dict[int, Shares]]:
        """Collect each leaf's shares during a backward, in order, and keep them from its sum."""
        shares: dict[int, Shares] = {n: [None] * len(found) for n, found in self._edges.items()}
        slots: dict[Any, dict[int, tuple[Shares, int]]] = {}
        for number, edges in self._edges.items():
            for at, (node, slot) in enumerate(edges):
                slots.setdefault(node, {})[slot] = shares[number], at
        with ExitStack() as hooks:
            for node, lists in slots.items():
                hooks.enter_context(node.register_hook(partial(_divert, lists)))
            yield shares

    def spread(self, gradients: Sequence[Any]) -> list[Tensor | None]:
        """Return a gradient for each edge of a replayed node. A tuple holds a leaf's shares."""
        first, further = list(gradients), []
        for number, edges in self._edges.items():
            given = gradients[number]
            first[number], *others = given if type(given) is tuple else (given,)
            further += others + [None] * (len(edges) - 1 - len(others))
        return first + further


def _turn(edge: Edge) -> Turn:
    return -private.node_number(edge[0]), edge[1]


def out_of_turn(parts: Sequence[tuple[Uses, list[int]]]) -> list[tuple[int, int]]:
    """Return the edges that need an alias, earliest use first, each as a part and a position.

    `parts` has the uses and the leaves of each replayed node, in the order in which they are made.
    """
    arrivals: dict[int, list[tuple[Turn, int, int]]] = {}
    for part, (uses, leaves) in reversed(list(enumerate(parts))):
        numbers = [*leaves, *map(leaves.__getitem__, uses.further)]
        for at, turn in enumerate(uses.turns(len(leaves))):
            if turn:
                arrivals.setdefault(numbers[at], []).append((turn, part, at))
    mixed = (each for found in arrivals.values() if found != sorted(found) for each in found)
    return [(part, at) for _, part, at in sorted(mixed, reverse=True)]


def _divert(
    lists: dict[int, tuple[Shares, int]], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    for slot, each in enumerate(gradients):
        if slot in lists:
            shares, at = lists[slot]
            shares[at] = each
    return tuple(None if slot in lists else each for slot, each in enumerate(gradients))
