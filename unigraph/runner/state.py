"""A snapshot of the state that a function can reach: to guard, to compare, and to put back."""

from __future__ import annotations

import re
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

from unigraph.backend import Cell, Needs
from unigraph.backend.memory import Ranges
from unigraph.runner.records import Change, Contents, DeviceArray, HostArray, Instance, Record, Seen
from unigraph.runner.report import Blocker


class Snapshot:
    """Filled by `reach.walk`, which then calls `compile`."""

    def __init__(self) -> None:
        self.contents: list[Contents] = []
        self.instances: list[Instance] = []
        self.cells: list[Seen] = []
        self.arrays: list[DeviceArray] = []
        self.host_arrays: list[HostArray] = []
        self.unguarded: list[Seen] = []
        """Random states and exempt gradients: they move between calls, and that is no change."""
        self.ids: dict[int, Any] = {}
        """All that was reached. Each is held, or a new result could come to have its id."""
        self.names: set[str] = set()
        """What the user's reached code names."""
        self.reads_gradients = False
        self.gradient_owners: list[Any] = []
        self.eager_functions: dict[int, Any] = {}
        self.eager_names: set[str] = set()
        self.needs: list[Needs] = []
        self.blockers: list[Blocker] = []
        """What the walk met that cannot be guarded."""
        self.memory = Ranges()
        self.native_guards: Callable[[], bool] | None = None

    def compile(self) -> None:
        """Lay the containers out flat, so that checking them runs no Python code."""
        filled = [each for each in self.contents if each.items]
        self._flat = (
            [each.views[0] for each in self.contents],
            [len(each.items) for each in self.contents],
            [view for each in filled for view in each.views],
            [item for each in filled for item in chain(each.items, each.keys or ())],
        )
        self.memory = Ranges(each.storage.extent for each in self.arrays)
        self._objects = [each.value for each in self.instances]
        self._kinds = [each.kind for each in self.instances]
        self._namespaces = [each.namespace for each in self.instances]

    def holds(self) -> bool:
        if self.native_guards and self.native_guards():
            return True
        sized, lengths, views, items = self._flat
        if not (
            list(map(len, sized)) == lengths
            and all(map(is_, chain.from_iterable(views), items))
            and all(map(is_, map(type, self._objects), self._kinds))
            and all(map(is_, map(vars, self._objects), self._namespaces))
        ):
            if _first_change(chain(self.contents, self.instances)):
                return False
            for each in self.contents:  # only rebound to equal values
                each.read()
            self.compile()
        return not _first_change(chain(self.cells, self.arrays, self.host_arrays))

    def change(self) -> Change | None:
        return _first_change(self._guarded())

    def _guarded(self) -> Iterable[Record]:
        return chain(self.contents, self.instances, self.cells, self.arrays, self.host_arrays)

    def mark(self) -> list[Seen]:
        """The unguarded state as it is now, before a call."""
        return [Seen(each.cell, each.cell.get()) for each in self.unguarded]

    def change_since(self, mark: list[Seen]) -> Change | None:
        """What a call did to the host's state."""
        return self.change() or self.drawn_since(mark)

    def changes_since(self, mark: list[Seen]) -> list[Change]:
        """Every one, and each attribute apart."""
        drawn = (each for each in mark if each.cell.kind == "host_random")
        changes: list[Change] = []
        for each in chain(self._guarded(), drawn):
            if change := each.change():
                is_object = isinstance(each, Contents) and each.step == ".{}"
                changes += (each.rebindings() if is_object else []) or [change]  # type: ignore[union-attr]
        return changes

    def drawn_since(self, mark: list[Seen]) -> Change | None:
        return _first_change(each for each in mark if each.cell.kind == "host_random")

    def within_eager_reach(self, given: Container[int]) -> Snapshot | None:
        """The guarded state that eager functions name, or are `given`, if there is any."""
        names, part = self.eager_names, Snapshot()

        def is_named(path: str) -> bool:
            return not names.isdisjoint(re.findall(r"\w+", path))

        part.contents = [
            each
            for each in self.contents
            if id(each.container) in given
            or is_named(each.path)
            or (each.step == ".{}" and not each.owner and not names.isdisjoint(each.keys or ()))
        ]
        part.cells = [each for each in self.cells if is_named(each.cell.name)]
        part.arrays = [each for each in self.arrays if is_named(each.path)]
        part.host_arrays = list(self.host_arrays) if names else []
        part.compile()
        return part if any(True for _ in part._guarded()) else None

    @contextmanager
    def substituted(self, swaps: dict[int, Any]) -> Iterator[None]:
        """Put other arrays, by id, wherever the state holds them."""
        with ExitStack() as undo:
            for cell in self._cells_holding_arrays() if swaps else ():
                old = cell.get()
                if cell.set and (new := _swapped(old, swaps)) is not old:
                    cell.set(new)
                    undo.callback(_put_back, cell, old, new)
            yield

    def _cells_holding_arrays(self) -> Iterator[Cell]:
        yield from (each.cell for each in self.cells)
        for each in self.contents:
            container = each.container
            kinds = (kind for kind in (dict, list, deque) if isinstance(container, kind))
            base: Any = next(kinds, None)
            for key in (each.keys or range(len(each.items))) if base else ():
                get = partial(container.get if base is dict else container.__getitem__, key)
                yield Cell(each.path, get, partial(base.__setitem__, container, key))

    @contextmanager
    def scrambled(self) -> Iterator[list[Seen]]:
        """For a capture, which draws nothing. Gives the random states that must not move."""
        saved = [each for each in self.mark() if each.cell.scramble]
        try:
            for each in saved:
                each.cell.scramble()  # type: ignore[misc]
            yield [Seen(each.cell, each.cell.get()) for each in saved]
        finally:
            for each in saved:
                each.restore()

    def guard_gradients(self, mark: list[Seen], is_used: Callable[[Any], bool]) -> bool:
        """Whether a capture has left the gradients alone. If not, they count from now on."""
        gradients = [each for each in mark if each.cell.kind == "gradient"]
        if not any(each.change() or is_used(each.value) for each in gradients):
            return True
        self.reads_gradients = True
        self.cells += (each for each in gradients if not each.cell.set)
        return False

    def restore(self, mark: list[Seen]) -> Change | None:
        """Put everything back. Gives what could not be, if anything."""
        lost = None
        for record in chain(self._guarded(), mark):
            if change := record.change():
                try:
                    record.restore()
                except (LookupError, AttributeError, TypeError, ValueError):
                    lost = lost or change
        return lost


def _first_change(records: Iterable[Record]) -> Change | None:
    for record in records:
        if change := record.change():
            return change
    return None


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    if type(value) is weakref.ref and id(value()) in swaps:
        return weakref.ref(swaps[id(value())])
    if type(value) is not tuple:
        return swaps.get(id(value), value)
    items = tuple([_swapped(item, swaps) for item in value])
    return value if all(map(is_, items, value)) else items


def _put_back(cell: Cell, old: Any, new: Any) -> None:
    with suppress(IndexError):  # what the function has changed is found later
        if cell.set and cell.get() is new:
            cell.set(old)
