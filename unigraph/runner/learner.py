"""The calls that have no graph yet: warm-up, capture, and the decision to give up."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from unigraph.backend import Device
from unigraph.capture import Pool
from unigraph.capture.pool import require_match
from unigraph.runner import placement, reach, trees
from unigraph.runner.cache import Cache, Churn, Entry, Reach, Variant
from unigraph.runner.call import Arguments, Call
from unigraph.runner.observer import CallObserver, gradient_blocker
from unigraph.runner.optimizer import optimize
from unigraph.runner.options import Options
from unigraph.runner.placement import Place
from unigraph.runner.recorder import Recorder, StateMoved, change_to_arguments
from unigraph.runner.report import Blocker, Report
from unigraph.runner.state import Change, Snapshot

_MOST_MOVING_CALLS = 3
_MOST_FAILURES = 3


class _Nesting(threading.local):
    depth = 0


nesting = _Nesting()
"""Above 0 while a function is warmed up or captured: graphed ones inside it run inline."""


@contextmanager
def inline() -> Iterator[None]:
    nesting.depth += 1
    try:
        yield
    finally:
        nesting.depth -= 1


class Learner:
    """Each method but `walk` needs `lock`. A `Blocker` means that the call has not been made."""

    def __init__(self, function: Callable[..., Any], options: Options, report: Report) -> None:
        self.lock = threading.RLock()
        self.cache = Cache(options.max_graphs, report.front.launchers)
        self.pools: dict[tuple[object, Device], Pool] = {}
        self._function, self._options, self._report = function, options, report
        self._churn = Churn(max(options.max_graphs, 16))
        self._stopped: Blocker | None = None
        self._last: dict[str, object] | None = None

    def walk(self, call: Call, place: Place | None) -> Snapshot:
        arguments = call.arguments
        numbers = [*call.objects, *call.in_place]
        paths = arguments.paths() if numbers else []
        roots = [(paths[number], arguments.leaves[number]) for number in numbers]
        roots.append((self._report.name, self._function))
        return reach.walk(
            roots, trees.kinds_in(arguments.form), call.by_identity, *(place or (None, 0))
        )

    def entry(self, key: object, call: Call, modes: object) -> Entry:
        if entry := self.cache.entries.get(key):
            return entry
        self._fresh_start(call, modes)
        return self.cache.create(key, call)

    def _fresh_start(self, call: Call, modes: object) -> None:
        if self._stopped:
            raise self._stopped.bare()
        named = zip(call.arguments.paths(), call.tokens, strict=True)
        now = {f"argument {path}": token for path, token in named} | {"the framework's mode": modes}
        last, self._last = self._last or now, now
        causes = [name for name in now | last if now.get(name) != last.get(name)]
        if cause := self._churn.add(causes, self._hits()):
            self._stopped = Blocker(
                f"{cause} keeps changing, so it has stopped capturing new graphs",
                "Pad sizes with buckets=, pass changing numbers as device arrays, reuse static "
                "arguments and objects, or raise max_graphs",
            )
            raise self._stopped.bare()

    def _hits(self) -> int:
        return self._report.replays - self._report.captures

    def add_variant(self, entry: Entry, call: Call, place: Place) -> Variant:
        """For a state that no variant matches."""
        state = self.walk(call, place)
        placement.require_one_place(state, place)
        previous = entry.variants[0] if entry.variants else None
        change = previous.state.change() if previous else None
        if previous and change:
            if any(each.plan for each in entry.variants):
                self._report.recapture(str(change))
            if cause := entry.churn.add([str(change)], self._hits()):
                raise Blocker(
                    f"its state keeps changing between calls: {cause}",
                    "Keep changing values in device arrays and update those in place, and keep "
                    "counters and logs out of the function's reach",
                )
        if self._options.buckets:
            entry.reach = Reach(state.ids, state.memory)
        return entry.add(state)

    def warm_up(
        self, entry: Entry, variant: Variant, call: Call, place: Place, arguments: Arguments
    ) -> Any:
        """An ordinary eager call, watched to see whether a replay could stand in for it."""
        state, semantics, observer = variant.state, place.backend.semantics, CallObserver()
        mark, modes = state.mark(), semantics.modes()
        self._report.eager_calls += 1
        with inline(), semantics.watch(observer):
            result = self._function(*arguments.args, **arguments.kwargs)
        variant.threads.add(threading.get_ident())
        operands = call.copied | call.in_place if arguments is call.arguments else {}
        switched = None if semantics.modes() == modes else Change("the framework's mode", "changed")
        if observer.blocker or self._tracks_gradients(result, state, place):
            self._give_up(entry, observer.blocker or gradient_blocker())
        elif (
            change := state.change_since(mark)
            or change_to_arguments(call, arguments, operands)
            or switched
        ):
            self._note_moving(entry, variant, change)
        else:
            entry.moving_calls = 0
            variant.calm_calls += 1
        return result

    def _tracks_gradients(self, result: Any, state: Snapshot, place: Place) -> bool:
        backend = place.backend
        if not backend.semantics.gradients_enabled():
            return False
        flattener = trees.Flattener(closed=state.ids, objects=True)
        flattener.add(result)
        arrays = [
            leaf for leaf in flattener.leaves if backend.owns(leaf) and id(leaf) not in state.ids
        ]
        if state.reads_gradients and not backend.capabilities.watches_operators:
            arrays += (each.array for each in state.arrays if each.backend is backend)
        return any(map(backend.semantics.requires_gradient, arrays))

    def _note_moving(self, entry: Entry, variant: Variant, change: Change) -> None:
        entry.variants = tuple(each for each in entry.variants if each is not variant)
        entry.moving_calls += 1
        if entry.moving_calls >= _MOST_MOVING_CALLS:
            remedy = (
                "Update device arrays in place, and keep counters and host random numbers outside"
            )
            self._give_up(entry, Blocker(f"each call changes state: {change}", remedy))

    def _give_up(self, entry: Entry, blocker: Blocker) -> None:
        """For a call that has been made already, whose result must not be lost."""
        entry.block(blocker)
        self._report.count(blocker.reason)
        self._report.tell(blocker)

    def capture(self, entry: Entry, variant: Variant, call: Call, place: Place) -> None:
        """Give the variant a plan. If it is left without, the call should be another warm-up."""
        # Libraries set themselves up once for each thread, in ways that may fail a capture.
        is_cold = threading.get_ident() not in variant.threads
        if is_cold and entry.failures:
            return
        if self.cache.make_room():
            self._fresh_start(call, place.backend.semantics.modes())
        pool = self._pool(place)
        recorder = Recorder(
            self._function, call, variant.state, self._options, partial(self.walk, call, place)
        )
        try:
            with inline():
                plan = recorder.record(pool)
                if self._options.optimize:
                    spare = (self._options.max_bytes or math.inf) - self.reserved_bytes()
                    plan = optimize(plan, call, variant.state, recorder.record, spare, self._report)
        except StateMoved as moved:
            blocker = Blocker(f"capturing it changes state: {moved.change}", "Raise warmup=")
            blocker.may_pass = True
        except Blocker as failure:
            blocker = failure.bare()
        else:
            if self._fits(pool):
                variant.plan, entry.failures = plan, 0
                self._report.captures += 1
            return
        entry.failures += 1
        if entry.failures >= _MOST_FAILURES or not (blocker.may_pass or is_cold):
            self._drop_idle_pools()
            raise blocker

    def _pool(self, place: Place) -> Pool:
        backend, device = place.backend, place.backend.device(place.device)
        if (backend, device) not in self.pools:
            pool = self._options.pool or Pool(backend=backend, device=place.device)
            self.pools[backend, device] = require_match(pool, backend, device)
        return self.pools[backend, device]

    def _in_pool(self, pool: Pool) -> list[Variant]:
        variants = (variant for _, variant in self.cache.graphs())
        return [each for each in variants if each.plan and each.plan.program.pool is pool]

    def _drop_idle_pools(self) -> None:
        self.pools = {key: pool for key, pool in self.pools.items() if self._in_pool(pool)}

    def reserved_bytes(self) -> int:
        return sum(pool.reserved_bytes for pool in list(self.pools.values()))

    def _fits(self, pool: Pool) -> bool:
        """A pool never shrinks, so one that has outgrown the bound is dropped with its graphs."""
        limit = self._options.max_bytes
        if limit is None or (reserved := self.reserved_bytes()) <= limit:
            return True
        others = self._in_pool(pool) if self._options.pool is None else []
        for variant in others:
            variant.drop_plan()
        self._drop_idle_pools()
        if others and not self._churn.add(["the memory that its graphs need"], self._hits()):
            return False
        raise Blocker(
            f"its graph needs more memory than max_bytes, {limit}",
            f"Raise max_bytes to {reserved} or more, or capture the largest size first",
        )
