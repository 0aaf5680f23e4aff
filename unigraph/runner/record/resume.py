"""Finishes a call whose replay stopped at an eager call, and repeats none of its effects.

The function is called again under a capture that is thrown away, so that its Python catches up
and no work runs. At the eager call, the replay's memory is copied into the arrays that it has made,
block for block, and any argument that the eager function has kept is moved there too. From there on
it runs eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

from unigraph import trees
from unigraph.capture import Pool
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError
from unigraph.runner.guards.eager_methods import EagerMethods
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.script import Site
from unigraph.runner.host.steps import HostStep
from unigraph.runner.nesting import watched
from unigraph.runner.options import Options
from unigraph.runner.record.findings import Findings, HostFindings
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged, eager_call
from unigraph.runner.replay.executable import SavedIntermediates
from unigraph.runner.replay.kept_containers import KeptContainers, containers_in
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.state import gradients
from unigraph.runner.state.rebinding import list_at


def resume(
    stop: ReplayDiverged,
    function: Callable[..., Any],
    arguments: Arguments,
    guards: GuardSet | None,
    options: Options,
) -> Any:
    rest: SavedIntermediates = stop.saved
    program = rest.executable.program
    rest.write_back(arguments.leaves)
    for slot, old, _ in stop.moved:
        slot.set(old)
    if not (rest.blocks is not None and guards and guards.check()):
        for slot, _, new in stop.moved:
            slot.set(new)
        rest.executable.mark_written(arguments.leaves)  # no second call will
        raise stop.error or _lost(stop)
    capture = Capture(Pool(backend=program.backend, device=program.device.index), options.mode)
    catch_up, semantics = _CatchUp(stop, capture, guards, arguments), program.backend.semantics
    host = HostCapture(capture, catch_up.observer, _trace_of(stop), is_plain=True)
    try:
        with (
            closing(host),
            closing(EagerMethods(guards.eager_methods)),
            watched(semantics, catch_up.observer, options.split_ops, catch_up),
            semantics.watch_host_values(host) if host.traces_reads else nullcontext(),
        ):
            result = arguments.call(function)
    except Exception:
        if not catch_up.is_done:
            raise stop.error or _lost(stop) from None
        raise
    finally:
        capture.abort()
        catch_up.kept.update()
    if not catch_up.is_done:
        raise stop.error or _lost(stop)
    return result


def _trace_of(stop: ReplayDiverged) -> Findings:
    """With what this replay has read, in place of the warm-up's values."""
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
    def __init__(
        self, stop: ReplayDiverged, capture: Capture, guards: GuardSet, arguments: Arguments
    ) -> None:
        self.observer = CallObserver(capture)
        self.is_done = False
        self.kept = KeptContainers()
        self._stop, self._capture, self._guards = stop, capture, guards
        steps = stop.saved.executable.program.steps
        self._steps = (step for step in steps if isinstance(step, CheckedBreak))
        # The replay and its eager calls have changed these. They go back to the start for now.
        self._lengths = [(each.get(), len(each.get()), count) for each, count in stop.step.appended]
        slots = stop.saved.executable.carried.slots
        for slot, value in zip(slots, arguments.kwargs.get(REBOUND, {}).values(), strict=True):
            if list_at(value) is None and slot.get() is not value:
                slot.set(value)

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.is_done:
            self.kept.update()
            try:
                return function(*args, **kwargs)
            finally:
                self.kept.update()
        stop, capture, step = self._stop, self._capture, next(self._steps)
        rest: SavedIntermediates = stop.saved
        call = eager_call(capture, self._guards, rest.executable.carried, function, args, kwargs)
        assert step.outcome
        if step is not stop.step:
            for slot, register, _ in step.loads:
                slot.set(stop.frame[register])
            return step.outcome.imitate(capture, call.arrays)[0]
        if capture.diagnose(None) or not rest.fits(capture.memory_tracker.allocations):
            raise _lost(stop)
        capture.stop_recording()
        self.observer.capturing = False
        rest.fill(capture.memory_tracker.allocations, capture.stream)
        result = None if stop.error else step.outcome.rebased(stop.result, stop.given, call.arrays)
        if stop.move_kept:
            stop.move_kept(dict(zip(map(id, stop.given), call.arrays, strict=True)))
        self.is_done = True
        for slot, _, new in stop.moved:
            slot.set(new)
        for items, length, count in self._lengths:  # the replay has added these already
            del items[length : length + count]
        for key, edited in stop.edited.items():
            trees.set_contents(
                kwargs[key] if type(key) is str else args[int(key)], *trees.contents(edited)
            )
        if stop.move_kept:  # or later replays still use them
            self.kept.pair(stop.containers, containers_in(args, kwargs, self._guards.ids))
        owners = rest.executable.carried.owners()
        gradients.write([owners[at] for at in stop.gradients], stop.gradients.values())
        if stop.error:
            raise stop.error
        return result
