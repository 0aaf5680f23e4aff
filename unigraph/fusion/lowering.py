"""Expresses each result that a group stores in terms of memory, with the others inlined."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unigraph.driver.layout import Layout
from unigraph.fusion.dataflow import ALIGNMENT, View
from unigraph.fusion.expression import (
    Apply,
    Expression,
    Read,
    RowMoments,
    RowSum,
    Scalar,
    Select,
    reads_in,
)
from unigraph.fusion.indices import Index, digit, weighted_sum
from unigraph.fusion.instructions import (
    LANE,
    Compute,
    InRange,
    Instruction,
    Load,
    Moments,
    Pointer,
    Section,
    Space,
    Store,
    Sum,
)

SMALL = 1 << 16  # elements; fewer leave the GPU idle, so only the latency counts
_MOST_REPEATS, _MOST_REPEATS_IF_SMALL = 12, 96  # operators that an element computes again
_MOST_PARAMETERS = 384
_MOST_DIGITS = 64  # in an index, which may double with each rearrangement that is inlined
_MOST_LANES, _MOST_THREADS, _USUAL_THREADS = 8, 1024, 256
Indices = tuple[Index, ...]


class Member(NamedTuple):
    name: str
    expression: Expression
    given: tuple[View, ...]
    target: View
    is_stored: bool


class Lowered(NamedTuple):
    sections: list[Section]
    pointers: list[Pointer]
    scalars: list[Scalar]

    @property
    def loaded(self) -> set[View]:
        return {view for section in self.sections for view, _ in section.loaded}


class Cut(Exception):
    """One kernel will not do. This member should start another."""

    def __init__(self, member: int) -> None:
        self.member = member


def lower(members: Sequence[Member]) -> Lowered:
    sources = list(_sources(members))
    stored = _by_space(members, sources)
    sections = [_best_section(members, sources, *each) for each in stored.items()]
    for section, numbers in zip(sections, stored.values(), strict=True):
        for at, store in zip(numbers, section.stores, strict=True):
            if _races(members, at, section, store, sections):
                raise Cut(at)
    instructions = [each for section in sections for each in section.instructions]
    pointers = [each.pointer for each in instructions if isinstance(each, Load)]
    pointers += (each.pointer for section in sections for each in section.stores)
    scalars = (each for each in instructions if isinstance(each, Scalar))
    lowered = Lowered(sections, list(dict.fromkeys(pointers)), list(dict.fromkeys(scalars)))
    if len(lowered.pointers) + len(lowered.scalars) > _MOST_PARAMETERS:
        raise Cut(len(members) // 2)
    return lowered


def _size(layout: Layout) -> int:
    return math.prod(layout.shape)


def _sources(members: Sequence[Member]) -> Iterator[dict[int, int]]:
    """For each member, by slot: the earlier one whose result it reads. The rest is in memory."""
    writers: dict[int, list[int]] = {}
    for at, member in enumerate(members):
        found = {}
        for slot in {each.slot for each in reads_in(member.expression)}:
            view = member.given[slot]
            for writer in reversed(writers.get(view.buffer, ())):
                if (target := members[writer].target).overlaps(view):
                    if not target.covers(view) or target.layout.dtype != view.layout.dtype:
                        raise Cut(at)
                    found[slot] = writer
                    break
        writers.setdefault(member.target.buffer, []).append(at)
        yield found


def _by_space(members: Sequence[Member], sources: list[dict[int, int]]) -> dict[Space, list[int]]:
    """The stored members. One that needs a row's sum goes with that row."""
    summed: list[set[Space]] = []
    for at, member in enumerate(members):
        sums = (each for each in reads_in(member.expression) if not isinstance(each, Read))
        layouts = (member.given[each.slot].layout for each in sums)
        spaces = {Space(_size(each), each.shape[-1]) for each in layouts}
        spaces = spaces.union(*(summed[each] for each in sources[at].values()))
        fits = (_size(member.target.layout) in (size, size // columns) for size, columns in spaces)
        if len(spaces) > 1 or not all(fits):
            raise Cut(at)
        summed.append(spaces)
    with_rows = {space.size: space for spaces in summed for space in spaces}
    stored: dict[Space, list[int]] = {}
    for at, member in enumerate(members):
        if member.is_stored:
            size = _size(member.target.layout)
            space = min(summed[at], default=with_rows.get(size, Space(size)))
            stored.setdefault(space, []).append(at)
    return stored


def _races(
    members: Sequence[Member], at: int, own: Section, store: Store, sections: list[Section]
) -> bool:
    """Only the thread that stores an element may load it."""
    target = members[at].target
    if any(each.is_stored and each.target.overlaps(target) for each in members[:at]):
        return True
    return any(
        section is not own or (view.layout.dtype, offset) != (store.pointer.dtype, store.offset)
        for section in sections
        for view, offset in section.loaded
        if view.overlaps(target)
    )


def _best_section(
    members: Sequence[Member], sources: list[dict[int, int]], space: Space, stored: list[int]
) -> Section:
    def built(lanes: int, are_neighbours: bool) -> Section:
        return _Builder(members, sources, Section(space, lanes, are_neighbours)).build(stored)

    narrowest = min(members[at].target.layout.itemsize for at in stored)
    lanes = 1 if space.size < SMALL else min(max(ALIGNMENT // narrowest, 4), _MOST_LANES)
    if columns := space.columns:
        fitting = [n for n in (1, 2, 4, 8) if not columns % n and columns <= n * _MOST_THREADS]
        if not fitting:
            raise Cut(stored[-1])
        good = (n for n in fitting if n >= lanes and columns <= n * _USUAL_THREADS)
        return built(next(good, fitting[-1]), True)
    if space.size % lanes == 0:
        section = built(lanes, True)
        offsets = [offset for _, offset in section.loaded] + [e.offset for e in section.stores]
        vectors = [section.vector_start(each) is not None for each in offsets if each.uses(LANE)]
        if 2 * sum(vectors) >= len(vectors):
            return section
    return built(lanes, False)


class _NotYet(Exception):
    """A member's value is needed first. Chains are too long to follow by recursion."""


class _Builder:
    def __init__(
        self, members: Sequence[Member], sources: list[dict[int, int]], section: Section
    ) -> None:
        self._members, self._sources, self._section = members, sources, section
        self._positions: dict[Instruction, int] = {}
        self._values: dict[tuple[int, Indices], int] = {}
        self._evaluations: Counter[int] = Counter()
        self._spare = _MOST_REPEATS_IF_SMALL if section.space.size < SMALL else _MOST_REPEATS

    def build(self, stored: Sequence[int]) -> Section:
        section = self._section
        for at in stored:
            buffer, layout = self._members[at].target
            is_per_row = _size(layout) != section.space.size
            indices = _in_memory_order(section.row if is_per_row else section.element, layout)
            offset, value = _offset(layout, indices), self._value_of(at, indices)
            section.stores.append(Store(Pointer(buffer, layout.dtype), offset, value, is_per_row))
        section.instructions = list(self._positions)
        return section

    def _value_of(self, member: int, indices: Indices) -> int:
        wanted = [(member, indices)]
        while wanted:
            at, where = key = wanted[-1]
            try:
                if key not in self._values:
                    self._values[key] = self._emit(at, self._members[at].expression, where)
                    self._count_evaluation(at)
                wanted.pop()
            except _NotYet as missing:
                wanted.append(missing.args)
        return self._values[member, indices]

    def _count_evaluation(self, at: int) -> None:
        member, size = self._members[at], self._section.space.size
        self._evaluations[at] += 1
        self._spare -= self._evaluations[at] * size > _size(member.target.layout)
        if self._spare < 0:
            later = range(at + 1, len(self._members))
            reshaping = (each for each in later if self._reads_otherwise(each, at))
            raise Cut(next(reshaping, len(self._members) // 2))

    def _reads_otherwise(self, reader: int, earliest: int) -> bool:
        """Whether it takes a recent member's elements at other places than its own."""
        member = self._members[reader]
        return any(
            member.given[slot] != (target := self._members[source].target)
            or member.target.layout.shape != target.layout.shape
            or any(getattr(each, "shifts", ()) for each in reads_in(member.expression))
            for slot, source in self._sources[reader].items()
            if source >= earliest
        )

    def _add(self, instruction: Instruction) -> int:
        return self._positions.setdefault(instruction, len(self._positions))

    def _emit(self, at: int, expression: Expression, indices: Indices) -> int:
        match expression:
            case Scalar():
                return self._add(expression)
            case Apply(code, dtype, operands):
                values = tuple([self._emit(at, each, indices) for each in operands])
                return self._add(Compute(code, values, dtype))
            case Select(axis, within, inside, outside, dtype):
                values = self._emit(at, inside, indices), self._emit(at, outside, indices)
                values = self._add(InRange(indices[axis], within)), *values
                return self._add(Compute("{0} ? {1} : {2}", values, dtype))
            case Read(slot):
                member = self._members[at]
                shapes = member.given[slot].layout.shape, member.target.layout.shape
                return self._read(at, slot, _mapped(expression, indices, *shapes))
            case RowSum(slot, order):
                member, section = self._members[at], self._section
                shape = member.target.layout.shape
                if _offset(Layout.row_major(0, shape, "uint8", 0), indices) != section.row:
                    raise Cut(at + 1)
                summands = _in_memory_order(section.element, member.given[slot].layout)
                return self._add(Sum(self._read(at, slot, summands), order))
            case RowMoments(slot, interpolates):
                layout = self._members[at].given[slot].layout
                position = _offset(Layout.row_major(0, layout.shape, "uint8", 0), indices)
                if position != self._section.element:
                    raise Cut(at + 1)
                value = self._add(Compute("{0}", (self._read(at, slot, indices),), "float32"))
                return self._add(Moments(value, interpolates))
        raise AssertionError("A rule's formula is chosen before it is lowered.")

    def _read(self, at: int, slot: int, indices: Indices) -> int:
        buffer, layout = view = self._members[at].given[slot]
        if (source := self._sources[at].get(slot)) is None:
            offset = _offset(layout, indices)
            self._section.loaded.add((view, offset))
            return self._add(Load(Pointer(buffer, layout.dtype), offset, layout.dtype))
        if (dense := self._members[source].target.layout) != layout:
            within = layout._replace(address=layout.address - dense.address)
            indices = _in_memory_order(_offset(within, indices), dense)
        if (source, indices) not in self._values:
            if any(each.digits > _MOST_DIGITS for each in indices):
                raise Cut(at)
            raise _NotYet(source, indices)
        return self._values[source, indices]


def _offset(layout: Layout, indices: Indices) -> Index:
    strides = [stride // layout.itemsize for stride in layout.strides]
    return weighted_sum(zip(indices, strides, strict=True), layout.address // layout.itemsize)


def _in_memory_order(position: Index, layout: Layout) -> Indices:
    """The indices of an array's nth element, counted by rising address."""
    indices, inner = [Index()] * len(layout.shape), 1
    for axis in sorted(range(len(indices)), key=layout.strides.__getitem__):
        indices[axis] = digit(position, inner, layout.shape[axis])
        inner *= layout.shape[axis]
    return tuple(indices)


def _mapped(
    read: Read, indices: Indices, shape: tuple[int, ...], whole: tuple[int, ...]
) -> Indices:
    axes = read.axes or range(len(whole) - len(shape), len(whole))
    return tuple(
        indices[axis]
        if size == whole[axis] and not shift
        else digit(weighted_sum([(indices[axis], 1)], -shift % size), 1, size)
        for axis, size, shift in zip(axes, shape, read.shifts or [0] * len(shape), strict=True)
    )
