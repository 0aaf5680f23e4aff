"""Paddle on a GPU. The tests use no Paddle operator, since some wheels have none that work."""

import gc
from contextlib import nullcontext

import numpy as np
import pytest

import unigraph as ug
from processes import python
from unigraph.testing.programs import (
    affine,
    captured,
    check_capture_works,
    device_of,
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


def kernel_named(name):
    """One that counts, under the name that one of Paddle's own has."""
    source = f"namespace phi {{ __global__ void {name}(float* x) {{ x[threadIdx.x] += 1; }} }}"
    return ug.Kernel(source, f"phi::{name}")


def test_draws_that_would_repeat_fail_the_capture(paddle):
    x, other_generators = full(0), kernel_named("DistributionKernel")
    for work in (lambda: other_generators(1, 256, x), lambda: paddle.rand([256])):
        with pytest.raises(ug.CaptureError, match=r"random.*only to plain dropout.*dropout2d"):
            captured(work)
    assert value_of(x) == 0


def test_a_users_kernel_may_be_named_like_a_random_one(paddle):
    x = full(0)
    kernel = ug.Kernel("__global__ void Dropout(float* x) { x[threadIdx.x] += 1; }", "Dropout")
    captured(lambda: kernel(1, 256, x)).replay()
    assert value_of(x) == 1


def test_paddle_replays_a_graph_with_plain_dropout(paddle):
    x, dropout = full(0), kernel_named("VectorizedRandomGenerator")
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


def test_a_result_may_be_strided(paddle):
    fast = ug.graphed(lambda x: affine(paddle.empty([256]), x, 4).reshape([16, 16])[:, 0])
    for start in range(4):
        host = np.arange(start, start + 256, dtype="float32")
        np.testing.assert_array_equal(ug.to_numpy(fast(paddle.to_tensor(host))), 4 * host[::16])
    assert fast.stats().replays == 3


def test_a_result_may_reinterpret_its_argument(paddle):
    fast = ug.graphed(lambda x: increment(x).view("int32"))
    for value in range(4):
        expected = np.full(256, value + 1, "float32").view("int32")
        np.testing.assert_array_equal(ug.to_numpy(fast(full(value))), expected, strict=True)
    assert fast.stats().replays == 3


@pytest.mark.parametrize("how", ["stream=", "use_stream", "stream_guard", "branch", "graphed"])
def test_a_product_is_captured_in_order_on_any_stream(paddle, how):
    """Paddle leaves cuBLAS on its first stream. The product needs none of Paddle's own kernels."""
    backend, x = ug.get_backend(), ug.asarray(np.ones((16, 16), "float32"))
    device, first, side = device_of(backend), ug.current_stream(), new_stream(backend)

    def square(x):
        return increment(paddle.matmul(x, increment(ug.zeros(like=x))))

    assert value_of(square(x)) == 17
    if how == "graphed":
        fast = ug.graphed(square)
        with ug.use_stream(side):
            for value in range(4):
                assert value_of(fast(full(value).reshape([16, 16]))) == 16 * value + 1
        assert fast.stats().replays == 3
        return
    around = {
        "use_stream": lambda: ug.use_stream(side),
        "stream_guard": lambda: paddle.device.stream_guard(paddle.device.Stream()),
    }.get(how, nullcontext)
    with around(), ug.graph(ug.CUDAGraph(), stream=side if how == "stream=" else None) as graph:
        if how == "branch":
            device.order(first.handle, side.handle)
            with ug.use_stream(side):
                y = square(x)
            device.order(side.handle, first.handle)
        else:
            y = square(x)
    description = ug.describe(graph)
    assert len(description.nodes) >= 4 and len(description.edges) >= len(description.nodes) - 1
    for value in (2, 3):
        ug.copy(x, np.full((16, 16), value, "float32"))
        graph.replay()
        assert value_of(y) == 16 * value + 1


def test_a_first_use_on_another_stream_than_cublass_is_refused(paddle):
    code = """
import numpy as np, paddle, unigraph as ug
x = paddle.to_tensor(np.ones((8, 8), "float32"))
x @ x
ug.set_backend("paddle")
with paddle.device.stream_guard(paddle.device.Stream()), ug.graph(ug.CUDAGraph()):
    x @ x
"""
    assert "before you first switch Paddle's stream" in python("-c", code).stderr
