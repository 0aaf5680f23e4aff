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
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.history import add_hook, leaf_at
from unigraph_torch.shares import Edge

Tensor = torch.Tensor
aten = torch.ops.aten

_ROOM = 16  # for the shares of one tensor that stem from one node


class Turns:
    """The order in which eager runs the nodes of several sections, which alternate."""

    def __init__(self) -> None:
        self.places: dict[Any, tuple[int, int]] = {}
        """Eager runs the node with the highest first."""
        self.shared: dict[int, Tensor] = {}
        """The tensors that may get shares from several of the sections, by id."""
        self._backwards: dict[int, tuple[int, weakref.ref[Turns]]] = {}

    @classmethod
    def of(cls, parts: Sequence[Sequence[Any]]) -> Turns | None:
        """Return the turns of these parts' nodes, unless each part follows the one before."""
        turns = cls()
        for at, nodes in enumerate(parts):
            turns.places |= {e: (private.node_number(e), at) for e in nodes if leaf_at(e) is None}
        owners = [at for _, at in sorted(turns.places.values())]
        return None if owners == sorted(owners) else turns

    @contextmanager
    def noted(self) -> Iterator[Run]:
        """Surround a section's run under `create_graph=True`."""
        first, reference = self._backwards.get(private.backward_number(), (0, lambda: None))
        if (further := reference()) is None:
            first, further = private.next_node_number(), Turns()
            self._backwards = {private.backward_number(): (first, weakref.ref(further))}
            spare = torch.empty(0, device="cpu", requires_grad=True)
            for _ in range(_ROOM * len(self.places)):  # only a new node moves the counter
                aten.alias(spare)
        further.shared |= self.shared
        run = Run(first, further)
        with ExitStack() as hooks:
            for rank, node in enumerate(sorted(self.places, key=self.places.__getitem__)[::-1]):
                hooks.enter_context(add_hook(node, "register_prehook", partial(run.note, rank)))
            yield run


class Run:
    """One section's run. The numbers from `first` on have been set aside for the aliases."""

    def __init__(self, first: int, turns: Turns) -> None:
        self._first, self.turns = first, turns
        # For each node that has run: the number of the first node that it made, and its rank.
        self._starts, self._ranks = [0], [0]

    def note(self, rank: int, _: object) -> None:
        self._starts.append(private.next_node_number())
        self._ranks.append(rank)

    def aliases(
        self, nodes: Iterable[Any], exits: Sequence[Edge], leaves: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Place the nodes that the run has made. Return a detour for each shared exit of theirs."""
        for node in nodes:
            number = private.node_number(node)
            self.turns.places[node] = self._ranks[bisect_right(self._starts, number) - 1], number
        found: dict[int, Tensor] = {}
        counts: Counter[tuple[int, int]] = Counter()
        for at, ((node, _), leaf) in enumerate(zip(exits, leaves, strict=True)):
            if id(leaf) in self.turns.shared:
                rank, _ = self.turns.places[node]
                counts[rank, id(leaf)] += 1
                found[at] = aten.alias(leaf)
                number = self._first + _ROOM * rank + max(_ROOM - counts[rank, id(leaf)], 0)
                private.set_node_number(found[at].grad_fn, number)
        return found
