"""Records the eager calls of a capture, which makes none of them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from operator import itemgetter
from types import CodeType
from typing import Any, NoReturn

from unigraph import trees
from unigraph.backend.memory import Index
from unigraph.capture.breaks import name_of
from unigraph.capture.ops import Kind
from unigraph.capture.program import Program
from unigraph.capture.session import Capture
from unigraph.location import is_framework
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.guards.effects import frames_of_call
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.instructions import is_in_try, may_swallow
from unigraph.runner.guards.origin import is_own
from unigraph.runner.host.script import Frame, types_in
from unigraph.runner.host.tracers import HostArrayTracer, ListTracer
from unigraph.runner.host.tracing import example_of, examples_in, getter
from unigraph.runner.record import failures
from unigraph.runner.record.exposure import Exposure
from unigraph.runner.record.findings import EagerResult, Findings
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.reads import arrays_in
from unigraph.runner.record.static_inputs import StaticInputs
from unigraph.runner.replay.breaks import CheckedBreak, eager_call
from unigraph.runner.replay.caller_arrays import CallerArrays
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.kept_containers import Contents, containers_in
from unigraph.runner.replay.races import Store, registers_of
from unigraph.runner.state.gradients import Carried, read, taken_apart
from unigraph.values import is_number, is_plain_type, token

_HandlerTest = Callable[[CodeType, int], bool]
"""Whether an error at an instruction needs its handler. Not so a framework's that re-raises."""


