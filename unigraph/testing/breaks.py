"""`eager`, in captures made by hand and in `graphed`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    MIB,
    affine,
    captured,
    check_capture_works,
    full,
    increment,
    new_stream,
    value_of,
)


def _twice(x: Any) -> Any:
    return affine(ug.empty(like=x), x, 2)


@ug.eager
def _squared(x: Any) -> Any:
    return full(value_of(x) ** 2)


class BreakTests(BackendTests):
    def test_a_break_sees_real_data_once_a_replay(self, backend: Backend) -> None:
        x, total = full(1), full(0)
        seen: list[float] = []

        @ug.eager
        def between(y: Any, log: list[float], out: Any) -> Any:
            log.append(value_of(y))
            affine(out, y, 1, 100)
            return {"new": [full(log[-1] + 1)], "same": y, "plain": 7}

        with ug.graph(ug.CUDAGraph()) as graph:
            increment(total)
            y, out = _twice(x), ug.empty(like=x)
            result = between(y, seen, out=out)
            assert result["same"] is y and result["plain"] == 7
            z, w = _twice(result["new"][0]), _twice(out)
        assert (seen, value_of(z), value_of(w), value_of(total)) == ([2], 6, 204, 1)
        ug.copy(x, full(5))
        graph.replay()
        assert (seen, value_of(z), value_of(w), value_of(total)) == ([2, 10], 22, 220, 2)
        ug.copy(x, full(6))
        graph.replay(new_stream(backend))
        ug.synchronize()
        assert (seen, value_of(z), value_of(total)) == ([2, 10, 12], 26, 3)

    def test_breaks_may_come_first_last_and_in_a_row(self, tmp_path: Path) -> None:
        x = full(2)
        with ug.graph(ug.CUDAGraph()) as graph:
            y = _squared(increment(_squared(_squared(x))))
        assert value_of(y) == 17**2
        ug.copy(x, full(1))
        graph.replay()
        assert value_of(y) == 4
        dump = graph.debug_dump(tmp_path / "graph.dot").read_text()
        assert (dump.count("_squared"), dump.count("subgraph"), dump.count("->")) == (3, 1, 3)
        with pytest.raises(ug.UnsupportedError, match="eager breaks"):
            graph.raw_cuda_graph()

    @pytest.mark.parametrize("change", ["shape", "value"])
    def test_a_changed_result_stops_a_replay(self, change: str) -> None:
        x, after = full(1), full(0)

        @ug.eager
        def varying() -> Any:
            return full(0, int(value_of(x))) if change == "shape" else value_of(x)

        graph = captured(lambda: (varying(), increment(after)))
        graph.replay()
        increment(x)
        with pytest.raises(ug.CaptureError, match=r"varying \(.*breaks\.py:\d+\).*was"):
            graph.replay()
        assert value_of(after) == 2
        check_capture_works()

    @pytest.mark.parametrize("where", ["before", "inside", "after"])
    def test_a_failure_around_a_break_leaves_all_healthy(self, where: str) -> None:
        x, graph = full(1), ug.CUDAGraph()
        with pytest.raises(KeyError if where == "inside" else ug.CaptureError), ug.graph(graph):
            y = _twice(x)
            if where == "before":
                with pytest.raises(ug.CaptureError):
                    value_of(y)
            ug.eager(lambda: {"after": 0}[where])()
            value_of(y)
        check_capture_works(graph)

    def test_a_break_cannot_replay_in_its_own_pool(self) -> None:
        x = full(0)
        inner, apart = captured(lambda: increment(x)), captured(lambda: increment(x))
        inner.replay()
        with pytest.raises(ug.GraphStateError, match="own graph's pool"):
            captured(ug.eager(inner.replay), pool=inner.pool())
        captured(ug.eager(apart.replay), pool=inner.pool()).replay()
        assert value_of(x) == 3

    def test_segments_reuse_each_others_memory(self, backend: Backend) -> None:
        x, step = full(1), ug.eager(lambda y: [increment(y), None][1])

        def layers(count: int) -> None:
            for _ in range(count):
                y = affine(ug.empty(MIB), x)
                step(y)
                affine(x, y)

        one, many = (captured(lambda count=count: layers(count)) for count in (2, 12))  # type: ignore[misc]
        many.replay()
        assert value_of(x) == 1 + 2 + 12 + 12
        if backend.capabilities.foreign_memory:
            assert many.pool().reserved_bytes == one.pool().reserved_bytes

    def test_graphed_makes_each_eager_call_once(self) -> None:
        seen: list[float] = []
        count = full(0)

        @ug.eager
        def noted(y: Any) -> Any:
            seen.append(value_of(y))
            return full(len(seen))

        fast = ug.graphed(lambda x: _twice(noted(_twice([increment(count), x][1]))))
        results = [fast(full(call)) for call in range(5)]
        assert list(map(value_of, results)) == [2, 4, 6, 8, 10]
        assert (seen, value_of(count)) == ([0, 2, 4, 6, 8], 5)
        assert (fast.stats().replays, fast.stats().captures) == (4, 1)

    def test_an_eager_function_writes_an_argument_as_given_and_as_state(self) -> None:
        late: list[Any] = []

        @ug.eager
        def touch(y: Any) -> None:
            for each in (y, *late):
                increment(each)

        fast = ug.graphed(lambda x: [touch(increment(x)), _twice(x)][1])
        for call in range(6):
            x = full(0)
            late[:] = [x] * (call > 3)
            assert (value_of(fast(x)), value_of(x)) == (4 + 2 * len(late), 2 + len(late))
        assert fast.stats().replays == 5

    @pytest.mark.parametrize("change", ["shape", "value", "error"])
    def test_graphed_finishes_a_call_whose_break_changes(self, change: str) -> None:
        seen: list[float] = []
        count = full(0)

        @ug.eager
        def varying(y: Any) -> Any:
            seen.append(value_of(y))
            size = 256 + (len(seen) > 3)
            if change == "error" and size > 256:
                raise KeyError(size)
            return full(0, size) if change == "shape" else size

        def function(x: Any) -> Any:
            early = _twice(increment(x))
            later = _squared(_twice(early))
            increment(count)
            try:
                found = varying(later)
            except KeyError as error:
                found = error.args[0]
            size = found.shape[0] if change == "shape" else found
            return affine(ug.empty(like=x), early, 1, size), increment(later)

        fast = ug.graphed(function, fallback="silent")
        for call in range(1, 7):
            x = full(call - 1)
            expected = [2 * call + 256 + (call > 3), (4 * call) ** 2 + 1, call, call]
            assert list(map(value_of, (*fast(x), x, count))) == expected
        assert seen == [(4 * call) ** 2 for call in range(1, 7)]
        assert fast.stats().replays == 2
        assert change == "error" or "varying" in str(fast.stats().reasons)

    def test_a_capture_that_fails_after_a_break_repeats_nothing(self) -> None:
        seen: list[float] = []
        count, noted = full(0), ug.eager(lambda y: seen.append(value_of(y)))
        fast = ug.graphed(lambda x: noted(increment(count)) or value_of(x), warmup=0)
        with pytest.warns(ug.UnigraphWarning, match="to_numpy"):
            assert [fast(full(call)) for call in range(4)] == [0, 1, 2, 3]
        assert (seen, fast.stats().replays) == ([1, 2, 3, 4], 0)
