"""Lets the additions of a replayed node's shares act, in a higher derivative, when eager's would.

Under `create_graph=True`, each addition of a share to its sum makes a node. Eager makes that at the
*moment* at which it computes the share. After a replay it comes after the whole further section, so
the next backward runs it too early. That shows if the section uses one of its operands later, as it
does the gradient of a residual connection.

Nothing tells a node what a sum has so far. So the further section gets a *tap*, an alias that is
numbered as the moment, for each tensor that may be such an operand. See `additions.py` for the rest.
"""

from __future__ import annotations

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
            ends = [end_at(e) if e is not None and e.requires_grad else None for e in gradients]
            self._noted[node] = len(self._noted), Span(), ends

        with ExitStack() as hooks:
            for node in {node for node, _ in self._edges}:
                hooks.enter_context(add_hook(node, "register_hook", partial(note, node)))
            yield

    def make(
        self, shares: Mapping[Edge, Tensor], outputs: Sequence[Tensor], older: Older
    ) -> list[Tensor]:
        """Return the taps, numbered among the further section's nodes, and add to `older.real`."""
        run, numbers = self._run, {e: private.node_number(e) for e in nodes_before(outputs, older)}
        places: dict[Any, Place] = {
            e: (run.rank_at(n) if run else 0, n) for e, n in numbers.items()
        }
        self._find_moments({n: e.next_functions[1] for e, n in numbers.items() if is_addition(e)})
        # Of the shares of other parts, only the ranks are known.
        moments = {(e, slot): (run.ranks[e], 0, slot) for e, slot in run.exits} if run else {}
        by_kind: dict[Any, list[Edge]] = {}
        for edge in (moments := moments | self.moments):
            by_kind.setdefault(private.kind_at(end_of(edge)), []).append(edge)
        own: dict[int, list[Edge]] = {}
        firsts: dict[End, int] = {}
        for edge in sorted(shares, key=moments.__getitem__):
            own.setdefault(id(shares[edge]), []).append(edge)
            firsts.setdefault(end_of(edge), id(shares[edge]))
        waiting, taps = set(firsts.values()), list[Tensor]()
        for key, (last, end) in _last_uses(places, outputs, older).items():
            left = right = by_kind.get(kind := private.kind_at(end), [])
            if isinstance(key, int):
                operand = outputs[key]
                left, right = left if id(operand) in waiting else [], own[id(operand)]
            else:
                operand = outputs[0].new_empty((), dtype=kind[1]).expand(kind[0]).requires_grad_()
                older.real[end_at(operand)] = older.real[end]
            for side, edges in enumerate((left, right)):
                for edge in (e for e in edges if True):
                    self.positions[key, edge, side] = len(taps)
                    taps.append(aten.alias(operand))
                    places[taps[-1].grad_fn] = moments[edge]
        renumber(places)
        if run:
            run.turns.places |= places
        return taps

    def _find_moments(self, operands: Mapping[int, End]) -> None:
        """Place each edge. `operands` has the second of each addition in the section, by number."""
        for node, slot in (each for each in self._edges if each[0] in self._noted):
            turn, span, ends = self._noted[node]
            # Autograd adds a node's gradients by position, also those that stay in the section.
            ahead = sum(e in operands and operands[e] in ends[:slot] for e in span.numbers)
            rank = self._run.ranks[node] if self._run else 0
            self.moments[node, slot] = rank, span.numbers.start + ahead - 0.5, turn, slot


def _last_uses(
    places: Mapping[Any, Place], outputs: Sequence[Tensor], older: Older
) -> dict[End | int, tuple[Place, End]]:
    """Return where these nodes last use each of the caller's tensors, and each output."""
    positions = {end_at(each): at for at, each in enumerate(outputs)}
    found: dict[End | int, tuple[Place, End]] = {at: ((), end) for end, at in positions.items()}
    for node in sorted(places, key=places.__getitem__):
        for end in node.next_functions:
            if end in older.real:
                found[end_at(older.real[end])] = places[node], end
            elif end in positions:
                found[positions[end]] = places[node], end
    return found
