"""Lets a later call share the casts of a replay that has made them in its own graph.

A module that has always been alone in its autocast block may one day be called twice there. Eager
would add the second call's gradients at the first call's casts, before the first call's own. So
what arrives at the cache's casts is handed to the first call's tape, which starts its sums with it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from unigraph_torch import casts, private

Tensor = torch.Tensor


class _Block(threading.local):
    """The replayed nodes of the present autocast block that have their own casts."""

    def __init__(self) -> None:
        self.nodes: dict[int, weakref.ref[Any]] = {}  # by the id of each leaf that they cast
        self.mark: Tensor | None = None  # a leaf whose cast leaves the cache as the block ends

    def forget_if_ended(self) -> None:
        if self.nodes and not (self.mark is not None and casts.has_any(self.mark)):
            self.nodes = {}


_block = _Block()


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
    _block.forget_if_ended()
    for node in _awaiting(map(_block.nodes.get, map(id, leaves)) if _block.nodes else ()):
        _share(node)


def after_eager_call() -> None:
    """Share the casts of any earlier replay in the block whose leaves have been cast again."""
    _block.forget_if_ended()
    for node in _awaiting(_block.nodes.values()):
        if casts.has_any(*[node.link.inputs[at] for at, _, _ in node.section.casts]):
            _share(node)


def _awaiting(references: Iterable[weakref.ref[Any] | None]) -> list[Any]:
    nodes = dict.fromkeys([each() for each in references if each])
    return [each for each in nodes if each and not each.is_spent and each.handed is None]


def _share(node: Any) -> None:
    node.handed, node.section.outside.is_present = {}, True
    for at, own, dtype in node.section.casts:
        cast: Any = casts.cast_of(node.link.inputs[at], dtype)
        cast.grad_fn.register_prehook(partial(_hand_over, weakref.ref(node), own))


def _hand_over(reference: weakref.ref[Any], own: Any, gradients: Sequence[Any]) -> Any:
    node, backward = reference(), private.backward_number()
    is_plain = not (torch.is_grad_enabled() or gradients[0] is None)
    if not (node and is_plain and private.will_run(node)) or node.last_backward == backward:
        return None
    node.handed.setdefault(backward, []).append((own, gradients[0]))
    return (None,)
