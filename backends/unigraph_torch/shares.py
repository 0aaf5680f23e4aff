"""Adds up the gradient of a tensor that is used several times, in eager's order.

Autograd adds each use's share to a running sum, latest use first. Take an `x` that a graphed
function uses twice, with shares a and b, and that later code uses too, with share c. Eager gives
(c + a) + b. A replayed backward that returned a + b would give c + (a + b), which rounds
differently. Nothing tells a node whether such a sum has begun. So the replayed node has an edge for
each use, and returns the shares apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

Tensor = torch.Tensor
Edge = tuple[Any, int]
"""A node, and the position of one of its inputs."""

# Each share costs a copy and an eager addition, and all are held at once. A weight that a long loop
# uses would lose what the graph gains, so beyond these the graph adds a leaf's shares itself.
_MOST_SHARES = 64
_MOST_BYTES = 1 << 29


class Uses:
    """The edges to those leaves of a tape whose shares are kept apart, by each leaf's number."""

    def __init__(self, edges: dict[int, list[Edge]]) -> None:
        self._edges = edges
        self.further = [number for number, found in edges.items() for _ in found[1:]]
        """The leaf of each edge that a replayed node has after its first one for every leaf."""

    @classmethod
    def of(cls, nodes: Iterable[Any], leaves: Sequence[Tensor]) -> Uses:
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        edges: dict[int, list[Edge]] = {}
        for node in nodes:
            for slot, (earlier, _) in enumerate(node.next_functions):
                if hasattr(earlier, "variable"):
                    edges.setdefault(numbers[id(earlier.variable)], []).append((node, slot))
        chosen, count, nbytes = {}, 0, 0
        for number, found in sorted(edges.items(), key=lambda item: (len(item[1]), item[0])):
            more = len(found) * leaves[number].nbytes
            if 1 < len(found) <= _MOST_SHARES - count and more <= _MOST_BYTES - nbytes:
                chosen[number], count, nbytes = found, count + len(found), nbytes + more
        return cls(chosen)

    def within(self, nodes: Iterable[Any], leaves: Sequence[int]) -> Uses:
        """Return the uses in one part of the tape, which has these nodes and these leaves."""
        own = set(nodes)
        return Uses(
            {
                at: [edge for edge in self._edges[number] if edge[0] in own]
                for at, number in enumerate(leaves)
                if number in self._edges
            }
        )

    @contextmanager
    def diverted(self) -> Iterator[dict[int, list[Tensor]]]:
        """Collect each leaf's shares during a backward, in order, and keep them from its sum."""
        shares: dict[int, list[Tensor]] = {number: [] for number in self._edges}
        slots: dict[Any, dict[int, list[Tensor]]] = {}
        for number, edges in self._edges.items():
            for node, slot in edges:
                slots.setdefault(node, {})[slot] = shares[number]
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


def _divert(
    lists: dict[int, list[Tensor]], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    for slot, each in enumerate(gradients):
        if slot in lists and each is not None:
            lists[slot].append(each)
    return tuple(None if slot in lists else each for slot, each in enumerate(gradients))
