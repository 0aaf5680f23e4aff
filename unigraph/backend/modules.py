"""Finds the objects that would unload a graph's kernels by dying."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from typing import Any

from unigraph.driver.graph import GpuGraph

_YOUNG, _ALL = (0, 1), (None,)


class ModuleOwners:
    """No library maps a loaded module back to its object, so the collector's lists are searched.

    That takes up to tenths of a second, and so is done only for kernels that are new.
    """

    def __init__(self, handle_of: Callable[[Any], object]) -> None:
        self._handle_of = handle_of
        # Held until the next full search, so that the driver cannot reuse a handle meanwhile.
        self._owners: dict[object, object] = {}
        # With the name, since an owner may get the handle of a module that has been unloaded.
        self._unowned: set[tuple[int, str]] = set()

    def of(
        self,
        graph: GpuGraph,
        kinds: Collection[type],
        is_chosen: Callable[[str], bool] = lambda name: True,
    ) -> list[object]:
        """The instances of `kinds` that own the modules of the kernels chosen by name."""
        wanted = {each for each in graph.modules(is_chosen) if each[0]} - self._unowned
        found: dict[int, object] = {}
        for generations in ((), _YOUNG, _ALL):
            if generations is _ALL:
                self._owners.clear()
            self._owners.update((self._handle_of(x), x) for x in _instances(kinds, generations))
            for handle, _ in wanted:
                if handle in self._owners and self._handle_of(self._owners[handle]) == handle:
                    found[handle] = self._owners[handle]
            if not (wanted := {each for each in wanted if each[0] not in found}):
                break
        self._unowned |= wanted
        return list(found.values())

    @staticmethod
    def newest(kinds: Collection[type], is_it: Callable[[Any], bool]) -> list[object]:
        """The same search, for an object that is still being constructed."""
        searches = (list(filter(is_it, _instances(kinds, each))) for each in (_YOUNG, _ALL))
        return next(filter(None, searches), [])


def _instances(kinds: Collection[type], generations: Iterable[int | None]) -> list[Any]:
    # All three steps run in one call. If another thread got in between, it would fail to resize
    # a tuple that the list holds. The list must be cleared, since it comes to hold itself.
    objects: list[Any] = []
    is_kind = frozenset(map(id, kinds)).__contains__
    fill = map(objects.extend, map(gc.get_objects, generations))
    pick = compress(objects, map(is_kind, map(id, map(type, objects))))
    clear = map(list.clear, [objects])
    return list(chain(filter(None, fill), pick, filter(None, clear)))
