"""Counts what holds an eager call's arguments, to tell whether the function has kept one."""

from __future__ import annotations

import gc
import operator
import sys
import time
from collections.abc import Callable, Container, Iterable
from typing import Any

from unigraph import trees
from unigraph.backend import Semantics

_PATIENCE = 0.05  # seconds, for a library's worker thread to let go of an argument


def is_kept(
    count_holders: Callable[[], list[int]], before: list[int], semantics: Semantics
) -> bool:
    """Whether something new holds one of the counted arrays."""

    def is_held() -> bool:
        return any(map(operator.gt, count_holders(), before))

    if not is_held():
        return False
    semantics.drop_caches()
    if not is_held():
        return False
    gc.collect()
    deadline = time.monotonic() + _PATIENCE
    while is_held() and time.monotonic() < deadline:
        time.sleep(0.001)
    return is_held()


def with_containers(
    count: Callable[[], list[int]],
    arguments: Iterable[Any],
    arrays: Iterable[Any],
    state: Container[int],
) -> Callable[[], list[int]]:
    """Return a counter that adds the references to the arguments' containers of `arrays`."""
    finder = _Holders(arrays, state)
    for each in arguments:
        finder.add(each)
    if holders := finder.found:
        return lambda: [*count(), *map(sys.getrefcount, holders)]
    return count


def with_references(count: Callable[[], list[int]], containers: list[Any]) -> list[int]:
    """Return the counts, and then the references to each of the containers."""
    return [*count(), *map(sys.getrefcount, containers)]


class _Holders(trees.Flattener):
    """Finds the containers, tuples too, that have one of some arrays in them."""

    def __init__(self, arrays: Iterable[Any], closed: Container[int]) -> None:
        super().__init__(closed, objects=True)
        self.found: list[Any] = []
        self._arrays = set(map(id, arrays))

    def add(self, value: Any, depth: int = 0) -> trees.TreeSpec:
        first, spec = len(self.leaves), super().add(value, depth)
        if spec and not self._arrays.isdisjoint(map(id, self.leaves[first:])):
            self.found.append(value)
        return spec
