"""Lets later code share the casts of a replay that has made them in its own graph.

A module has always been alone in its autocast block, and one day later code there uses its weights.
Eager would add that code's gradients at the module's casts, before the module's own. So the cache
is looked at before it is emptied, and before a backward. What then arrives at its casts is handed
to the replay's tape, which starts its sums with it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from unigraph_torch import callbacks, casts, handover, private
from unigraph_torch.dispatch import autocast_depth

Tensor = torch.Tensor


class _Block(threading.local):
    """The replayed nodes of the present autocast block that have their own casts."""

    def __init__(self) -> None:
        self.nodes: dict[int, weakref.ref[Any]] = {}  # by the id of each leaf that they cast
        self.mark: Tensor | None = None  # a leaf whose cast leaves the cache as the block ends

    def is_open(self) -> bool:
        """Return whether there are such nodes, and the cache is still the one that they met."""
        return bool(self.nodes) and self.mark is not None and casts.has_any(self.mark)


_block = _Block()


def can_watch() -> bool:
    """Return whether later code's casts will be noticed, and arrange for that."""
    sees_backwards = callbacks.at_start(private.run_backward, share_if_cast)
    return sees_backwards and callbacks.at_start(torch.autocast.__exit__, _before_exit)


def expect(node: Any, leaves: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Remember, until the block ends, that a replayed node has cast these leaves to this type."""
    if not _block.nodes:
        if _block.mark is None or _block.mark.device != leaves[0].device:
            options: dict[str, Any] = {"dtype": torch.float32, "device": leaves[0].device}
            _block.mark = torch.empty(0, **options, requires_grad=True)
        casts.cast_of(_block.mark, dtype)
    _block.nodes.update(dict.fromkeys(map(id, leaves), weakref.ref(node)))


def before_casting(leaves: Iterable[Tensor]) -> None:
    """Share the casts of any earlier replay in the block that has cast one of these leaves."""
    if not _block.is_open():
        _block.nodes = {}
    for node in _awaiting(map(_block.nodes.get, map(id, leaves)) if _block.nodes else ()):
        _share(node)


def share_if_cast(_: object = None) -> None:
    """Share the casts of any earlier replay in the block whose leaves have been cast again."""
    for node in _awaiting(_block.nodes.values()) if _block.nodes else ():
        leaves = [node.link.inputs[at] for at, _, _ in node.section.casts]
        if casts.has_any(*leaves) and _block.is_open():
            _share(node)


def _before_exit(_: object) -> None:
    if _block.nodes and autocast_depth() == 1:
        share_if_cast()
        _block.nodes = {}


def _awaiting(references: Iterable[weakref.ref[Any] | None]) -> list[Any]:
    nodes = [each() for each in dict.fromkeys(references) if each]
    return [each for each in nodes if each and not (each.is_spent or each.shares_casts)]


def _share(node: Any) -> None:
    node.shares_casts = node.section.outside.is_present = True
    with private.with_modes_set_aside():
        for at, own, dtype in node.section.casts:
            cast: Any = casts.cast_of(node.link.inputs[at], dtype)
            cast.grad_fn.register_prehook(partial(_hand_over, weakref.ref(node), own))


def _hand_over(reference: weakref.ref[Any], own: Any, gradients: Sequence[Any]) -> Any:
    return (None,) if handover.offer(reference(), (own, 0), gradients[0]) else None
