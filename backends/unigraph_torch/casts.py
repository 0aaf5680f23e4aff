"""Autocast's cache, which holds one cast of each leaf until the outermost block ends.

All uses of the leaf in that block add their gradients at this cast, in the lower precision. So it
matters to the last bit which uses share one. PyTorch has no way to look into the cache, but hands
its entry to any operator that it casts for.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import compress
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.dispatch import DispatchMode, autocast_depth

Tensor = torch.Tensor

_is_bypassed = ContextVar("is_bypassed", default=False)


class _Probe(DispatchMode):
    """A dispatch mode that skips a product, and keeps its first operand in `.cast`.

    A subclass of tensors could do that too, but PyTorch takes seconds to import DTensor for one.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.mm.default:
            return func(*args, **kwargs or {})
        self.cast = args[0]
        return torch.empty(0, device="cpu")


@functools.cache
def _operand(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # of integers, which autocast leaves alone
        return torch.empty(0, 0, dtype=torch.int8, device=device)


@contextmanager
def bypassed() -> Iterator[None]:
    """Surround a capture that needs no gradients. It neither uses the cache nor empties it.

    That spares it `kept`, whose search of the heap takes as long as several such captures.
    """
    was_enabled, token = torch.is_autocast_cache_enabled(), _is_bypassed.set(True)
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
        _is_bypassed.reset(token)


@contextmanager
def emptied() -> Iterator[None]:
    """Surround a capture, and empty the cache before and after, unless that is `bypassed`.

    An earlier cast would be left out of the graph, and a captured one has no values yet.
    """
    clear: Callable[[], None] = (lambda: None) if _is_bypassed.get() else torch.clear_autocast_cache
    clear()
    try:
        yield
    finally:
        clear()


def in_block() -> bool:
    """Return whether a cast that is made now would stay in the cache."""
    return (
        bool(autocast_depth())
        or torch.is_autocast_enabled("cuda")
        or torch.is_autocast_enabled("cpu")
    )


def has_any(*leaves: Tensor) -> bool:
    """Return whether the cache has a cast of any of these. A profiler's hold looks the same."""
    return private.is_any_weakly_held(leaves)


def cast_of(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the cache's cast of a leaf. If it has none, it is given one of this type.

    Autocast gives its casts a history in any mode.
    """
    device = leaf.device
    is_on = torch.is_autocast_enabled(device.type) and torch.is_autocast_cache_enabled()
    is_on = is_on and torch.get_autocast_dtype(device.type) is dtype
    with nullcontext() if is_on else torch.autocast(device.type, dtype, cache_enabled=True):
        operand = _operand(device)
        with _Probe() as probe:
            private.unrecorded_mm(leaf, operand)
    cast: Tensor = probe.cast
    return cast


def cached(tensors: Iterable[Tensor], device_type: str) -> list[tuple[Tensor, Tensor]]:
    """Return those of the tensors that have a cast in the cache, each with that cast."""
    dtype = torch.get_autocast_dtype(device_type)
    with private.with_modes_set_aside():
        leaves = (e for e in tensors if e.requires_grad and e.is_leaf and not private.is_view(e))
        plain = (
            e for e in leaves if e.dtype is torch.float32 and not private.dispatches_in_python(e)
        )
        return [
            (e, cast_of(e, dtype)) for e in plain if e.device.type == device_type and has_any(e)
        ]


def first_stale(tensors: Iterable[Tensor], device_type: str) -> Tensor | None:
    """Return a tensor that has changed since its cached cast was made. It may synchronize."""
    if not (in_block() and torch.is_autocast_cache_enabled()):
        return None
    with torch.no_grad(), private.with_modes_set_aside():
        for leaf, cast in cached(tensors, device_type):
            if not torch.equal(leaf.to(cast.dtype).view(torch.int16), cast.view(torch.int16)):
                return leaf
    return None


def hazard_of(tensors: Iterable[Tensor], device_type: str) -> Callable[[], str | None] | None:
    """Return a check for a stale cast, if any of the tensors has a cached one now.

    The check ends at the first update that leaves none stale. The program then updates its weights
    between blocks, and to compare their values at each step would stall it.
    """
    leaves = [leaf for leaf, _ in cached(tensors, device_type)] if in_block() else []
    versions = private.versions_of(leaves)

    def hazard() -> str | None:
        if leaves and private.versions_of(leaves) != versions:
            if first_stale(leaves, device_type) is not None:
                return "a weight was updated inside an autocast block"
            leaves.clear()
        return None

    return hazard if leaves else None


@contextmanager
def kept(device_type: str) -> Iterator[None]:
    """Surround a capture, which empties the cache, so that later uses join the earlier ones."""
    pairs = cached(_all_tensors(), device_type) if in_block() else []
    try:
        yield
    finally:
        if pairs:
            _put_back(pairs)


def _put_back(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Fill the cache with casts that have the old ones' values, and pass gradients on to them."""
    torch.clear_autocast_cache()
    with torch.inference_mode(False), torch.enable_grad(), private.with_modes_set_aside():
        while pairs:
            leaf, old = pairs.pop()
            cast_of(leaf, old.dtype).detach_().copy_(old)


def is_cast(node: Any) -> bool:
    """Return whether a node is that of a change of type."""
    return bool(node.name().startswith("ToCopyBackward"))


def is_successor(node: Any) -> bool:
    """Return whether a cast's node is from `kept`, and so passes its sum on to an earlier cast."""
    return bool(node.name().endswith("CopyBackwards"))


def _all_tensors() -> list[Tensor]:
    kinds: list[type] = [Tensor]
    for kind in kinds:  # which grows
        kinds += type.__subclasses__(kind)
    objects = gc.get_objects()
    return list(compress(objects, map(set(kinds).__contains__, map(type, objects))))
