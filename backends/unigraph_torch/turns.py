"""Puts the shares of a higher derivative in eager's order, where a tape's parts alternate.

Eager runs the nodes of two towers in turn, and so the nodes that those make under
`create_graph=True` alternate too. After a replay each part makes one further section, which sends
all its shares at once. So each share that leaves a part passes through an alias, which is numbered
by the node that it stems from.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.history import add_hook, leaf_at
from unigraph_torch.shares import Edge

Tensor = torch.Tensor
aten = torch.ops.aten
Place = tuple[float, ...]
"""Sorts nodes in the order in which eager makes them."""

_ROOM = 16  # for the shares of one tensor that stem from one node


class Turns:
    """The order in which eager runs the nodes of several sections, which alternate."""

    def __init__(self) -> None:
        self.places: dict[Any, Place] = {}
        """Eager runs the node with the highest first."""
        self.shared: dict[int, Tensor] = {}
        """The tensors that may get shares from several of the sections, by id."""
        self.alternate = True
        self._backwards: dict[int, tuple[int, weakref.ref[Turns]]] = {}

    @classmethod
    def of(cls, parts: Sequence[Sequence[Any]]) -> Turns:
        """Return the turns of these parts' nodes, though each part may follow the one before."""
        turns = cls()
        for at, nodes in enumerate(parts):
            turns.places |= {e: (private.node_number(e), at) for e in nodes if leaf_at(e) is None}
        owners = [at for _, at in sorted(turns.places.values())]
        turns.alternate = owners != sorted(owners)
        return turns

    @contextmanager
    def noted(self) -> Iterator[Run]:
        """Surround a section's run under `create_graph=True`."""
        first, reference = self._backwards.get(private.backward_number(), (0, lambda: None))
        if (further := reference()) is None:
            first, further = private.next_node_number(), Turns()
            self._backwards = {private.backward_number(): (first, weakref.ref(further))}
            spare = torch.empty(0, device="cpu", requires_grad=True)
            for _ in range((_ROOM + 1) * len(self.places)):  # only a new node moves the counter
                aten.alias(spare)
        further.shared |= self.shared
        nodes = sorted(self.places, key=self.places.__getitem__, reverse=True)
        run = Run(first, further, {node: rank for rank, node in enumerate(nodes)})
        with ExitStack() as hooks:
            for node, rank in run.ranks.items():
                hooks.enter_context(add_hook(node, "register_prehook", partial(run.note, rank)))
            yield run


class Run:
    """One section's run. The numbers from `first` on have been set aside for its outer nodes."""

    def __init__(self, first: int, turns: Turns, ranks: Mapping[Any, int]) -> None:
        self._first, self.turns, self.ranks = first, turns, ranks
        ends = {(e, at): end for e in ranks for at, (end, _) in enumerate(e.next_functions)}
        self.exits = [edge for edge, end in ends.items() if end and end not in ranks]
        """The edges that leave any of the sections."""
        # For each node that has run: the number of the first node that it made, and its rank.
        self._starts, self._ranks = [0], [0]

    def note(self, rank: int, _: object) -> None:
        self._starts.append(private.next_node_number())
        self._ranks.append(rank)

    def rank_at(self, number: int) -> int:
        """Return the rank of the node that has made the node with this number."""
        return self._ranks[bisect_right(self._starts, number) - 1]

    def renumber(self, further: Any) -> None:
        """Have a further section's node run after the additions of all sections' shares."""
        private.set_node_number(further, self._first + _ROOM * len(self.ranks) + self._ranks[-1])

    def aliases(self, exits: Sequence[Edge], leaves: Sequence[Tensor]) -> dict[int, Tensor]:
        """Return a detour for each shared exit of the further section."""
        found: dict[int, Tensor] = {}
        counts: Counter[tuple[int, int]] = Counter()
        for at, ((node, _), leaf) in enumerate(zip(exits, leaves, strict=True)):
            if id(leaf) in self.turns.shared:
                rank = int(self.turns.places[node][0])
                counts[rank, id(leaf)] += 1
                found[at] = aten.alias(leaf)
                number = self._first + _ROOM * rank + max(_ROOM - counts[rank, id(leaf)], 0)
                private.set_node_number(found[at].grad_fn, number)
        return found
