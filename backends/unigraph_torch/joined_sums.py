"""Decides, for each backward, which long sums a replay makes itself: the *joined* sums.

A replayed node has an edge for each share, so it can always return them apart, and it does in a
backward that Python does not report. But each share costs an eager addition. So any other's graph
is searched as it starts, and a long sum is joined if no other edge leads to it.

A sum is also joined if there is no room for all its shares. What other nodes send to it ahead of
the replayed one is then handed over to start it.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from unigraph_torch import callbacks, handover, private
from unigraph_torch.history import add_hook
from unigraph_torch.roots import Roots

_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.RLock()


def can_watch() -> bool:
    """Return whether backwards will be searched, and arrange for that."""
    return callbacks.at_start(private.run_backward, _before_backward)


def expect(node: Any) -> None:
    """Remember, for as long as it lives, a replayed node that has long sums."""
    with _lock:
        _nodes.add(node)


def joined(node: Any) -> Collection[int]:
    """Return the leaves whose sums a replayed node makes itself in the running backward."""
    leaves: Collection[int] = node.joined.get(private.backward_number(), ())
    return leaves


def _before_backward(frame: FrameType) -> None:
    if not _nodes:
        return
    with _lock:
        _nodes.difference_update([each for each in _nodes if each.is_spent])
        nodes = list(_nodes)
    # A share goes to the first sum that autograd comes to, whose hook is registered first.
    if not (found := sorted(_sums_of(nodes), key=lambda each: -each[0])):
        return
    sums: dict[Any, list[tuple[Any, int, Any]]] = {}
    leaves: dict[Any, set[int]] = {}
    for _, node, end, leaf, own in found:
        sums.setdefault(end, []).append((node, leaf, own))
        leaves.setdefault(node, set()).add(leaf)
    roots, reached, others = Roots(frame), {}, set()
    shares: Counter[tuple[Any, Any]] = Counter()
    for other, slot, end in roots.edges(last=next(iter(leaves)) if len(leaves) == 1 else None):
        others.add(other)
        if end[0] in leaves:
            reached[weakref.ref(end[0])] = leaves[end[0]]
        for node, leaf, own in (each for each in sums.get(end, ()) if not _is_own(other, each[0])):
            section = node.section
            if other is None or not section or section.has_room:
                leaves[node].discard(leaf)
            else:
                hook = partial(_divert, weakref.ref(node), leaf, own, slot)
                add_hook(other, "register_hook", hook)
                shares[node, own] += 1
    # Autograd adds a node's shares by position, after its hooks. A first share is added as it is
    # diverted. Any other has to come after autograd's own additions, so as the next node starts.
    adding = {(weakref.ref(node), own) for (node, own), count in shares.items() if count > 1}
    if adding and private.creates_graph(frame):
        for other in others - {None}:
            add_hook(other, "register_prehook", partial(_add_up, adding))
    if reached:
        roots.once_running(partial(_join, reached))


def _sums_of(nodes: list[Any]) -> Iterator[tuple[int, Any, Any, int, Any]]:
    """Yield for each sum: a number and its node, an end and its leaf, and the tape's end."""
    for node in nodes:
        if section := node.section:  # another thread's backward may just have released it
            with suppress(RuntimeError):  # a kept `grad_fn` may outlive autograd's own node
                number, ends = private.node_number(node), node.next_functions
                for at, own in section.long_sums.items():
                    yield number, node, ends[at], at, own


def _is_own(other: Any, node: Any) -> bool:
    """Return whether a node is a replayed one, or one of its detours."""
    ends = node.next_functions if node.detours and other is not node else ()
    return other is node or any(ends[at][0] is other for at in node.detours)


def _join(reached: dict[weakref.ref[Any], set[int]], backward: int) -> None:
    for reference, leaves in reached.items():
        if node := reference():
            node.joined[backward] = leaves


def _add_up(sums: set[tuple[weakref.ref[Any], Any]], _: object) -> None:
    for reference, own in sums:
        if node := reference():
            handover.add_up(node, (own, 0))


def _divert(
    reference: weakref.ref[Any], leaf: int, own: Any, slot: int, gradients: Any, _: object
) -> Any:
    node = reference()
    if not (node and leaf in joined(node) and handover.offer(node, (own, 0), gradients[slot])):
        return None
    if not slot:
        handover.add_up(node, (own, 0))
    return (*gradients[:slot], None, *gradients[slot + 1 :])