class BreakRecorder:
    def __init__(
        self,
        capture: Capture,
        observer: CallObserver,
        host: HostCapture,
        findings: Findings,
        guards: GuardSet,
        carried: Carried,
        given: StaticInputs,
    ) -> None:
        self.steps: list[CheckedBreak] = []
        self._capture, self._observer, self._host = capture, observer, host
        self._foreseen, self._guards, self._carried = findings.breaks, guards, carried
        self._given = given
        self.stored: dict[int, Any] = {}
        """What a replay has put in slots so far, by position."""
        self.latest: dict[int, Callable[[Frame], Any]] = {}
        """What reads each of the `stored` values from a replay's frame, by position."""
        self._exposure = Exposure(given)
        self._callers: dict[CheckedBreak, list[tuple[_HandlerTest, CodeType, int]]] = {}
        self._births: list[range] = []  # of the buffers of each step's result
        self._lent: list[tuple[CheckedBreak, Any, Contents]] = []

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self._observer.uncounted():
            return self._add_step(function, args, kwargs)

    def _add_step(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        capture, observer, name = self._capture, self._observer, name_of(function)
        capture.refuse_in_body(f"the eager function {name} is called")
        foreseen = self._foreseen[len(self.steps) : len(self.steps) + 1]
        if not foreseen or foreseen[0].name != name:
            self._miss(name)
        is_operator = capture.backend.semantics.is_operator(function)
        fed = self._fed({**dict(enumerate(args)), **kwargs}, _no_copy if is_operator else _copier)
        containers = containers_in(args, kwargs, self._guards.ids)
        args, kwargs = (self._plain(each) for each in (args, kwargs))
        call = eager_call(capture, self._guards, self._carried, function, args, kwargs)
        with observer.unchecked(), capture.between_segments(name, runs=False):
            step = CheckedBreak(capture, call, self._guards)
        capture.program.steps.append(step)
        self.steps.append(step)
        self._exposure.note(step, call)
        self._host.begin_stage()
        self._host.has_eager_calls = True
        step.fed, step.script = fed, self._host.tracing.script
        # One with an array in it is counted anyway, and holding it would keep that memory in use.
        plain = (each for each in containers if not arrays_in(capture.backend, each))
        self._lent += ((step, each, Contents.of(each)) for each in plain)
        observer.note_step(name, call.arrays)
        self._host.note_scalars(lambda: [token(e) for e in call.leaves if is_plain_type(type(e))])
        step.slots = self._carried.slots
        for at in range(len(step.slots)):
            self._share(step, at, foreseen[0])
        step.appended = [(step.slots[at], n) for at, n in self._given.lent.stored.items()]
        self._note_pending(step, foreseen[0])
        first = len(capture.program.buffers)
        result = step.expect(capture, foreseen[0].outcome, call)
        step.watch_echoes(foreseen[0].echoes)
        self._births.append(range(first, len(capture.program.buffers)))
        step.allocations_after = len(capture.memory_tracker.allocations)
        return result

    def _note_pending(self, step: CheckedBreak, seen: EagerResult) -> None:
        """Note what the call would still owe its caller, if the step raised and it had to end."""
        if seen.is_method:  # no other eager call goes with edits
            step.is_behind |= self._given.has_edits()
        if self._carried.has_gradients:
            gradients, layout = read(self._carried.owners()), self._capture.backend.layout
            unset = set(self._given.grad_buffers.unset(gradients))
            spec, arrays = taken_apart({at: e for at, e in enumerate(gradients) if at not in unset})
            step.gradients = spec, [None if each is None else layout(each) for each in arrays]
        if not seen.returned:  # a host call is judged by itself
            frames = frames_of_call(sys._getframe(1))  # with this one, they would be a cycle
            self._callers[step] = [
                (may_swallow if is_framework(module) else is_in_try, each.f_code, each.f_lasti)
                for each in frames
                if not is_own(module := each.f_globals.get("__name__"))
            ]

    def _require_final(self) -> None:
        """Among opaque kernels an error ends the call, so nothing may be left to do by then."""
        for step, callers in self._callers.items():
            if step.is_behind:
                cause, remedy = "follows a change to a list or an array", "Make that change later"
            elif any(is_handled(code, offset) for is_handled, code, offset in callers):
                cause, remedy = "is called inside a try", "Move the try into it"
            else:
                continue
            reason = (
                f"the eager function {step.name} {cause}, and among kernels that cannot be seen "
                "into, a replay could not go on if it failed"
            )
            raise refusal(Code.BREAK, reason, remedy, step.where)

    def _miss(self, name: str) -> NoReturn:
        observer = self._observer
        observer.fallback = observer.fallback or failures.needs_warm_up(f"it calls {name}")
        raise self._capture.fail(f"{name} was not called in the warm-up")

    def finish(
        self, program: Program, executable: Executable, may_borrow: bool
    ) -> CallerArrays | None:
        """Tell each step what the rest of the call has changed, which it must not start to keep.

        `may_borrow` is whether any graph of the pool may give borrowed results.
        """
        for step, container, contents in self._lent:
            step.counts_containers |= not contents.are_in(container)
        self._lent.clear()
        if executable.allocations is None:
            self._require_final()
        ops = (each for each in program.ops if each.kind is not Kind.EAGER_CALL)
        writes = Index((e.layout.extent, e.buffer.birth) for op in ops for e in op.writes)
        for step, births in zip(self.steps, self._births, strict=True):
            step.written_later = [
                at
                for at, buffer in step.buffers.items()
                if any(each in births for each in writes.overlapping(buffer.extent))
            ]
        arrays = self._exposure.plan(executable, may_borrow)
        for step in self.steps:
            step.caller_arrays = arrays if arrays and arrays.concerns(step) else None
        return arrays

    def _fed(
        self, arguments: dict[Any, Any], copier: Callable[[Any], Any]
    ) -> dict[int | str, Callable[[Frame], Any]]:
        """A tracer that lies beside arrays, in one argument, is specialized."""
        fed, flattener = {}, trees.Flattener(self._guards.ids)
        flattener.add(list(arguments.values()))
        for leaf in flattener.leaves:
            is_early = issubclass(type(leaf), HostArrayTracer) and self._host.tracing.is_early(leaf)
            if is_early or type(leaf) is ListTracer:  # it could be written behind the script's back
                cause = "an eager function is given a host array, or a list that grows"
                self._host.refuse(cause, "Give it what it needs of that")
        for key, value in arguments.items():
            if id(value) not in self._guards.ids and (get := getter(value) or copier(value)):
                if arrays_in(self._capture.backend, value):
                    self._host.specialized(value)
                else:
                    fed[key] = get
        return fed

    def _plain(self, values: Any) -> Any:
        def plain(value: Any) -> Any:
            is_traced = id(value) not in self._guards.ids and getter(value)
            return examples_in(value) if is_traced else value

        if type(values) is dict:
            return {name: plain(each) for name, each in values.items()}
        return tuple(map(plain, values))

    def _share(self, step: CheckedBreak, at: int, seen: EagerResult) -> None:
        """The function finds a slot up to date, and later code finds what it leaves there."""
        slot, lent = step.slots[at], self._given.lent
        value, added = slot.get(), lent.added_to(slot.get())
        if added and all(is_plain_type(type(example_of(each))) for each in added):
            items = tuple(added)
            step.appends.append((slot, _getter(items)))
            lent.note_stored(value, len(added))
            added = []
        old = self.stored.get(at, lent.start[at])
        is_changed = value is not old
        is_reached, is_moved = at in seen.reached, at in seen.moved
        has_arrays = added is None and arrays_in(self._capture.backend, value)
        is_editable = added is None and _flattened(value).containers
        if type(value) is ListTracer and (is_reached or not seen.is_method):
            value.seen_by_others = len(value.appended)
        if added is not None or has_arrays or is_editable:  # only the end of a replay sets these
            step.is_behind |= bool(added or is_changed)
            is_behind = (added or is_changed) and (is_reached or not seen.is_method)
            is_open = (has_arrays and (is_reached or is_moved)) or (
                is_editable and (is_reached or is_moved) > (is_moved and seen.is_method)
            )
            if is_behind or is_open or (is_moved and added is not None):
                cause = f"each call changes {slot.path}, which {step.name} could use meanwhile"
                self._host.refuse(cause, "Update arrays in place, and add to lists after that call")
        elif is_changed:
            # A stand-in for an array or a container does not show what the slot holds in a replay.
            is_known = not (arrays_in(self._capture.backend, old) or _flattened(old).containers)
            get_old = self.latest.get(at) or (_getter(old) if is_known else lambda _: slot.get())
            self.latest[at] = _getter(value)
            step.stores.append(Store(slot, get_old, self.latest[at], registers_of(old, value)))
            self.stored[at] = value
        if is_number(example_of(value)):
            step.numbers.append(slot)
        if is_moved:
            register, self.stored[at] = self._host.reload(examples_in(value))
            self.latest[at] = itemgetter(register)
            step.loads.append((slot, register, types_in(examples_in(value))))
            lent.store(at, self.stored[at])


def _getter(value: Any) -> Callable[[Frame], Any]:
    return getter(value) or (lambda _: value)


def _flattened(value: Any) -> trees.Flattener:
    flattener = trees.Flattener()
    flattener.add(value)
    return flattener


def _copier(value: Any) -> Callable[[Frame], Any] | None:
    """For a list or dict of plain values, which each call makes anew and the function may keep."""
    if type(value) not in (list, dict):
        return None
    flattener = trees.Flattener()
    build, leaves = trees.builder(flattener.add(value)), flattener.leaves
    is_flat = len(flattener.containers) == 1 and all(is_plain_type(type(e)) for e in leaves)
    return (lambda _: build(leaves)) if is_flat else None


def _no_copy(value: Any) -> None:
    return None
