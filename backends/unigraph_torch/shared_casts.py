"""Lets later code share the casts of a replay that has made them in its own graph.

A module has always been alone in its autocast block, and one day later code there uses its weights.
Eager would add that code's gradients at the module's casts, before the module's own. So the cache
is looked at before it is emptied, and before a backward. What then arrives at its casts is handed
to the replay's tape, which starts its sums with it.

Nothing reports `torch.clear_autocast_cache()` in advance. Once a block is found to have lost its
cache that way, the tape's replays use the cache's own casts. For that one block, a later cast of a
weight may have been the cache's or the user's own. Their nodes are alike, so its backward raises.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from unigraph.errors import UnsupportedError
from unigraph_torch import callbacks, casts, handover, private
from unigraph_torch.dispatch import autocast_depth
from unigraph_torch.roots import Roots

Tensor = torch.Tensor

_UNSEEN = (
    "Later code may have cast a weight of a graphed function in its autocast block, and {}. "
    "Its gradient might not have eager's bits. Give the function an autocast block of its own."
)
_CLEARED = _UNSEEN.format("torch.clear_autocast_cache() has hidden whether they share the cast")
_BYPASSED = _UNSEEN.format("this backward is on another thread, or bypasses torch.autograd")


class _Block(threading.local):
    """The replayed nodes of the present autocast block that have their own casts."""

    def __init__(self) -> None:
        self.nodes: dict[int, weakref.ref[Any]] = {}  # by the id of each leaf that they cast
        self.mark: Tensor | None = None  # a leaf whose cast leaves the cache as the block ends
        self.dtype = torch.bfloat16
        self.cast: weakref.ref[Tensor] | None = None
        self.lost_at: int | None = None
        """The number of the first node after this thread emptied the cache unreported."""

    def is_open(self) -> bool:
        """Return whether there are such nodes, and the cache is still the one that they met."""
        return bool(self.nodes) and self.cast is not None and self.cast() is not None

    def follow(self, mark: Tensor, dtype: torch.dtype) -> None:
        """Put a mark's cast into the cache, and arrange to note when it leaves."""
        self.mark, self.dtype, self.lost_at = mark, dtype, None
        self.cast = weakref.ref(casts.cast_of(mark, dtype), self._note_loss)

    def _note_loss(self, cast: object) -> None:
        # The cache is locked now. Another thread may empty it at any time, also in eager.
        if cast is self.cast:
            self.lost_at = private.next_node_number()

    def close(self) -> None:
        """Forget the nodes, whose casts no further code can share."""
        for node in _awaiting(self.nodes.values()):
            if self.lost_at is None:
                node.may_share = False
            else:
                node.section.outside.is_present = True
                with _lock:
                    _lost[node] = self.lost_at
        self.nodes, self.cast, self.lost_at = {}, None, None


_block = _Block()
_lost: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The nodes whose cache was emptied unreported, each with its block's `lost_at`."""
_lock = threading.RLock()


def can_watch() -> bool:
    """Return whether later code's casts will be noticed, and arrange for that."""
    sees_backwards = callbacks.at_start(private.run_backward, _before_backward)
    return sees_backwards and callbacks.at_start(torch.autocast.__exit__, _before_exit)


