"""Gives eager's place, in a higher derivative, to the additions of a replayed node's shares.

Under `create_graph=True`, autograd makes a node for each addition of a share to its sum. Eager makes
it at the *moment* at which the share is computed. After a replay it comes after the whole further
section, and so the next backward runs it too early. That shows if the section uses an operand of
the addition later, as it does the gradient of a residual connection.

Nothing tells a node what a sum has so far. So the further section gets a *tap*, a node that computes
nothing, for each moment and each tensor that might be such an operand. Once the backward has ended,
the additions are found behind the sums. Each then hands its gradients to its taps, if it has any.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph_torch import handover, private
from unigraph_torch.further import End, Older, end_at, nodes_before
from unigraph_torch.history import add_hook
from unigraph_torch.inner import Gradients
from unigraph_torch.shares import Edge
from unigraph_torch.turns import Place, Run

Tensor = torch.Tensor
aten = torch.ops.aten

_Key = tuple[End | int, Edge, int]
"""A tap's operand, as an exit's end or an output's number, its moment, and its side of the sum."""

_NO_END = None, 0
_running: weakref.WeakValueDictionary[Any, _Search] = weakref.WeakValueDictionary()


class Additions:
    """The additions of one run's shares. `exits` has the source of each of its node's edges."""

    def __init__(self, node: Any, exits: Sequence[Edge], run: Run | None) -> None:
        self._node, self._exits, self._run = node, exits, run
        self._noted: dict[Any, tuple[_Span, list[End | None]]] = {}
        self._sums: dict[End, list[tuple[Edge, Any, int]]] = {}
        self._taps: dict[_Key, int] = {}
        owner = run.turns if run else node
        key = private.backward_number(), id(owner)
        self._search = _running[key] = _running.get(key) or _Search(owner)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Surround the section's run."""

        def note(node: Any, gradients: Gradients, _: object) -> None:
            self._noted[node] = _Span(), [e if e is None else _end_of(e) for e in gradients]

        with ExitStack() as hooks:
            for node in {node for node, _ in self._exits}:
                hooks.enter_context(add_hook(node, "register_hook", partial(note, node)))
            yield

    def tap(self, shares: Gradients, outputs: Sequence[Tensor], older: Older) -> list[Tensor]:
        """Return the taps of a further section, numbered among its nodes. Add to `older.real`."""
        places = {node: self._place_of(node) for node in nodes_before(outputs, older)}
        moments = self._moments(shares, places)
        by_shape: dict[Any, list[Edge]] = {}
        shapes = {edge: share.shape for each in self._sums.values() for edge, share, _ in each}
        for edge, shape in {**(self._run.shapes if self._run else {}), **shapes}.items():
            by_shape.setdefault(shape, []).append(edge)
        firsts = {id(first) for (_, first, _), *_ in self._sums.values()}
        own: dict[int, list[Edge]] = {}
        for edge, share in zip(self._exits, shares, strict=False):
            own.setdefault(id(share), []).append(edge)
        operands: dict[End, tuple[End | int, Tensor]] = {
            end_at(each): (at, each) for at, each in enumerate(outputs)
        }
        last_uses: dict[End | int, tuple[Place, Tensor]] = {}
        for node in sorted(places, key=places.__getitem__):
            for end in node.next_functions:
                if (real := older.real.get(end)) is not None:
                    last_uses[end_at(real)] = places[node], real
                elif end in operands:
                    last_uses[operands[end][0]] = places[node], operands[end][1]
        taps: list[Tensor] = []
        for key, (last, operand) in last_uses.items():
            left = right = by_shape.get(operand.shape, [])
            if type(key) is int:
                left, right = left if id(operand) in firsts else [], own.get(id(operand), [])
            # Another part's taps have only a rank, so a part has its own for all of that rank.
            due = [
                (e, side)
                for side, edges in enumerate((left, right))
                for e in edges
                if e in moments and last > moments[e][: 1 if self._run else 3]
            ]
            if due and type(key) is not int:
                real, operand = operand, operand.detach().requires_grad_()
                older.real[end_at(operand)] = real
            for edge, side in due:
                self._taps[key, edge, side] = len(taps)
                taps.append(aten.alias(operand))
                places[taps[-1].grad_fn] = moments[edge]
        _renumber(places)
        if self._run:
            self._run.turns.places |= places
        return taps

    def _place_of(self, node: Any) -> Place:
        number = private.node_number(node)
        return self._run.rank_at(number) if self._run else 0, number

    def _moments(self, shares: Gradients, made: Collection[Any]) -> dict[Edge, Place]:
        """File the shares by their sums. Return their moments, and those of other parts' shares."""
        ranks = self._run.ranks if self._run else {}
        moments: dict[Edge, Place] = {
            edge: (ranks[edge[0]], 0, edge[1]) for edge in (self._run.shapes if self._run else ())
        }
        operands = {private.node_number(e): e.next_functions[1] for e in made if _is_addition(e)}
        edges = zip(self._exits, shares, self._node.next_functions, strict=False)
        for at, ((source, slot), share, end) in enumerate(edges):
            if share is not None and source in self._noted:
                # Autograd adds a node's gradients by position, also those that stay in the section.
                span, ends = self._noted[source]
                ahead = sum(operands.get(e, ()) in ends[:slot] for e in span.numbers)
                moment = ranks.get(source, 0), span.numbers.start + ahead - 0.5, slot
                moments[source, slot] = self._search.moments[source, slot] = moment
                is_alias = at in self._node.detours and end[0].name().startswith("AliasBackward")
                end = end[0].next_functions[0] if is_alias else end
                self._sums.setdefault(end, []).append(
                    ((source, slot), share, at if is_alias else -1)
                )
        return moments

    def expect(self, shares: Gradients, further: Any) -> None:
        """Have the additions found. `shares` are as returned, and `further` is their node."""
        returned, span = dict(zip(self._exits, shares, strict=False)), _Span()
        detours = self._node.next_functions
        if further:
            self._search.taps.append((further, set(self._exits), self._taps))
        for end, each in self._sums.items():
            for edge, _, at in each:
                own = span if at < 0 else _Span(detours[at][0])
                self._search.add(end, own, edge, _end_of(returned[edge]))


