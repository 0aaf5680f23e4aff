"""Pools, and what a graph keeps alive."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    MIB,
    SIZE,
    affine,
    captured,
    check_capture_works,
    device_of,
    full,
    increment,
    value_of,
)


def _through_temporary(y: Any, x: Any, mebibytes: int) -> Any:
    return affine(y, affine(ug.empty(mebibytes * MIB // 4), x, 2))


def _used(backend: Backend) -> int:
    gc.collect()
    ug.synchronize()
    return device_of(backend).used_memory()


class MemoryTests(BackendTests):
    @pytest.mark.parametrize("work", ["kernel", "copy", "temporary"])
    def test_a_replay_leaves_later_allocations_alone(self, work: str) -> None:
        x, buffer = full(1), full(0)
        with ug.graph(ug.CUDAGraph()) as graph:
            if work == "copy":
                ug.copy(buffer, x)
            else:
                affine(buffer if work == "kernel" else ug.empty(like=x), x)
        del buffer
        gc.collect()
        canaries = [full(7) for _ in range(16)]
        graph.replay()
        assert {value_of(canary) for canary in canaries} == {7}

    def test_an_earlier_graphs_output_stays_alive_for_its_reader(self) -> None:
        x, y, pool = full(1), full(0), ug.graph_pool_handle()
        with ug.graph(ug.CUDAGraph(), pool) as writer:
            between = affine(ug.empty(like=x), x, 5)
        with ug.graph(ug.CUDAGraph(), pool) as reader:
            affine(y, between)
        del between
        later = captured(lambda: [ug.zeros(SIZE) for _ in range(4)], pool=pool)
        for graph in (writer, later, reader):
            graph.replay()
        assert value_of(y) == 5

    def test_retain_holds_until_reset(self) -> None:
        x, graph = full(0), ug.CUDAGraph()
        held = [weakref.ref(graph.retain({1}))]
        with ug.graph(graph):
            increment(x)
            held.append(weakref.ref(graph.retain({2})))
        held.append(weakref.ref(graph.retain({3})))
        assert [each() for each in held] == [{1}, {2}, {3}]
        graph.reset()
        assert [each() for each in held] == [None] * 3

    def test_a_pool_is_valid_before_capture_and_after_its_graphs(self) -> None:
        x, graph = full(1), ug.CUDAGraph()
        pool = graph.pool()
        with ug.graph(graph):
            kept = affine(ug.empty(like=x), x, 2)
        assert graph.pool() is pool
        graph.replay()
        del graph
        gc.collect()
        with ug.graph(ug.CUDAGraph(), pool=pool) as second:
            other = affine(ug.empty(like=x), x, 3)
        second.replay()
        assert (value_of(kept), value_of(other)) == (2, 3)
        del pool, second
        canaries = [full(7) for _ in range(4)]
        assert (value_of(increment(kept)), value_of(canaries[0])) == (3, 7)

    def test_the_pool_given_at_begin_wins(self) -> None:
        x, pool = full(0), ug.graph_pool_handle()
        with ug.graph(ug.CUDAGraph(pool=ug.graph_pool_handle()), pool=pool) as graph:
            increment(x)
        assert graph.pool() is pool

    def test_another_backends_pool_is_refused(self, backend: Backend) -> None:
        other = type(ug.get_backend("cpu"))()
        graph = ug.CUDAGraph()
        with pytest.raises(ug.PoolError):
            graph.capture_begin(ug.graph_pool_handle(backend=other))
        with pytest.raises(TypeError, match="graph_pool_handle"):
            graph.capture_begin((0, 1))  # type: ignore[arg-type]
        check_capture_works(graph)

    def test_temporaries_are_reused_within_a_capture(self) -> None:
        x, y = full(1), full(0)
        graph = captured(lambda: [_through_temporary(y, x, 1024) for _ in range(3)])
        graph.replay()
        assert value_of(y) == 2
        assert 1024 * MIB <= graph.pool().reserved_bytes <= 1100 * MIB

    def test_temporaries_are_reused_across_a_pool(self) -> None:
        x, pool, outputs = full(1), ug.graph_pool_handle(), []
        for _ in range(4):  # each graph dies before the next, and leaves an output behind
            with ug.graph(ug.CUDAGraph(), pool) as graph:
                outputs.append(_through_temporary(ug.empty(like=x), x, 64))
            graph.replay()
            del graph
        assert [value_of(output) for output in outputs] == [2] * 4
        assert 64 * MIB <= pool.reserved_bytes <= 80 * MIB

    def test_memory_goes_back_with_the_last_owner(self, backend: Backend) -> None:
        x, y = full(1), full(0)
        check_capture_works()
        start = _used(backend)
        graph = captured(lambda: _through_temporary(y, x, 256))
        graph.replay()
        pool = graph.pool()
        del graph
        assert _used(backend) - start >= 200 * MIB
        del pool
        assert _used(backend) - start <= 16 * MIB

    def test_failed_captures_lose_no_memory(self, backend: Backend) -> None:
        x, y = full(1), full(0)
        check_capture_works()
        start = _used(backend)
        for number in range(100):
            with pytest.raises(ug.CaptureError), ug.graph(ug.CUDAGraph()):
                _through_temporary(y, x, 64)
                if number % 2:
                    device_of(backend).synchronize(ug.current_stream().handle)
                ug.to_numpy(y)
        assert _used(backend) - start <= 16 * MIB

    @pytest.mark.parametrize("mode", ["global", "thread_local"])
    def test_what_dies_during_a_capture_is_released_after_it(self, mode: str) -> None:
        x = full(0)
        old = captured(lambda: _through_temporary(x, x, 4))
        old.replay()
        held = weakref.ref(old.retain({1}))
        cycle: list[object] = [old, full(0, 16 * MIB)]
        cycle.append(cycle)
        del old
        with ug.graph(ug.CUDAGraph(mode=mode)) as graph:
            increment(x)
            del cycle
            gc.collect()
            assert held() is not None
            increment(x)
        graph.replay()
        assert (held(), value_of(x)) == (None, 2)

    def test_captures_do_not_collect_garbage(self) -> None:
        x, runs = full(0), []

        def note(phase: str, _: object) -> None:
            runs.append(phase)

        gc.disable()
        gc.callbacks.append(note)
        try:
            for _ in range(200):
                captured(lambda: increment(x)).replay()
        finally:
            gc.callbacks.remove(note)
            gc.enable()
        assert (runs, value_of(x)) == ([], 200)
