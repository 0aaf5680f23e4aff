"""The calls that have no graph yet: warm-up, capture, and the decision to give up."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from unigraph import trees
from unigraph.backend import Device
from unigraph.capture import Pool
from unigraph.capture.inspecting import dump_folder, dump_into
from unigraph.capture.pool import require_match
from unigraph.location import warn
from unigraph.runner import placement, reach
from unigraph.runner.backward import Child
from unigraph.runner.cache import Cache, Churn, Entry, Reach, Variant
from unigraph.runner.call import Arguments, Call
from unigraph.runner.gradients import Slots, gradient_blocker
from unigraph.runner.lesson import MOVING_REMEDY, Scout, with_history, without_spent_history
from unigraph.runner.nesting import inline, watched
from unigraph.runner.observer import CallObserver
from unigraph.runner.optimizer import optimize
from unigraph.runner.options import Options
from unigraph.runner.placement import Place
from unigraph.runner.plan import Plan
from unigraph.runner.recorder import StateMoved, Subject, record
from unigraph.runner.records import Change
from unigraph.runner.report import Blocker, Report
from unigraph.runner.stand_ins import change_to_arguments
from unigraph.runner.state import Snapshot

_MOST_MOVING_CALLS = 3
_MOST_FAILURES = 3


class Learner:
    """Each method but `walk` needs `lock`. A `Blocker` means that the call has not been made."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        report: Report,
        slots: Slots,
        make_child: Callable[[Pool, Any], Child],
    ) -> None:
        self.slots = slots
        self.wanted: list[Any] = []
        """Arrays whose gradients `slots` lacks. Nothing is captured until a successor has them."""
        self._make_child = make_child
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
        backend, device = place or (None, 0)
        classes = list(trees.kinds_in(arguments.form))
        return reach.walk(
            roots,
            classes,
            call.by_identity,
            backend,
            device,
            self._options.split_ops,
            bool(self.slots),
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
        if state.blockers:
            raise state.blockers[0].bare()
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
        for each in state.needs:
            if each.never and place.backend.semantics.gradients_enabled():
                raise Blocker(each.never, "Turn that off")
        self._want_gradients(state)
        if self._options.buckets:
            entry.reach = Reach(state.ids, state.memory)
        return entry.add(state)

    def _want_gradients(self, state: Snapshot) -> None:
        if state.reads_gradients:
            self.wanted += self.slots.lacks(state.gradient_owners)

    def warm_up(
        self, entry: Entry, variant: Variant, call: Call, place: Place, arguments: Arguments
    ) -> tuple[Any, bool]:
        """An eager call, watched to see whether a replay could stand in for it.

        Gives its result, and whether autograd recorded any of it.
        """
        state, semantics, observer = variant.state, place.backend.semantics, CallObserver()
        scout = Scout(state, place.backend, [each.array for each in call.in_place.values()])
        modes = semantics.modes()
        for name in () if self._report.eager_calls else self._options.split_ops:
            if not semantics.is_operator(name):
                warn(
                    f"split_ops names {name!r}, which is no operator of the {place.backend.name} "
                    "backend. Write it as 'namespace::name', and register it before the first call."
                )
        self._report.eager_calls += 1
        with watched(semantics, observer, self._options.split_ops, scout):
            result = arguments.call(self._function)
        variant.threads.add(threading.get_ident())
        is_as_keyed = arguments is call.arguments
        operands = call.copied | call.in_place if is_as_keyed else {}
        switched = None if semantics.modes() == modes else Change("the framework's mode", "changed")
        result, blocker = self._judge_gradients(result, arguments, state, scout, observer, place)
        if blocker := blocker or scout.blocker():
            self.give_up(entry, blocker)
        elif (
            change := scout.moved
            or state.change_since(scout.mark)
            or change_to_arguments(call, arguments, operands)
            or switched
        ):
            self._note_moving(entry, variant, change)
        else:
            entry.moving_calls = 0
            variant.calm_calls += 1
            variant.lesson = scout.lesson if is_as_keyed else None
        return result, observer.tracks_gradients or scout.lesson.is_differentiable

    def _judge_gradients(
        self,
        result: Any,
        arguments: Arguments,
        state: Snapshot,
        scout: Scout,
        observer: CallObserver,
        place: Place,
    ) -> tuple[Any, Blocker | None]:
        backend, semantics = place.backend, place.backend.semantics
        flattener = trees.Flattener(closed=state.ids, objects=True)
        flattener.add(result)
        if not semantics.autograd:
            arrays = [a for a in flattener.leaves if backend.owns(a) and id(a) not in state.ids]
            if state.reads_gradients:
                arrays += (each.array for each in state.arrays if each.backend is backend)
            is_tracked = any(map(semantics.requires_gradient, arrays))
            return (
                result,
                gradient_blocker() if is_tracked and semantics.gradients_enabled() else None,
            )
        older = {*state.ids, *map(id, arguments.leaves)}
        live, dead = with_history(backend, flattener.leaves, older, observer.spent)
        scout.lesson.is_differentiable = bool(live)
        if dead:
            result = without_spent_history(backend, result, state, dead)
        sets_gradients = any(each.change() for each in scout.mark if each.cell.kind == "gradient")
        state.reads_gradients |= sets_gradients
        self._want_gradients(state)
        whole_step = "Graph the whole training step, and return detached results"
        if (live or observer.tracks_gradients) and (cause := semantics.autograd.obstacle()):
            return result, Blocker(cause, "Graph a function that includes the checkpoint")
        if live and sets_gradients:
            return result, Blocker("it sets gradients, and its results need more", whole_step)
        causes = [each.whole_step for each in state.needs if each.whole_step and live]
        return result, Blocker(causes[0], whole_step) if causes else None

    def _note_moving(self, entry: Entry, variant: Variant, change: Change) -> None:
        entry.variants = tuple(each for each in entry.variants if each is not variant)
        entry.moving_calls += 1
        if entry.moving_calls >= _MOST_MOVING_CALLS:
            self.give_up(entry, Blocker(f"each call changes state: {change}", MOVING_REMEDY))

    def give_up(self, entry: Entry, blocker: Blocker) -> None:
        """For a call that has been made already, whose result must not be lost."""
        entry.block(blocker)
        self._report.count(blocker.reason)
        self._report.tell(blocker)

    def capture(self, entry: Entry, variant: Variant, call: Call, place: Place) -> None:
        """Give the variant a plan. If it is left without, the call should be another warm-up."""
        # Libraries set themselves up once for each thread, in ways that may fail a capture.
        is_cold = threading.get_ident() not in variant.threads
        least_calls = max((each.eager_calls for each in variant.state.needs), default=0)
        if (is_cold and entry.failures) or self.wanted or self._report.eager_calls < least_calls:
            return
        if self.cache.make_room():
            self._fresh_start(call, place.backend.semantics.modes())
        pool, state, options = self._pool(place), variant.state, self._options
        walk_again = partial(self.walk, call, place)
        subject = Subject(
            self._function, call, state, options, variant.lesson, self.slots, walk_again
        )
        try:
            with inline():
                plan = record(subject, pool)
                if options.optimize:
                    spare = (options.max_bytes or math.inf) - self.reserved_bytes()
                    plan = optimize(
                        plan, call, state, partial(record, subject), spare, self._report
                    )
        except StateMoved as moved:
            self._want_gradients(state)
            blocker = Blocker(f"capturing it changes state: {moved.change}", "Raise warmup=")
            blocker.may_pass = True
        except Blocker as failure:
            blocker = failure.bare()
        else:
            if plan.backward:
                plan.backward.start(plan.program, self._function, partial(self._make_child, pool))
            if self._fits(plan):
                variant.plan, entry.failures = plan, 0
                self._report.captures += 1
                if folder := dump_folder():
                    dump_into(folder, plan.program, self._report.name)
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
        return [each for each in variants if each.plan and each.plan.pool is pool]

    def _drop_idle_pools(self) -> None:
        self.pools = {key: pool for key, pool in self.pools.items() if self._in_pool(pool)}

    def reserved_bytes(self) -> int:
        annexes = sum(plan.reserved_bytes for plan in self.plans())
        return annexes + sum(pool.reserved_bytes for pool in list(self.pools.values()))

    def plans(self) -> list[Plan]:
        return [plan for _, variant in self.cache.graphs() if (plan := variant.plan)]

    def _fits(self, plan: Plan) -> bool:
        """A pool never shrinks, so one that has outgrown the bound is dropped with its graphs."""
        limit, pool = self._options.max_bytes, plan.pool
        if limit is None or (reserved := self.reserved_bytes() + plan.reserved_bytes) <= limit:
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
