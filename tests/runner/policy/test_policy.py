"""The budget and the back-off, on a clock that only the simulated calls advance."""

import random
import sys
from types import ModuleType

import pytest

from unigraph.runner.policy import Attempt, Backoff, Delay, Policy, thresholds

pytestmark = pytest.mark.paths("native")


class Function:
    """Does what the dispatcher does, with fixed costs in seconds."""

    def __init__(self, eager=7e-3, replay=1e-3, warm_up=0.2, capture=0.25):
        self.eager, self.replay = eager, replay
        self.costs = {Attempt.WARM_UP: warm_up, Attempt.CAPTURE: capture}
        self.now, self.replays, self.attempts = 0.0, 0, 0
        self.policy = Policy(lambda: self.replays, lambda: self.now)
        self.warm, self.uses = set(), {}
        self.has_tried = False

    def __call__(self, case, fate="captured"):
        if case in self.uses:
            return self._replay(case)
        if delay := self.policy.delay(case, is_new=case not in self.warm):
            self.now += self.eager
            self.policy.note_eager_call(self.eager)
            return delay
        kind = Attempt.CAPTURE if case in self.warm else Attempt.WARM_UP
        try:
            with self.policy.attempt(kind, case):
                self.now, self.attempts = self.now + self.costs[kind], self.attempts + 1
                if fate == "raises":
                    raise KeyError
        except KeyError:
            return None
        if kind is Attempt.WARM_UP:
            self.warm.add(case)
            return None
        self.warm.remove(case)
        self.has_tried = True
        if fate == "fails":
            self.now += self.eager
            return self.policy.note_failure(case)
        self.policy.note_capture(case)
        self.policy.note_replay_time(int(self.eager / 2e-5), self.replay)
        self.uses[case] = 0
        return self._replay(case)

    def _replay(self, case):
        self.now, self.replays = self.now + self.replay, self.replays + 1
        self.uses[case] += 1
        if self.uses[case] == 2:
            self.policy.note_reuse()


def some_calls(chance):
    """Stretches of new sizes, of cycles, of a few common sizes, and of calls that go wrong."""
    for stretch in range(12):
        count, length = chance.choice([1, 3, 30, 500]), chance.choice([5, 100, 600])
        pick = chance.choice(
            [
                lambda at: (stretch, at),  # noqa: B023
                lambda at: (stretch, at // 2),  # noqa: B023
                lambda at: at % count,  # noqa: B023
                lambda at: int(chance.paretovariate(0.7)),
            ]
        )
        fate = chance.choice(["captured"] * 4 + ["fails", "raises", "is replaced"])
        yield from ((pick(at), fate) for at in range(length))


@pytest.mark.parametrize("seed", range(60))
def test_no_sequence_of_calls_exceeds_the_budget(seed):
    chance = random.Random(seed)
    eager = 10 ** chance.uniform(-4, -1)
    capture = eager * chance.uniform(2, 40)
    function = Function(eager, eager * chance.uniform(0.1, 1), capture * 0.7, capture)
    function("first"), function("first")
    start = function.now
    for calls, (case, fate) in enumerate(some_calls(chance), 1):
        if fate == "is replaced":
            function.uses.pop(case, None)
        function(case, fate)
        assert function.now - start <= 1.1 * calls * eager + 1 + 1e-9


def test_the_first_graph_is_tried_for_whatever_it_costs():
    function = Function(warm_up=30, capture=60)
    assert [function("size") for _ in range(3)] == [None] * 3 and function.replays == 2
    assert function("other") is Delay.BUDGET


def test_replays_pay_for_further_graphs():
    function = Function()
    assert [function(size) for size in "aabbccd"] == [None] * 6 + [Delay.BUDGET]
    for _ in range(60):
        function("a")
    function("d"), function("d")
    assert "d" in function.uses


def test_the_last_of_the_budget_goes_to_the_commonest_size():
    function = Function()
    for size in "aabbcc":
        function(size)
    for round in range(20):
        for size in ("common", *"aaaa", ("rare", round), "common"):
            function(size)
    assert "common" in function.uses and not function.warm


def test_imports_are_not_charged(monkeypatch):
    function = Function(warm_up=0.01, capture=0.01)
    function("a"), function("a")
    with function.policy.attempt(Attempt.CAPTURE, "b"):
        monkeypatch.setitem(sys.modules, "slow_to_import", ModuleType("slow_to_import"))
        function.now += 5
    assert function("c") is None and function.policy.seconds_spent > 5


@pytest.mark.parametrize(("operators", "delay"), [(100, None), (50_000, Delay.BUDGET)])
def test_an_import_does_not_hide_what_a_long_warm_up_costs(monkeypatch, operators, delay):
    function = Function(warm_up=0.01, capture=0.01)
    assert function.policy.delay("a", is_new=True) is None
    with function.policy.attempt(Attempt.WARM_UP, "a") as work:
        monkeypatch.setitem(sys.modules, "slow_to_import", ModuleType("slow_to_import"))
        function.now, work.operators = function.now + 5, operators
    assert function("b") is delay


@pytest.mark.parametrize("fate", ["fails", "raises"])
def test_attempts_that_go_wrong_are_made_ever_more_seldom(fate):
    function = Function(warm_up=1e-9, capture=1e-9)
    for _ in range(2000):
        function("size", fate)
    assert function.attempts < 2 * (10 + 2000 / thresholds.LONGEST_WAIT) + thresholds.FREE_WARM_UPS


def test_modelled_costs_give_the_same_decisions_on_any_clock():
    def decisions(**costs):
        function = Function(**costs)
        function.policy.is_modelled = True
        return [function(*call) for call in some_calls(random.Random(0))]

    assert decisions() == decisions(eager=1e-5, replay=1, warm_up=9, capture=1e-6)


def test_a_back_off_doubles_and_returns_to_its_shortest_wait():
    backoff, waits = Backoff(free=2), []
    for _ in range(12):
        backoff.fail()
        waits.append(backoff.wait)
    assert waits == [0, 2, 4, 8, 16, 32, 64, 128, 256, 256, 256, 256]
    assert [backoff.succeed() or backoff.wait for _ in range(2)] == [2, 0]


def test_one_slow_call_does_not_change_what_past_replays_have_saved():
    function = Function()
    for _ in range(1000):
        function("size")
    saved = function.policy.seconds_saved
    function.policy.note_eager_call(5.0, is_typical=False)
    function.policy.note_eager_call(0.5)
    assert function.policy.seconds_saved == saved > 0


def test_sizes_that_never_return_get_one_free_warm_up():
    function = Function(eager=0.5, warm_up=1.5)
    assert [function(size) for size in "abcde"] == [None] + [Delay.BUDGET] * 4
    assert [function("f") for _ in range(5)] == [Delay.BUDGET] * 2 + [None] * 3
    assert function.replays == 2


def test_a_first_try_that_fails_uses_up_the_grace():
    function = Function(warm_up=0.1, capture=0.95)
    function("a", "fails"), function("a", "fails")
    function.costs[Attempt.CAPTURE] = 0.1
    assert function("b") is Delay.BUDGET


def test_a_library_that_sets_itself_up_in_the_first_call_delays_no_other_size():
    function = Function(warm_up=8)
    function("a"), function("a")
    function.costs[Attempt.WARM_UP] = 0.2
    assert [function("b") for _ in range(2)] == [None] * 2 and "b" in function.uses
