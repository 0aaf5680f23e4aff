"""Makes the caller's arrays the only ones that count during an eager call.

A graph works on copies of its arguments, and an eager function may reach an argument in any way,
as through a global. So whatever the graph may have written goes back before the call, the function
is given the caller's own arrays, and they are copied in again before the next work that uses them.
Nothing has to tell whether a write took place.

An argument that lies in the graph's pool, as a borrowed result does, expires as the replay starts.
Its copy alone counts from then on, so a graph that calls the user's code takes no such argument. A
change to one of the caller's containers stops the replay.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unigraph.backend import Layout, Stream, backend_of
from unigraph.backend.memory import Index, Ranges, apart
from unigraph.capture.breaks import Break
from unigraph.capture.ops import Value
from unigraph.capture.program import Program
from unigraph.capture.segment import Segment
from unigraph.runner.state.edits import Edit, EditWatch


class Part(NamedTuple):
    """An array that an eager function is given, which is an argument or a view of one."""

    leaf: int
    view: Layout | None  # its address counts from the argument's
    positions: list[int]
    """Its places among the function's arrays."""
    is_apart: bool = False  # to autograd, as a detached array is


class Access(NamedTuple):
    """What one eager call can get at."""

    leaves: frozenset[int]
    """The caller's arrays that it may reach."""
    parts: list[Part]
    """What it is given of those."""
    lent: frozenset[int]
    """Other leaves, whose copies it is given."""


class Copies(NamedTuple):
    """What a capture has shown of the graph's copies of its arguments."""

    buffers: Mapping[int, Layout]
    """The copies' memory, by leaf."""
    written: Collection[int]
    """The leaves that a replay copies back at its end."""
    outlived: Mapping[int, Any]
    """The leaves whose copies the call frees, each with the steps at which it still has them."""
    containers: Sequence[int]
    """The places of the caller's lists, dicts and records among the arguments' parts."""
    is_opaque: bool
    """Whether kernels may use the copies unseen."""
    pool: Ranges
    """The memory of the graph's pool, if an argument may lie there."""
    runs_users_code: bool


class _Plan(NamedTuple):
    """What a replay does around one eager call. Each collection holds leaves."""

    copied_back: frozenset[int]
    parts: list[Part]
    checked: frozenset[int]
    """Those whose layouts have to be as they were, after the call."""
    copied_in: frozenset[int]
    stale: frozenset[int]
    """Those whose copies may be out of date from then on."""
    is_idle: bool = False
    """Whether there is nothing to do before the call or after it."""

    def leaves(self) -> frozenset[int]:
        """Return the leaves that this plan copies, checks or passes."""
        return self.copied_back | self.checked | {each.leaf for each in self.parts}


class CallerArrays:
    """The arguments to synchronize around one graph's eager calls. It is false if there is none."""

    def __init__(self, program: Program, accesses: Mapping[Break, Access], copies: Copies) -> None:
        self._backend, self._copy = program.backend, program.device.copy
        self._buffers, self._pool = copies.buffers, copies.pool
        self.expiring = copies.pool if copies.runs_users_code else Ranges()
        """The memory in which no argument may lie, since an eager call could find it expired."""
        # By the id of each step, which holds this object.
        self._plans = dict(zip(map(id, accesses), _plans(program, accesses, copies), strict=True))
        reached = {leaf for each in accesses.values() for leaf in each.leaves}
        self._watched = {n for each in self._plans.values() for n in each.leaves()} & reached
        self._containers = copies.containers
        # The rest belongs to the call that is being replayed.
        self._leaves: Sequence[Any] = ()
        self._layouts: dict[int, Layout] = {}  # empty in a profile, which has no arguments
        self._stale: Collection[int] = ()
        self._edits: EditWatch | None = None

    def __bool__(self) -> bool:
        return bool(self._watched or self._containers)

    def concerns(self, step: Break) -> bool:
        """Return whether the caller's arguments need any copy, check or note around a step."""
        return not self._plans[id(step)].is_idle

    def begin(self, leaves: Sequence[Any]) -> None:
        """Start a replay, whose arguments have just been copied in."""
        layouts = {n: backend_of(leaves[n]).layout(leaves[n]) for n in self._watched}
        if self._pool.extents:
            layouts = {n: e for n, e in layouts.items() if not self._pool.overlaps(e.extent)}
        self._leaves, self._layouts = leaves, layouts
        if self._containers:
            self._edits = EditWatch([leaves[at] for at in self._containers])

    def end(self) -> None:
        self._leaves, self._layouts, self._stale, self._edits = (), {}, (), None

    def changed(self) -> list[tuple[Edit, Edit]]:
        """Return the caller's containers that have changed, each as it was and as it is."""
        return self._edits.changes() if self._edits else []

    def is_stale(self, leaf: int) -> bool:
        """Return whether an argument may be newer than its copy, at this point of the replay."""
        return leaf in self._stale and leaf in self._layouts

    def before(self, step: Break, stream: Stream) -> dict[int, Any]:
        """Bring the caller's arrays up to date. Return those to give the function, by position."""
        plan, layouts, given = self._plans[id(step)], self._layouts, {}
        for leaf in plan.copied_back:
            if leaf in layouts:
                buffer = self._buffers[leaf]
                self._copy(buffer._replace(address=layouts[leaf].address), buffer, stream.handle)
        for part in plan.parts:
            if part.leaf in layouts:
                array = self._array_for(part)
                for at in part.positions:
                    given[at] = array
        return given

    def after(self, step: Break, stream: Stream) -> str | None:
        """Take in an eager call's writes. Return why the copies cannot be mended, if so."""
        plan, layouts, leaves = self._plans[id(step)], self._layouts, self._leaves
        for leaf in plan.checked:
            if leaf in layouts and backend_of(leaves[leaf]).layout(leaves[leaf]) != layouts[leaf]:
                self._stale = plan.stale | plan.copied_in
                return "it reshaped or moved an argument of the graphed function"
        for leaf in plan.copied_in:
            if leaf in layouts:
                buffer = self._buffers[leaf]
                self._copy(buffer, buffer._replace(address=layouts[leaf].address), stream.handle)
        self._stale = plan.stale
        return None

    def _array_for(self, part: Part) -> Any:
        array, view, semantics = self._leaves[part.leaf], part.view, self._backend.semantics
        if part.is_apart or semantics.requires_gradient(array):  # the graph has its own history
            array = apart(self._backend, array)
        if view is None:
            return array
        address = self._layouts[part.leaf].address + view.address
        return semantics.view(array, view._replace(address=address))


