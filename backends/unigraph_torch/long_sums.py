"""Lets later code add to a sum of very many shares, which a replay makes in its own graph.

Eager would add the later code's shares first. So as a backward starts, its graph is searched for
later nodes with an edge to such a sum. What they send is handed to the tape, to start the sum with.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from unigraph_torch import callbacks, handover, private
from unigraph_torch.history import add_hook

_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
"""The replayed nodes that make long sums themselves."""
_lock = threading.RLock()


def can_watch() -> bool:
    """Return whether later code's shares will be noticed, and arrange for that."""
    return callbacks.at_start(private.run_backward, _before_backward)


def expect(node: Any) -> None:
    """Remember, for as long as it lives, that a replayed node makes long sums itself."""
    with _lock:
        _nodes.add(node)


def _before_backward(frame: FrameType) -> None:
    with _lock:
        _nodes.difference_update([each for each in _nodes if each.is_spent])
        nodes = list(_nodes)
    # A share goes to the first sum that autograd comes to, whose hook is registered first.
    if not (found := sorted(_sums_of(nodes), key=lambda each: -each[0])):
        return
    sums: dict[Any, list[tuple[int, Any, Any]]] = {}
    for number, node, end, own in found:
        sums.setdefault(end, []).append((number, node, own))
    for later, slot, end in _edges(private.roots_in(frame), found[-1][0]):
        for number, node, own in sums.get(end, ()):
            if number < private.node_number(later):
                add_hook(later, "register_hook", partial(_divert, weakref.ref(node), own, slot))


def _sums_of(nodes: list[Any]) -> Iterator[tuple[int, Any, Any, Any]]:
    """Yield for each long sum: its node's number, the node, the edge's end, and the tape's own."""
    for node in nodes:
        if section := node.section:  # another thread's backward may just have released it
            with suppress(RuntimeError):  # a kept `grad_fn` may outlive autograd's own node
                number, ends = private.node_number(node), node.next_functions
                yield from ((number, node, ends[at], own) for at, own in section.long_sums)


def _edges(roots: Any, first: int) -> Iterator[tuple[Any, int, Any]]:
    """Yield the edges of a backward's nodes that are later than number `first`, and their ends."""
    waiting: list[Any] = [
        each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in roots
    ]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen and private.node_number(node) > first:
            seen.add(node)
            for slot, end in enumerate(node.next_functions):
                yield node, slot, end
                waiting.append(end[0])


def _divert(reference: weakref.ref[Any], own: Any, slot: int, gradients: Any, _: object) -> Any:
    node: Any = reference()
    if not handover.offer(node, (own, 0), gradients[slot]):
        return None
    node.section.outside.is_present = True
    return (*gradients[:slot], None, *gradients[slot + 1 :])
