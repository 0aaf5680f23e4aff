"""Finds a *mark*: a leaf whose cast is the first to go when autocast's cache is emptied.

Nothing reports `torch.clear_autocast_cache()` in advance. But as a mark's cast dies, the cache
still has the casts of other leaves. It is a hash table, which is emptied from its first slot on.
Whatever its size, a leaf with at least twice the mark's hash is in a later slot, or both belong in
the first, which stays with whichever was cast earlier.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch

from unigraph_torch import casts, private

Tensor = torch.Tensor

_HIGHEST = 2.0**-10  # of a mark's hash, so that it suits nearly all leaves that are yet to be made
_MOST_TRIES = 1 << 16  # which take a microsecond each


def find(leaves: Sequence[Tensor], known: Tensor | None) -> Tensor:
    """Return a mark for these leaves, which is the `known` one unless a better one is needed."""
    device, goal = leaves[0].device, min(_HIGHEST, min(map(private.cache_hash, leaves)) / 2)
    tried = [known] if known is not None and known.device == device else []
    with private.with_modes_set_aside():  # The hash is of the address, so all are kept.
        while not tried or (private.cache_hash(tried[-1]) > goal and len(tried) < _MOST_TRIES):
            tried.append(torch.empty(0, dtype=torch.float32, device=device, requires_grad=True))
    return min(tried, key=private.cache_hash)


def rules_out(mark: Tensor, leaf: Tensor) -> bool:
    """Return, as a mark's cast dies, whether the leaf has certainly got no cast since the mark."""
    return private.cache_hash(leaf) >= 2 * private.cache_hash(mark) and not casts.has_any(leaf)


@functools.cache
def go_first() -> bool:
    """Return whether this release empties its cache in that order. The test empties it."""
    with private.with_modes_set_aside(), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        options = {"dtype": torch.float32, "device": "cpu", "requires_grad": True}
        leaves = [torch.empty(0, **options) for _ in range(256)]  # type: ignore[call-overload]
        mark, missed = find(leaves, None), []
        cast = weakref.ref(
            casts.cast_of(mark, torch.bfloat16),
            lambda _: missed.append(any(rules_out(mark, each) for each in leaves)),
        )
        for each in leaves:
            casts.cast_of(each, torch.bfloat16)
        torch.clear_autocast_cache()
    return cast() is None and missed == [False]
