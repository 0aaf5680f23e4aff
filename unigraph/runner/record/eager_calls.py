"""Records the eager calls of a capture, which makes none of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unigraph.capture.breaks import name_of
from unigraph.capture.session import Capture
from unigraph.runner.autograd.gradients import Carried
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.rebinding import Place
from unigraph.runner.host.script import Frame
from unigraph.runner.host.tracing import examples_in, getter
from unigraph.runner.record import failures
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.reads import arrays_in
from unigraph.runner.replay.breaks import CheckedBreak, eager_call
from unigraph.runner.trace.observer import CallObserver
from unigraph.runner.trace.trace import Trace
from unigraph.values import is_plain_type, token


class BreakRecorder:
    def __init__(
        self,
        capture: Capture,
        observer: CallObserver,
        host: HostCapture,
        trace: Trace,
        guards: GuardSet,
        carried: Carried,
    ) -> None:
        self.steps: list[CheckedBreak] = []
        self._capture, self._observer, self._host = capture, observer, host
        self._foreseen, self._guards, self._carried = trace.breaks, guards, carried

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        capture, observer, name = self._capture, self._observer, name_of(function)
        foreseen = self._foreseen[len(self.steps) : len(self.steps) + 1]
        if not foreseen or foreseen[0].name != name:
            observer.fallback = observer.fallback or failures.needs_warm_up(f"it calls {name}")
            raise capture.fail(f"{name} was not called in the warm-up")
        fed = self._fed({**dict(enumerate(args)), **kwargs})
        args, kwargs = (self._plain(each) for each in (args, kwargs))
        call = eager_call(capture, self._guards, self._carried, function, args, kwargs)
        with observer.unchecked(), capture.between_segments(name, runs=False):
            step = CheckedBreak(capture, call, self._guards)
        capture.program.steps.append(step)
        self.steps.append(step)
        self._host.begin_stage()
        step.fed = fed
        observer.note_step(name, call.arrays)
        self._host.note_scalars(lambda: [token(e) for e in call.leaves if is_plain_type(type(e))])
        for at in sorted(foreseen[0].places):
            self._share(step, self._carried.places[at])
        return step.expect(capture, foreseen[0].outcome, call)

    def _fed(self, arguments: dict[Any, Any]) -> dict[int | str, Callable[[Frame], Any]]:
        """A tracer that lies beside arrays, in one argument, is pinned."""
        fed = {}
        for key, value in arguments.items():
            if id(value) not in self._guards.ids and (get := getter(value)):
                if arrays_in(self._capture.backend, value):
                    self._host.pinned(value)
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

    def _share(self, step: CheckedBreak, place: Place) -> None:
        """The function finds the place up to date, and later code finds what it leaves there."""
        host, value = self._host, place.get()
        is_list = place.grows and hasattr(value, "appended")
        if value.appended if is_list else arrays_in(self._capture.backend, value):
            cause = (
                f"each call changes {place.path}, which the eager function {step.name} can reach"
            )
            host.refuse(cause, "Update arrays in place, and add to lists after that call")
        if not is_list:
            step.stores.append((place, getter(value) or (lambda _: value)))
            slot, stand_in = host.reload(examples_in(value))
            step.loads.append((place, slot))
            place.set(stand_in)
