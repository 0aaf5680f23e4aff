"""Lets a listing write arrays from before the call, though a check may fail after such a write.

The call then runs eagerly, and so makes the same writes again. That does no harm if they only
overwrite, as `keys[:, position] = key` does. Memory that has been read by then, as by
`position += 1`, is saved ahead of the write and restored.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence, Set
from functools import partial
from itertools import pairwise
from typing import Any

from unigraph.backend import Backend, CallKind, Extent, Layout
from unigraph.backend.memory import Ranges, overlapping, without_broadcast
from unigraph.runner.guards.hold import Hold, has_other_threads
from unigraph.runner.policy import thresholds
from unigraph.runner.replay.snapshot import Snapshot
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.listing import Expected, Line, Value

Operands = Sequence[tuple[Any, Value | None]]
"""The arrays of one public call, each with its value. A part of the state has none."""


class Undo:
    """Copies of the arrays that one call has saved so far."""

    def __init__(self, place: Placement) -> None:
        self._place = place
        self._snapshot: Snapshot | None = None
        self._saved: set[Layout] = set()

    def await_others(self, hold: Hold) -> bool:
        """Let the held threads' writes land, which `restore` would undo. Return whether they do."""
        if not has_other_threads():
            return True
        if have_ended := hold.await_operators():
            self._place.backend.device(self._place.device).synchronize()
        return have_ended

    def save(self, *arrays: Any) -> None:
        layouts = (without_broadcast(self._place.backend.layout(each)) for each in arrays)
        new = {each for each in layouts if each.nbytes} - self._saved
        self._snapshot = self._snapshot or Snapshot(*self._place)
        self._snapshot.add(new)
        self._saved |= new

    def restore(self) -> None:
        """Put the arrays back, and wait for that, since other threads have other streams."""
        if self._snapshot:
            backend, index = self._place
            self._snapshot.restore()
            backend.device(index).synchronize(backend.stream_handle(index))
            self.clear()

    def clear(self) -> None:
        if self._snapshot:
            self._snapshot, self._saved = None, set()


class OlderMemory:
    """Follows which of the memory from before the call a dry run has read, and has written."""

    def __init__(self, place: Placement) -> None:
        self.undo = Undo(place)
        """Takes back all of the dry run's writes."""
        self._saved_bytes = 0  # by each replay
        self._backend, self._memory_of = place.backend, place.backend.semantics.memory_of
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._state: set[int] = set()
        self._extents: dict[int, Extent] = {}
        self._uses: list[tuple[Line, Set[int]]] = []
        # The rest belongs to the public call that is running.
        self._operands: list[tuple[int, Any, Value | None]] = []
        self._saves: dict[int, Any] = {}

    @property
    def has_written(self) -> bool:
        return bool(self._written)

    def obstacle(self) -> str | None:
        """Return why the run's writes rule a listing out, if they do."""
        if self._saved_bytes > thresholds.MOST_COPIED_BACK:
            return "it reads too much of its state before it writes that in place"
        groups = (group for _, group in overlapping(self._extents) if len(group) > 1)
        if self._written and any(not self._written.isdisjoint(each) for each in groups):
            return "it writes memory that two storages share, as after from_dlpack"
        return None

    def begin_call(self, operands: Operands, kind: CallKind) -> None:
        older = [(array, own) for array, own in operands if not own or own.is_old]
        self._operands, self._saves = [(self._memory_of(a), a, own) for a, own in older], {}
        if older and kind is not CallKind.LAYOUT:
            is_spared = kind in (CallKind.STORE, CallKind.VIEW) and older[0][0] is operands[0][0]
            self._read.update(each[0] for each in self._operands[is_spared:])
            for memory, array, own in self._operands:
                if memory not in self._extents:
                    self._extents[memory] = self._backend.storage(array).extent
                self._state.update(() if own else [memory])

    def note_view(self, results: Iterable[Any]) -> None:
        """Take a call of the kind `VIEW` for a read, if it has given a copy."""
        given = {each[0] for each in self._operands}
        if given and not given.issuperset(map(self._memory_of, results)):
            self._read |= given

    def before_writing(self, memories: Container[int]) -> None:
        for memory, array, own in (each for each in self._operands if each[0] in memories):
            self.undo.save(array)
            self._written.add(memory)
            if memory in self._read and id(array) not in self._saves:
                self._saves[id(array)] = own or array
                self._saved_bytes += self._backend.layout(array).nbytes

    def end_call(self, line: Line) -> None:
        line.saves = list(self._saves.values())
        if self._operands and not line.is_question:
            self._uses.append((line, {each[0] for each in self._operands}))
        self._operands, self._saves = [], {}

    def finish(self, arguments: dict[Value, Any]) -> list[Line]:
        """Keep the lines that use written memory out of graphs. Return any check to come first.

        That is of which arguments share memory, since a graph works on copies of some.
        """
        if not self._written:
            return []
        for line, memories in self._uses:
            line.is_ungraphable |= not self._written.isdisjoint(memories)
        sharing = partial(
            _sharing, self._backend, Ranges(map(self._extents.__getitem__, self._state))
        )
        expected = Expected(sharing(*arguments.values()))
        return [Line(sharing, tuple(arguments), {}, expected, is_ungraphable=True)]


def _sharing(backend: Backend, state: Ranges, *arrays: Any) -> list[object]:
    """Describe how the arrays' storages overlap the state, and each other."""
    extents, first = [backend.storage(each).extent for each in arrays], dict[Extent, int]()
    owners = [e if state.overlaps(e) else first.setdefault(e, at) for at, e in enumerate(extents)]
    return [*owners, *(first[b] for a, b in pairwise(sorted(first)) if a.overlaps(b))]
