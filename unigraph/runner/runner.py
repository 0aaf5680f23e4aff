"""The way in for a graphed function's calls, up to the point where one needs a decision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from unigraph.backend.compilers import keep_compilers_out
from unigraph.capture import Pool, session
from unigraph.capture.default_stream import count_replay
from unigraph.runner.autograd.backward import Child
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import CacheEntry
from unigraph.runner.cache.judge import Judge
from unigraph.runner.dispatch import Dispatcher
from unigraph.runner.guards.guard_set import Usage
from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.nesting import nesting
from unigraph.runner.options import Options
from unigraph.runner.parts.part import RunnerMaker
from unigraph.runner.parts.parts import at_any_depth
from unigraph.runner.policy import Policy, thresholds
from unigraph.runner.replay import stalls
from unigraph.runner.replay.breaks import ReplayDiverged
from unigraph.runner.request import Request
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.builder import PASSED
from unigraph.runner.sizes.steady_graph import BodyMaker
from unigraph.runner.state import gradients
from unigraph.runner.stats import Report, Stats


class Runner(Dispatcher):
    """The calls of one graphed function.

    1. `call` tries the fast path: the native launchers of recent calls.
    2. `miss` lets a call straight through if none has replayed for long. Otherwise it adds what
       the function is known to carry, such as gradients and counters, and tries again.
    3. `submit` hands the call to the dispatcher. A subclass pads it first.
    """

    def _child_maker(self, slots: list[Slot]) -> Callable[[Pool, Usage, Any], Child]:
        return partial(_backward_runner, self.options, self.report, self.policy, slots)

    def _body_maker(self) -> BodyMaker | None:
        return partial(_body_runner, self.options, self.report.name)

    def _part_maker(self) -> RunnerMaker | None:
        return None if self._forward else partial(_part_runner, self._on_mismatch)

    def freeze(self) -> None:
        self.router.freeze()
        self.parts.freeze()
        with self._fast_path_lock:
            self.frozen, self._judge.is_wanted, self._judge.is_due = True, False, False
            self._tiering.stop()
            self.fast_path.launchers.clear()
        self.policy.freeze()
        self.builder.packing.stop()
        self.builder.relief.is_allowed = False
        for child in self._children():
            if child.report.replays:
                child.freeze()

    def _children(self) -> list[Any]:
        backwards = (ready.executable.backward for *_, ready in self.builder.cache.graphs())
        return [each.child for each in backwards if each]

    def stats(self) -> Stats:
        report, builder = self.report, self.builder
        policies = [each._collected() for each in (self, *self._children())]
        policies.append(self.router.policy)
        listed = [each.graphs.stats() for each in self.router.routines()]
        parts = self.parts.stats()
        accounts = (*policies, *listed, *parts.values())
        return Stats(
            calls=report.replays + report.eager_calls,
            replays=report.replays,
            captures=report.captures,
            eager_calls=report.eager_calls,
            graphs=len(list(builder.cache.graphs())) + sum(each.graphs for each in listed),
            bytes=sum(each.reserved_bytes for each in self.pools()),
            parallel_bytes=report.parallel_bytes,
            native_replays=self.fast_path.native_replays,
            reasons=dict(report.reasons),
            backward_replays=sum(child.report.replays for child in self._children()),
            fused=dict(sum((Counter(each.fused) for each in listed), self._fused())),
            seconds_saved=sum(each.seconds_saved for each in accounts),
            seconds_spent=sum(each.seconds_spent for each in accounts),
            costs=dict(report.costs),
            parts=at_any_depth(parts),
        )

    def pools(self) -> set[Pool]:
        listed = (each.graphs.pools() for each in self.router.routines())
        return self.builder.pools.all().union(*listed, self.parts.pools())

    def _collected(self) -> Policy:
        self._timings.collect()
        return self.policy

    def _fused(self) -> Counter[str]:
        graphs = self.builder.cache.graphs()
        own = Counter(title for *_, ready in graphs for title in ready.executable.fused)
        return sum((child._fused() for child in self._children()), own)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self.fast_path.attempt(args, kwargs)
        except (ReplayDiverged, GuardFailure) as raised:
            stop = raised
        else:
            return self.miss(args, kwargs) if result is self.fast_path else result
        return self.after_stop(stop, args, kwargs)

    def call_beside_cupti(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only a replay shows that the caller is in no capture, where detaching would be unsafe."""
        replays = self.report.replays
        result = self.call(args, kwargs)
        if self.report.replays > replays:
            count_replay()
        return result

    def after_stop(
        self,
        stop: ReplayDiverged | GuardFailure,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        builder: Builder | None = None,
    ) -> Any:
        """For a replay of the fast path's. `builder` is the one whose carried values it had."""
        if isinstance(stop, GuardFailure):
            arguments = self.flatten(args, kwargs)
            return self.submit(arguments, builder or self.builder, stop.with_traceback(None))
        return self.resume(stop, self.flatten(args, kwargs))

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.fast_path.replays >= self.fast_path.due:
            with self._fast_path_lock:
                self._timings.collect()
                self._tiering.look(self.builder.cache)
            return self.call(args, kwargs)
        bypass = self._bypass
        if bypass.calls_left > 0 and not (nesting.depth or session.active):
            bypass.calls_left -= 1
            return self._call_plainly(bypass.reason, args, kwargs, is_given_up=True)
        if self.router.is_in_use and (
            (result := self.router.call(args, kwargs, self._call_plainly)) is not PASSED
        ):
            bypass.after_replay()
            if self.report.replays:
                self.parts.give_warnings()
            return result
        if self._judge.is_due and not (nesting.depth or session.active):
            return self._call_on_trial(args, kwargs)
        if not (self.report.eager_calls or self.report.captures):
            keep_compilers_out()  # the framework may have been imported since `graphed`
        if self.builder.missing or self._carrying.is_stale:
            self._widen()
        builder = self.builder
        if not builder.carried:
            return self.submit(self.flatten(args, kwargs), builder, None)
        if not builder.carried.slots:
            return self._call_carrying(builder, args, kwargs)
        # One call at a time reads the slots and writes them back, or a count would be lost.
        is_locked = stalls.acquire(self._slots_lock, thresholds.LOCK_SECONDS)
        try:
            return self._call_carrying(builder, args, kwargs)
        finally:
            if is_locked:
                self._slots_lock.release()

    def _call_carrying(
        self, builder: Builder, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kwargs = kwargs | builder.carried.read()
        try:
            result = self.fast_path.attempt(args, kwargs)
        except (ReplayDiverged, GuardFailure) as raised:
            stop = raised
        else:
            is_miss = result is self.fast_path
            return self.submit(self.flatten(args, kwargs), builder, None) if is_miss else result
        return self.after_stop(stop, args, kwargs, builder)

    def _call_on_trial(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        eagerly = partial(self._call_plainly, "it is being timed against its replays", args, kwargs)
        result = self._judge.try_call(partial(self.call, args, kwargs), eagerly)
        if verdict := self._judge.verdict:
            with self._fast_path_lock:
                self._start_over(gradients.Carried())
                if not self.keying.varying.stop_tracing(verdict):
                    self._bypass.for_good(verdict)
                self._judge = Judge(is_wanted=True)
            self.report.tell(verdict)
        return result

    def submit(self, arguments: Arguments, builder: Builder, stop: GuardFailure | None) -> Any:
        request = Request(arguments)
        if stop:
            request.taken.note(stop)
        return self.dispatch(request, builder)


class _BodyRunner(Runner):
    """Graphs the steady lines of a listing, which have no sizes that could change."""

    def _body_maker(self) -> None:
        return None

    def _part_maker(self) -> None:
        return None

    def _trusts(self, entry: CacheEntry) -> bool:
        """Skip the body's guards. The routine has checked its own, which cover all that it uses."""
        return True


def _body_runner(options: Options, name: str, function: Any, place: Placement) -> Runner:
    function.__name__ = f"The listing of {name}"
    own: dict[str, Any] = {"outputs": "owned", "fallback": "silent", "backend": place.backend}
    options = options.but(warmup=1, **own)
    if options.sharing:  # its first graph is paid for as a part of the listing
        options.sharing = options.sharing._replace(is_first_free=True)
    return _BodyRunner(function, options)


def _part_runner(
    on_mismatch: Callable[[Any, Any], object], function: Any, options: Options, name: str
) -> Runner:
    runner = Runner(function, options, on_mismatch)
    runner.report.name, runner.report.is_part = name, True
    return runner


def _backward_runner(
    options: Options,
    parent: Report,
    policy: Policy,
    slots: list[Slot],
    pool: Pool,
    forward: Usage,
    function: Any,
) -> Runner:
    """Its first call runs eagerly on the tape, and shows what a capture needs to know.

    Hooks and custom backwards read objects that only the forward pass's code leads to.
    """
    plain: dict[str, Any] = {"static": (), "buckets": None, "max_bytes": None, "on_verify": None}
    options = options.but(pool=pool, warmup=1, outputs="owned", verify=0, **plain)
    seed = replace(forward, reads_gradients=False)
    child = Runner(function, options, seed=seed, slots=slots, forward=policy)
    child.report.costs = parent.costs
    child.report.name, child.report.reasons = f"The backward of {parent.name}", parent.reasons
    return child
