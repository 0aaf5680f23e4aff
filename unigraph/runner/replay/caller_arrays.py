"""Keeps the caller's arrays and the graph's copies of them alike around eager calls.

An eager function may reach an argument in another way, as through a global. So what has been
written to the copy goes back before the call. What the function writes to the argument is copied
in before the next work that uses it. An argument that the graph only reads is copied in
regardless, since a kernel can write it unseen. For the others, version counters show both kinds of
write.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from unigraph.backend import Extent, Layout, Stream, backend_of
from unigraph.backend.memory import Index, Ranges
from unigraph.capture.breaks import Break
from unigraph.capture.ops import Kind, written_by
from unigraph.capture.program import Program


class Copies(NamedTuple):
    """What a capture has shown of the graph's copies of its arguments."""

    buffers: Mapping[int, Layout]
    """The copies' memory, by leaf."""
    layouts: Mapping[int, Layout]
    """The copies with the arguments' shapes and strides, by leaf."""
    written: Collection[int]
    """The leaves that a replay may write, and copies back at its end."""
    versioned: Mapping[Break, Collection[int]]
    """The leaves whose version rises ahead of an eager call, and after the one before."""
    pool: Ranges | None
    """The memory that a replay works in. It is unknown among opaque kernels."""
    may_be_borrowed: bool
    """Whether an argument may be a borrowed result, which lies in the pool."""


class _Plan(NamedTuple):
    """The leaves that matter to one eager call."""

    written: frozenset[int]
    """The leaves that the graph writes ahead of the call, and after the eager call before."""
    unseen: frozenset[int]
    """The leaves that kernels may write meanwhile, without raising a version."""
    lent: list[tuple[int, int]]
    """The leaves whose copies the call is given, each after its position among its arrays."""
    used: frozenset[int]
    """The leaves that are used after the call, up to and including the next eager call."""


