"""A graph's states, and what each allows."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.config import MODES
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    SIZE,
    affine,
    captured,
    check_capture_works,
    full,
    increment,
    on_thread,
    value_of,
)


class LifecycleTests(BackendTests):
    @pytest.mark.parametrize("mode", MODES)
    def test_work_is_recorded_and_not_run(self, mode: str) -> None:
        x = full(0)
        graph = ug.CUDAGraph(mode=mode)
        graph.capture_begin()
        y = affine(ug.empty(like=x), increment(x), 10)
        graph.capture_end()
        assert value_of(x) == 0
        for count in (1, 2, 3):
            graph.replay()
            assert (value_of(x), value_of(y)) == (count, 10 * count)

    def test_replay_reads_new_data_and_old_python_values(self) -> None:
        x, y, scale = full(1), full(0), 2
        graph = captured(lambda: affine(y, x, scale))
        scale = 5
        ug.copy(x, np.full(SIZE, 7, "float32"))
        graph.replay()
        assert value_of(y) == 14

    @pytest.mark.parametrize("mode", ["Global", "thread-local", "", 1])
    def test_unknown_modes_are_refused(self, mode: str) -> None:
        with pytest.raises(ValueError, match="thread_local"):
            ug.CUDAGraph(mode=mode)
        graph = ug.CUDAGraph()
        with pytest.raises(ValueError, match="thread_local"):
            graph.capture_begin(capture_error_mode=mode)
        check_capture_works(graph)

    @pytest.mark.parametrize("was_reset", [False, True])
    def test_a_blank_graph_refuses_all_but_capture(self, was_reset: bool, tmp_path: Path) -> None:
        graph = ug.CUDAGraph()
        if was_reset:
            check_capture_works(graph)
        graph.reset()
        for call in (graph.capture_end, graph.replay, graph.instantiate, graph.raw_cuda_graph):
            with pytest.raises(ug.GraphStateError):
                call()
        with pytest.raises(ug.GraphStateError):
            graph.debug_dump(tmp_path / "graph.dot")
        check_capture_works(graph)

    def test_a_captured_graph_refuses_another_capture(self) -> None:
        x = full(0)
        graph = captured(lambda: increment(x))
        with pytest.raises(ug.GraphStateError, match="reset"):
            graph.capture_begin()
        graph.instantiate()
        graph.replay()
        assert value_of(x) == 1

    def test_begin_and_replay_inside_a_capture_leave_it_unharmed(self) -> None:
        x = full(0)
        older = captured(lambda: increment(x))
        older.replay()
        with ug.graph(ug.CUDAGraph()) as outer:
            increment(x)
            for call in (
                ug.CUDAGraph().capture_begin,
                outer.capture_begin,
                older.replay,
                outer.replay,
            ):
                with pytest.raises(ug.GraphStateError):
                    call()
            increment(x)
        outer.replay()
        assert value_of(x) == 3

    def test_an_empty_capture_warns_once_and_does_nothing(self, tmp_path: Path) -> None:
        with pytest.warns(ug.UnigraphWarning, match="empty") as caught:
            graph = captured(lambda: None)
            graph.replay()
        assert len(caught) == 1
        assert graph.debug_dump(tmp_path / "empty.dot").read_text().split()[2:] == ["{", "}"]

    def test_begin_waits_for_another_threads_capture(self) -> None:
        x, y = full(0), full(0)
        began, order = threading.Event(), []

        def slowly() -> None:
            began.set()
            time.sleep(0.3)
            increment(x)
            order.append("first")

        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(captured, slowly)
            assert began.wait(30)
            with ug.graph(ug.CUDAGraph()) as second:
                order.append("second")
                increment(y)
        first.result().replay()
        second.replay()
        assert (order, value_of(x), value_of(y)) == (["first", "second"], 1, 1)

    def test_only_the_capturing_thread_may_end(self) -> None:
        x = full(0)
        with ug.graph(ug.CUDAGraph()) as graph:
            increment(x)
            for call in (graph.capture_end, graph.reset):
                with pytest.raises(ug.GraphStateError, match="began this capture"):
                    on_thread(call)
        graph.replay()
        assert value_of(x) == 1

    def test_raw_handles(self, backend: Backend) -> None:
        x = full(0)
        graph = captured(lambda: increment(x))
        for call in (graph.raw_cuda_graph, graph.raw_cuda_graph_exec):
            if backend.capabilities.raw_graphs:
                assert call() > 0
            else:
                with pytest.raises(ug.UnsupportedError):
                    call()
