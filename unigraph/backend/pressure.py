"""Lets idle graphs give way when an allocation finds the device full.

A graph's pool keeps its memory between replays, where an eager call's is free for other work.
Backends call `give_way` when they learn that their framework has run out.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from unigraph.backend.capture_lock import capture_lock


class Holder(Protocol):
    """An owner of graphs that can make them again, as a graphed function can."""

    def give_way(self, device: int) -> int:
        """Drop the idle graphs on a device, and return how many bytes their pools held."""

    def can_give_way(self, device: int) -> bool:
        """Return whether it has such graphs."""


class _Withheld(threading.local):
    depth = 0


_holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()
_withheld = _Withheld()


def add_holder(holder: Holder) -> None:
    _holders[id(holder)] = holder


def give_way(device: int) -> int:
    """Drop every idle graph of `graphed` on a device, and return how many bytes that frees.

    Inside a capture it does nothing, since no memory can be freed until that has ended.
    """
    if _withheld.depth or capture_lock.is_mine():
        return 0
    return sum(each.give_way(device) for each in _all_holders())


def can_give_way(device: int) -> bool:
    """Return whether `give_way` would find a graph to drop."""
    return any(each.can_give_way(device) for each in _all_holders())


def _all_holders() -> Iterator[Holder]:
    return filter(None, (reference() for reference in _holders.valuerefs()))


@contextmanager
def withheld() -> Iterator[None]:
    """Keep all graphs during work that may simply fail, such as the trial of an optimization."""
    _withheld.depth += 1
    try:
        yield
    finally:
        _withheld.depth -= 1
