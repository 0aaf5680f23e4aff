"""Random sequences of begin, end, replay, reset, fail and drop, checked against a model."""

from __future__ import annotations

import gc
from typing import Any

import pytest
from hypothesis import HealthCheck, seed, settings, stateful
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

import unigraph as ug
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    MIB,
    SIZE,
    affine,
    device_of,
    full,
    value_of,
)

_GRAPHS, _POOLS = 3, 2
_slots = st.integers(0, _GRAPHS - 1)


class _Graphs(stateful.RuleBasedStateMachine):
    """Each graph adds to its own counter through temporaries. `steps` is how much."""

    replays = 0

    def __init__(self) -> None:
        super().__init__()
        self.stream = ug.current_stream()
        self.pools = [ug.graph_pool_handle() for _ in range(_POOLS)]
        self.graphs = [ug.CUDAGraph() for _ in range(_GRAPHS)]
        self.counters = [full(0) for _ in range(_GRAPHS)]
        self.expected = [0] * _GRAPHS
        self.steps: dict[int, int] = {}
        self.open: int | None = None
        self.doomed = False

    @rule(slot=_slots, pool=st.none() | st.integers(0, _POOLS - 1))
    def begin(self, slot: int, pool: int | None) -> None:
        chosen = None if pool is None else self.pools[pool]
        if self.open is not None or slot in self.steps:
            with pytest.raises(ug.GraphStateError):
                self.graphs[slot].capture_begin(chosen)
            return
        self.graphs[slot].capture_begin(chosen)
        self.open, self.doomed, self.steps[slot] = slot, False, 0
        self.work(SIZE)

    @precondition(lambda self: self.open is not None and not self.doomed)
    @rule(size=st.sampled_from([SIZE, 5000, MIB]))
    def work(self, size: int) -> None:
        assert self.open is not None
        counter = self.counters[self.open]
        affine(counter, affine(ug.zeros(size), counter, 1, 1))
        self.steps[self.open] += 1

    @precondition(lambda self: self.open is not None and not self.doomed)
    @rule(by_driver=st.booleans())
    def fail(self, by_driver: bool) -> None:
        with pytest.raises(ug.CaptureError):
            if by_driver:
                device_of(ug.get_backend()).synchronize(ug.current_stream().handle)
            ug.to_numpy(self.counters[0])
        self.doomed = True

    @rule(slot=_slots)
    def end(self, slot: int) -> None:
        slot = slot if self.open is None else self.open
        if self.open is None or self.doomed:
            with pytest.raises(ug.GraphStateError if self.open is None else ug.CaptureError):
                self.graphs[slot].capture_end()
            if self.open is not None:
                self._forget(slot)
        else:
            self.graphs[slot].capture_end()
            self.open = None

    @rule()
    def replay(self) -> None:
        for slot, graph in enumerate(self.graphs):
            if self.open is None and slot in self.steps:
                graph.replay()
                self.expected[slot] += self.steps[slot]
                type(self).replays += 1
            else:
                with pytest.raises(ug.GraphStateError):
                    graph.replay()

    @rule(slot=_slots, drop=st.booleans())
    def reset_or_drop(self, slot: int, drop: bool) -> None:
        if drop:
            self.graphs[slot] = ug.CUDAGraph()
            if slot == self.open and ug.is_current_stream_capturing():
                gc.collect()  # a caught error's traceback may hold the graph
        else:
            self.graphs[slot].reset()
        self._forget(slot)

    @rule(pool=st.integers(0, _POOLS - 1))
    def drop_pool(self, pool: int) -> None:
        self.pools[pool] = ug.graph_pool_handle()

    @invariant()
    def agrees_with_the_model(self) -> None:
        assert ug.is_current_stream_capturing() == (self.open is not None)
        if self.open is None:
            assert ug.current_stream() == self.stream
            assert [value_of(counter) for counter in self.counters] == self.expected

    def _forget(self, slot: int) -> None:
        self.steps.pop(slot, None)
        if slot == self.open:
            self.open = None

    def teardown(self) -> None:
        for graph in self.graphs:
            graph.reset()


class StateMachineTests(BackendTests):
    def test_random_sequences_agree_with_a_model(self) -> None:
        machine: Any = seed(2026)(type("Graphs", (_Graphs,), {"replays": 0}))
        options = settings(
            max_examples=40,
            stateful_step_count=50,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        stateful.run_state_machine_as_test(machine, settings=options)
        assert machine.replays >= 20
