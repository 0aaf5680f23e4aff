"""Keeps the FFT plans that a graph uses. A plan owns its kernels and tables; the cache drops it."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import cupy

from unigraph.backend import ModuleOwners
from unigraph_cupy import private

Plans = dict[tuple[Any, ...], Any]

_UNLIMITED = -1
_MOST_WAITING = 64
_MOST_WAITING_BYTES = 256 << 20


class _Waiting(threading.local):
    """The cache's nodes that warm-ups used and no capture has yet, by device, the oldest first."""

    def __init__(self) -> None:
        self.nodes: dict[int, Plans] = {}


_waiting = _Waiting()
# At exit, finalizers like this one take CuPy's caches apart. A look at a cache then crashes.
_until_exit = weakref.finalize(cupy, lambda: None)


@contextmanager
def warming_up(device: int) -> Iterator[None]:
    """Keeps the block's plans for the capture, in which making one may fail."""
    used: Plans = {}
    with _tracked(cupy.fft.config.get_plan_cache(), _MOST_WAITING, {}, used):
        yield
    nodes = _waiting.nodes.setdefault(device, {})
    for key, node in used.items():
        nodes.pop(key, None)
        nodes[key] = node
    while len(nodes) > len(used) > 0 and (
        len(nodes) > _MOST_WAITING
        or sum(node.memsize for node in nodes.values()) > _MOST_WAITING_BYTES
    ):
        del nodes[next(iter(nodes))]


@contextmanager
def capturing(device: int, held: list[object]) -> Iterator[None]:
    """Adds the plans that the block uses to `held`. End the capture first: some may be freed."""
    used: Plans = {}
    waiting = _waiting.nodes.get(device, {})
    with _tracked(cupy.fft.config.get_plan_cache(), _UNLIMITED, waiting, used):
        yield
    for key, node in used.items():
        held.append(node.plan)
        if key in waiting and key in dict(cupy.fft.config.get_plan_cache()):
            del waiting[key]


def being_made(caller: FrameType) -> list[object]:
    """The plan that is allocating its work area, if `caller` makes one that is not cached."""
    if caller.f_code.co_name not in private.UNCACHED_PLAN_MAKERS:
        return []
    cufft = sys.modules["cupy.cuda.cufft"]
    return ModuleOwners.newest(
        (cufft.Plan1d, cufft.PlanNd), lambda plan: plan.handle and plan.work_area is None
    )


@contextmanager
def _tracked(cache: Any, room: int, lent: Plans, used: Plans) -> Iterator[None]:
    """Fills `used`, the oldest first. For the block, the cache has more room, and has `lent`."""
    if not _until_exit.alive:
        yield
        return
    size, memsize = cache.get_size(), cache.get_memsize()
    wide_size = _UNLIMITED if _UNLIMITED in (size, room) else size + room
    cache.set_size(wide_size)
    cache.set_memsize(_UNLIMITED)
    before = dict(cache)
    lent = {key: node for key, node in lent.items() if key not in before}
    for key, node in lent.items():
        cache[key] = node.plan
    # The cache is in order of use, so what comes to lie before this mark has been used.
    mark = (object(),)
    if before or lent:
        cache[mark] = private.blank_plan()
    owner = threading.current_thread()

    def settle() -> None:
        after = dict(cache)
        keys = list(after)
        if mark in after:
            del cache[mark]
            del keys[keys.index(mark) :]
        else:  # it was empty, or the block has cleared it
            used.update(before | lent)
        used.update({key: after[key] for key in reversed(keys)})
        for key in (lent.keys() & after.keys()) - used.keys():
            del cache[key]
        # What the block has set itself stays.
        if cache.get_size() == wide_size:
            cache.set_size(size)
        if cache.get_memsize() == _UNLIMITED:
            cache.set_memsize(memsize)

    try:
        yield
    finally:
        # A thread's cache dies with it.
        has_owner = owner.is_alive() or owner is threading.current_thread()
        if has_owner and _until_exit.alive:
            settle()