def _plans(program: Program, accesses: Mapping[Break, Access], copies: Copies) -> Iterator[_Plan]:
    steps, index = list(accesses), Index((e.extent, leaf) for leaf, e in copies.buffers.items())
    work = list(_work_between(program, steps, copies, index))
    newer: frozenset[int] = frozenset()  # the copies that may be newer than their arguments
    stale: frozenset[int] = frozenset()
    for at, (step, (leaves, parts, lent)) in enumerate(accesses.items()):
        was_stale = stale
        newer |= work[at].written | lent
        copied_back, newer, stale = newer & leaves, newer - leaves, stale | leaves
        used, written, checked = *work[at + 1], stale
        if step is steps[-1]:
            written = written.union(copies.written)
            if not copies.runs_users_code:  # a library reshapes at most what it is given
                checked &= {each.leaf for access in accesses.values() for each in access.parts}
        else:
            following = accesses[steps[at + 1]]
            written |= following.lent
            checked = frozenset(each.leaf for each in following.parts)
        # A copy that is to go back has to be whole, with all that shares its memory.
        used = used.union(*(index.overlapping(copies.buffers[each].extent) for each in written))
        freed = (leaf for leaf, held_at in copies.outlived.items() if step not in held_at)
        copied_in = (stale & used).difference(freed)
        stale -= copied_in
        plan = _Plan(copied_back, parts, checked | copied_in, copied_in, stale)
        yield plan._replace(is_idle=not (plan.leaves() or stale != was_stale or copies.containers))


class _Work(NamedTuple):
    """The leaves whose copies the graph may use and write, between two eager calls."""

    used: frozenset[int]
    written: frozenset[int]


def _work_between(
    program: Program, steps: Sequence[Break], copies: Copies, index: Index[int]
) -> Iterator[_Work]:
    """Yield the work ahead of each eager call, and then that after the last."""
    if copies.is_opaque:
        has_work, breaks = [False], set(map(id, steps))
        for each in program.steps:
            if id(each) in breaks:
                has_work.append(False)
            else:
                has_work[-1] |= not (isinstance(each, Segment) and each.is_empty)
        for leaves in (frozenset(copies.buffers if each else ()) for each in has_work):
            yield _Work(leaves, leaves)
        return

    def leaves_in(values: Iterable[Value]) -> frozenset[int]:
        return frozenset(leaf for each in values for leaf in index.overlapping(each.layout.extent))

    starts, stops = [0, *(e.next_op for e in steps)], [*(e.next_op - 1 for e in steps), None]
    for ops in (program.ops[start:stop] for start, stop in zip(starts, stops, strict=True)):
        written = leaves_in(each for op in ops for each in op.writes)
        yield _Work(written | leaves_in(each for op in ops for each in op.reads), written)
