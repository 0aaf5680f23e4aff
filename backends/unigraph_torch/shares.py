"""Adds up the gradient of a tensor that is used several times, in eager's order.

Autograd adds each use's share to a running sum, latest use first. Take an `x` that a graphed
function uses twice, with shares a and b, and that later code uses too, with share c. Eager gives
(c + a) + b. A replayed backward that returned a + b would give c + (a + b), which rounds
differently. Nothing tells a node whether such a sum has begun. So the replayed node has an edge for
each use, and returns the shares apart.

Results with separate histories get a node each. If their uses of a tensor alternate, no order of
those nodes is eager's. Then each share passes through an alias of its own, made in the uses' order.

Under autocast, the uses of a weight add up at its cast, which the whole block shares. If other code
may use that, the replayed node's edges lead to the cast in autocast's cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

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
Casts = Mapping[Any, torch.dtype]
"""The nodes of the casts that autocast has cached, and the type that each casts to."""

# Each share costs a copy and an eager addition. A weight that a long loop uses would lose what the
# graph gains, so beyond this count the graph adds a leaf's shares itself, if nothing else does.
_MOST_SHARES = 64
# All shares are held at once. Eager holds two of each sum, and this is the room for further ones.
_MOST_BYTES = 1 << 29


class Detour(NamedTuple):
    """A node between a replayed node and an input. It is an alias, or else autocast's cast."""

    part: int
    edge: int
    dtype: torch.dtype | None


class Uses:
    """The edges to those leaves of a tape whose shares are kept apart, by each leaf's number.

    `only` has the one edge to each other leaf.
    """

    def __init__(
        self,
        edges: dict[int, list[Edge]],
        places: dict[int, list[int]] | None = None,
        casts: Casts | None = None,
        only: Mapping[int, Edge] | None = None,
    ) -> None:
        self._edges, self._casts, self._only = edges, casts or {}, only or {}
        self._places = places or {}  # of a part's edges, among those of the whole tape
        self.further = [number for number, found in edges.items() for _ in found[1:]]
        """The leaf of each edge that a replayed node has after its first one for every leaf."""

    @classmethod
    def of(cls, nodes: Iterable[Any], leaves: Sequence[Tensor], casts: Casts | None = None) -> Uses:
        """Find the uses of each leaf that has several, or that has one of these `casts`."""
        casts = casts or {}
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        ends = {node: node.next_functions[0][0] for node in casts}
        edges: dict[int, list[Edge]] = {}
        for node in nodes:
            for slot, (earlier, _) in enumerate(() if node in casts else edges_of(node)):
                if (leaf := leaf_at(ends.get(earlier, earlier))) is not None:
                    edges.setdefault(numbers[id(leaf)], []).append((node, slot))
        chosen = {
            number: sorted(found, key=turn_of)
            for number, found in sorted(edges.items(), key=lambda item: (len(item[1]), item[0]))
            if len(found) > 1 or end_of(found[0])[0] in casts
        }
        only = {number: found[0] for number, found in edges.items() if number not in chosen}
        return cls(chosen, None, casts, only)

    def long(self, leaves: Sequence[Tensor]) -> list[int]:
        """Return the leaves whose shares are too many or too large to keep apart without need."""
        long, count, nbytes = [], 0, 0
        for number, found in self._edges.items():
            more = len(found) * leaves[number].nbytes
            if len(found) <= _MOST_SHARES - count and more <= _MOST_BYTES - nbytes:
                count, nbytes = count + len(found), nbytes + more
            else:
                long.append(number)
        return long

    def __getitem__(self, leaf: int) -> Sequence[Edge]:
        return self._edges.get(leaf) or [self._only[leaf]]

    def exits(self, leaves: int) -> list[Edge]:
        """Return the edge that each of a replayed node's stands for."""
        further = (edge for found in self._edges.values() for edge in found[1:])
        return [*(self[number][0] for number in range(leaves)), *further]

    def fits(self, leaves: Sequence[Tensor]) -> bool:
        """Return whether there is room to hold all these shares at once."""
        sizes = (max(len(found) - 2, 0) * leaves[n].nbytes for n, found in self._edges.items())
        return sum(sizes) <= _MOST_BYTES

    def within(self, nodes: Iterable[Any], leaves: Sequence[int]) -> Uses:
        """Return the uses in one part of the tape, which has these nodes and these leaves."""
        own = set(nodes)
        edges, places = {}, {}
        for at, number in enumerate(leaves):
            if found := self._edges.get(number):
                places[at] = [place for place, (node, _) in enumerate(found) if node in own]
                edges[at] = [found[place] for place in places[at]]
        only = {at: self._only[number] for at, number in enumerate(leaves) if number in self._only}
        return Uses(edges, places, self._casts, only)

    def own_shares(self, gradients: Sequence[Any]) -> list[Any]:
        """Cut a part's gradients, which the whole tape gave, down to this part's shares."""
        return [
            tuple(map(each.__getitem__, self._places[at])) if type(each) is tuple else each
            for at, each in enumerate(gradients)
        ]

    def sums(self, leaves: int) -> dict[tuple[int, Any], list[tuple[int, Turn]]]:
        """Return the edges of a replayed node that carry shares, each with its turn.

        They are filed by where they are added up: a leaf's number, and its cast's node or None.
        """
        sums: dict[tuple[int, Any], list[tuple[int, Turn]]] = {}
        further = itertools.count(leaves)
        for number, found in self._edges.items():
            for edge, at in zip(found, itertools.chain([number], further), strict=False):
                cast = end_of(edge)[0] if end_of(edge)[0] in self._casts else None
                sums.setdefault((number, cast), []).append((at, turn_of(edge)))
        return sums

    def arrivals(self, leaves: int) -> list[tuple[Turn, int, int, torch.dtype | None]]:
        """Return, in turn, what reaches the leaves: a turn, edge and leaf, and any cast's type."""
        found: list[tuple[Turn, int, int, torch.dtype | None]] = [
            (turn_of((cast, 0)) if cast else turn, at, number, self._casts.get(cast))
            for (number, cast), edges in self.sums(leaves).items()
            for at, turn in edges
        ]
        return sorted(found + [(turn_of(edge), n, n, None) for n, edge in self._only.items()])

    @contextmanager
    def diverted(
        self, joined: Collection[int] = (), streams: set[Any] | None = None
    ) -> Iterator[dict[int, Shares]]:
        """Collect each leaf's shares during a backward, in order, and keep them from its sum.

        Leave out the `joined` leaves. Add the CUDA streams that compute shares to any `streams`.
        """
        apart = {number: found for number, found in self._edges.items() if number not in joined}
        shares: dict[int, Shares] = {n: [None] * len(found) for n, found in apart.items()}
        slots: dict[Any, dict[int, tuple[Shares, int]]] = {}
        for number, edges in apart.items():
            for at, (node, slot) in enumerate(edges):
                slots.setdefault(node, {})[slot] = shares[number], at
        with ExitStack() as hooks:
            for node, lists in slots.items():
                hooks.enter_context(node.register_hook(partial(_divert, lists, streams)))
            yield shares

    def spread(self, gradients: Sequence[Any]) -> list[Tensor | None]:
        """Return a gradient for each edge of a replayed node. A tuple holds a leaf's shares."""
        first, further = list(gradients), []
        for number, edges in self._edges.items():
            given = gradients[number]
            first[number], *others = given if type(given) is tuple else (given,)
            further += others + [None] * (len(edges) - 1 - len(others))
        return first + further


