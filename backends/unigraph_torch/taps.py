"""Lets the additions of a replayed node's shares act, in a higher derivative, when eager's would.

Under `create_graph=True`, each addition of a share to its sum makes a node. Eager makes that at the
*moment* at which it computes the share. After a replay it comes after the whole further section, so
the next backward runs it too early. That shows if the section uses one of its operands later, as it
does the gradient of a residual connection.

Nothing tells a node what a sum has so far. So the further section gets a *tap*, an alias that is
numbered as the moment, for each tensor that may be an operand then. `additions.py` feeds the taps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.additions import Span, TapKey, is_addition, renumber
from unigraph_torch.further import End, Older, end_at, nodes_before
from unigraph_torch.history import add_hook
from unigraph_torch.inner import Gradients
from unigraph_torch.shares import Edge, end_of
from unigraph_torch.tensors import is_strided
from unigraph_torch.turns import Place, Run

Tensor = torch.Tensor
aten = torch.ops.aten


class Taps:
    """The taps for one run of a section, at the moments of these edges."""

    def __init__(self, edges: Collection[Edge], run: Run | None) -> None:
        self._edges, self._run = edges, run
        self._noted: dict[Any, tuple[int, Span, list[End | None]]] = {}
        self.moments: dict[Edge, Place] = {}
        self.positions: dict[TapKey, int] = {}

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Surround the run."""

        def note(node: Any, gradients: Gradients, _: object) -> None:
            plain = map(private.unbatched, gradients)
            ends = [end_at(e) if e is not None and e.requires_grad else None for e in plain]
            self._noted[node] = len(self._noted), Span(), ends

        with ExitStack() as hooks:
            for node in {node for node, _ in self._edges}:
                hooks.enter_context(add_hook(node, "register_hook", partial(note, node)))
            yield

    def make(
        self, shares: Mapping[Edge, Tensor], outputs: Sequence[Tensor], older: Older
    ) -> list[Tensor]:
        """Return the taps, numbered among the further section's nodes, and add to `older.real`."""
        run, taps = self._run, list[Tensor]()
        numbers = {node: private.node_number(node) for node in nodes_before(outputs, older)}
        self._find_moments({n: e.next_functions[1] for e, n in numbers.items() if is_addition(e)})
        places: dict[Any, Place]
        places = {node: (run.rank_at(at) if run else 0, at) for node, at in numbers.items()}
        # Of the moments of other parts, only the ranks are known.
        moments: dict[Edge, Place]
        moments = {(e, slot): (run.ranks[e], 0, slot) for e, slot in run.exits} if run else {}
        moments |= self.moments
        for key, operand, *sides in self._operands(moments, shares, outputs, numbers, older):
            for side, edges in enumerate(sides):
                for edge in edges:
                    self.positions[key, edge, side] = len(taps)
                    taps.append(aten.alias(operand))
                    places[taps[-1].grad_fn] = moments[edge]
        renumber(places)
        if run:
            run.turns.places |= places
        return taps

    def _operands(
        self,
        moments: Mapping[Edge, Place],
        shares: Mapping[Edge, Tensor],
        outputs: Sequence[Tensor],
        nodes: Collection[Any],
        older: Older,
    ) -> Iterator[tuple[End | int, Tensor, Sequence[Edge], Sequence[Edge]]]:
        """Yield a key and a tensor, and the moments at which it may be a sum so far, or a share."""
        by_kind, by_sum, by_share = (defaultdict[Any, list[Edge]](list) for _ in range(3))
        outer = {end: end_at(each) for end, each in older.real.items() if each.requires_grad}
        for edge in sorted(moments, key=moments.__getitem__):
            end = end_of(edge)
            by_kind[private.kind_at(end), edge in self.moments].append(edge)
            by_sum[outer.get(end, end)].append(edge)
            by_share[id(shares.get(edge))].append(edge)
        used = dict.fromkeys(end for node in nodes for end in node.next_functions)
        begun, totals = defaultdict[int, list[Edge]](list), set()
        for edges in by_sum.values():
            if given := [id(shares[each]) for each in edges if each in shares]:
                begun[given[0]] += edges
                if len(given) == 1 and end_of(edges[0]) in older.real:
                    totals.add(given[0])
        for at, output in enumerate(outputs):
            own = by_share[id(output)]
            # The caller may ask for the gradient of a sum's only share, so that has to arrive.
            if (len(own) == 1 or id(output) not in totals) and is_strided(output):
                others = (
                    by_kind[private.kind_at(end_at(output)), False] if id(output) in begun else []
                )
                yield at, output, [*dict.fromkeys(begun[id(output)] + others)], own
        for key, end in {
            outer[end]: end for end in used if end in outer and is_strided(older.real[end])
        }.items():
            shape, dtype = kind = private.kind_at(end)
            kinds = dict.fromkeys([kind, (shape[1:], dtype)])  # it may hold a batch of gradients
            edges = [e for each in kinds for e in by_kind[each, True] + by_kind[each, False]]
            if isinstance(older.real[end], torch.nn.Parameter):  # of which there are many alike
                edges = by_sum[key]
            stand_in = torch.empty((), dtype=dtype, device=older.real[end].device).expand(shape)
            stand_in.requires_grad_()
            older.real[end_at(stand_in)] = older.real[end]
            yield key, stand_in, edges, edges

    def _find_moments(self, operands: Mapping[int, End]) -> None:
        """Place each edge. `operands` has the second of each addition in the section, by number."""
        for node, slot in (each for each in self._edges if each[0] in self._noted):
            turn, span, ends = self._noted[node]
            # Autograd adds a node's gradients by position, also those that stay in the section.
            ahead = sum(e in operands and operands[e] in ends[:slot] for e in span.numbers)
            rank = self._run.ranks[node] if self._run else 0
            self.moments[node, slot] = rank, span.numbers.start + ahead - 0.5, turn, slot
