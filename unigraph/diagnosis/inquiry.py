"""`explain`: makes a few calls, collects all that would keep them from a graph, and undoes them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import MethodType
from typing import Any

from unigraph.backend import Backend, CaptureStatus, GpuDevice, Stream
from unigraph.backend.turn import turn
from unigraph.capture import failure
from unigraph.capture.session import current_capture
from unigraph.diagnosis.audit import DEFAULT_STREAM, Audit, finding
from unigraph.diagnosis.backup import Backup
from unigraph.diagnosis.explanation import Explanation, Finding
from unigraph.diagnosis.state import definition_of, frozen_values, is_frozen, line_changing
from unigraph.errors import GraphStateError, UnigraphError
from unigraph.location import Location, raising_line
from unigraph.portable.work import audited
from unigraph.runner import placement
from unigraph.runner.call import Call
from unigraph.runner.lesson import MOVING_REMEDY
from unigraph.runner.nesting import inline, watched
from unigraph.runner.options import Options
from unigraph.runner.placement import Place
from unigraph.runner.report import Blocker
from unigraph.runner.runner import Runner
from unigraph.runner.state import Snapshot
from unigraph.runner.wrapper import runner_of

_MOST_TRIAL_CALLS = 14  # DistributedDataParallel needs 11
_IMPLICIT = re.compile(r"legacy stream|IMPLICIT", re.I)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Why `graphed(fn)` would run this call eagerly: every blocker, with its line and its remedy.

    It calls `fn` several times, and then puts back the state and the arrays that it saw change.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and its arguments, and got {fn!r}.")
    if current_capture():
        raise GraphStateError("explain runs the function, so call it outside any capture.")
    options = Options(fallback="silent")
    if given := runner_of(fn):
        args = (fn.__self__, *args) if isinstance(fn, MethodType) else args
        fn = given.function
        options = replace(options, static=given.options.static, split_ops=given.options.split_ops)
    return _Inquiry(Runner(fn, options, lambda *_: None), args, kwargs).run()


class _Inquiry:
    def __init__(self, runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._runner, self._arguments = runner, runner.take_apart(args, kwargs)
        self._definition = definition_of(runner.function)
        self._found: list[Finding] = []
        self._call = self._usable_call()
        operands = self._call.operands()
        places = [Place(each.backend, each.layout.device) for each in operands]
        with self._noting():
            placement.place_of_arguments(self._call)
        if not places:
            places.append(placement.place_of_state(self._walk(None), None))
        self._place = min(places, key=lambda place: place.is_host)

    def run(self) -> Explanation:
        place, call, paths = self._place, self._call, self._arguments.paths()
        state = self._walk(place)
        with self._noting():
            placement.require_one_place(state, place)
        frozen = {p: v for p, v in zip(paths, self._arguments.leaves, strict=True) if is_frozen(v)}
        frozen |= frozen_values(state)
        given = {
            paths[number]: each
            for number, each in sorted((call.copied | call.in_place).items())
            if (each.backend, each.layout.device) == place
        }
        extents = {path: each.layout.extent for path, each in given.items()}
        backup = Backup(place, self._arguments.leaves, state)
        with self._undone(backup):
            self._audited_call(Audit(place, extents, backup))  # first-use set-up is no blocker
            backup.restore()
            audit = self._audit(Audit(place, extents, backup))
            writes = {path: tuple(found.values()) for path, found in audit.writes.items()}
            for path in [p for p in extents if p not in writes and backup.differs(extents[p])]:
                writes[path] = (finding("by a kernel that cannot be seen into", "", None),)
            if not audit.uses_collectives:  # a call that is cut short would leave ranks waiting
                backup.restore()
                self._look_for_default_stream()
                self._try_capture(backup, audit)
        advice = tuple({each.advice: 0 for each in state.needs if each.advice and self._found})
        return Explanation(self._runner.report.name, tuple(self._found), writes, frozen, advice)

    def _add(self, reason: str, remedy: str, where: Location | None) -> None:
        found = finding(reason, remedy, where or self._definition)
        self._found += [found] * (found not in self._found)

    def _add_if_new(self, reason: str, remedy: str, where: Location | None) -> None:
        """For a later check, which words a known fault in another way."""
        if not any(
            where == (each.file, each.line) or reason == each.reason for each in self._found
        ):
            self._add(reason, remedy, where)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Blocker as blocker:
            self._add(blocker.args[0], blocker.remedy, None)

    def _usable_call(self) -> Call:
        """Without the arguments that are blockers themselves."""
        arguments, static = self._arguments, self._runner.options.static
        usable: list[Any] = [None] * len(arguments.leaves)
        for number, leaf in enumerate(arguments.leaves):
            with self._noting():
                alone = [leaf if at == number else None for at in range(len(usable))]
                Call(arguments.with_leaves(alone), static)
                usable[number] = leaf
        return Call(arguments.with_leaves(usable), static)

    def _walk(self, place: Place | None) -> Snapshot:
        state = self._runner.learner.walk(self._call, place)
        for blocker in state.blockers:
            self._add(blocker.args[0], blocker.remedy, None)
        return state

    @contextmanager
    def _undone(self, backup: Backup) -> Iterator[None]:
        """Calls get a stream that is not the default one."""
        backend, index = self._place
        device, caller = backend.device(index), backend.stream_handle(index)
        side = _side_stream(backend, index)
        device.order(caller, side.handle)
        with ExitStack() as stack:
            stack.callback(backup.restore_all)
            stack.callback(device.order, side.handle, caller)
            stack.enter_context(backend.use_stream(side, index))
            yield

    def _copy_of_arguments(self) -> Any:
        return self._arguments.with_leaves(self._arguments.leaves)

    def _audited_call(self, audit: Audit) -> bool:
        """Whether it changed a container among its arguments."""
        semantics, arguments = self._place.backend.semantics, self._copy_of_arguments()
        split_ops = self._runner.options.split_ops
        with watched(semantics, audit, split_ops, audit.eager_call), audited(audit):  # noqa: SIM117
            with semantics.watch_host_traffic(audit.note_traffic):
                arguments.call(self._runner.function)
        return bool(arguments.changed())

    def _audit(self, audit: Audit) -> Audit:
        state = self._walk(self._place)
        mark = state.mark()
        changed_arguments = self._audited_call(audit)
        self._found += audit.blockers.values()
        # An eager function may draw on the host. The trial capture tells that apart.
        changes = state.changes_since([] if state.eager_functions else mark)
        for change in changes:
            where = line_changing(state, change.path)
            self._add_if_alone(f"each call changes state: {change}", MOVING_REMEDY, where)
        if changed_arguments:
            self._add("each call changes a container among its arguments", MOVING_REMEDY, None)
        return audit

    def _add_if_alone(self, reason: str, remedy: str, where: Location | None) -> None:
        """One line may move the same state of every layer."""
        general = re.sub(r"\d+", "", reason)
        if not any(re.sub(r"\d+", "", each.reason) == general for each in self._found):
            self._add(reason, remedy, where)

    def _look_for_default_stream(self) -> None:
        """While any blocking stream is captured, the driver refuses work on the default one."""
        device = self._place.backend.device(self._place.device)
        if not isinstance(device, GpuDevice):
            return
        sentinel, raised = _blocking_stream(device), None
        with turn, inline():
            device.begin_capture(sentinel, "relaxed")
            try:
                self._copy_of_arguments().call(self._runner.function)
            except Exception as error:
                raised = error
            finally:
                was_hit = device.capture_status(sentinel) is not CaptureStatus.ACTIVE
                with suppress(UnigraphError):
                    device.end_capture(sentinel).close()
        if raised and not was_hit and not _IMPLICIT.search(str(raised)):
            raise raised
        if raised and not _IMPLICIT.search(str(raised)):
            reason = "it waits for the whole device"
            self._add_if_new(reason, failure.HOST_READ_REMEDY, raising_line(raised))
        elif raised or was_hit:
            self._add_if_new(*DEFAULT_STREAM, raising_line(raised) if raised else None)

    def _try_capture(self, backup: Backup, audit: Audit) -> None:
        runner = self._runner
        runner.options.backend = self._place.backend
        for _ in range(_MOST_TRIAL_CALLS):
            if runner.report.replays or runner.report.told:
                break
            backup.restore()
            arguments = self._copy_of_arguments()
            runner.call(arguments.args, arguments.kwargs)
        if runner.report.replays:  # libraries skip some reads in a capture
            certain = audit.traffic if self._place.is_host else []
            skipped = [each for each in audit.blockers.values() if each not in certain]
            self._found = [each for each in self._found if each not in skipped]
        elif not (self._found and self._place.backend.capabilities.watches_operators):
            for blocker in runner.report.told.values():
                self._add_if_new(blocker.args[0], blocker.remedy, blocker.where)
            if not self._found:
                self._add("no two calls were alike enough to share a graph", MOVING_REMEDY, None)
        runner.clear()


@functools.cache
def _side_stream(backend: Backend, index: int) -> Stream:
    is_shared = not backend.capabilities.thread_streams  # and never the default one
    return backend.current_stream(index) if is_shared else backend.create_stream(index)


@functools.cache
def _blocking_stream(device: GpuDevice) -> int:
    return device.create_stream(blocking=True)
