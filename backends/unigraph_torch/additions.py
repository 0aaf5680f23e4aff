"""Finds the nodes that add a replayed node's shares to their sums, under `create_graph=True`.

They lie behind each sum's total, and their numbers tell them from other code's. Once the backward
has ended, they are put in eager's order. From then on each keeps a gradient from its operand if it
can hand that to a tap instead (`taps.py`). One that is not found still sends the right gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from unigraph_torch import handover, private
from unigraph_torch.further import End, end_at
from unigraph_torch.inner import Gradients
from unigraph_torch.shares import Edge
from unigraph_torch.turns import Place

Tensor = torch.Tensor
TapKey = tuple[End | int, Edge, int]
"""An operand, as a caller's tensor or an output's position, a moment, and the operand's side."""

_Tap = tuple[weakref.ref[Any], int, int | None]
"""A further section's node, the position of a tap, and that of any output behind the tap."""

_LEAVES = 2**63  # the nodes of leaves have higher numbers
_running: weakref.WeakValueDictionary[Any, Additions] = weakref.WeakValueDictionary()


class Span:
    """The numbers of the nodes that autograd makes to add the running node's gradients to sums.

    If another node is given, they are those for its next run.
    """

    def __init__(self, node: Any = None) -> None:
        self.numbers = range(0)
        self._handle = node and node.register_hook(self._open)
        if not node:
            self._open()

    def _open(self, *_: object) -> None:
        if self._handle:
            self._handle.remove()
        private.after_running_node(partial(self._close, private.next_node_number()))

    def _close(self, first: int) -> None:
        self.numbers = range(first, private.next_node_number())


class Additions:
    """One backward's additions of the shares of a section, or of sections that take turns."""

    def __init__(self, owner: object) -> None:
        self._owner = owner  # so that its id is not used again
        self.found: dict[Any, Edge] = {}
        """Each addition, and the edge whose share it adds."""
        self.moments: dict[Edge, Place] = {}
        self.taps: list[tuple[Any, Mapping[Edge, Place], Mapping[TapKey, int]]] = []
        """Each further section's node, its own moments, and the positions of its taps."""
        self.outputs: dict[End, tuple[Any, int]] = {}
        """The node and the position of each of their outputs, by its end, which may be a gate."""
        # For each sum: the node of its total, once that has arrived, and its shares in each span.
        self._sums: dict[End, tuple[list[Any], dict[Span, list[tuple[Edge, End | None]]]]] = {}
        self._later: dict[Edge, int] = {}  # the numbers for the adopted additions
        private.after_backward(self._finish)

    @classmethod
    def of(cls, owner: object) -> Additions:
        """Return those of a replayed node or of a `Turns`, in the running backward."""
        key = private.backward_number(), id(owner)
        return _running.get(key) or _running.setdefault(key, cls(owner))

    def expect(self, end: End, span: Span, edge: Edge, share: Tensor | None = None) -> None:
        """Note the next share of the sum at `end`. It may be left out if the span has no other."""
        if edge not in self.moments:  # no gradient has come that way
            return
        if end not in self._sums:
            totals: list[Any] = []
            self._sums[end] = totals, {}
            private.hook_once(
                end, lambda total: totals.append(getattr(private.unbatched(total), "grad_fn", None))
            )
        share = private.unbatched(share)
        operand = share if share is None else end_at(share) if share.requires_grad else (None, 0)
        self._sums[end][1].setdefault(span, []).append((edge, operand))

    def adopt(self, end: End, span: Span, edge: Edge) -> None:
        """Expect an addition that was made ahead of the section, and give it a number after it."""
        self.expect(end, span, edge)
        spare = torch.empty(0, device="cpu", requires_grad=True)
        self._later[edge] = private.node_number(spare.view(0).grad_fn)

    def _finish(self) -> None:
        for totals, spans in self._sums.values():
            shares = {number: each for span, each in spans.items() for number in span.numbers}
            for node in _behind(totals[0], min(shares)) if totals and shares else ():
                each = shares.get(private.node_number(node))
                if each and is_addition(node) and each[-1][1] in (None, node.next_functions[1]):
                    self.found[node], _ = each.pop()
        for node, edge in self.found.items():
            if edge in self._later:
                private.set_node_number(node, self._later[edge])
        renumber({node: self.moments[edge] for node, edge in self.found.items()})
        for node, edge in self.found.items():
            ends = node.next_functions
            taps = [list(self._taps_at(end, edge, side)) for side, end in enumerate(ends)]
            if any(taps):
                node.register_hook(partial(_withhold, taps, ends))

    def _taps_at(self, end: End, edge: Edge, side: int) -> Iterator[_Tap]:
        owner, output = self.outputs.get(end, (None, -1))
        for node, _, positions in sorted(self.taps, key=lambda each: edge not in each[1]):
            if (key := (output if owner is node else end, edge, side)) in positions:
                yield weakref.ref(node), positions[key], output if owner is node else None


def is_addition(node: Any) -> bool:
    return bool(node.name() == "AddBackward0")


def renumber(places: Mapping[Any, Place]) -> None:
    """Exchange the nodes' numbers, so that they rise as their places do."""
    numbers = sorted(map(private.node_number, places))
    for node, number in zip(sorted(places, key=places.__getitem__), numbers, strict=True):
        private.set_node_number(node, number)


def _behind(node: Any, lowest: int) -> Iterator[Any]:
    """Yield the nodes of a sum, from its last addition or hook back to the number `lowest`."""
    nodes = [node]
    while nodes := [e for e in nodes if e and lowest <= private.node_number(e) < _LEAVES]:
        yield nodes[0]
        nodes = [each for each, _ in nodes[0].next_functions]


def _withhold(
    taps: Sequence[Sequence[_Tap]], ends: Sequence[End], gradients: Gradients, _: object
) -> Any:
    """Hand each gradient of an addition to the first of its taps whose section is yet to run.

    If this backward is differentiated too, the gradient of an operand that has no tap may be added
    to a sum. The section that takes the other one adopts that addition, which is made *beside* it.
    """
    kept, taker = list(gradients), None
    for side, own in enumerate(taps):
        for node, at, output in ((each[0](), *each[1:]) for each in own):
            tap = node and node.section and end_at(node.section.taps[at])
            if node and tap and handover.offer(node, tap, kept[side]):
                kept[side], taker = None, (node, tap)
                if node.gates and output is not None:
                    node.gates.pass_by(output)
    if taker and torch.is_grad_enabled():
        beside = taker[0].beside.setdefault(private.backward_number(), [])
        beside += [(e, Span(), taker[1]) for e, g in zip(ends, kept, strict=True) if g is not None]
    return tuple(kept)
