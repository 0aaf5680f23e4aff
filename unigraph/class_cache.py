"""Remembers facts about classes, without keeping alive one that was made for a single object."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

OLDEST_GENERATION = 2
_caches: list[Any] = []


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Weak keys would cost every call three times as much, so each full collection empties it."""
    _caches.append(functools.lru_cache(maxsize=4096)(function))
    return _caches[-1]  # type: ignore[no-any-return]


def _empty(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == OLDEST_GENERATION:
        for cache in _caches:
            cache.cache_clear()


gc.callbacks.append(_empty)
