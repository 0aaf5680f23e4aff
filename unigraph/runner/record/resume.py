"""Finishes a call whose replay stopped after an eager call, and repeats none of its effects.

The function is called again under a capture that is thrown away, so that its Python catches up
and no work runs. At the step that stopped, the replay's memory is copied into the arrays that it
has made, block for block, and any argument that an eager function has kept is moved there too.
From there on it runs eagerly.

A replay also stops if an operator refuses a changing number. The rerun has plain numbers, and makes
no step of that operator, so it finds the place by counting operators.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from unigraph import trees
from unigraph.capture import Pool
from unigraph.capture.breaks import EagerCall
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError
from unigraph.runner.guards.eager_methods import EagerMethods
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.hold import Hold
from unigraph.runner.guards.threads import awaits_backward
from unigraph.runner.hooks import site as hooks
from unigraph.runner.host.script import Site
from unigraph.runner.host.steps import HostStep
from unigraph.runner.nesting import watched
from unigraph.runner.options import Options
from unigraph.runner.policy import thresholds
from unigraph.runner.record.findings import Findings, HostFindings
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.interception import Interceptor
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged, eager_call
from unigraph.runner.replay.echoes import parts_in
from unigraph.runner.replay.executable import SavedIntermediates
from unigraph.runner.replay.host_calls import HostCall, leave_all
from unigraph.runner.replay.kept_containers import KeptContainers, containers_in
from unigraph.runner.replay.kept_copies import KeptCopies
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.state import edits, gradients
from unigraph.runner.state.rebinding import list_at
from unigraph.values import is_number


def resume(
    stop: ReplayDiverged,
    function: Callable[..., Any],
    arguments: Arguments,
    guards: GuardSet | None,
    options: Options,
) -> Any:
    playback = stop.saved.executable.playback
    entered = playback.script.entered if playback else None
    semantics = stop.saved.executable.program.backend.semantics
    try:
        with (
            semantics.drawing_from(guards.generators if guards else ()),
            Hold().closed_after("A call that had to finish eagerly") as hold,
            ExitStack() as locks,
        ):
            if not (_take_locks(stop, entered, locks) and _hold_other_threads(stop, hold, locks)):
                raise _crowded_out(stop, arguments)
            return _resume(stop, function, arguments, guards, options, locks)
    finally:
        leave_all(stop.frame, entered)


def _take_locks(stop: ReplayDiverged, entered: int | None, held: ExitStack) -> bool:
    """Take the user's locks, under which the rerun reads state. Return whether that was done."""
    own = stop.frame[entered] if entered is not None else ()
    for lock in dict.fromkeys(each.lock for each in _host_calls(stop)):
        if lock and lock not in own:
            if not lock.acquire(timeout=thresholds.DEADLOCK_SECONDS):
                return False
            held.callback(lock.release)
    return True


def _hold_other_threads(stop: ReplayDiverged, hold: Hold, held: ExitStack) -> bool:
    """Hold other threads if the rerun rewinds state, and return False if they cannot be."""
    if not (stop.saved.executable.carried or stop.moved):
        return True
    held.callback(hold.close)
    if is_held := hold.begin(thresholds.DEADLOCK_SECONDS):
        hold.await_operators(awaits_backward)  # or its hooks would run during the rerun's backward
    return is_held


def _crowded_out(stop: ReplayDiverged, arguments: Arguments) -> CaptureError:
    """Leave the arguments as the replay has, and return the error for a call with no rerun."""
    stop.saved.write_back(arguments.leaves)
    stop.saved.executable.mark_written(arguments.parts)
    return CaptureError(
        f"{_lost(stop)} It could not finish eagerly, as another thread could not be made to wait."
    )


def _host_calls(stop: ReplayDiverged) -> list[HostCall]:
    steps = stop.saved.executable.program.steps
    return [e.host_call for e in steps if isinstance(e, CheckedBreak) and e.host_call]


