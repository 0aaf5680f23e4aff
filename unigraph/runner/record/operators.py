"""Context managers that record each operator of a capture, with its stream and its memory.

A capture enters them thousands of times. They are classes, not generators, since Python would
report each of contextlib's frames to the bytecode monitor.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from unigraph.backend import Extent
from unigraph.backend.operand import Operand
from unigraph.capture.operator_log import kind_of

if TYPE_CHECKING:
    from unigraph.runner.record.observer import CallObserver


class Launch:
    """Records the kernels that are launched in its block as one op, on a branch's stream if any.

    `made` is read only on exit, so the caller may add the results to it in the block.
    """

    def __init__(
        self,
        observer: CallObserver,
        name: str,
        given: list[Operand],
        written: list[Operand],
        made: Sequence[Operand] = (),
        is_trusted: bool = True,
    ) -> None:
        assert observer.capture
        self._observer, self._capture, self._name = observer, observer.capture, name
        self._given, self._written, self._made, self._is_trusted = given, written, made, is_trusted
        self._around: ExitStack | None = None

    def __enter__(self) -> None:
        observer, capture = self._observer, self._capture
        self._stream = capture.backend.stream_handle(capture.device.index)
        if not (self._is_trusted and (observer.detector or observer.branches)):
            self._begun = capture.memory_tracker.begin_work(True, self._given, self._written)
            return  # an op that is not trusted stays on the captured stream, as a barrier
        with ExitStack() as around:
            # What a framework's own operator does on other streams is set-up, which has to run.
            around.enter_context(observer.unchecked())
            if observer.branches:
                branch = observer.branches.operator(self._given, self._written, self._made)
                self._stream = around.enter_context(branch)
            self._begun = capture.memory_tracker.begin_work(True, self._given, self._written)
            self._around = around.pop_all()

    def __exit__(self, *raised: Any) -> None:
        if self._around:
            self._around.push(self._end)
            self._around.__exit__(*raised)
        else:
            self._end(*raised)

    def _end(self, kind: type[BaseException] | None, *_: object) -> None:
        tracker = self._capture.memory_tracker
        if kind:
            tracker.drop_work(self._begun)
            return
        tracker.end_work(
            self._begun, self._name, self._stream, self._made, kind_of(self._is_trusted)
        )
        self._observer.has_untrusted |= not self._is_trusted and bool(tracker.latest_nodes)


class Operator:
    """Records one framework operator. The caller adds its results to the list from `__enter__`."""

    def __init__(
        self,
        observer: CallObserver,
        name: str,
        given: list[Operand],
        written: list[Operand],
        is_trusted: bool,
    ) -> None:
        assert observer.capture
        self._observer, self._capture, self._name = observer, observer.capture, name
        self._given, self._written, self._is_trusted = given, written, is_trusted
        self._fuser = observer.fusion if is_trusted else None
        self._results: list[Any] = []
        self._made: list[Operand] = []
        self._launch: Launch | None = None

    def __enter__(self) -> list[Any]:
        observer, capture, fuser = self._observer, self._capture, self._fuser
        stream = capture.backend.stream_handle(capture.device.index)
        if stream != capture.stream.handle:
            capture.require_stream(stream)
            observer.has_own_streams = True
        self._follows_barrier = bool(fuser and fuser.follows_barrier())
        if not (fuser and fuser.kernel):  # a fused kernel would launch its work later
            work = self._name, self._given, self._written, self._made, self._is_trusted
            self._launch = Launch(observer, *work)
            self._launch.__enter__()
        return self._results

    def __exit__(self, *raised: Any) -> None:
        try:
            blocks = [] if raised[0] else self._note_results()
        except BaseException:
            raised = sys.exc_info()
            raise
        finally:
            if self._launch:
                self._launch.__exit__(*raised)
        if not raised[0]:
            self._note_step(blocks)

    def _note_results(self) -> list[Extent]:
        """Return the blocks of the results that are not among the arguments."""
        tracker = self._capture.memory_tracker
        self._made += self._observer.operands(self._results)
        known = {each.storage.extent for each in self._given}
        blocks = [each.storage.extent for each in self._made if each.storage.extent not in known]
        for block in dict.fromkeys(blocks):
            if self._is_trusted or tracker.allocated(block.start):
                tracker.note_allocation(block)
        return blocks

    def _note_step(self, blocks: list[Extent]) -> None:
        observer = self._observer
        if observer.outline:
            observer.outline.add_work(self._name, self._given)
            observer.outline.add_blocks(blocks)
        if self._fuser:
            step = self._name, self._given, self._written, self._made, self._follows_barrier
            self._fuser.add_step(*step, partial(Launch, observer))
        elif observer.fusion:
            observer.fusion.note_barrier()