def turn_of(edge: Edge) -> Turn:
    return -private.node_number(edge[0]), edge[1]


def end_of(edge: Edge) -> tuple[Any, int]:
    """Return the node that an edge leads to, and which of its results it is the gradient of."""
    end: tuple[Any, int] = edge[0].next_functions[edge[1]]
    return end


def detours(parts: Sequence[tuple[Uses, list[int]]], ends_all: bool = False) -> list[Detour]:
    """Return the nodes that put shares in eager's order, in the order in which to make them.

    `parts` has the uses and the leaves of each replayed node, in the order in which they are made.
    With `ends_all`, each leaf's last share gets one, so that its hooks are in eager's order too.
    """
    arrivals: dict[int, list[tuple[Turn, Detour]]] = {}
    for part, (uses, leaves) in reversed(list(enumerate(parts))):
        for turn, at, number, dtype in uses.arrivals(len(leaves)):
            arrivals.setdefault(leaves[number], []).append((turn, Detour(part, at, dtype)))
    needed = (
        found
        if any(each.dtype for _, each in found) or found != sorted(found)
        else found[-1:] * ends_all
        for found in arrivals.values()
    )
    return [each for _, each in sorted(itertools.chain.from_iterable(needed), reverse=True)]


def _divert(
    lists: dict[int, tuple[Shares, int]],
    streams: set[Any] | None,
    gradients: Sequence[Tensor | None],
    _: object,
) -> tuple[Tensor | None, ...]:
    for slot, each in enumerate(gradients):
        if slot in lists:
            shares, at = lists[slot]
            shares[at] = each
            if streams is not None and each is not None and each.is_cuda:
                streams.add(torch.cuda.current_stream(each.device))
    return tuple(None if slot in lists else each for slot, each in enumerate(gradients))
