"""Paddle on a GPU. The tests use no Paddle operator, since some wheels have none that work."""

import gc

import numpy as np
import pytest

import unigraph as ug
from unigraph.testing.programs import (
    affine,
    captured,
    check_capture_works,
    full,
    increment,
    new_stream,
    run_program,
    value_of,
)


@pytest.fixture
def paddle(choose):
    choose("paddle")
    return pytest.importorskip("paddle")


def test_paddles_own_calls_are_captured(paddle):
    x, y = paddle.to_tensor(np.ones(256, "float32")), full(0)
    with ug.graph(ug.CUDAGraph()) as graph:
        y.copy_(affine(paddle.empty([256]), x, 4), False)
    assert value_of(y) == 0
    graph.replay()
    assert y.numpy()[0] == 4


def test_a_host_read_fails_cleanly(paddle):
    x = full(0)
    with pytest.raises(ug.CaptureError, match="test_paddle"), ug.graph(ug.CUDAGraph()):
        increment(x).numpy()
    check_capture_works()


def test_paddles_own_capture_is_unharmed(paddle):
    from paddle.device.cuda.graphs import CUDAGraph

    x = full(0)
    ours = captured(lambda: increment(x))
    theirs = CUDAGraph()
    theirs.capture_begin()
    with pytest.raises(ug.GraphStateError):
        ug.CUDAGraph().capture_begin()
    del ours
    gc.collect()
    increment(x)
    theirs.capture_end()
    theirs.replay()
    assert value_of(x) == 1


def test_paddle_replays_a_graph_that_may_be_random(paddle):
    x = full(0)
    dropout = ug.Kernel("__global__ void Dropout(float* x) { x[threadIdx.x] += 1; }", "Dropout")
    with pytest.warns(ug.UnigraphWarning, match="random.*only to plain dropout.*dropout2d"):
        graph = captured(lambda: dropout(1, 256, x))
    with ug.use_stream(new_stream(ug.get_backend())):
        graph.replay()
        assert value_of(x) == 1
    for call in (graph.raw_cuda_graph_exec, lambda: graph.replace_input_ptrs(x, full(0))):
        with pytest.raises(ug.UnsupportedError, match="random"):
            call()


def test_the_shared_stream_is_declared(paddle):
    assert not ug.get_backend().capabilities.thread_streams
    with pytest.raises(ug.UnsupportedError, match="NVIDIA"):
        ug.CUDAGraph(device="xpu:0")
    check_capture_works(ug.CUDAGraph(device=paddle.CUDAPlace(0)))


def test_an_allocator_without_pools_is_refused(paddle, monkeypatch):
    monkeypatch.setenv("FLAGS_allocator_strategy", "naive_best_fit")
    monkeypatch.setenv("FLAGS_fraction_of_gpu_memory_to_use", "0.01")
    result = run_program(ug.get_backend(), "ug.CUDAGraph().capture_begin()")
    assert result.returncode == 1
    assert "UnsupportedError" in result.stderr
    assert "auto_growth" in result.stderr


def test_a_stream_in_a_garbage_cycle_outlasts_a_capture(paddle):
    x = full(0)
    gc.collect()
    cycle = [paddle.device.Stream()]
    cycle.append(cycle)
    with ug.graph(ug.CUDAGraph()) as graph:
        del cycle
        increment(x)
        assert not gc.isenabled()
        assert len([[] for _ in range(1_000_000)])  # enough to set off a full collection
    graph.replay()
    assert (value_of(x), gc.isenabled()) == (1, True)


def test_gradients_stay_eager_and_say_so(paddle):
    def function(x):
        y = increment(ug.zeros(like=x))
        y.stop_gradient = False  # as an operator on a parameter would leave it
        return y

    fast = ug.graphed(function)
    with pytest.warns(ug.UnigraphWarning, match="needs gradients"):
        results = [fast(full(0)) for _ in range(3)]
    assert [(value_of(y), y.stop_gradient) for y in results] == [(1, False)] * 3
    assert fast.stats().replays == 0
