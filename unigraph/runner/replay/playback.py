"""Runs the steps of a program that has a script."""

from __future__ import annotations

from typing import Any

from unigraph.backend import Stream
from unigraph.capture.program import Program, Segment, Step
from unigraph.runner.host.journal import Journal
from unigraph.runner.host.script import Frame, OtherPath, Script, Turn, run
from unigraph.runner.host.steps import HostStep
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged


class Playback:
    def __init__(
        self, program: Program, script: Script, journal: Journal | None, traces_reads: bool
    ) -> None:
        """The journal covers all that is written up to the script's last check."""
        self.script, self._program, self._journal = script, program, journal
        self.traces_reads = traces_reads
        self.last_check = script.last_check
        between = [each for each in program.steps if not isinstance(each, Segment)]
        self._stages: dict[Step, int] = {step: stage for stage, step in enumerate(between, 1)}
        self._is_plain = all(isinstance(each, HostStep) and each.modes is None for each in between)

    def start(self, leaves: list[Any]) -> Frame:
        if (frame := self.script.start(leaves)) is None:
            turn = self.script.turn(leaves, ())
            assert turn
            raise OtherPath(self.script, turn, ())
        return frame

    def run(self, frame: Frame, stream: Stream) -> None:
        states = self._journal.save(stream) if self._journal else []

        def launch(step: Step, stream: Stream) -> None:
            if type(step) is Segment:
                step.launch(stream)
            elif turn := self._run_step(step, frame, stream):
                if self._journal:
                    self._journal.undo(states, stream)
                stage = self._stages[step] - (turn.slot < 0)
                raise OtherPath(self.script, turn, self.script.read_so_far(frame, stage))

        if self._is_plain:
            for step in self._program.launched:
                launch(step, stream)
        else:
            self._program.run(stream, launch)

    def _run_step(self, step: Step, frame: Frame, stream: Stream) -> Turn | None:
        assert isinstance(step, HostStep | CheckedBreak)
        stage = self._stages[step]
        try:
            step.run(frame, stream)
        except ReplayDiverged as stop:
            stop.frame = frame
            raise
        except Exception as error:
            if stage > self.last_check:
                raise
            return Turn(-stage, step.where, type(error).__name__)  # an eager call raises it again
        return run(self.script.stages[stage], frame, stage <= self.last_check)
