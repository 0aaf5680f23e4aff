"""Keeps the caller's arrays up to date around eager calls, though the graph works on copies.

An eager function may reach an argument in another way, as through a global. So what the graph has
written to its copy goes back before the call. And the function is lent an alias of the copy, so
autograd has to be told of its writes to that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from unigraph.backend import Layout, Stream, backend_of
from unigraph.backend.memory import Index, Ranges
from unigraph.capture.breaks import Break
from unigraph.capture.ops import Kind, written_by
from unigraph.capture.program import Program


class CallerArrays:
    """The arguments to synchronize around one graph's eager calls. It is false if there is none."""

    def __init__(
        self,
        program: Program,
        steps: Sequence[Break],
        buffers: Mapping[int, Layout],
        versioned: Collection[int],
        pool: Ranges,
    ) -> None:
        """`buffers` are the copies, by leaf. `pool` is the memory that a replay works in."""
        self.leaves: Sequence[Any] = ()
        """The arguments of the call that is being replayed."""
        self.written: dict[Break, list[int]] = {}
        """The leaves that the graph writes ahead of an eager call, and after the one before."""
        self._semantics = program.backend.semantics
        self._copy, self._buffers, self._pool = program.device.copy, buffers, pool
        self._lent: list[tuple[Break, int, int]] = []  # each with a position in it, and a leaf
        start, copies = 0, Index((each.extent, leaf) for leaf, each in buffers.items())
        for step in steps:
            ops, start = program.ops[start : step.next_op], step.next_op
            writes = written_by(each for each in ops if each.kind is not Kind.EAGER_CALL)
            if leaves := {n for each in writes for n in copies.overlapping(each) if n in versioned}:
                self.written[step] = sorted(leaves)
            for at, extent in enumerate(program.backend.layout(e).extent for e in step.arrays):
                self._lent += ((step, at, leaf) for leaf in copies.overlapping(extent))
        self._versions = self._versions_now()

    def __bool__(self) -> bool:
        return bool(self.written or self._lent)

    def _versions_now(self) -> list[int]:
        return [self._semantics.version(step.arrays[at]) for step, at, _ in self._lent]

    def note_new_aliases(self) -> None:
        self._versions = self._versions_now()

    def mark_written(self) -> None:
        """Tell autograd of the arguments whose copies an eager call has written."""
        if (versions := self._versions_now()) != self._versions:
            each = zip(self._lent, self._versions, versions, strict=True)
            self._semantics.mark_written([self.leaves[n] for (*_, n), a, b in each if a != b])
            self._versions = versions

    @contextmanager
    def up_to_date(self, step: Break, stream: Stream) -> Iterator[None]:
        """Copy out what has been `written` by an eager call's time, and back what that writes."""
        version = self._semantics.version
        given = {leaf: self.leaves[leaf] for leaf in self.written[step]}
        copied = [(n, at, version(each)) for n, each in given.items() if (at := self._layout_of(n))]
        for leaf, argument, _ in copied:
            self._copy(argument, self._buffers[leaf], stream.handle)
        try:
            yield
        finally:
            for leaf, argument, before in copied:
                if version(given[leaf]) != before:
                    self._copy(self._buffers[leaf], argument, stream.handle)

    def _layout_of(self, leaf: int) -> Layout | None:
        """Return an argument's layout, unless it is a borrowed result in the replay's way."""
        address = backend_of(self.leaves[leaf]).layout(self.leaves[leaf]).address
        layout = self._buffers[leaf]._replace(address=address)
        return None if self._pool.overlaps(layout.extent) else layout
