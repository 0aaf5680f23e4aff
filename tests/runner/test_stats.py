"""What `stats()` says of the calls so far."""

import dataclasses

import pytest
import torch

import unigraph as ug
from unigraph.runner.signature.placement import Placement

pytestmark = pytest.mark.paths("native")


def test_the_report_puts_the_costliest_reason_first():
    reasons, costs = {"often": 1200, "once": 1}, {"often": 0.25, "once": 3.5}
    stats = ug.Stats(2000, 799, 2, 1201, 1, 34 << 20, 0, 0, reasons, 0, {}, 5.2, 0.9, costs)
    assert str(stats).splitlines() == [
        "2,000 calls: 799 replayed, 1,201 eager",
        "1 graph in 34 MiB, after 2 captures",
        "Replays saved about 5.20 s. Warm-ups and captures took 0.90 s.",
        "Why calls ran eagerly or were captured again, the costliest first:",
        "    3.50 s        1 time  once",
        "    0.25 s   1,200 times  often",
    ]
    many = dataclasses.replace(stats, reasons=dict.fromkeys("abcdefghijk", 1))
    assert str(many).splitlines()[-1] == "and 3 more, in `reasons`"


def test_each_eager_call_that_is_no_warm_up_has_a_reason_and_a_cost(rand):
    fast = ug.graphed(torch.sin)
    assert all(torch.equal(fast(x), x.sin()) for x in map(rand, [1, 1, *range(2, 30)]))
    stats = fast.stats()
    assert (stats.replays, stats.eager_calls - sum(stats.reasons.values())) == (1, 1)
    assert stats.costs.keys() == stats.reasons.keys() and min(stats.costs.values()) > 0
    assert stats.seconds_spent > 0


def test_a_call_that_runs_inline_has_a_reason(rand):
    inner = ug.graphed(torch.sin)
    outer = ug.graphed(lambda x: inner(x) + 1)
    assert all(torch.equal(outer(x), x.sin() + 1) for x in map(rand, [4] * 3))
    assert outer.stats().replays == 2 and "inline" in str(inner.stats())


def test_on_a_gpu_replays_are_timed_and_the_clock_decides(gpu, monkeypatch):
    def chain(x):
        for _ in range(200):
            x = x.sin()
        return x

    monkeypatch.setattr(Placement, "has_modelled_costs", False)
    fast, x = ug.graphed(chain), torch.ones(4, device=gpu)
    assert all(torch.equal(fast(x), chain(x)) for _ in range(3))
    policy = fast._unigraph_dispatcher.policy
    assert fast.stats().replays == 2 and not policy.is_modelled and policy._measured._graphs == 1