class CallerArrays:
    """The arguments to synchronize around one graph's eager calls. It is false if there is none."""

    def __init__(self, program: Program, steps: Sequence[Break], copies: Copies) -> None:
        self._semantics, self._copy = program.backend.semantics, program.device.copy
        self._copies = copies
        self._plans = dict(zip(steps, _plans(program, steps, copies), strict=True))
        self._watched = {n for each in self._plans.values() for n in each.used}
        self._watched.update(n for each in self._plans.values() for _, n in each.lent)
        is_safe = copies.pool is not None and not copies.may_be_borrowed
        self._only_read = self._watched.difference(copies.written) if is_safe else set()
        # The rest belongs to the call that is being replayed.
        self._leaves: Sequence[Any] = ()
        self._versions: dict[int, int] = {}  # of the arguments, when they last matched their copies
        self._lent_versions: list[int] = []
        self._ahead: set[int] = set()  # the copies that an eager call has written
        self._unsure: set[int] = set()  # the copies that a kernel may have written unseen

    def __bool__(self) -> bool:
        return bool(self._watched)

    @property
    def is_in_call(self) -> bool:
        """Whether a call is being replayed. A profile runs the steps with no arguments."""
        return bool(self._leaves)

    def begin(self, leaves: Sequence[Any]) -> None:
        """Start a replay, whose arguments have just been copied in."""
        version = self._semantics.version
        self._leaves, self._versions = leaves, {n: version(leaves[n]) for n in self._watched}

    def end(self) -> None:
        self._leaves = ()
        self._ahead.clear()
        self._unsure.clear()

    def before(self, step: Break, stream: Stream) -> None:
        """Bring the caller's arrays up to date for an eager call."""
        plan, buffers = self._plans[step], self._copies.buffers
        self._unsure |= plan.unseen
        if plan.written or self._ahead:
            for leaf in plan.written | self._ahead:
                if argument := self._layout_of(leaf):
                    self._copy(argument, buffers[leaf], stream.handle)
                    self._unsure.discard(leaf)
            self._ahead.clear()
        if plan.lent:
            self._lent_versions = [self._semantics.version(step.arrays[at]) for at, _ in plan.lent]

    def after(self, step: Break, stream: Stream) -> str | None:
        """Take in an eager call's writes. Return why the copies cannot be mended, if so."""
        plan, semantics, fault = self._plans[step], self._semantics, None
        if plan.lent:
            self._unsure.update(leaf for _, leaf in plan.lent)
            pairs = zip(plan.lent, self._lent_versions, strict=True)
            if written := {
                n for (at, n), old in pairs if semantics.version(step.arrays[at]) != old
            }:
                fault = self._note_written(written)
        for leaf in plan.used:
            if leaf in self._only_read or self._has_changed(leaf):
                fault = self._copy_in(leaf, stream) or fault
        return fault

    def stop(self, stream: Stream) -> None:
        """Update all the copies of a replay that stops midway, since they may be copied back."""
        for leaf in filter(self._has_changed, self._watched):
            self._copy_in(leaf, stream)

    def _note_written(self, written: set[int]) -> str | None:
        """Tell autograd of the arguments whose copies an eager call has written."""
        is_twice = any(self._has_changed(n) and self._fills_storage(n) for n in written)
        self._semantics.mark_written([self._leaves[n] for n in written])
        self._versions |= {n: self._semantics.version(self._leaves[n]) for n in written}
        self._ahead |= written
        return "it wrote an argument both as given and through its own state" if is_twice else None

    def _has_changed(self, leaf: int) -> bool:
        return self._semantics.version(self._leaves[leaf]) != self._versions[leaf]

    def _fills_storage(self, leaf: int) -> bool:
        """Return whether an argument is all of its storage, whose views share a version counter."""
        array = self._leaves[leaf]
        backend = backend_of(array)
        start, stop = backend.storage(array).extent
        return backend.layout(array).nbytes >= stop - start

    def _copy_in(self, leaf: int, stream: Stream) -> str | None:
        array, buffer = self._leaves[leaf], self._copies.buffers[leaf]
        self._versions[leaf] = self._semantics.version(array)
        layout, expected = backend_of(array).layout(array), self._copies.layouts[leaf]
        if layout.shape != expected.shape or not layout.steps_like(expected):
            return "it reshaped an argument through its own state"
        is_safe = leaf not in self._unsure or self._fills_storage(leaf)
        if is_safe and (argument := self._layout_of(leaf)):
            self._copy(buffer, argument, stream.handle)
        return None

    def _layout_of(self, leaf: int) -> Layout | None:
        """Return an argument's layout, unless it may be a borrowed result in the replay's way."""
        address = backend_of(self._leaves[leaf]).layout(self._leaves[leaf]).address
        layout, pool = self._copies.buffers[leaf]._replace(address=address), self._copies.pool
        is_in_way = self._copies.may_be_borrowed if pool is None else pool.overlaps(layout.extent)
        return None if is_in_way else layout


def _plans(program: Program, steps: Sequence[Break], copies: Copies) -> Iterable[_Plan]:
    index = Index((each.extent, leaf) for leaf, each in copies.buffers.items())

    def leaves_in(extents: Iterable[Extent]) -> frozenset[int]:
        return frozenset(leaf for each in extents for leaf in index.overlapping(each))

    starts = [0, *(each.next_op for each in steps)]
    parts = [program.ops[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    for step, before, after in zip(steps, parts, parts[1:], strict=False):
        own = (op for op in before if op.kind not in (Kind.EAGER_CALL, Kind.OPAQUE))
        written = leaves_in(written_by(own)).union(copies.versioned[step])
        unseen = leaves_in(written_by(op for op in before if op.kind is Kind.OPAQUE))
        used = leaves_in(each.layout.extent for op in after for each in (*op.reads, *op.writes))
        if copies.pool is None:
            unseen = used = frozenset(copies.buffers)
        elif step is steps[-1]:
            used = used.union(copies.written)
        extents = enumerate(program.backend.layout(each).extent for each in step.arrays)
        lent = [(at, leaf) for at, extent in extents for leaf in index.overlapping(extent)]
        yield _Plan(written.intersection(copies.buffers), unseen, lent, used)
