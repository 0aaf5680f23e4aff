"""Decides when an attempt is made, by the budget and the back-off."""

from __future__ import annotations

import enum
import math
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from unigraph.runner.policy import thresholds
from unigraph.runner.policy.backoff import Backoff
from unigraph.runner.policy.budget import Attempt, Budget

_MODELLED = {
    Attempt.WARM_UP: thresholds.MODELLED_WARM_UP,
    Attempt.CAPTURE: thresholds.MODELLED_CAPTURE,
}


class Delay(enum.Enum):
    """Why a call that has no graph is not watched or captured now."""

    UNREPEATED = enum.auto()
    """Earlier warm-ups or graphs went unused, and this case has not come often enough."""
    FAILURES = enum.auto()
    """The same, after other cases were given up."""
    BUDGET = enum.auto()


@dataclass
class Work:
    """Counts a warm-up's operators, which stand in for its time if that includes imports."""

    operators: int = 0


class Policy:
    """A *case* is any hashable that stands for a signature, or for one path of a signature.

    A case is *started* by its first warm-up, and stays open until it is captured or given up.
    """

    def __init__(
        self,
        replays: Callable[[], int],
        clock: Callable[[], float] = time.perf_counter,
        parent: Policy | None = None,
    ) -> None:
        """A backward has its forward's policy for a `parent`, whose budget pays for it."""
        self.clock = clock
        self.is_modelled = False
        """Whether to decide by fixed costs, as tests and ranks need, and not by the clock."""
        self.ignores_budget = parent is not None
        self.seconds_spent = 0.0
        """In all attempts, with those that the budget is not charged for."""
        self._replays, self._parent = replays, parent
        self._measured, self._modelled = Budget(), Budget()
        self._modelled.note_eager_call(thresholds.MODELLED_EAGER, True, 0)
        self._warm_ups = Backoff(thresholds.FREE_WARM_UPS)
        self._recurring = Backoff(thresholds.FREE_RECURRING)
        self._captures = Backoff(thresholds.FREE_CAPTURES)
        self._failures = Backoff(thresholds.FREE_FAILURES)
        self._waiting: dict[Hashable, int] = {}  # how often each has come
        self._open: dict[Hashable, bool] = {}  # whether each may go on; not if it raised
        self._owed: dict[Hashable, int] = {}  # the attempts that each has left
        self._starts = self._optimizations = 0
        self._least_to_optimize = 0.0
        self._has_tried = False  # whether the free attempts at a first graph are over
        self.progress = 0
        """A count of the parts' attempts and first calls, which stands still once they settle."""
        self._payer: Policy | None = None
        self._is_first_free = True
        self.grace_as_member = thresholds.PART_GRACE
        """The seconds that a part's policy may spend beyond what its own replays have saved."""
        self._members: list[weakref.ref[Policy]] = []  # the policies that it is the payer of
        self._savings: float | None = None  # theirs, which take long to add up

    def join(self, payer: Policy, is_first_free: bool) -> None:
        """Make this a part's policy: `payer`'s budget pays its attempts, and gets its savings.

        After its first graph a part also has to earn its attempts, or it would waste what
        the other parts save.
        """
        self._payer, self._is_first_free = payer, is_first_free
        self.is_modelled = payer.is_modelled
        payer._members = [*(each for each in payer._members if each()), weakref.ref(self)]

    def forget_savings(self) -> None:
        """Drop the cached sum of the parts' savings, so that it is added up when next needed."""
        self._savings = None

    @property
    def _budget(self) -> Budget:
        return self._modelled if self.is_modelled else self._measured

    def _left(self) -> float:
        if self._payer:
            own = self._budget.left(self._replays()) - thresholds.GRACE + self.grace_as_member
            return min(own, self._payer._left())
        if (savings := self._savings) is None:
            members = filter(None, (each() for each in self._members))
            savings = self._savings = sum(e._budget.saved(e._replays()) for e in members)
        return self._budget.left(self._replays()) + savings

    @property
    def seconds_saved(self) -> float:
        return self._measured.saved(self._replays())

    @property
    def unused_attempts(self) -> int:
        return max(self._warm_ups.failures, self._captures.failures)

    # Deciding

    def delay(
        self, case: Hashable, is_new: bool, least: int = 1, is_free: bool = False
    ) -> Delay | None:
        """Return why a case has to wait; or None, and then a warm-up or capture has to follow.

        `is_new` says that nothing is left of any earlier warm-up of it. A case that is started has
        to have come `least` times. `is_free` says that its warm-up is a plain eager call.
        """
        seen = self._waiting.pop(case, 0) + 1
        is_start = is_new or not self._open.get(case)
        delay = self._backing_off(seen, least) if is_start else None
        if not (delay or is_free) and seen + (case in self._open) < self._calls_by_chance():
            delay = Delay.UNREPEATED
        if not (delay or is_free or self._can_afford(seen, is_start)):
            delay = Delay.BUDGET
        if delay:
            _remember(self._waiting, case, seen)
        else:
            self.admit(case, is_new, has_recurred=seen > 1 and case not in self._open)
        return delay

    def admit(self, case: Hashable, is_new: bool, has_recurred: bool = False) -> None:
        """Note that a warm-up or capture of a case follows."""
        if is_new or not self._open.get(case):
            self._starts += 1
            (self._recurring if has_recurred else self._warm_ups).fail()  # until a capture follows
            _remember(self._open, case, True)
        if (left := self._owed.pop(case, 0)) > 1:
            self._owed[case] = left - 1

    def _calls_by_chance(self) -> int:
        """Return how often a case may come by chance alone, among many that have no graph."""
        cases = len(self._waiting) + len(self._open)
        return 0 if self._replays() else (cases // thresholds.CASES_FOR_CHANCE).bit_length()

    def _backing_off(self, seen: int, least: int) -> Delay | None:
        if seen < self._failures.wait:
            return Delay.FAILURES
        waits = (each.wait for each in (self._warm_ups, self._recurring, self._captures))
        return Delay.UNREPEATED if seen < max(least, *waits) else None

    def _can_afford(self, seen: int, is_start: bool) -> bool:
        is_likely = seen >= thresholds.FIRST_RECURRENCES and self._starts < thresholds.FIRST_STARTS
        is_for_first_graph = not (is_start and self._starts) or is_likely
        is_first = is_for_first_graph and not self._has_tried
        if self.ignores_budget or (is_first and self._is_first_free):
            return True
        left = (self._payer if is_first and self._payer else self)._left()
        costs = self._budget.estimates
        if not is_start:
            return max(costs.values()) <= left
        # With room for only one more, it goes to a case that comes about as often as any.
        cost, is_common = sum(costs.values()), 2 * seen >= max(self._waiting.values(), default=0)
        return cost * (1 if is_common else 2) <= left

    def can_afford_capture(self) -> bool:
        """Return whether the budget has room for one more capture, which needs no warm-up."""
        return self._can_afford(0, is_start=False)

    def can_afford_part(self, eager_seconds: float, has_gradients: bool) -> bool:
        """Return whether the budget has room for the first graph of a part that takes this long.

        The grace is not for a part that is brief or has a backward, since those seldom repay it.
        """
        measured = eager_seconds * thresholds.EAGER_CALLS_A_FIRST_GRAPH
        if has_gradients or eager_seconds < thresholds.BRIEF_PART_SECONDS:
            measured += thresholds.GRACE
        return (sum(_MODELLED.values()) if self.is_modelled else measured) <= self._left()

    def seconds_to_optimize(self, kinds: int) -> float | None:
        """Return how long a graph with so many kinds of operators may be optimized for now.

        That is None, if it would not be enough. It is also None until replays have run for as long
        as each optimization's captures, since a faster graph could not yet have made up for those.
        """
        budget, replays = self._budget, self._replays()
        captures = thresholds.OPTIMIZING_CAPTURES * budget.estimates[Attempt.CAPTURE]
        cost = max(captures + thresholds.OPTIMIZING_SECONDS_A_KIND * kinds, self._least_to_optimize)
        if self.is_modelled:
            captures = cost = thresholds.MODELLED_OPTIMIZATION
        share = thresholds.OPTIMIZING_SHARE * budget.saved(replays) - budget.optimizing
        seconds = min(share, self._left())
        if seconds < cost or budget.in_replays(replays) < captures * (self._optimizations + 1):
            return None
        return math.inf if self.is_modelled else seconds

    def forget(self, case: Hashable) -> None:
        """Take a case for one that has never come, since its objects' addresses were reused."""
        self._waiting.pop(case, None)

    def freeze(self) -> None:
        """Let cases that have come twice, but were delayed, still be captured after `freeze()`."""
        for case, seen in list(self._waiting.items()):
            if seen + (case in self._open) > 1:
                self.owe(case)
        self._waiting.clear()

    def owe(self, case: Hashable) -> None:
        self._owed[case] = thresholds.ATTEMPTS_AFTER_FREEZE

    def owes(self, case: Hashable) -> bool:
        return case in self._owed

    # Learning

    @contextmanager
    def attempt(self, kind: Attempt, case: Hashable) -> Iterator[Work]:
        """Time a warm-up or a capture. If that raises, the case has to start again."""
        start, modules, work = self.clock(), len(sys.modules), Work()
        is_free = not self._has_tried and (kind is Attempt.CAPTURE or self._starts <= 1)
        try:
            yield work
        except BaseException:
            _remember(self._open, case, False)
            raise
        finally:
            seconds = self.clock() - start
            self.seconds_spent += seconds
            if len(sys.modules) > modules:  # imports happen once, so they are not charged
                watching = work.operators * thresholds.WATCHED_SECONDS_AN_OPERATOR
                estimates = self._measured.estimates
                earlier = estimates[kind] or estimates[Attempt.WARM_UP]
                seconds = min(seconds, max(earlier, watching))
            self._measured.note_attempt(kind, seconds, is_free)
            self._modelled.note_attempt(kind, _MODELLED[kind], is_free)
            if self._payer:
                self._payer.progress += 1
                if not (is_free and self._is_first_free):
                    self._payer._pay(self._measured.estimates[kind], _MODELLED[kind])
            elif self._parent:
                self._parent._pay_for_backward(kind, seconds)

    def _pay(self, measured: float, modelled: float) -> None:
        self._measured.spent += measured
        self._modelled.spent += modelled

    def note_optimization(self, seconds: float, is_complete: bool) -> None:
        self._optimizations += is_complete
        self._least_to_optimize = 0 if is_complete else thresholds.OPTIMIZING_GROWTH * seconds
        self.seconds_spent += seconds
        self._measured.optimizing += seconds
        self._modelled.optimizing += thresholds.MODELLED_OPTIMIZATION
        (self._payer or self)._pay(seconds, thresholds.MODELLED_OPTIMIZATION)

    def _pay_for_backward(self, kind: Attempt, seconds: float) -> None:
        if self._starts > 1 and self._measured.spent:  # the first graph's backward is free too
            self._measured.spent += seconds
        if self._starts > 1 and self._modelled.spent:
            self._modelled.spent += _MODELLED[kind]

    def note_eager_call(self, seconds: float, is_typical: bool = True) -> None:
        """Note a call's time. Only a typical one stands for the calls that replays have spared."""
        self._measured.note_eager_call(seconds, is_typical, self._replays())
        self._modelled.note_eager_call(thresholds.MODELLED_EAGER, True, 0)

    def note_capture(self, case: Hashable) -> None:
        self._close(case)
        self._modelled.note_graph(0, thresholds.MODELLED_REPLAY)
        for each in (self._warm_ups, self._recurring, self._failures):
            each.succeed()
        self._captures.fail()  # until its graph is used again

    def note_replay_time(self, nodes: int, seconds: float, operators: int = 0) -> None:
        """Note how long a new graph takes, and how many operators an eager call has, if known."""
        self._measured.note_graph(nodes, seconds, operators)

    def note_reuse(self) -> None:
        """Note that a graph has served a call after the one that captured it."""
        self._captures.succeed()

    def note_retry(self, case: Hashable, is_setback: bool = True) -> None:
        """Note that a case was due for its graph, and needs another warm-up first."""
        _remember(self._waiting, case, 1)
        if is_setback:
            self.note_setback()

    def note_setback(self, is_hopeless: bool = False) -> None:
        """End the free attempts at a first graph. Further ones have to fit into the budget.

        The free attempts are now charged, all but the first. If another `is_hopeless`, the first is
        charged too, which puts that one off.
        """
        if not self._has_tried:
            self._has_tried = True
            self._measured.charge_first_try(spared=int(not is_hopeless))
            self._modelled.charge_first_try(spared=int(not is_hopeless))

    def note_failure(self, case: Hashable) -> None:
        self.note_setback()
        self._close(case)
        self._failures.fail()

    def _close(self, case: Hashable) -> None:
        self._has_tried = True
        self._open.pop(case, None)
        self._owed.pop(case, None)


def _remember(cases: dict[Hashable, Any], case: Hashable, value: Any) -> None:
    cases[case] = value
    if len(cases) > thresholds.MOST_REMEMBERED:
        del cases[next(iter(cases))]