class _Span:
    """The numbers of the nodes that autograd makes to add up what a node returns.

    That node is the running one, unless another is given.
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


class _Search:
    """Finds, as the running backward ends, the additions of a section or of those that alternate."""

    def __init__(self, owner: object) -> None:
        self._owner = owner  # which a part that makes no further section would not keep alive
        self.moments: dict[Edge, Place] = {}
        self.taps: list[tuple[Any, set[Edge], Mapping[_Key, int]]] = []
        """Each further section's node, the moments that are its own, and its taps."""
        self._sums: dict[End, tuple[list[Any], dict[_Span, list[tuple[Edge, End]]]]] = {}
        private.after_backward(self._finish)

    def add(self, end: End, span: _Span, edge: Edge, share: End) -> None:
        """Note the next share of the sum at `end`."""
        if end not in self._sums:
            totals: list[Any] = []
            self._sums[end] = totals, {}
            private.hook_once(end, lambda total: totals.append(getattr(total, "grad_fn", None)))
        self._sums[end][1].setdefault(span, []).append((edge, share))

    def _finish(self) -> None:
        found: dict[Any, Edge] = {}
        for totals, spans in self._sums.values():
            shares = {number: each for span, each in spans.items() for number in span.numbers}
            for node in _behind(totals[0], min(shares)) if totals and shares else ():
                each = shares.get(private.node_number(node))
                if each and _is_addition(node) and node.next_functions[1] == each[-1][1]:
                    found[node], _ = each.pop()
        _renumber({node: self.moments[edge] for node, edge in found.items()})
        for node, edge in found.items():
            taps = [
                list(self._taps_for(end, edge, side))
                for side, end in enumerate(node.next_functions)
            ]
            if any(taps):
                node.register_hook(partial(_withhold, taps))
        self.taps, self._sums = [], {}

    def _taps_for(
        self, operand: End, edge: Edge, side: int
    ) -> Iterator[tuple[weakref.ref[Any], int]]:
        for node, _, taps in sorted(self.taps, key=lambda each: edge not in each[1]):
            if (key := (operand[1] if operand[0] is node else operand, edge, side)) in taps:
                yield weakref.ref(node), taps[key]


def _behind(node: Any, lowest: int) -> Iterator[Any]:
    """Yield the nodes of a sum, from its last addition or hook back to the number `lowest`."""
    while node:
        yield node
        earlier = (each for each, _ in node.next_functions if each and each.next_functions)
        node = next((each for each in earlier if private.node_number(each) >= lowest), None)


def _withhold(taps: Sequence[Sequence[tuple[Any, int]]], gradients: Gradients, _: object) -> Any:
    """Hand each gradient of an addition to the first of its taps whose section is yet to run."""

    def is_taken(gradient: Tensor | None, node: Any, at: int) -> bool:
        section = node and node.section
        return bool(section) and handover.offer(node, end_at(section.taps[at]), gradient)

    return tuple(
        None if any(is_taken(gradient, node(), at) for node, at in own) else gradient
        for gradient, own in zip(gradients, taps, strict=True)
    )


def _renumber(places: Mapping[Any, Place]) -> None:
    """Exchange the nodes' numbers, so that they rise as their places do."""
    numbers = sorted(map(private.node_number, places))
    for node, number in zip(sorted(places, key=places.__getitem__), numbers, strict=True):
        private.set_node_number(node, number)


def _is_addition(node: Any) -> bool:
    return bool(node.name() == "AddBackward0")


def _end_of(gradient: Any) -> End:
    return end_at(gradient) if gradient.requires_grad else _NO_END
