"""Ranges of device memory, and arrays that imitate others."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from unigraph.backend.contract import Backend
from unigraph.driver.layout import Extent, Layout

T = TypeVar("T")

ALIGNMENT = 16  # what kernels and compilers specialise on


def alignment_of(layout: Layout) -> int:
    """Return the modulus of an array's address that kernels may go by.

    One element is read alike wherever it lies, so the items of `for t in timesteps` share a graph.
    """
    return 1 if layout.nbytes == layout.itemsize < ALIGNMENT else ALIGNMENT


def overlapping(extents: dict[int, Extent]) -> list[tuple[Extent, list[int]]]:
    """The numbers in groups that share memory, each with the range that it covers."""
    groups: list[tuple[Extent, list[int]]] = []
    empty = []
    for extent, number in sorted(zip(extents.values(), extents, strict=True)):
        if extent.start == extent.stop:
            empty.append((extent, [number]))
        elif groups and extent.start < groups[-1][0].stop:
            (start, stop), numbers = groups.pop()
            numbers.append(number)
            groups.append((Extent(start, max(stop, extent.stop)), numbers))
        else:
            groups.append((extent, [number]))
    return groups + empty


class Ranges:
    """A set of addresses."""

    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        self.extents: list[Extent] = []
        self._stops: list[int] = []
        merged, stops = self.extents, self._stops
        for extent in sorted(set(extents)):
            start, stop = extent
            if stops and start < stops[-1]:
                if stop > stops[-1]:
                    merged[-1], stops[-1] = Extent(merged[-1].start, stop), stop
            elif stop > start:
                merged.append(extent)
                stops.append(stop)

    @property
    def nbytes(self) -> int:
        return sum(stop - start for start, stop in self.extents)

    def overlaps(self, extent: Extent) -> bool:
        at = bisect.bisect_right(self._stops, extent.start)
        return at < len(self._stops) and self.extents[at].overlaps(extent)


class Index(Generic[T]):
    """Finds things by the memory that they cover."""

    def __init__(self, items: Iterable[tuple[Extent, T]]) -> None:
        self._items = list(items)
        groups = overlapping({at: extent for at, (extent, _) in enumerate(self._items)})
        self._groups = [group for group in groups if group[0].stop > group[0].start]
        self._stops = [extent.stop for extent, _ in self._groups]

    def overlapping(self, extent: Extent) -> list[T]:
        """In the order in which they were given."""
        found: list[int] = []
        at = bisect.bisect_right(self._stops, extent.start)
        while at < len(self._groups) and self._groups[at][0].start < extent.stop:
            found += self._groups[at][1]
            at += 1
        items = map(self._items.__getitem__, sorted(found))
        return [item for own, item in items if own.overlaps(extent)]


def without_broadcast(layout: Layout) -> Layout:
    """The layout of a copy: each element once, as plain bytes where they are packed."""
    if 0 in layout.strides:
        steps = zip(layout.shape, layout.strides, strict=True)
        shape = tuple(size if stride else min(size, 1) for size, stride in steps)
        layout = layout._replace(shape=shape)
    if layout.is_dense:
        return Layout.of_bytes(layout.extent, layout.device)
    return layout


def family_of(backend: Backend, array: Any) -> int:
    autograd = backend.semantics.autograd
    return autograd.family(array) if autograd else 0


def apart(backend: Backend, array: Any) -> Any:
    """The same memory, in a family of its own."""
    autograd = backend.semantics.autograd
    return autograd.detached(array) if autograd else array


class Imitation:
    """Makes arrays with the strides, alignment, overlap and families of a group of others."""

    def __init__(self, backend: Backend, extent: Extent, arrays: Sequence[Any]) -> None:
        self.backend = backend
        self.layouts = layouts = list(map(backend.layout, arrays))
        self._families = [family_of(backend, array) for array in arrays]
        first = layouts[0]
        self.start = extent.start - extent.start % ALIGNMENT
        self.is_simple = len(layouts) == 1 and first == Layout.row_major(
            self.start, first.shape, first.dtype, first.device
        )
        self._count = -((self.start - extent.stop) // first.itemsize)
        # Where a backend has two array types, this says which; it must not hold the memory.
        self.like = backend.empty((0,), first.dtype, first.device, arrays[0])

    def moved(self, layouts: list[Layout]) -> Imitation:
        """Return the imitation of the same arrays, which now lie at another aligned address."""
        moved = copy.copy(self)
        moved.layouts, moved.start = (
            layouts,
            self.start + layouts[0].address - self.layouts[0].address,
        )
        return moved

    def allocate(self) -> tuple[list[Any], int]:
        """The arrays, and how far they lie from the originals."""
        backend, first = self.backend, self.layouts[0]
        shape = first.shape if self.is_simple else (self._count,)
        base = backend.empty(shape, first.dtype, first.device, self.like)
        shift = backend.layout(base).address - self.start
        if self.is_simple:
            return [base], shift
        bases = {each: apart(backend, base) for each in set(self._families) - {self._families[0]}}
        return [
            backend.semantics.view(
                bases.get(family, base), each._replace(address=each.address + shift)
            )
            for family, each in zip(self._families, self.layouts, strict=True)
        ], shift

    def allocate_one(self) -> Any:
        return self.allocate()[0][0]
