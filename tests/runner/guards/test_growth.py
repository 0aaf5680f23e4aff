"""What guards keep alive, and how the cost of a capture grows."""

import gc
import itertools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import mlp
from unigraph.runner.api import dispatcher_of
from unigraph.runner.guards.walk import Walk

pytestmark = pytest.mark.paths("native")


def test_object_that_holds_its_own_bound_method_is_freed(rand):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = self.swish

        def swish(self, x):
            return x * x.sigmoid()

        @ug.graphed
        def forward(self, x):
            return self.activation(x)

    net = Net()
    for _ in range(3):
        net(rand(4))
    gc.collect()
    net(rand(4))
    assert Net.forward.stats().replays == 3
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None and not Net.forward.stats().graphs


def test_a_walk_sets_off_no_collection(rand, monkeypatch):
    states, visit = [], Walk._visit
    monkeypatch.setattr(Walk, "_visit", lambda *a: states.append(gc.isenabled()) or visit(*a))
    fast = ug.graphed(nn.Linear(4, 4, device=rand(1).device).requires_grad_(False))
    for _ in range(3):
        fast(rand(4))
    assert set(states) == {False} and gc.isenabled() and fast.stats().replays


def test_replaced_weights_are_freed(rand):
    model = nn.Linear(8, 8, device=rand(1).device).requires_grad_(False)
    fast, old = ug.graphed(model), []
    for rows in range(1, 11):
        old.append(weakref.ref(model.weight))
        model.load_state_dict(nn.Linear(8, 8, device=rand(1).device).state_dict(), assign=True)
        for _ in range(3):
            fast(rand(rows, 8))
    gc.collect()
    assert sum(each() is not None for each in old) == 0
    assert fast.stats().replays == 20


def test_capture_grows_linearly_with_results(rand):
    def calls_to_capture(count):
        fast, arrays, calls = ug.graphed(lambda xs: [x + 1 for x in xs]), [], itertools.count()
        arrays += (rand(4) for _ in range(count))
        fast(arrays)
        sys.setprofile(lambda *_: next(calls))
        try:
            fast(arrays)
        finally:
            sys.setprofile(None)
        assert fast.stats().replays == 1
        return next(calls)

    assert calls_to_capture(400) < 12 * calls_to_capture(40)


def test_an_object_that_its_child_points_back_to_is_freed(rand):
    class Solver:
        def __init__(self):
            self.rate, self.part = 2.0, types.SimpleNamespace(parent=self)

        @ug.graphed
        def step(self, x):
            return x * self.part.parent.rate

    solver = Solver()
    assert all(torch.equal(solver.step(x := rand(4)), x * 2) for _ in range(3))
    part, reference = solver.part, weakref.ref(solver)
    del solver
    gc.collect()
    assert Solver.step.stats().graphs == 1
    del part
    gc.collect()
    assert reference() is None


def test_shapes_share_one_guard_set(rand):
    fast = ug.graphed(mlp(rand))
    for rows in (1, 2, 3) * 2:
        fast(rand(rows, 4))
    graphs = list(dispatcher_of(fast).builder.cache.graphs())
    assert len(graphs) == 3 and len({id(entry.guards) for _, entry, _ in graphs}) == 1
