"""Gives a replay whose operator raises the effects that an eager call would have had.

Only a host device needs this: there a bad index is an exception, where on a GPU it ends the
context. The replay is taken back to its start, and the call is made eagerly. If an eager function
has run meanwhile, it is taken back to that point, and finishes eagerly from there. Either way the
error comes from the user's own line, after all that precedes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unigraph.backend import Stream
from unigraph.backend.memory import Ranges
from unigraph.capture.ops import Op, written_by
from unigraph.errors import UnigraphError, UnsupportedError
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.script import Frame, GuardFailure
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged
from unigraph.runner.replay.executable import Executable, ReplayFailed, SavedIntermediates
from unigraph.runner.replay.snapshot import Snapshot, device_generators


def add_rollback(executable: Executable, ops: Sequence[Op] | None, guards: GuardSet) -> None:
    """Give a rollback to an executable that can have one. `ops` is None if they may write more."""
    program, outputs = executable.program, executable.outputs
    is_lasting = executable.uses_collectives or executable.uses_raw_pointers
    if is_lasting or not (program.device.is_host and outputs):
        return
    breaks = [each for each in program.steps if isinstance(each, CheckedBreak)]
    state, starts = executable.written, [0, *(each.next_op for each in breaks)]
    written = [list(state.extents) for _ in starts]
    if ops is not None:
        for at, (start, stop) in enumerate(zip(starts, [*starts[1:], None], strict=True)):
            writes = written_by(ops[start:stop])
            written[at] = Ranges(filter(state.overlaps, writes)).extents
    if executable.borrows:  # an earlier result may be among the arguments
        written[0] += (each.extent for each in outputs.copies.values())
    generators = device_generators(guards)
    snapshots = (
        Snapshot.for_replays(program, executable.pool, "errors", each, generators)
        for each in written
    )
    executable.rollback = _Rollback(dict(zip([None, *breaks], snapshots, strict=True)))


class _Rollback:
    def __init__(self, snapshots: dict[CheckedBreak | None, Snapshot]) -> None:
        """Each covers what the work after an eager call writes; under None, the work before all."""
        self._snapshots = snapshots

    @contextmanager
    def __call__(self, executable: Executable, frame: Frame, stream: Stream) -> Iterator[None]:
        checkpoint = _Checkpoint(executable, stream, self._snapshots)
        breaks = list(filter(None, self._snapshots))
        for each in breaks:
            each.listener = checkpoint
        try:
            yield
        except (GuardFailure, ReplayDiverged, MemoryError):  # the last is no fault of the values
            raise
        except Exception as error:
            is_misuse = isinstance(error, UnigraphError) and not isinstance(error, UnsupportedError)
            if is_misuse or not checkpoint.restore():
                raise
            raise checkpoint.stop_for(error, frame) from None
        finally:
            for each in breaks:
                each.listener = None


class _Checkpoint:
    """The latest point of one replay from which its call could go on eagerly."""

    def __init__(
        self, executable: Executable, stream: Stream, snapshots: dict[CheckedBreak | None, Snapshot]
    ) -> None:
        self._executable, self._stream, self._snapshots = executable, stream, snapshots
        self._stop: ReplayDiverged | None = None
        self._before: list[Any] = []  # what the eager call's slots held as it began
        self._new_arrays: list[Any] = []
        self._save(None)

    def _save(self, step: CheckedBreak | None) -> None:
        self._snapshots[step].save(self._stream)
        self._saved: Snapshot | None = self._snapshots[step]

    def calling(self, step: CheckedBreak) -> None:
        self._saved, self._before = None, [each.get() for each in step.slots]

    def returned(self, step: CheckedBreak, new_arrays: list[Any]) -> None:
        if self._executable.allocations is None:  # such a call cannot be resumed
            return
        self._stop = stop = ReplayDiverged(step, "a later operator raised")
        pairs = zip(step.slots, self._before, strict=True)
        stop.moved = [(each, old, each.get()) for each, old in pairs if each.get() is not old]
        stop.saved = SavedIntermediates(self._executable, stop, self._stream)
        self._new_arrays = new_arrays
        self._save(step)

    def restore(self) -> bool:
        """Put state and generators back as they were at this point, if that is possible."""
        if self._saved:
            self._saved.restore(self._stream)
        return self._saved is not None

    def stop_for(self, error: Exception, frame: Frame) -> Exception:
        """The exception that has the call go on eagerly from this point."""
        if not (stop := self._stop):
            if isinstance(error, UnsupportedError):  # the eager call will not raise this
                return ReplayFailed(Fallback(Code.HOST, str(error)))
            return ReplayFailed(Fallback(Code.LIMIT, "an operator raised", may_pass=True))
        assert isinstance(stop.step, CheckedBreak) and stop.step.outcome
        outcome = stop.step.outcome
        stop.result, stop.frame = outcome.rebuilt(self._new_arrays, stop.given), frame
        return stop
