"""Captures one call into a plan. If that fails, everything is as it was before the call."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from unigraph.backend import Extent
from unigraph.backend.operand import Operand
from unigraph.backend.turn import turn
from unigraph.capture import Pool
from unigraph.capture.pool import resources_of
from unigraph.capture.program import Program
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError, UnigraphError
from unigraph.location import raised_by_user, raising_line
from unigraph.runner.call import Arguments, Call
from unigraph.runner.lanes import LANES, Lanes
from unigraph.runner.memory import Imitation, Ranges, without_broadcast
from unigraph.runner.observer import CallObserver
from unigraph.runner.options import Options
from unigraph.runner.plan import Input, Plan
from unigraph.runner.report import Blocker
from unigraph.runner.results import Results
from unigraph.runner.state import Change, Snapshot

# Another thread's sync, or memory that is short only for now.
_PASSING = re.compile(
    r"previous error during capture|INVALIDATED|its error caught|out of memory", re.I
)


class StateMoved(Exception):
    """The call changed Python state, which a replay would not."""

    def __init__(self, change: Change) -> None:
        self.change = change


def change_to_arguments(
    call: Call, arguments: Arguments, operands: dict[int, Operand]
) -> Change | None:
    if arguments.changed():
        return Change("a list, dict or dataclass among its arguments", "was changed")
    for number, (array, backend, layout) in operands.items():
        if backend.layout(array) != layout:
            return Change(f"argument {arguments.paths()[number]}", "was moved or reshaped")
        if number in call.copied and not backend.semantics.can_copy(array):
            return Change(f"argument {arguments.paths()[number]}", "was given an attribute")
    return None


class Recorder:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        state: Snapshot,
        options: Options,
        walk_again: Callable[[], Snapshot],
    ) -> None:
        self._function, self._call, self._state, self._options = function, call, state, options
        self._walk_again = walk_again
        self._before_exception: Plan | None = None

    def record(self, pool: Pool, barriers: frozenset[int] | None = None) -> Plan:
        """Raises `Blocker` or `StateMoved` if the call has yet to be made, eagerly.

        The user's own exception passes through, after the work before it was launched.
        Given a plain capture's `barriers`, it captures parallel branches.
        """
        self._pool, self._barriers = pool, barriers
        state = self._state
        before = state.mark()
        try:
            # Other captures take over the generators as well.
            with turn, state.scrambled() as self._seeds:
                self._mark = state.mark()
                plan = self._attempt(pool)
        except (Blocker, StateMoved):
            if lost := state.restore(before):
                raise CaptureError(
                    f"A capture was discarded, and its effect cannot be undone: {lost}. "
                    "Let that happen before the first capture, with a larger warmup=."
                ) from None
            raise
        except BaseException:
            if self._before_exception:
                self._before_exception.replay(self._call)
            else:
                state.restore(before)
            raise
        backend, kept = plan.program.backend, plan.program.kept
        state.guard_gradients(
            lambda each: backend.owns(each) and backend.storage(each).extent in kept
        )
        return plan

    def _attempt(self, pool: Pool) -> Plan:
        try:
            capture = Capture(pool, self._options.mode)
        except UnigraphError as error:
            raise Blocker(str(error)) from error
        try:
            plan = self._record(capture)
        finally:
            capture.abort()
        if change := next(filter(None, (each.change() for each in self._seeds)), None):
            raise Blocker(str(change), "Seed the generator outside the function")
        return plan

    def _record(self, capture: Capture) -> Plan:
        capture.seen_nodes = 0
        for array in self._state.arrays:
            capture.program.keep(*array.storage)
        for operand in self._call.in_place.values():
            capture.program.keep(*operand.storage)
        lanes = None
        if self._barriers is not None:
            lanes = Lanes(capture, resources_of(self._pool).branch_streams(LANES), self._barriers)
        self._observer = observer = CallObserver(capture, lanes)
        semantics = capture.backend.semantics
        try:
            self._given = given = self._stand_ins(capture)
        except Exception as raised:
            raise self._failed(raised, None) from raised
        numbers = (*self._call.copied, *self._call.in_place)
        self._operands = {number: Operand.of(given.leaves[number]) for number in numbers}
        self._versions = {n: semantics.version(each.array) for n, each in self._operands.items()}
        try:
            with semantics.watch(observer):
                result = self._function(*given.args, **given.kwargs)
        except BaseException as raised:
            self._settle(capture, raised)
            raise
        if error := capture.diagnose(None):
            raise self._failed(error, error) from error
        if lanes:
            lanes.join()
        if change := self._state.change_since(self._mark) or change_to_arguments(
            self._call, given, self._operands
        ):
            raise StateMoved(change)
        return self._plan(capture, Results(result, capture, self._call, given.leaves, self._state))

    def _stand_ins(self, capture: Capture) -> Arguments:
        """The arguments with each copied array replaced by its buffer in the pool."""
        call, backend = self._call, capture.backend
        leaves = list(call.arguments.leaves)
        for extent, numbers in call.groups:
            layouts = [call.copied[number].layout for number in numbers]
            buffers, shift = Imitation(backend, extent, layouts, leaves[numbers[0]]).allocate()
            for number, buffer, layout in zip(numbers, buffers, layouts, strict=True):
                made = backend.layout(buffer)
                is_exact = made.address == layout.address + shift and made.steps_like(layout)
                if layout.nbytes and not (is_exact and made.dtype == layout.dtype):
                    raise ValueError(
                        f"{backend.name} cannot imitate {call.arguments.paths()[number]}"
                    )
                capture.note_allocation(backend.storage(buffer).extent.start)
                leaves[number] = buffer
        for number, first in call.repeats.items():
            leaves[number] = leaves[first]
        return call.arguments.with_leaves(leaves)

    def _settle(self, capture: Capture, raised: BaseException) -> None:
        """Keep the work before the user's own exception, or raise to have the call made again."""
        error = capture.blame(raised) or capture.diagnose(None)
        is_interrupt = not isinstance(raised, Exception)
        is_own = is_interrupt or (
            self._barriers is None and raised_by_user(raised) and "CUDA" not in str(raised)
        )
        if not error and is_own and not self._keeps_pool_arrays():
            with suppress(Blocker):
                plan = self._plan(capture, None)
                if not plan.entangled(self._call):
                    self._before_exception = plan
                    return
        if not is_interrupt:
            raise self._failed(raised, error) from raised

    def _keeps_pool_arrays(self) -> bool:
        """Whether the call left arrays in its state or arguments, which replays may overwrite."""
        if change_to_arguments(self._call, self._given, self._operands):
            return True
        if not self._state.change():
            return False
        before = {each.storage.extent for each in self._state.arrays}
        return any(each.storage.extent not in before for each in self._walk_again().arrays)

    def _failed(self, raised: BaseException, error: CaptureError | None) -> Blocker:
        if self._observer.blocker:
            return self._observer.blocker
        if error:
            blocker = Blocker(str(error))
            blocker.may_pass = bool(_PASSING.search(str(error)))
        else:
            blocker = Blocker(
                f"capturing it raised {type(raised).__name__}: {str(raised).partition(chr(10))[0]}",
                "Move that line out of the function",
                raising_line(raised),
            )
            blocker.may_pass = True
        return blocker

    def _plan(self, capture: Capture, results: Results | None) -> Plan:
        barriers = self._observer.barriers()
        if self._barriers not in (None, barriers):
            raise Blocker("its operators were not the same in two captures")
        try:
            program = capture.end()
        except CaptureError as error:
            raise self._failed(error, error) from error
        _require_self_contained(program)
        nodes = sum(len(step.graph) for step in program.steps)
        is_opaque = (
            capture.seen_nodes != nodes or capture.uses_raw_pointers or self._observer.is_blind
        )
        writes = Ranges(extent for access in program.accesses for extent in access.writes)
        uses = Ranges(extent for each in program.accesses for extent in (*each.reads, *each.writes))
        kept: list[Extent] = list(program.kept)
        outside = Ranges(each for each in kept if is_opaque or uses.overlaps(each))
        semantics = program.backend.semantics
        inputs = [
            Input(number, without_broadcast(layout), is_opaque or writes.overlaps(layout.extent))
            for number in self._call.copied
            if (layout := self._operands[number].layout).nbytes
        ]
        return Plan(
            program,
            inputs,
            results,
            borrows=self._options.outputs == "borrowed",
            versioned=[
                number
                for number, (array, _, _) in self._operands.items()
                if semantics.version(array) != self._versions[number]
            ],
            outside=outside,
            written=outside if is_opaque else Ranges(filter(outside.overlaps, writes.extents)),
            uses_raw_pointers=capture.uses_raw_pointers,
            uses_libraries=is_opaque or self._observer.uses_libraries,
            # Lanes tell blocks apart by their extents, which fails if two blocks overlap.
            barriers=barriers if len(Ranges(kept).extents) == sum(b > a for a, b in kept) else None,
        )


def _require_self_contained(program: Program) -> None:
    for step in program.steps:
        if step.caveat:
            raise Blocker(step.caveat)
        for node in step.graph.topology().nodes:
            if node.kind == "host" or (node.kind == "memcpy" and "host" in node.name):
                raise Blocker(
                    "it copies to or from the host, or calls back into it",
                    "Move the transfer out of the function",
                )