def expect(node: Any, leaves: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Remember, until the block ends, that a replayed node has cast these leaves to this type."""
    if not _block.nodes:
        if (mark := _block.mark) is None or mark.device != leaves[0].device:
            options: dict[str, Any] = {"dtype": torch.float32, "device": leaves[0].device}
            mark = torch.empty(0, **options, requires_grad=True)
        _block.follow(mark, dtype)
    node.may_share = True
    _block.nodes.update(dict.fromkeys(map(id, leaves), weakref.ref(node)))


def before_casting(leaves: Iterable[Tensor]) -> None:
    """Share the casts of any earlier replay in the block that has cast one of these leaves."""
    if _block.nodes and not _block.is_open():
        _block.close()
    for node in _awaiting(map(_block.nodes.get, map(id, leaves)) if _block.nodes else ()):
        _share(node)


def _share_if_cast() -> None:
    """Share the casts of any earlier replay in the block whose leaves have been cast again."""
    for node in _awaiting(_block.nodes.values()) if _block.nodes else ():
        if casts.has_any(*_leaves_of(node)) and _block.is_open():
            _share(node)


@contextmanager
def kept(device_type: str) -> Iterator[None]:
    """Surround a capture as `casts.kept` does, and keep the block's nodes from noticing it."""
    _share_if_cast()
    if not _block.is_open():
        _block.close()
    nodes, mark, _block.nodes, _block.cast = _block.nodes, _block.mark, {}, None
    try:
        with casts.kept(device_type):
            yield
    finally:
        if nodes and mark is not None:
            _block.nodes = nodes
            with private.with_modes_set_aside():
                _block.follow(mark, _block.dtype)


def before_emptying() -> None:
    """Share any casts that have to be, since the cache is about to be emptied."""
    if _block.is_open():
        _share_if_cast()
        _block.close()


def require_seen(node: Any) -> None:
    """Raise if the running backward went unreported, and may have passed a cast to be shared."""
    if node.is_spent or private.backward_number() in node.reported:
        return
    if node in _lost or casts.has_any(*_leaves_of(node)):
        raise UnsupportedError(_BYPASSED)


def _before_exit(_: object) -> None:
    if _block.nodes and autocast_depth() == 1:
        _share_if_cast()
        _block.close()


def _before_backward(frame: FrameType) -> None:
    if not (_block.nodes or _lost):
        return
    _share_if_cast()
    if _block.lost_at is not None:
        _block.close()
    with _lock:
        for node in [each for each in _lost if each.is_spent]:
            del _lost[node]
        lost = dict(_lost)
    roots, nodes = Roots(frame), _awaiting(_block.nodes.values())
    nodes = [each for each in nodes if roots.is_after(each)]  # as a tape's own backward is not
    if nodes := [*nodes, *(_reached(roots, lost) if lost else ())]:
        roots.once_running(partial(_note_reported, list(map(weakref.ref, nodes))))


def _reached(roots: Roots, lost: dict[Any, int]) -> set[Any]:
    """Return the lost nodes of a backward. Raise if it has a cast that one may have to share."""
    reached, later = set(), {}
    for node, _, end in roots.edges():
        reached.add(end[0])
        if node is not None and casts.is_cast(node):
            later[private.node_number(node)] = end
    reached.intersection_update(lost)
    for node in reached:
        ends = node.next_functions
        own = {ends[at] for at, _, _ in node.section.casts}
        doubtful = range(private.node_number(node), lost[node])
        if any(number in doubtful and end in own for number, end in later.items()):
            raise UnsupportedError(_CLEARED)
    return reached


def _note_reported(references: list[weakref.ref[Any]], backward: int) -> None:
    for node in _awaiting(references):
        node.reported.add(backward)


def _leaves_of(node: Any) -> list[Tensor]:
    return [node.link.inputs[at] for at, _, _ in node.section.casts]


def _awaiting(references: Iterable[weakref.ref[Any] | None]) -> list[Any]:
    nodes = [each() for each in dict.fromkeys(references) if each]
    return [each for each in nodes if each and each.may_share and not each.is_spent]


def _share(node: Any) -> None:
    node.may_share, node.section.outside.is_present = False, True
    with private.with_modes_set_aside():
        for at, own, dtype in node.section.casts:
            cast: Any = casts.cast_of(node.link.inputs[at], dtype)
            cast.grad_fn.register_prehook(partial(_hand_over, weakref.ref(node), own))


def _hand_over(reference: weakref.ref[Any], own: Any, gradients: Sequence[Any]) -> Any:
    return (None,) if handover.offer(reference(), (own, 0), gradients[0]) else None