def _resume(
    stop: ReplayDiverged,
    function: Callable[..., Any],
    arguments: Arguments,
    guards: GuardSet | None,
    options: Options,
    locks: ExitStack,
) -> Any:
    rest: SavedIntermediates = stop.saved
    program = rest.executable.program
    rest.write_back(arguments.leaves)
    real = [each.get() for each in rest.executable.carried.slots]
    for slot, old, _ in stop.moved:
        slot.set(old)
    # Only an eager function's own change to the state would have to be hidden from the rerun.
    may_have_changed = stop.is_check or getattr(stop.step, "host_call", None)
    if not (rest.blocks is not None and guards and (may_have_changed or guards.check())):
        for slot, _, new in stop.moved:
            slot.set(new)
        owners = rest.executable.carried.owners()
        left = rest.gradients | stop.gradients
        gradients.write([owners[at] for at in left], left.values())
        rest.executable.mark_written(arguments.parts)  # no second call will
        raise stop.error or _lost(stop)
    edits.apply([old for old, _ in stop.changed])
    capture = Capture(Pool(backend=program.backend, device=program.device.index), options.mode)
    catch_up = _CatchUp(stop, capture, guards, arguments, real, locks.close)
    host = catch_up.host
    semantics, observer = program.backend.semantics, catch_up.observer
    try:
        with (
            closing(host),
            closing(EagerMethods(guards.eager_methods)),
            watched(semantics, observer, options.split_ops, catch_up, catch_up.interceptor),
            semantics.watch_host_values(host) if host.traces_reads else nullcontext(),
        ):
            try:
                result = arguments.call(function)
            finally:  # an operator may refuse a number before any observer has seen it
                catch_up.look_for_operator()
    except Exception:
        if not catch_up.is_done:
            raise stop.error or _lost(stop) from None
        raise
    finally:
        capture.abort()
        observer.before_operator = None
        catch_up.kept.update()
        if catch_up.is_done:
            catch_up.copies.update()
        else:
            edits.apply([new for _, new in stop.changed])
    if not catch_up.is_done:
        raise stop.error or _lost(stop)
    return result


def _trace_of(stop: ReplayDiverged) -> Findings:
    """Return findings that have the values which this replay read, in place of the warm-up's."""
    program, playback = stop.saved.executable.program, stop.saved.executable.playback
    outcomes: dict[Site, list[Outcome]] = {}
    for step in program.steps[: program.steps.index(stop.step)]:
        if isinstance(step, HostStep) and step.example:
            site, outcome = step.example
            if step.register is not None and not step.buffers:
                outcome = Outcome(program.backend, stop.frame[step.register], ())
            outcomes.setdefault(site, []).append(outcome)
    is_traced = bool(playback and playback.traces_reads)
    return Findings(host=HostFindings(outcomes, frozenset(), is_traced, is_traced))


def _lost(stop: ReplayDiverged) -> CaptureError:
    step = stop.step
    return CaptureError(
        f"A replay stopped after the eager call of {step.name} ({step.where}): {stop.cause}. The "
        "work before it was done, and the rest was not. Such calls run eagerly from now on."
    )


