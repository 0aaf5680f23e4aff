"""`explain`: makes a few calls, collects all that would keep them from a graph, and undoes them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from unigraph.backend import Backend, GpuDevice, Stream
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.guests import all_on, guests_of
from unigraph.capture import failure
from unigraph.capture.session import current_capture
from unigraph.diagnosis.audit import DEFAULT_STREAM, Audit, finding
from unigraph.diagnosis.backup import Backup
from unigraph.diagnosis.explanation import Explanation, Finding
from unigraph.diagnosis.loops import with_loop_advice
from unigraph.diagnosis.state import definition_of, frozen_values, is_frozen, line_changing
from unigraph.driver.strays import Sentinel
from unigraph.errors import GraphStateError
from unigraph.location import Location, raising_line
from unigraph.portable.work import audited
from unigraph.runner.probe import MOVING_REMEDY, GuardSet, Observed, Probe

_MOST_TRIAL_CALLS = 14  # DistributedDataParallel needs 11, and a growing cache 12
_CHANGES = "each call changes state"
_POSITION = "it writes at a changing position, so the calls that use that run outside the graph"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Why `graphed(fn)` would run this call eagerly: every blocker, with its line and its remedy.

    It calls `fn` several times, and then puts back the state and the arrays that it saw change.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and its arguments, and got {fn!r}.")
    if current_capture():
        raise GraphStateError("explain runs the function, so call it outside any capture.")
    return _Inquiry(Probe(fn, args, kwargs)).run()


class _Inquiry:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._place = probe, probe.place
        self._definition = definition_of(probe.function)
        self._found: list[Finding] = []
        self._trace, self._parts = "", dict[str, str]()
        for fallback in probe.fallbacks:
            self._add(fallback.reason, fallback.remedy, None)

    def run(self) -> Explanation:
        probe, place, given = self._probe, self._place, self._probe.operands
        frozen = {path: value for path, value in probe.arguments if is_frozen(value)}
        reachable = probe.survey()
        extents = {path: each.layout.extent for path, each in given.items()}
        backup = Backup(place, [value for _, value in probe.arguments], reachable)
        with self._undone(backup):
            first = self._audited_call(Audit(place, extents, backup))  # set-up is no blocker
            backup.restore()
            audit = Audit(place, extents, backup)
            guards = self._audit(audit)
            frozen |= frozen_values(guards) | frozen_values(first.guards)
            writes = {path: tuple(found.values()) for path, found in audit.writes.items()}
            differs = backup.snapshot.differs
            for path in [p for p in extents if p not in writes and differs(extents[p])]:
                writes[path] = (finding("by a kernel that cannot be seen into", "", None),)
            if not audit.uses_collectives:  # a call that is cut short would leave ranks waiting
                backup.restore()
                self._look_for_default_stream()
                self._try_capture(backup, audit)
        found, costs = (
            tuple(map(with_loop_advice, each)) for each in (self._found, audit.costs.values())
        )
        is_advised = found or guards.eager_methods
        advice = tuple({each.advice: 0 for each in guards.needs if each.advice and is_advised})
        return Explanation(
            probe.name, found, writes, frozen, advice, costs, self._trace, self._parts
        )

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
    def _undone(self, backup: Backup) -> Iterator[None]:
        """Calls get a stream that is not the default one."""
        backend, index = self._place
        device, caller = backend.device(index), backend.stream_handle(index)
        side = _side_stream(backend, index)
        device.order(caller, side.handle)
        with ExitStack() as stack:
            stack.callback(backup.restore_all)
            stack.callback(self._probe.undo)
            stack.callback(device.order, side.handle, caller)
            stack.enter_context(backend.use_stream(side, index))
            stack.enter_context(all_on(list(guests_of(backend, device).values()), device, side))
            yield

    def _audited_call(self, audit: Audit) -> Observed:
        with audited(audit):
            return self._probe.observe(audit, audit.eager_call, audit.note_cost)

    def _audit(self, audit: Audit) -> GuardSet:
        guards, changes, fallback = self._audited_call(audit)
        for each in dict.fromkeys(filter(None, (fallback, *guards.fallbacks))):
            self._add(each.reason, each.remedy, None)
        self._found += audit.blockers.values()
        for change in changes:
            where = line_changing(guards, change.path)
            self._add_if_alone(f"{_CHANGES}: {change}", change.remedy, where)
        return guards

    def _add_if_alone(self, reason: str, remedy: str, where: Location | None) -> None:
        """One line may move the same state of every layer."""
        general = re.sub(r"\d+", "", reason)
        if not any(re.sub(r"\d+", "", each.reason) == general for each in self._found):
            self._add(reason, remedy, where)

    def _look_for_default_stream(self) -> None:
        device = self._place.backend.device(self._place.device)
        if not isinstance(device, GpuDevice):
            return
        sentinel, raised = Sentinel(device), None
        with capture_lock, sentinel.armed():
            try:
                self._probe.call_inline()
            except Exception as error:
                raised = error
        was_hit = sentinel.found()
        if raised and not was_hit and not failure.involves_default_stream(raised):
            raise raised
        if raised and not failure.involves_default_stream(raised):
            reason = "it waits for the whole device"
            self._add_if_new(reason, failure.HOST_READ_REMEDY, raising_line(raised))
        elif raised or was_hit:
            self._add_if_new(*DEFAULT_STREAM, raising_line(raised) if raised else None)

    def _try_capture(self, backup: Backup, audit: Audit) -> None:
        probe = self._probe
        for _ in range(_MOST_TRIAL_CALLS):
            if probe.has_replayed or probe.has_position or (probe.told and not probe.awaits_parts):
                break
            backup.restore()
            probe.call_graphed()
        if probe.has_replayed:  # libraries skip some reads in a capture
            self._found = [each for each in self._found if each not in audit.blockers.values()]
            self._trace = probe.trace()
            if not probe.needs_host:
                audit.costs.clear()
            if listed := probe.listed_calls:  # a listing repeats the changes to the state
                self._found = [e for e in self._found if not e.reason.startswith(_CHANGES)]
                audit.note_listed(listed)
        elif probe.has_position:
            audit.costs[_POSITION] = finding(_POSITION, "", self._definition)
        elif not (self._found and self._place.backend.capabilities.watches_operators):
            for fallback in probe.told:
                self._add_if_new(fallback.reason, fallback.remedy, fallback.where)
            if not self._found:
                self._add("no two calls were alike enough to share a graph", MOVING_REMEDY, None)
        self._parts = probe.parts()
        probe.close()


@functools.cache
def _side_stream(backend: Backend, index: int) -> Stream:
    is_shared = not backend.capabilities.thread_streams  # and never the default one
    return backend.current_stream(index) if is_shared else backend.create_stream(index)
