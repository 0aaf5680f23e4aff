"""Decides what each call does: replay, learn, run inline, or fall back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unigraph import config
from unigraph.backend import CaptureStatus
from unigraph.backend.turn import turn
from unigraph.capture.session import current_capture
from unigraph.driver.api import DriverError
from unigraph.errors import VerificationError
from unigraph.runner import native, placement
from unigraph.runner.cache import Entry, Reach, Variant
from unigraph.runner.call import Arguments, Call
from unigraph.runner.learner import Learner, inline, nesting
from unigraph.runner.native.guards import build_guards
from unigraph.runner.native.launcher import build_launcher
from unigraph.runner.options import Options, Parameters
from unigraph.runner.padding import Padding
from unigraph.runner.placement import Place
from unigraph.runner.plan import Plan
from unigraph.runner.report import Blocker, Report, Stats
from unigraph.runner.verify import verify


@dataclass
class _Job:
    """One call on its way through the runner."""

    arguments: Arguments
    padding: Padding | None = None
    place: Place | None = None
    reach: Reach = field(default_factory=Reach)
    written: Collection[int] | None = None  # the leaves that may have been written, if known

    def unpad(self) -> None:
        if self.padding:
            self.arguments, self.padding = self.padding.original, None

    def unpad_if_state(self) -> None:
        """A padded copy of the function's own state would miss its writes, and then undo them."""
        if self.padding and self.padding.shares_memory_with(self.reach.memory):
            self.unpad()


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
        self._extension, _ = native.load()
        self.front = self._extension.Front() if self._extension else native.PythonFront()
        """The launchers that a call tries first. Whatever changes the cache empties it."""
        self.report = Report(name, options.fallback, self.front)
        self._function = function
        self._on_mismatch = on_mismatch
        self._disabled = config.switch("UNIGRAPH_DISABLE", default=False)
        self._front_lock = threading.RLock()
        self._start_over()

    def _start_over(self) -> None:
        self.learner = Learner(self._function, self.options, self.report)
        self.report.parallel_bytes = 0
        self.frozen = False
        self._home: Place | None = None

    def clear(self) -> None:
        with self._front_lock:
            self._start_over()
            self.front.launchers.clear()

    def freeze(self) -> None:
        with self._front_lock:
            self.frozen = True
            self.front.launchers.clear()

    def stats(self) -> Stats:
        report, learner = self.report, self.learner
        return Stats(
            calls=report.replays + report.eager_calls,
            replays=report.replays,
            captures=report.captures,
            eager_calls=report.eager_calls,
            graphs=len(list(learner.cache.graphs())),
            bytes=learner.reserved_bytes(),
            parallel_bytes=report.parallel_bytes,
            native_replays=self.front.native_replays,
            reasons=dict(report.reasons),
        )

    def take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(args, kwargs, self.parameters.names(len(args)))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        job = _Job(self.take_apart(args, kwargs))
        try:
            result = self._dispatch(job)
        finally:
            if job.padding:
                job.padding.write_back(job.written)
        return job.padding.finish(result, job.reach.ids) if job.padding else result

    def _dispatch(self, job: _Job) -> Any:
        try:
            if buckets := self.options.buckets:
                padding = Padding(buckets, job.arguments, self.options.static)
                if padding.arguments is not job.arguments:
                    job.arguments, job.padding = padding.arguments, padding
            if self._disabled:
                self.report.count("UNIGRAPH_DISABLE is set")
            elif not (nesting.depth or current_capture()):
                call = Call(job.arguments, self.options.static)
                job.place = place = placement.place_of_arguments(call) or self._place_of_state(call)
                with _own_stream(place):
                    if not _must_inline(place):
                        placement.require_chosen(place, self.options.backend)
                        return self._run(job, call, place)
            blocker = None
        except Blocker as found:
            blocker = found.bare()
        if blocker:
            if blocker.without_padding:
                job.unpad()
            job.unpad_if_state()
            self.report.fall_back(blocker)
        self.report.eager_calls += 1
        with _own_stream(job.place):
            return self._function(*job.arguments.args, **job.arguments.kwargs)

    def _place_of_state(self, call: Call) -> Place:
        place = self._home
        if place is None:
            place = placement.place_of_state(self.learner.walk(call, None), self.options.backend)
            self._home = None if call.objects else place
        return place

    def _run(self, job: _Job, call: Call, place: Place) -> Any:
        learner = self.learner
        modes = place.backend.semantics.modes()
        key = (call.key(modes), place.backend.device(place.device))
        entry = learner.cache.entries.get(key)
        variant = self._match(job, entry) if entry else None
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
                    variant = self._match(job, entry) or learner.add_variant(entry, call, place)
                    job.reach = entry.reach
                    plan = variant.plan or self._capture(job, entry, variant, call, place)
                    if plan is None:
                        return self._warm_up(job, entry, variant, call, place)
                except Blocker as blocker:
                    entry.block(blocker)
                    raise
                finally:
                    self.front.launchers.clear()
        if entangled := plan.entangled(call):
            pinned = [*entangled, *call.pinned]
            return self._run(job, Call(call.arguments, self.options.static, pinned), place)
        padding = job.padding
        if padding and padding.shares_memory_with(
            plan.outside if plan.writes_inputs else plan.written
        ):
            raise Blocker("an argument to pad is also state that is written", "Pass a copy of it")
        if self.frozen:
            entry.trusted = variant
        return self._replay(job, entry, variant, plan, call)

    def _match(self, job: _Job, entry: Entry) -> Variant | None:
        job.reach = entry.reach
        if entry.blocker:
            raise entry.blocker.bare()
        return entry.match()

    def _capture(
        self, job: _Job, entry: Entry, variant: Variant, call: Call, place: Place
    ) -> Plan | None:
        is_warm = variant.calm_calls >= max(self.options.warmup, bool(entry.moving_calls))
        if is_warm and not self._padding_may_train(job, entry, variant, call, place):
            self.learner.capture(entry, variant, call, place)
        return variant.plan

    def _warm_up(self, job: _Job, entry: Entry, variant: Variant, call: Call, place: Place) -> Any:
        is_trial = self._padding_may_train(job, entry, variant, call, place)
        if is_trial:
            job.unpad()
        job.unpad_if_state()
        result = self.learner.warm_up(entry, variant, call, place, job.arguments)
        if is_trial:
            entry.padding_is_checked, variant.calm_calls = True, 0
            if entry.blocker:
                entry.blocker.without_padding = True
        return result

    def _padding_may_train(
        self, job: _Job, entry: Entry, variant: Variant, call: Call, place: Place
    ) -> bool:
        """Whether padding could add to a gradient, for all that is known yet."""
        semantics, buckets = place.backend.semantics, self.options.buckets
        if not (job.padding and buckets and semantics.gradients_enabled()):
            return False
        if entry.padding_is_checked or (buckets.masked and semantics.pads_with_gradients):
            return False
        arrays = [each.array for each in call.operands()]
        arrays += (each.array for each in variant.state.arrays if each.backend is place.backend)
        return any(map(semantics.requires_gradient, arrays))

    def _replay(self, job: _Job, entry: Entry, variant: Variant, plan: Plan, call: Call) -> Any:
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
        self.front.replays += 1
        if self._extension and not every:
            self._go_native(entry, variant, plan, call)
        job.written = [*(each.leaf for each in plan.inputs if each.may_be_written), *call.in_place]
        return result

    def _go_native(self, entry: Entry, variant: Variant, plan: Plan, call: Call) -> None:
        """Let the next such call skip all of the above."""
        with self._front_lock:
            frozen, state = self.frozen, variant.state
            if frozen not in variant.launchers:
                if not (frozen or state.native_guards):
                    guards = build_guards(self._extension, state)
                    if state.change():  # another thread got in between
                        return
                    state.native_guards = guards
                variant.launchers[frozen] = build_launcher(
                    self._extension, plan, call, state, frozen
                )
            launcher = variant.launchers.get(frozen)
            if launcher and launcher not in self.front.launchers:
                self.front.launchers.insert(0, launcher)
                # Checked last: whoever drops a plan from here on also empties the front.
                if not self.learner.cache.holds(entry, variant, plan):
                    self.front.launchers.clear()
                    variant.launchers.clear()

    def _verify(self, entry: Entry, variant: Variant, plan: Plan, call: Call) -> Any:
        arguments = call.arguments
        eagerly = partial(self._function, *arguments.args, **arguments.kwargs)
        with inline():
            eager, graph, mismatch = verify(plan, call, variant.state, eagerly, self.options)
        self.front.replays += 1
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
        return eager


def _own_stream(place: Place | None) -> AbstractContextManager[object]:
    """Where threads share a stream, any other work would end up in a capture."""
    return turn if place and not place.backend.capabilities.thread_streams else nullcontext()


def _must_inline(place: Place) -> bool:
    backend = place.backend
    status = backend.device(place.device).capture_status(backend.stream_handle(place.device))
    return status is not CaptureStatus.NONE or backend.semantics.is_transformed()
