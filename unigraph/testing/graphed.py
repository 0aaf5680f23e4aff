"""`graphed`, with portable work."""

from __future__ import annotations

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Backend
from unigraph.runner.replay import native
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    MIB,
    SIZE,
    affine,
    full,
    increment,
    new_stream,
    value_of,
)

T = TypeVar("T")


def double(x: Any, factor: float = 2) -> Any:
    return affine(ug.empty(like=x), x, factor, n=int(np.prod(x.shape)))


def counts(fast: ug.Graphed[..., Any]) -> tuple[int, int, int]:
    stats = fast.stats()
    return stats.eager_calls, stats.captures, stats.replays


def _view(backend: Backend, array: Any, start: int, size: int, step: int = 1) -> Any:
    layout = backend.layout(array)
    changes: Any = {"address": layout.address + 4 * start, "shape": (size,), "strides": (4 * step,)}
    return backend.semantics.view(array, layout._replace(**changes))


def _on_both_launchers(tests: T) -> T:
    # A mark on the class would also double the tests of every class that it is mixed with.
    for name, test in vars(tests).items():
        if name.startswith("test_"):
            pytest.mark.usefixtures("launcher")(test)
    return tests


@_on_both_launchers
class GraphedTests(BackendTests):
    @pytest.fixture(params=["native", "python"])
    def launcher(self, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
        if request.param == "python":
            monkeypatch.setenv("UNIGRAPH_NATIVE", "0")

    def test_replays_go_native_where_they_can(self, backend: Backend) -> None:
        fast = ug.graphed(lambda x, y: (double(x), increment(y) is None)[0])
        for value in range(5):
            y = full(value)
            assert (value_of(fast(full(value), y=y)), value_of(y)) == (2 * value, value + 1)
        can = native.load()[0] and backend.capabilities.thread_streams
        assert fast.stats().native_replays == (3 if can else 0)

    def test_each_call_has_its_own_result(self) -> None:
        fast = ug.graphed(double)
        results = [full(1)]
        for _ in range(5):
            results.append(fast(results[-1]))
        assert [value_of(each) for each in results] == [1, 2, 4, 8, 16, 32]
        assert counts(fast) == (1, 1, 4)

    def test_borrowed_results_can_be_passed_on(self) -> None:
        pool = ug.graph_pool_handle()
        first = ug.graphed(lambda a, b: affine(double(a), b, 1, 1), outputs="borrowed", pool=pool)
        second = ug.graphed(double, outputs="borrowed", pool=pool)
        x = full(0)
        for expected in (2, 6, 14, 30, 62):
            x = second(first(full(100), x))
            assert value_of(x) == expected
        assert second(full(1)) is second(full(2))
        assert counts(first) == (1, 1, 4)

    def test_writes_reach_the_caller_and_the_state(self) -> None:
        total = full(0)

        @ug.graphed
        def step(x: Any, y: Any) -> Any:
            increment(total)
            return affine(x, increment(y), 2)

        for _ in range(3):
            x, y, both = full(0), full(1), full(1)
            assert step(x, y) is x
            step(both, both)
            assert (value_of(x), value_of(y), value_of(both)) == (4, 2, 4)
        assert (value_of(total), counts(step)) == (6, (2, 2, 4))

    def test_an_argument_that_is_also_state(self) -> None:
        shared = full(0)
        fast = ug.graphed(lambda x: increment(shared) is None or double(x))
        for call in range(1, 7):
            assert value_of(fast(shared)) == 2 * call
        assert value_of(fast(full(1))) == 2
        assert fast.stats().replays >= 4

    def test_strided_misaligned_and_overlapping_arguments(self, backend: Backend) -> None:
        def shift(into: Any, source: Any) -> Any:
            ug.copy(into, source)
            ug.copy(out := ug.empty(like=source), source)
            return out

        fast = ug.graphed(shift)
        for seed in range(3):
            host = np.random.default_rng(seed).random(64, "float32")
            base = ug.asarray(host)
            out = fast(_view(backend, base, 3, 20, 2), _view(backend, base, 1, 20))
            host[3:43:2] = host[1:21].copy()
            np.testing.assert_array_equal(ug.to_numpy(base), host)
            np.testing.assert_array_equal(ug.to_numpy(out), host[1:21])
        assert counts(fast) == (1, 1, 2)

    def test_plain_values_are_part_of_the_key(self) -> None:
        fast = ug.graphed(lambda x, value: (double(x), value))
        values = [1, 1.0, True, 0.0, -0.0, "1", None, (1, 2), [1, 2]]
        for _ in range(3):
            for value in (*values, float("nan")):
                assert repr(fast(full(1), value)[1]) == repr(value)
        assert counts(fast) == (10, 10, 20)

    def test_changing_numbers_are_fed_to_a_kernel(self) -> None:
        state = SimpleNamespace(calls=0)

        def step(x: Any, factor: float) -> Any:
            state.calls += 1
            return double(affine(double(x), x, factor * state.calls))

        fast = ug.graphed(step)
        values = [value_of(fast(full(1), at / 2)) for at in range(12)]
        state.calls = 0
        assert values == [value_of(step(full(1), at / 2)) for at in range(12)]
        assert fast.stats().replays >= 6

    def test_changed_state_is_captured_again_and_named(self) -> None:
        model = SimpleNamespace(parts={"bias": full(1)}, factor=2.0)
        fast = ug.graphed(lambda x: affine(x, model.parts["bias"], model.factor))
        for bias, factor in ((1, 2.0), (3, 2.0), (3, 5.0)):
            if factor == model.factor:
                model.parts["bias"] = full(bias)
            model.factor = factor
            assert [value_of(fast(full(0))) for _ in range(3)] == [bias * factor] * 3
        assert counts(fast) == (3, 3, 6)
        reasons = " ".join(fast.stats().reasons)
        assert "model.parts['bias'] was replaced" in reasons
        assert "model.factor changed" in reasons

    def test_static_arguments_are_used_in_place_and_held_weakly(self) -> None:
        fast = ug.graphed(lambda cache: increment(cache) is None, static=("cache",))
        cache = full(0)
        for _ in range(3):
            fast(cache)
        assert (value_of(cache), fast.stats().graphs) == (3, 1)
        held = weakref.ref(cache)
        del cache
        gc.collect()
        assert (held(), fast.stats().graphs) == (None, 0)

    def test_a_host_read_runs_eagerly_with_one_warning(self) -> None:
        total = full(0)
        assert value_of(total) == 0  # its first call imports modules, which would be set-up
        fast = ug.graphed(lambda x: value_of(increment(total)))
        with pytest.warns(ug.UnigraphWarning, match=r"programs\.py:\d+") as caught:
            assert [fast(full(0)) for _ in range(5)] == [1, 2, 3, 4, 5]
        assert (len(caught), counts(fast)) == (1, (5, 0, 0))
        assert list(fast.stats().reasons.values()) == [4]

    def test_work_before_the_users_exception_happens_once(self) -> None:
        total, log = full(0), []

        def fails(x: Any) -> None:
            increment(total)
            increment(x)
            log.append("called")
            raise KeyError("mine")

        fast, x = ug.graphed(fails, warmup=0), full(0)
        for call in (1, 2):
            with pytest.raises(KeyError, match="mine"):
                fast(x)
            assert (value_of(total), value_of(x), len(log)) == (call, call, call)

    def test_padded_calls_are_cut_and_written_back(self) -> None:
        def step(x: Any) -> Any:
            y, count = double(x), int(np.prod(x.shape))
            return affine(y, y, 1, 1, n=count), affine(x, x, 1, 1, n=count)

        fast = ug.graphed(step, buckets=ug.Buckets([8], fill=7))
        for rows, value in ((8, np.nan), (8, np.nan), (3, 1), (5, 2)):
            x = ug.asarray(np.full((rows, SIZE // 8), value, "float32"))
            y, same = fast(x)
            assert same is x
            np.testing.assert_array_equal(ug.to_numpy(x), np.full(x.shape, value + 1))
            np.testing.assert_array_equal(ug.to_numpy(y), np.full(x.shape, 2 * value + 1))
        assert counts(fast) == (1, 1, 3)

    def test_verify_applies_each_effect_once(self) -> None:
        total = full(0)
        fast = ug.graphed(lambda x: affine(increment(x), increment(total), 2), verify=1)
        for call in range(1, 5):
            x = full(0)
            assert (value_of(fast(x)), value_of(x), value_of(total)) == (2 * call, 2 * call, call)
        assert counts(fast) == (1, 1, 3)

    def test_verify_catches_work_that_the_capture_missed(self, backend: Backend) -> None:
        side = new_stream(backend)

        def leaks(x: Any) -> Any:
            y = double(x)
            if not ug.is_current_stream_capturing():  # as if sent to the default stream
                increment(y)
            return {"y": y}

        fast = ug.graphed(leaks, verify=1)
        with ug.use_stream(side):
            fast(full(1))
            with pytest.raises(ug.VerificationError, match=r"result\['y'\].*largest error is 1,"):
                fast(full(1))

    def test_threads_get_their_own_results(self, backend: Backend) -> None:
        fast = ug.graphed(lambda x: double(double(x)))

        def call(number: int) -> list[float]:
            own = backend.capabilities.thread_streams
            with ug.use_stream(new_stream(backend) if own else ug.current_stream()):
                results = [fast(full(100 * number + step)) for step in range(25)]
                return [value_of(each) for each in results]

        with ThreadPoolExecutor(8) as threads:
            for number, values in enumerate(threads.map(call, range(8))):
                assert values == [4 * (100 * number + step) for step in range(25)]
        assert counts(fast) == (1, 1, 199)

    def test_inside_a_capture_it_runs_inline(self) -> None:
        settings = {"factor": 2}
        inner = ug.graphed(lambda x: double(x, settings["factor"]))
        outer = ug.graphed(lambda x: inner(inner(x)))
        for factor in (2, 3):
            settings["factor"] = factor
            assert [value_of(outer(full(1))) for _ in range(3)] == [factor**2] * 3
        x = full(1)
        with ug.graph(ug.CUDAGraph()) as graph:
            y = outer(x)
        graph.replay()
        assert (value_of(y), outer.stats().replays, inner.stats().captures) == (9, 4, 0)

    def test_graphs_share_their_memory_and_clear_frees_it(self) -> None:
        fast = ug.graphed(lambda x: affine(ug.empty(like=x), x))
        held = []
        for mebibytes in (32, 16, 8, 4):
            for _ in range(2):
                assert value_of(fast(ug.zeros(mebibytes * MIB // 4))) == 0
            held.append(fast.stats().bytes)
        assert 64 * MIB <= held[0] == held[-1]
        assert (fast.stats().graphs, fast.stats().replays) == (4, 4)
        fast.clear()
        assert (fast.stats().graphs, fast.stats().bytes) == (0, 0)
