"""Runs the steps of a program that has a script."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from unigraph.backend import Stream
from unigraph.capture import Pool
from unigraph.capture.failure import is_out_of_memory
from unigraph.capture.program import Program, Step
from unigraph.capture.segment import Segment
from unigraph.errors import UnigraphError
from unigraph.runner.host.number_table import NumberTable
from unigraph.runner.host.script import Frame, GuardFailure, Script, SideExit, run
from unigraph.runner.host.steps import HostStep
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged
from unigraph.runner.replay.snapshot import Snapshot

SIDE_EXITS = "side exits"
"""The purpose of a playback's snapshot."""
_SCRIPTED = (HostStep, CheckedBreak)
Substitutes = Mapping[Segment, Callable[[int], None]]
"""What to launch in place of a segment's own executable graph."""
NO_SUBSTITUTES: Substitutes = MappingProxyType({})


class Playback:
    def __init__(
        self,
        program: Program,
        script: Script,
        snapshot: Snapshot | None,
        traces_reads: bool,
        last_undone: int | None = None,
    ) -> None:
        """The snapshot covers the state that is written up to the script's last check.

        Arguments need no undoing, since a graph works on copies of them, and Python's state is set
        only at the end. With `last_undone`, it covers that stage, and a check that fails later has
        the call finish eagerly.
        """
        self.script, self._program, self._snapshot = script, program, snapshot
        self.traces_reads = traces_reads
        self._resumes = last_undone is not None
        self.last_check = (
            script.last_check if last_undone is None else min(last_undone, script.last_check)
        )
        """The last stage from which a call can go to another graph."""
        self.numbers: NumberTable | None = None
        """If there is one, no launch may bypass `run`."""
        between = [each for each in program.steps if not isinstance(each, Segment)]
        self._stages: dict[Step, int] = {step: stage for stage, step in enumerate(between, 1)}
        self.is_plain = all(isinstance(each, HostStep) and each.modes is None for each in between)

    def for_other(self, program: Program, pool: Pool) -> Playback:
        """Return the playback of another graph with the same steps. It needs `capture_lock`."""
        snapshot = self._snapshot and self._snapshot.for_other(program, pool, SIDE_EXITS)
        return Playback(program, self.script, snapshot, self.traces_reads)

    def take_numbers(self, table: NumberTable) -> None:
        if table:
            table.seal()
            self.numbers = table

    def start(self, leaves: list[Any]) -> Frame:
        if (frame := self.script.start(leaves)) is None:
            side_exit = self.script.side_exit(leaves, ())
            assert side_exit
            raise GuardFailure(self.script, side_exit, ())
        return frame

    def run(self, frame: Frame, stream: Stream, instead: Substitutes = NO_SUBSTITUTES) -> None:
        """Only a plain one takes substitutes."""
        if self.numbers is not None:
            self.numbers.write(0, frame, stream.handle)
        if self._snapshot:
            self._snapshot.save(stream)
        if not self.is_plain:
            self._program.run(stream, partial(self._launch, frame))
            return
        for step in self._program.launched:
            if type(step) is Segment:
                step.launch(stream, instead.get(step))
            else:
                self._launch(frame, step, stream)

    def _launch(self, frame: Frame, step: Step, stream: Stream) -> None:
        if not isinstance(step, _SCRIPTED):
            step.launch(stream)
            return
        stage = self._stages[step]
        try:
            step.run(frame, stream)
        except ReplayDiverged as stop:
            stop.frame = frame
            raise
        except Exception as error:
            if stage > self.last_check:
                if self._resumes and isinstance(step, HostStep) and step.example:
                    raise _stop_after(step, "it raised", frame) from None
                if self._resumes and isinstance(step, HostStep) and _will_recur(error):
                    raise _stop_after(step, "it raised", frame, error) from None
                raise
            side_exit: SideExit | None = SideExit(-stage, step.where, type(error).__name__)
            stage -= 1  # it has read nothing, and an eager call raises that again
        else:
            side_exit = run(
                self.script.stages[stage], frame, self._resumes or stage <= self.last_check
            )
            if side_exit and stage > self.last_check:
                at = f" at {side_exit.where}" if side_exit.where else ""
                raise _stop_after(step, f"the call went another way{at}", frame)
        if side_exit:
            if self._snapshot:
                self._snapshot.restore(stream)
            raise GuardFailure(self.script, side_exit, self.script.read_so_far(frame, stage))
        if self.numbers is not None:
            self.numbers.write(stage, frame, stream.handle)


def _will_recur(error: Exception) -> bool:
    """Return whether an operator has refused its numbers, as it will again in an eager call."""
    is_transient = isinstance(error, MemoryError) or is_out_of_memory(str(error))
    return not (is_transient or isinstance(error, UnigraphError))


def _stop_after(
    step: HostStep | CheckedBreak, cause: str, frame: Frame, error: Exception | None = None
) -> ReplayDiverged:
    stop = ReplayDiverged(step, cause, error=error)
    stop.is_check, stop.frame = True, frame
    return stop