class _CatchUp:
    """Skips the rerun's eager calls and host calls, up to the step at which the replay stopped.

    `real` is what the slots held as it stopped.
    """

    def __init__(
        self,
        stop: ReplayDiverged,
        capture: Capture,
        guards: GuardSet,
        arguments: Arguments,
        real: list[Any],
        on_done: Callable[[], None],
    ) -> None:
        # The rerun has to cast as the graph did.
        self.observer = CallObserver(capture, needs_casts=guards.usage.needs_casts)
        self.host = HostCapture(capture, self.observer, _trace_of(stop), is_plain=True)
        self.host.before_read = self._before_read
        self.is_done = False
        self.kept, self.copies = KeptContainers(), KeptCopies(capture.backend, guards.ids)
        self._stop, self._capture, self._guards, self._on_done = stop, capture, guards, on_done
        executable = stop.saved.executable
        steps = executable.program.steps[: executable.program.steps.index(stop.step) + 1]
        breaks = [each for each in steps if isinstance(each, CheckedBreak)]
        self._breaks = deque(breaks)
        self._reads = deque(each for each in steps if isinstance(each, HostStep) and each.example)
        self._sites = {each.site.key for each in _host_calls(stop)}
        self._operators: int | None = None  # ahead of the one that raised, if one did
        if isinstance(stop.step, HostStep) and not stop.step.example:
            self._operators = stop.step.operators
            self.observer.before_operator = self.look_for_operator
        self.interceptor = Interceptor(capture.backend, guards.ids, self._takes)
        # The replay and its eager calls have changed these. They go back to the start for now.
        appended = breaks[-1].appended if breaks else ()
        self._lengths = [(each.get(), len(each.get()), count) for each, count in appended]
        self._slots, self._real = executable.carried.slots, real
        for slot, value in zip(
            self._slots, arguments.kwargs.get(REBOUND, {}).values(), strict=True
        ):
            if list_at(value) is None and slot.get() is not value:
                slot.set(value)
        self._stored = [each.get() for each in self._slots]  # as the latest eager call left them

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.look_for_operator()
        if self.is_done:
            self.kept.update()
            try:
                return function(*args, **kwargs)
            finally:
                self.kept.update()
        with self.observer.uncounted():
            return self._skip(function, args, kwargs)

    def _skip(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stop, step = self._stop, self._breaks.popleft() if self._breaks else None
        site = function.site.key if isinstance(function, HostCall) else None
        if not step or site != (step.host_call and step.host_call.site.key):
            raise _lost(stop)
        is_made = step is not stop.step or stop.is_check
        for slot, register, _ in step.loads if is_made else ():
            slot.set(stop.frame[register])
        self._stored = [each.get() for each in self._slots]
        if isinstance(function, HostCall):
            return self._skip_host_call(step, function)
        carried = stop.saved.executable.carried
        call = eager_call(self._capture, self._guards, carried, function, args, kwargs)
        assert step.outcome
        if not is_made:
            return self._finish_eager_call(step.outcome, call, args, kwargs)
        result = step.outcome.imitate(self._capture, call.arrays)[0]
        if step is stop.step:
            self._take_over()
        return result

    def _before_read(self) -> None:
        self.look_for_operator()
        if self._reads and self._reads.popleft() is self._stop.step:
            self._take_over()

    def _takes(self, site: hooks.Site, _: object) -> bool:
        if site.key in self._sites:
            self.look_for_operator()
        return site.key in self._sites and not self.is_done

    def look_for_operator(self) -> None:
        """Take over if the replay stopped at an operator, and all before that has been skipped."""
        is_due = self.observer.operators == self._operators and not (self._breaks or self._reads)
        # Only the thread that began a capture can end it, and autograd's runs operators too.
        if is_due and not self.is_done and self._capture.thread is threading.current_thread():
            self._take_over()

    def _skip_host_call(self, step: CheckedBreak, call: HostCall) -> Any:
        stop, made = self._stop, step.host_call
        assert made
        result = None if made.register is None else stop.frame[made.register]
        if made.given_register is not None:
            self.copies.pair(stop.frame[made.given_register], call)
        if step is not stop.step:
            if made.gives and result is None:  # the replay has let go of it, and so will the rerun
                return self.host.tracing.handle(0, made.gives)
            if made.gives:
                self.interceptor.returned.add((id(result), type(result)))
            return result
        self._take_over()
        for container, edited in zip(call.containers, stop.containers, strict=False):
            trees.set_contents(container, *trees.contents(edited))
        self._finish_step()
        return result

    def _finish_eager_call(
        self, outcome: Outcome, call: EagerCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stop = self._stop
        for key, edited in stop.edited.items():
            trees.set_contents(
                kwargs[key] if type(key) is str else args[int(key)], *trees.contents(edited)
            )
        # The arguments have the replay's structure here. Taking over may change the caller's.
        own = parts_in((*call.args, *call.kwargs.values()), self._guards.ids)
        parts = dict(zip(stop.parts, own, strict=False))
        self._take_over()
        result = None
        if not stop.error:
            result = outcome.rebased(stop.result, stop.given, call.arrays, parts)
        if stop.move_kept:
            stop.move_kept(dict(zip(map(id, stop.given), call.arrays, strict=True)))
        if stop.move_kept:  # or later replays still use them
            self.kept.pair(stop.containers, containers_in(args, kwargs, self._guards.ids))
        self._finish_step()
        return result

    def _finish_step(self) -> None:
        stop = self._stop
        owners = stop.saved.executable.carried.owners()
        gradients.write([owners[at] for at in stop.gradients], stop.gradients.values())
        if stop.error:
            raise stop.error

    def _take_over(self) -> None:
        """End the capture, and give the rerun the replay's memory and state."""
        stop, capture = self._stop, self._capture
        rest: SavedIntermediates = stop.saved
        if capture.diagnose(None) or not rest.fits(capture.memory_tracker.allocations):
            raise _lost(stop)
        capture.stop_recording()
        self.observer.capturing = False
        rest.fill(capture.memory_tracker.allocations, capture.stream)
        self.is_done = True
        # Other threads may have counted on since the replay last stored a number.
        states = zip(self._slots, self._stored, self._real, strict=True)
        untouched = [(e, real) for e, old, real in states if e.get() is old and is_number(real)]
        for slot, value in (*((slot, new) for slot, _, new in stop.moved), *untouched):
            slot.set(value)
        edits.apply([new for _, new in stop.changed])
        for items, length, count in self._lengths:  # the replay has added these already
            del items[length : length + count]
        playback = rest.executable.playback
        if playback and playback.script.entered is not None:  # the rerun exits its locks and files
            stop.frame[playback.script.entered] = ()
        self._on_done()
