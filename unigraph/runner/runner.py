"""Decides what each call does: replay, learn, run inline, or fall back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unigraph import config
from unigraph.backend import CaptureStatus
from unigraph.backend.turn import turn
from unigraph.capture import Pool
from unigraph.capture.eager_calls import call_eagerly
from unigraph.capture.session import current_capture
from unigraph.driver.api import DriverError
from unigraph.errors import VerificationError
from unigraph.interrupts import shield
from unigraph.runner import gradients, native, placement
from unigraph.runner.breaks import Stopped
from unigraph.runner.cache import Entry, Reach, Variant
from unigraph.runner.call import GRADIENTS, Arguments, Call
from unigraph.runner.learner import Learner
from unigraph.runner.native.install import install
from unigraph.runner.nesting import inline, nesting
from unigraph.runner.options import Options, Parameters
from unigraph.runner.padding import Padding
from unigraph.runner.placement import Place
from unigraph.runner.plan import Plan
from unigraph.runner.report import Blocker, Report, Stats
from unigraph.runner.resume import resume
from unigraph.runner.verify import verify

_MOST_AWAITING = 8  # forward passes of one kind, each with a graph, before any backward
_MOST_WIDENINGS = 16


class _NeedsMoreSlots(Exception):
    """The call has not been made, and should start again with more gradients."""


@dataclass
class _Job:
    """One call on its way through the runner."""

    arguments: Arguments
    learner: Learner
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
        self.function = function
        self._on_mismatch = on_mismatch
        self._disabled = config.switch("UNIGRAPH_DISABLE", default=False)
        self._front_lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        with self._front_lock:
            self._widenings = 0
            self._start_over(gradients.Slots())

    def _start_over(self, slots: gradients.Slots) -> None:
        make_child = partial(_backward_runner, self.options, self.report)
        self.learner = Learner(self.function, self.options, self.report, slots, make_child)
        self.report.parallel_bytes = 0
        self.frozen = False
        self._home: Place | None = None
        self.front.launchers.clear()

    def _widen(self) -> None:
        """Carry more gradients with each call. Every key changes, so the graphs go."""
        with self._front_lock:
            learner = self.learner
            if learner.wanted and not self.frozen and self._widenings < _MOST_WIDENINGS:
                self._widenings += 1
                self._start_over(gradients.Slots([*learner.slots.owners(), *learner.wanted]))

    def freeze(self) -> None:
        with self._front_lock:
            self.frozen = True
            self.front.launchers.clear()
        for plan in self.learner.plans():
            if plan.backward and plan.backward.child.report.replays:
                plan.backward.child.freeze()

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
            backward_replays=sum(
                plan.backward.child.report.replays for plan in learner.plans() if plan.backward
            ),
        )

    def take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(args, kwargs, self.parameters.names(len(args)))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._attempt(args, kwargs)
        return self(args, kwargs) if result is self.front else result

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.front.attempt(args, kwargs)
        except Stopped as raised:
            stop = raised
        return self.resume(stop, self.take_apart(args, kwargs))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that the front has missed."""
        if self.learner.wanted:
            self._widen()
        learner, carried = self.learner, kwargs
        if learner.slots:
            carried = kwargs | {GRADIENTS: gradients.read(learner.slots.owners())}
            if (result := self._attempt(args, carried)) is not self.front:
                return result
        job = _Job(self.take_apart(args, carried), learner)
        try:
            result = self._dispatch(job)
        except _NeedsMoreSlots:
            result = self.front
        finally:
            if job.padding:
                job.padding.write_back(job.written)
        if result is self.front:
            return self(args, kwargs)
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
        with _own_stream(job.place), self._splitting():
            return job.arguments.call(self.function)

    def _splitting(self) -> AbstractContextManager[object]:
        """Inside another capture or graphed function, this one's breaks become that one's."""
        capture = current_capture()
        semantics = capture.backend.semantics if capture else nesting.semantics
        if not semantics or (nesting.depth and not self.options.split_ops):
            return nullcontext()
        return semantics.splitting(self.options.split_ops, call_eagerly)

    def resume(self, stop: Stopped, arguments: Arguments) -> Any:
        """Finish a call whose replay has stopped. A changed result also ends its graph's use."""
        self.report.eager_calls += 1
        learner, state, step = self.learner, None, stop.step
        with learner.lock:
            for entry, variant in learner.cache.graphs():
                if variant.plan is stop.rest.plan:
                    state = variant.state
                    if not stop.error:
                        cause = f"after the eager call of {step.name}, {stop.cause}"
                        remedy = "Move the work that depends on this into that function"
                        self.front.launchers.clear()
                        learner.give_up(entry, Blocker(cause, remedy, step.where))
        return resume(stop, self.function, arguments, state, self.options)

    def _place_of_state(self, call: Call) -> Place:
        place = self._home
        if place is None:
            place = placement.place_of_state(self.learner.walk(call, None), self.options.backend)
            self._home = None if call.objects else place
        return place

    def _run(self, job: _Job, call: Call, place: Place, awaiting: int = 0) -> Any:
        learner = job.learner
        modes = place.backend.semantics.modes()
        key = (call.key(modes), place.backend.device(place.device), awaiting)
        entry = learner.cache.entries.get(key)
        variant = self._match(job, entry) if entry else None
        plan = variant.plan if variant else None
        if not (entry and variant and plan):
            if self.frozen:
                raise Blocker(
                    "it is frozen, and has no graph for this call",
                    "Make such a call before freeze()",
                )
            with shield, learner.lock:
                entry = learner.entry(key, call, modes)
                try:
                    variant = self._match(job, entry) or learner.add_variant(entry, call, place)
                    job.reach = entry.reach
                    if learner.wanted and self._widenings < _MOST_WIDENINGS:
                        raise _NeedsMoreSlots
                    if learner.wanted:
                        raise Blocker("it keeps reaching new gradients", "Reuse its parameters")
                    plan = variant.plan or self._capture(job, entry, variant, call, place)
                    if plan is None:
                        return self._warm_up(job, entry, variant, call, place)
                except Blocker as blocker:
                    entry.block(blocker)
                    raise
                finally:
                    self.front.launchers.clear()
        if plan.awaits_backward:
            if awaiting + 1 < min(_MOST_AWAITING, self.options.max_graphs):
                return self._run(job, call, place, awaiting + 1)
            raise Blocker(
                f"{awaiting + 1} earlier calls still await their backward",
                "Graph the function that makes them all, or call it under no_grad()",
            )
        if entangled := plan.entangled(call):
            pinned = [*entangled, *call.pinned]
            return self._run(
                job, Call(call.arguments, self.options.static, pinned), place, awaiting
            )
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
        variant = entry.match()
        if variant and (plan := variant.plan) and (damage := plan.program.damage()):
            self.report.recapture(damage)
            variant.drop_plan()
            self.front.launchers.clear()
        return variant

    def _capture(
        self, job: _Job, entry: Entry, variant: Variant, call: Call, place: Place
    ) -> Plan | None:
        is_warm = variant.calm_calls >= max(self.options.warmup, bool(entry.moving_calls))
        if is_warm and not self._padding_may_train(job, entry, variant, call, place):
            job.learner.capture(entry, variant, call, place)
        return variant.plan

    def _warm_up(self, job: _Job, entry: Entry, variant: Variant, call: Call, place: Place) -> Any:
        is_trial = self._padding_may_train(job, entry, variant, call, place)
        if is_trial:
            job.unpad()
        job.unpad_if_state()
        result, is_tracked = job.learner.warm_up(entry, variant, call, place, job.arguments)
        if is_trial:
            entry.padding_is_checked, variant.calm_calls = True, 0
            if is_tracked and not entry.blocker:
                remedy = "If it adds nothing to them, say so with Buckets(masked=True)"
                job.learner.give_up(entry, Blocker("padding might add to its gradients", remedy))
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
        if entry.padding_is_checked or (buckets.masked and semantics.autograd):
            return False
        arrays = [each.array for each in call.operands()]
        arrays += (each.array for each in variant.state.arrays if each.backend is place.backend)
        return any(map(semantics.requires_gradient, arrays))

    def _replay(self, job: _Job, entry: Entry, variant: Variant, plan: Plan, call: Call) -> Any:
        report, every = self.report, self.options.verify
        variant.last_used = report.replays
        if every and (report.replays + 1) % every == 0:
            return self._verify(entry, variant, plan, call)
        stop = None
        try:
            result = plan.replay(call)
        except DriverError as error:
            if plan.replays or plan.program.has_breaks:  # or some of it may have run
                raise
            raise entry.block(Blocker(f"the driver refused its graph. {error}")) from error
        except Stopped as raised:
            stop = raised
        if stop:
            return self.resume(stop, call.arguments)
        self.front.replays += 1
        if self._extension and not every:
            with self._front_lock:
                install(
                    self._extension, self.learner.cache, entry, variant, plan, call, self.frozen
                )
        job.written = [*(each.leaf for each in plan.inputs if each.may_be_written), *call.in_place]
        return result

    def _verify(self, entry: Entry, variant: Variant, plan: Plan, call: Call) -> Any:
        eagerly = partial(call.arguments.call, self.function)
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


def _backward_runner(options: Options, parent: Report, pool: Pool, function: Any) -> Runner:
    """Its first call runs eagerly on the tape, and shows what a capture needs to know."""
    plain: dict[str, Any] = {"static": (), "buckets": None, "max_bytes": None, "on_verify": None}
    options = replace(options, pool=pool, warmup=1, outputs="owned", verify=0, **plain)
    runner = Runner(function, options, lambda *_: None)
    runner.report.name, runner.report.reasons = f"The backward of {parent.name}", parent.reasons
    return runner


def _own_stream(place: Place | None) -> AbstractContextManager[object]:
    """Where threads share a stream, any other work would end up in a capture."""
    return turn if place and not place.backend.capabilities.thread_streams else nullcontext()


def _must_inline(place: Place) -> bool:
    backend = place.backend
    status = backend.device(place.device).capture_status(backend.stream_handle(place.device))
    return status is not CaptureStatus.NONE or backend.semantics.is_transformed()
