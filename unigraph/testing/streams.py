"""Streams: which one is current, ordering, and branches."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import unigraph as ug
from unigraph.backend import Backend, CaptureStatus
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    SIZE,
    affine,
    captured,
    check_capture_works,
    device_of,
    full,
    increment,
    new_stream,
    slow_count,
    value_of,
)


class StreamTests(BackendTests):
    @pytest.mark.parametrize("on_side_stream", [False, True])
    def test_the_callers_stream_is_restored(self, backend: Backend, on_side_stream: bool) -> None:
        x = full(0)
        with ug.use_stream(new_stream(backend) if on_side_stream else ug.current_stream()) as mine:
            with ug.graph(ug.CUDAGraph()):
                increment(x)
                version, handle = ug.current_stream().__cuda_stream__()
                assert ug.is_current_stream_capturing()
                assert version == 0
                assert device_of(backend).capture_status(handle) is CaptureStatus.ACTIVE
            assert ug.current_stream() == mine
            assert not ug.is_current_stream_capturing()

    def test_capture_on_a_given_stream(self, backend: Backend) -> None:
        x, side, before = full(0), new_stream(backend), ug.current_stream()
        with ug.graph(ug.CUDAGraph(), stream=side) as graph:
            assert ug.current_stream() == side
            y = affine(ug.empty(like=x), increment(x), 3)
        graph.replay()
        assert (value_of(y), ug.current_stream()) == (3, before)

    def test_a_raw_handle_can_be_made_current(self, backend: Backend) -> None:
        handle, x = device_of(backend).create_stream(), full(0)
        if backend.capabilities.foreign_streams:
            with ug.use_stream(handle):
                assert (ug.current_stream().handle, value_of(increment(x))) == (handle, 1)
        else:
            with pytest.raises(ug.UnsupportedError), ug.use_stream(handle):
                pass

    def test_replay_is_ordered_on_the_current_stream(self, backend: Backend) -> None:
        x = full(0, 1)
        graph = captured(lambda: slow_count(x, 5))
        with ug.use_stream(new_stream(backend)):
            slow_count(x, 5)
            graph.replay()
            slow_count(x, 5)
            assert value_of(x) == 3

    def test_replay_does_not_block_the_host(self, backend: Backend) -> None:
        if device_of(backend).is_host:
            pytest.skip("the host runs work as it is launched")
        x, looker = full(0, 1), new_stream(backend)
        graph = captured(lambda: slow_count(x, 500))
        graph.replay(new_stream(backend))
        with ug.use_stream(looker):
            assert value_of(x) == 0
        ug.synchronize()
        assert value_of(x) == 1

    @pytest.mark.parametrize("raw", [False, True])
    def test_replays_in_one_pool_never_overlap(self, backend: Backend, raw: bool) -> None:
        x, pool = full(0, 1), ug.graph_pool_handle()
        graphs = [captured(lambda: slow_count(x, 3), pool=pool) for _ in range(3)]
        streams = [new_stream(backend) for _ in graphs]

        def replay(number: int) -> None:
            for _ in range(4):
                graphs[number].replay(streams[number].handle if raw else streams[number])

        graphs[0].replay()
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(replay, range(3)))
        ug.synchronize()
        assert value_of(x) == 13

    def test_forked_streams_become_branches(self, backend: Backend, tmp_path: Path) -> None:
        x, left, right = full(0), full(0), full(0)
        device, side = device_of(backend), new_stream(backend)
        with ug.graph(ug.CUDAGraph()) as graph:
            main = ug.current_stream()
            increment(x)
            device.order(main.handle, side.handle)
            affine(left, x, 2)
            affine(right, x, 3, stream=side)
            device.order(side.handle, main.handle)
            ug.copy(x, right)
        graph.replay()
        assert (value_of(left), value_of(x)) == (2, 3)
        dot = graph.debug_dump(tmp_path / "graph.dot").read_text()
        assert all(edge in dot for edge in ("n0 -> n1", "n0 -> n2", "n1 -> n3", "n2 -> n3"))

    def test_an_unjoined_stream_is_an_error(self, backend: Backend) -> None:
        x, side = full(0), new_stream(backend)
        with pytest.raises(ug.CaptureError, match="join"), ug.graph(ug.CUDAGraph()):
            increment(x)
            device_of(backend).order(ug.current_stream().handle, side.handle)
            affine(x, x, stream=side)
        with ug.use_stream(side):
            assert value_of(increment(x)) == 1
        check_capture_works()

    def test_work_on_an_uncaptured_stream_is_an_error(self, backend: Backend) -> None:
        x, side = full(0), new_stream(backend)
        with pytest.raises(ug.CaptureError, match="not being captured"), ug.graph(ug.CUDAGraph()):
            affine(x, x, 1, 1, stream=side)
        assert value_of(x) == 0

    def test_other_threads_work_stays_out_of_a_capture(self) -> None:
        x, theirs = full(0), full(0)
        older = captured(lambda: increment(theirs))
        older.replay()

        def work() -> tuple[object, float]:
            older.replay()
            return full(9), value_of(increment(theirs))

        with ThreadPoolExecutor(1) as pool, ug.graph(ug.CUDAGraph()) as graph:
            ug.zeros(SIZE)
            job = pool.submit(work)
            time.sleep(0.2)
            increment(x)
        graph.replay()
        canary, count = job.result()
        assert (value_of(x), value_of(theirs), value_of(canary), count) == (1, 3, 9, 3)
