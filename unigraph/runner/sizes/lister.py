"""Writes a listing from the public calls of one run, and compares it with earlier runs."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence
from typing import Any, NoReturn

from unigraph.backend import Audit, CallKind
from unigraph.location import calling_line, model_line, with_inner_line
from unigraph.runner.fallback import BUSY, Code, Fallback
from unigraph.runner.guards.hold import Hold
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.host.script import UNCHECKED
from unigraph.runner.host.tracers import is_tracer
from unigraph.runner.host.tracing import Tracing, identity
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.listing import Expected, Line, Result, Same, Value, name_of
from unigraph.runner.sizes.shapes import shape_like
from unigraph.runner.sizes.writes import OlderMemory, Operands
from unigraph.values import is_number, is_plain_type, same

CHANGES: Any = object()
"""In a survey, a layout or a number that has not been the same in all runs."""
Survey = list[tuple[Any, list[Any]]]
"""For each public call of a path: its function, and the layouts and plain values that it gave."""

OTHER_PATH = Fallback(Code.UNFORESEEN, "it goes another way at another size", may_pass=True)


def changes_in(survey: Survey) -> int:
    """Return how many of a survey's layouts and numbers change."""
    return sum(each is CHANGES for _, given in survey for each in given)


class Lister:
    """Makes and lists each public call. What differs from the `earlier` survey becomes a tracer.

    `state` has the ids of the guarded objects, which a listing may keep as constants. `hold` is
    keeping the other threads waiting.
    """

    def __init__(
        self, place: Placement, state: Container[int], earlier: Survey | None, hold: Hold
    ) -> None:
        self._hold = hold
        self.lines: list[Line] = []
        self.survey: Survey = []
        """The earlier one, widened by this run."""
        self.fallback: Fallback | None = None
        self.pin: Fallback | None = None
        """Why the listing holds only for this value of a changing number, if so."""
        self._place, self._state, self._earlier = place, state, earlier
        self.semantics = semantics = place.backend.semantics
        self.tracing = Tracing(place.backend, self._feed, lambda cause, *_: self.stop(cause))
        self.tracing.add_members(semantics.size_tracer_members())
        self.tracing.before_specializing = self._note_pin
        self.older = OlderMemory(place)
        self._given: dict[Value, Any] = {}  # the arrays among the arguments
        self._values: dict[int, Value] = {}  # by register
        self._arrays: dict[int, tuple[weakref.ref[Any], Value]] = {}  # by id
        self._answers: dict[tuple[Any, Value], Any] = {}
        self._modes, self._switches = semantics.local_modes(), semantics.fixed_modes()
        self._stream = place.backend.stream_handle(place.device)
        # The rest belongs to the public call that is running.
        self._operands: list[tuple[Any, Value | None]] = []
        self._audits: list[Audit] | None = None

    def refuse(self, cause: str, remedy: str = "") -> None:
        """Rule the listing out. The run goes on, so that it switches its modes back."""
        where = with_inner_line(calling_line())
        self.fallback = self.fallback or Fallback(Code.CAPTURE, cause, remedy, where)

    def stop(self, cause: str) -> NoReturn:
        """Rule the listing out, ahead of something that a dry run must not do."""
        self.refuse(cause)
        raise Stop

    def _note_pin(self) -> None:
        cause = "it needs the plain value of a changing size, as len() and range() do"
        where = with_inner_line(calling_line())
        self.pin = self.pin or Fallback(Code.HOST, cause, "Use shape and torch.arange", where)

    def _feed(self, name: str, *_: Any) -> NoReturn:
        self.stop(f"it gives a changing size to {name}")

    # The arguments

    def begin(
        self, leaves: Sequence[Any], others: int, sealed: Container[int]
    ) -> tuple[list[Value], list[Any]]:
        """Return a value for each leaf and each other part, and the leaves for the run to get."""
        values, given = list[Value](), list[Any]()
        for leaf, seen in zip(leaves, self._widened(None, leaves), strict=True):
            values.append(value := self._new_value(is_argument=True, is_old=True))
            if self.semantics.form_of(leaf):
                self._define(leaf, value, seen)
                self._given[value] = leaf
            elif len(given) in sealed:
                leaf = self.tracing.sealed_in(value.number, leaf)
            elif is_number(leaf) and seen is CHANGES:
                leaf = self.tracing.stand_in(value.number, leaf)
            elif is_number(leaf):
                self.lines.append(Line(identity, (value,), {}, Expected(leaf), is_question=True))
            given.append(leaf)
        return values + [self._new_value(is_argument=True) for _ in range(others)], given

    def _new_value(self, **facts: Any) -> Value:
        register = self.tracing.result_of_step()
        return self._values.setdefault(register, Value(register, **facts))

    def _define(self, array: Any, value: Value, seen: Any) -> None:
        value.is_steady = seen is not CHANGES and self.semantics.is_graphable(array)
        value.form = seen
        if value.is_steady:
            value.conform = self.semantics.conformer(array)
        if not self.value_of(array):  # an argument may be passed twice
            self._arrays[id(array)] = weakref.ref(array), value

    def value_of(self, leaf: Any) -> Value | None:
        """Return the value of an array or a tracer of this run's."""
        if is_tracer(leaf):
            self.take_arithmetic()
            return self._values[leaf.register] if leaf.tracing is self.tracing else None
        reference, value = self._arrays.get(id(leaf), (None, None))
        return value if reference and reference() is leaf else None

    def _widened(self, function: Any, items: Sequence[Any]) -> list[Any]:
        """Enter what a call gave in the survey. Return that, with `CHANGES` where it has."""
        form_of = self.semantics.form_of
        now = [form_of(each) or (each if _is_plain(each) else None) for each in items]
        if self._earlier is not None and not self.fallback:
            before = self._earlier[len(self.survey) :][:1]
            if before and before[0][0] == function and len(before[0][1]) == len(now):
                now = [
                    a if _is_same(a, b) else CHANGES for a, b in zip(now, before[0][1], strict=True)
                ]
            else:
                self.fallback = OTHER_PATH
        self.survey.append((function, now))
        return now

    def take_arithmetic(self) -> None:
        """List what has been computed from tracers since the last public call."""
        script, values = self.tracing.script, self._values
        for each in script.stages[0]:
            args = tuple([values.get(at, script.constants[at]) for at in each.operands])
            values[each.target] = target = Value(each.target)
            result = target if each.expected is UNCHECKED else Expected(each.expected)
            self.lines.append(Line(each.function, args, {}, result, is_question=True))
        script.stages[0].clear()

    # Public calls

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], kind: CallKind) -> Any:
        """Make a public call. A question about one array is listed only the first time."""
        is_bare = kind is CallKind.LAYOUT and len(args) == 1 and not kwargs
        if not (is_bare and (value := self.value_of(args[0]))):
            return self._list(function, args, kwargs, kind)
        if (function, value) not in self._answers:
            self._answers[function, value] = self._list(function, args, kwargs, kind)
        return self._answers[function, value]

    def _list(self, function: Any, args: Any, kwargs: dict[str, Any], kind: CallKind) -> Any:
        self.take_arithmetic()
        tracers: list[Any] = []
        audits: list[Audit] = []
        self._operands = []
        template, plain = self._convert((*args, *kwargs.values()), tracers)
        count, operands = len(args), self._operands
        if kind is CallKind.UNLISTABLE:
            self.stop(f"it calls {name_of(function)}, which a listing cannot repeat")
        self._audits = audits
        self.older.begin_call(operands, kind)
        try:
            result = function(*plain[:count], **dict(zip(kwargs, plain[count:], strict=True)))
        except Exception:  # the function may catch this, and no line would raise it again
            self.refuse(f"{name_of(function)} raises an error that is caught")
            raise
        finally:
            self._audits, self._operands = None, []
        is_sequence = isinstance(result, tuple | list) and (
            kind is CallKind.LAYOUT or any(map(self.semantics.form_of, result))
        )
        items = list(result) if is_sequence else [result]
        has_arrays = any(map(self.semantics.form_of, items))
        if kind is CallKind.VIEW:
            self.older.note_view(filter(self.semantics.traits_of, items))
        if self.fallback or not (operands or tracers or has_arrays or audits):
            return result  # as from a call that switches a mode
        names = dict(zip(kwargs, template[count:], strict=True))
        line = Line(function, template[:count], names, [], is_question=kind is CallKind.LAYOUT)
        self._describe(
            line, kind, operands, audits, has_arrays or (result is None and bool(audits))
        )
        given = self._add_results(line, kind, items, operands, bool(audits))
        line.result = line.result if is_sequence else line.results[0]
        if kind is CallKind.WORK:
            self._keep_empty(operands)
        self.lines.append(line)
        self.older.end_call(line)
        is_steady = all(each.is_steady for each in (*line.operands, *line.targets))
        writes_older = any(each.writes for each in audits) and self.older.has_written
        if not line.is_question and (line.is_ungraphable or writes_older or not is_steady):
            line.where = model_line()
        if not any(map(is_tracer, given)):
            return result
        sequence: Any = type(result)
        return shape_like(sequence)(given) if is_sequence else given[0]

    def _keep_empty(self, operands: Operands) -> None:
        """List a check that each empty operand of a call is still empty at a replay.

        A call may skip its writes and draws for an empty operand, and the listing would lack them.
        """
        for array, own in operands:
            if own and _is_empty(array):
                self.lines.append(Line(_is_empty, (own,), {}, Expected(True), is_question=True))

    def _convert(self, value: Any, tracers: list[Any]) -> tuple[Any, Any]:
        """Return an argument as a line has it, and as the framework is to get it."""
        kind: Any = type(value)
        if is_plain_type(kind):
            return value, value
        if kind is list or issubclass(kind, tuple):
            pairs = [self._convert(each, tracers) for each in value]
            sequence = list if kind is list else tuple
            return sequence([e[0] for e in pairs]), sequence([e[1] for e in pairs])
        if kind is slice:
            template, plain = self._convert((value.start, value.stop, value.step), tracers)
            return slice(*template), slice(*plain)
        own = self.value_of(value)
        if is_tracer(value):
            tracers.append(value)
            return own or value.example, value.example
        if self.semantics.traits_of(value) and (own or id(value) in self._state):
            self._operands.append((value, own))
        elif not _is_plain(value):
            self.stop(f"it passes a {kind.__name__} that a listing cannot follow")
        return own or value, value

    def audit(self, audit: Audit) -> None:
        """Take what the backend knows of an operator that is about to run."""
        if self._audits is None:
            self.stop("an operator runs outside the framework's public calls")
        if audit.obstacle:
            self.stop(audit.obstacle)
        if written := self._written(audit, self._operands):
            if audit.relabels:
                self.stop("it reshapes an array in place")
            if older := [array for array, own in written if not own or own.is_old]:
                if not all(map(self.semantics.is_graphable, older)):
                    self.stop("it writes an array from before the call that is not on the device")
                if obstacle := self._obstacle(self._operands):
                    self.stop(obstacle)
                if not (self.older.has_written or self.older.undo.await_others(self._hold)):
                    self.fallback = BUSY  # that operator's writes could be lost in the undoing
                    raise Stop
                self.older.before_writing(audit.writes)
        self._audits.append(audit)

    def _written(self, audit: Audit, operands: Operands) -> Operands:
        memory_of = self.semantics.memory_of
        return [each for each in operands if audit.writes and memory_of(each[0]) in audit.writes]

    def _obstacle(self, operands: Operands) -> str | None:
        """Return why no line can be made here and now, with these operands."""
        semantics, (backend, device) = self.semantics, self._place
        if backend.stream_handle(device) != self._stream or backend.current_device() != device:
            return "it uses a stream or a device of its own"
        tracked = (semantics.requires_gradient(array) for array, _ in operands)
        return "it needs gradients" if semantics.gradients_enabled() and any(tracked) else None

    def _describe(
        self,
        line: Line,
        kind: CallKind,
        operands: list[tuple[Any, Value | None]],
        audits: list[Audit],
        is_work: bool,
    ) -> None:
        semantics = self.semantics
        if line.is_question:
            return
        if operands and not (is_work or kind is CallKind.READ or kind is CallKind.NUMBER):
            self.refuse(f"it asks for {name_of(line.function)}, which a listing cannot repeat")
        # These are slow to read, and the lines of a first survey are never replayed.
        if self._earlier is not None and semantics.fixed_modes() != self._switches:
            self.refuse("it switches a library's settings", "Do that outside it")
        if obstacle := self._obstacle(operands):
            self.refuse(obstacle)
        if not all(map(str.isidentifier, line.kwargs)):
            self.refuse("it passes a keyword that is no name")
        line.is_ungraphable = not is_work or any(each.needs_host for each in audits)
        modes = semantics.local_modes()
        line.modes = None if modes == self._modes else modes
        written = (own for each in audits for _, own in self._written(each, operands))
        line.writes = list({each.root: None for each in written if each})
        for root in line.writes:
            root.is_written = True

    def _add_results(
        self,
        line: Line,
        kind: CallKind,
        items: list[Any],
        operands: list[tuple[Any, Value | None]],
        has_run: bool,
    ) -> list[Any]:
        """Give a line its results, and return them as the function is to get them."""
        semantics, given = self.semantics, list(items)
        others = list(operands)
        results: list[Result] = []
        for at, (item, seen) in enumerate(
            zip(items, self._widened(line.function, items), strict=True)
        ):
            if not semantics.form_of(item):
                results.append(self._plain_result(item, seen, kind))
                if type(value := results[-1]) is Value:
                    given[at] = self.tracing.stand_in(value.number, item)
            elif any(item is array for array, _ in operands):
                results.append(Same(self.value_of(item) or item))
            else:
                results.append(value := self._array_result(item, seen, others, has_run))
                others.append((item, value))
        line.result = results
        return given

    def _plain_result(self, item: Any, seen: Any, kind: CallKind) -> Result:
        if not _is_plain(item):
            self.refuse(f"it gets a {type(item).__name__}, which a listing cannot follow")
        elif seen is CHANGES and is_number(item) and kind in (CallKind.LAYOUT, CallKind.NUMBER):
            return self._new_value()
        elif seen is CHANGES and type(item) is not bool:
            self._note_pin()
        return Expected(_copy_of(item))

    def _array_result(
        self, array: Any, seen: Any, others: list[tuple[Any, Value | None]], has_run: bool
    ) -> Value:
        semantics, value = self.semantics, self._new_value()
        memory = semantics.memory_of(array)
        shared = [own for each, own in others if semantics.memory_of(each) == memory]
        if shared:
            value.source = next(filter(None, shared), None)
            value.is_old = value.source is None or value.source.is_old
        is_known = self.value_of(array) or id(array) in self._state
        if is_known or not (shared or has_run) or not semantics.traits_of(array):
            self.refuse("it gets an array that a listing cannot follow")
        self._define(array, value, seen)
        value.blank = semantics.blank_of(array) if value.is_steady and not shared else None
        return value

    def end(self) -> None:
        self.take_arithmetic()
        self.tracing.stop()
        self.older.undo.restore()
        self.lines[:0] = self.older.finish(self._given)
        if cause := self.older.obstacle():
            self.fallback = self.fallback or Fallback(Code.LIMIT, cause)
        if self._earlier is not None and len(self.survey) != len(self._earlier):
            self.fallback = self.fallback or OTHER_PATH


def _is_empty(array: Any) -> bool:
    return 0 in array.shape


def _is_plain(value: Any) -> bool:
    """Return whether a value is plain, or is a shape or a list of such."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return is_plain_type(type(value))


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) if type(one) is list else same(one, other)


def _copy_of(value: Any) -> Any:
    return list(map(_copy_of, value)) if type(value) is list else value
