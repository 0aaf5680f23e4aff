"""Decides what each call does: replay, learn, run inline, or fall back."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend import CaptureStatus
from unigraph.backend.turn import turn
from unigraph.capture.session import current_capture
from unigraph.driver.api import DriverError
from unigraph.errors import VerificationError
from unigraph.runner import placement
from unigraph.runner.buckets import Padding
from unigraph.runner.cache import Entry, Variant
from unigraph.runner.call import Arguments, Call
from unigraph.runner.learner import Learner, inline, nesting
from unigraph.runner.options import Options, Parameters, is_disabled
from unigraph.runner.placement import Place
from unigraph.runner.plan import Plan
from unigraph.runner.report import Blocker, Report, Stats
from unigraph.runner.verify import verify


class _Outcome(NamedTuple):
    result: Any
    written: Collection[int] | None = None  # the leaves that may have been written, if known
    was_padded: bool = True


class Runner:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        on_mismatch: Callable[[Any, Any], object],
    ) -> None:
        self.options = options
        self.parameters = Parameters(function, options)
        name = getattr(function, "__name__", None) or type(function).__name__
        self.report = Report(name, options.fallback)
        self._function = function
        self._on_mismatch = on_mismatch
        self._disabled = is_disabled()
        self.clear()

    def clear(self) -> None:
        self.learner = Learner(self._function, self.options, self.report)
        self.frozen = False
        self._home: Place | None = None

    def stats(self) -> Stats:
        report, learner = self.report, self.learner
        return Stats(
            calls=report.replays + report.eager_calls,
            replays=report.replays,
            captures=report.captures,
            eager_calls=report.eager_calls,
            graphs=len(list(learner.cache.graphs())),
            bytes=learner.reserved_bytes(),
            reasons=dict(report.reasons),
        )

    def take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(args, kwargs, self.parameters.names(len(args)))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.take_apart(args, kwargs)
        if self.options.buckets is None:
            return self._dispatch(arguments, arguments).result
        try:
            padding = Padding(self.options.buckets, arguments, self.options.static)
        except Blocker as found:
            blocker = found.bare()
        else:
            written = None
            try:
                result, written, was_padded = self._dispatch(padding.arguments, arguments)
                if not was_padded:
                    written = ()
                    return result
            finally:
                padding.write_back(written)
            return padding.cut(result)
        return self._fall_back(blocker, arguments, None).result

    def _dispatch(self, arguments: Arguments, unpadded: Arguments) -> _Outcome:
        if self._disabled:
            self.report.count("UNIGRAPH_DISABLE is set")
        if self._disabled or nesting.depth or current_capture():
            return self._eager(arguments)
        place = None
        try:
            call = Call(arguments, self.options.static)
            place = placement.place_of_arguments(call) or self._place_of_state(call)
            backend = place.backend
            # Where threads share a stream, any other work would end up in a capture.
            with nullcontext() if backend.capabilities.thread_streams else turn:
                if not self._must_inline(place):
                    placement.require_chosen(place, self.options.backend)
                    return self._run(call, place, unpadded)
        except Blocker as found:
            blocker = found.bare()
            arguments = unpadded if blocker.without_padding else arguments
        else:
            return self._eager(arguments)
        outcome = self._fall_back(blocker, arguments, place)
        return outcome._replace(was_padded=arguments is not unpadded)

    def _place_of_state(self, call: Call) -> Place:
        place = self._home
        if place is None:
            place = placement.place_of_state(self.learner.walk(call, None), self.options.backend)
            self._home = None if call.objects else place
        return place

    def _must_inline(self, place: Place) -> bool:
        backend = place.backend
        status = backend.device(place.device).capture_status(backend.stream_handle(place.device))
        return status is not CaptureStatus.NONE or backend.semantics.is_transformed()

    def _eager(self, arguments: Arguments) -> _Outcome:
        self.report.eager_calls += 1
        return _Outcome(self._function(*arguments.args, **arguments.kwargs))

    def _fall_back(self, blocker: Blocker, arguments: Arguments, place: Place | None) -> _Outcome:
        self.report.fall_back(blocker)
        with turn if place and not place.backend.capabilities.thread_streams else nullcontext():
            return self._eager(arguments)

    def _run(self, call: Call, place: Place, unpadded: Arguments) -> _Outcome:
        learner = self.learner
        modes = place.backend.semantics.modes()
        key = (call.key(modes), place.backend.device(place.device))
        entry = learner.cache.entries.get(key)
        if entry and entry.blocker:
            raise entry.blocker.bare()
        variant = entry.match() if entry else None
        plan = variant.plan if variant else None
        if not (entry and variant and plan):
            if self.frozen:
                raise Blocker(
                    "it is frozen, and has no graph for this call",
                    "Make such a call before freeze()",
                )
            with learner.lock:
                entry = learner.entry(key, call, modes)
                try:
                    if entry.blocker:
                        raise entry.blocker.bare()
                    variant = learner.variant(entry, call, place)
                    if outcome := self._learn(entry, variant, call, place, unpadded):
                        return outcome
                except Blocker as blocker:
                    entry.block(blocker)
                    raise
                plan = variant.plan
                assert plan
        if entangled := plan.entangled(call):
            pinned = [*entangled, *call.pinned]
            return self._run(Call(call.arguments, self.options.static, pinned), place, unpadded)
        if self.frozen:
            entry.trusted = variant
        return self._replay(entry, variant, plan, call)

    def _learn(
        self, entry: Entry, variant: Variant, call: Call, place: Place, unpadded: Arguments
    ) -> _Outcome | None:
        """Warm up, or capture and give None."""
        learner = self.learner
        if (
            not entry.padding_is_checked
            and unpadded is not call.arguments
            and self._may_train(call, variant, place)
        ):
            result = learner.warm_up(entry, variant, call, place, unpadded)
            entry.padding_is_checked, variant.calm_calls = True, 0
            if entry.blocker:
                entry.blocker.without_padding = True
            return _Outcome(result, was_padded=False)
        is_warm = variant.calm_calls >= max(self.options.warmup, bool(entry.moving_calls))
        if variant.plan or (is_warm and learner.capture(entry, variant, call, place)):
            return None
        return _Outcome(learner.warm_up(entry, variant, call, place, call.arguments))

    def _may_train(self, call: Call, variant: Variant, place: Place) -> bool:
        """Whether padding could add to a gradient."""
        semantics, buckets = place.backend.semantics, self.options.buckets
        if not semantics.gradients_enabled() or (
            buckets and buckets.masked and semantics.pads_with_gradients
        ):
            return False
        arrays = [each.array for each in call.operands()]
        arrays += (each.array for each in variant.state.arrays if each.backend is place.backend)
        return any(map(semantics.requires_gradient, arrays))

    def _replay(self, entry: Entry, variant: Variant, plan: Plan, call: Call) -> _Outcome:
        report, every = self.report, self.options.verify
        variant.last_used = report.replays
        if every and (report.replays + 1) % every == 0:
            return self._verify(entry, variant, plan, call)
        try:
            result = plan.replay(call)
        except DriverError as error:
            if plan.replays:
                raise
            raise entry.block(Blocker(f"the driver refused its graph. {error}")) from error
        report.replays += 1
        return _Outcome(
            result, [*(each.leaf for each in plan.inputs if each.may_be_written), *call.in_place]
        )

    def _verify(self, entry: Entry, variant: Variant, plan: Plan, call: Call) -> _Outcome:
        arguments = call.arguments
        eagerly = partial(self._function, *arguments.args, **arguments.kwargs)
        with inline():
            eager, graph, mismatch = verify(plan, call, variant.state, eagerly, self.options)
        self.report.replays += 1
        if mismatch and self.options.on_verify:
            self._on_mismatch(eager, graph)
        elif mismatch:
            remedy = (
                "Look for work on the default stream, and for state that unigraph cannot see; "
                "or, if the function is not deterministic, loosen rtol and atol"
            )
            entry.block(Blocker("a replay differed from eager", remedy))
            raise VerificationError(
                f"A replay of {self.report.name} is wrong: {mismatch}. {remedy}."
            )
        return _Outcome(eager)
