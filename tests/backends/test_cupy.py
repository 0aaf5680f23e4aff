import numpy as np
import pytest

import unigraph as ug
from unigraph.testing.programs import MIB, affine, check_capture_works


@pytest.fixture
def cupy(choose):
    choose("cupy")
    return pytest.importorskip("cupy")


def test_temporaries_stay_in_the_pool(cupy):
    x = cupy.ones(16 * MIB, "float32")
    with ug.graph(ug.CUDAGraph()) as graph:
        for _ in range(3):
            affine(x, x * 2 + 1)
        y = x[:4] * 2 + 1
    canaries = [cupy.zeros(size, "float32") for size in (4, 4, 16 * MIB, 16 * MIB)]
    graph.replay()
    assert y.tolist() == [31] * 4
    assert not any(canary.any() for canary in canaries)
    assert graph.pool().reserved_bytes <= 132 * MIB


@pytest.mark.parametrize(
    "refused",
    [
        lambda cupy, a: cupy.linalg.solve(a + cupy.eye(8), a),
        lambda cupy, a: a.get(),
        lambda cupy, a: float(a.sum()),
        lambda cupy, a: a[a > 0],
        lambda cupy, a: cupy.asarray(np.ones(4)),
    ],
    ids=["solve", "get", "float", "mask", "upload"],
)
def test_what_cupy_refuses_is_a_capture_error(cupy, refused):
    a = cupy.ones((8, 8), "float32")
    refused(cupy, a)
    with pytest.raises(ug.CaptureError, match="test_cupy"), ug.graph(ug.CUDAGraph()):
        refused(cupy, a)
    check_capture_works()


def test_a_stream_block_inside_a_capture_returns_to_it(cupy):
    x, side = cupy.zeros(4), cupy.cuda.Stream(non_blocking=True)
    with ug.graph(ug.CUDAGraph()) as graph:
        main = cupy.cuda.get_current_stream()
        side.wait_event(main.record())
        with side:
            x += 1
        main.wait_event(side.record())
        x *= 3
    graph.replay()
    assert x.tolist() == [3] * 4


def test_a_generators_numbers_are_fresh_at_each_replay(cupy):
    generator = cupy.random.default_rng(0)
    generator.random(4)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = generator.random(4)
    assert len({graph.replay() or float(y[0]) for _ in range(3)}) == 3


DRAWS = {
    "rand": lambda random, ones: random.rand(4),
    "randn": lambda random, ones: random.randn(4),
    "randint": lambda random, ones: random.randint(0, 9, 4),
    "beta": lambda random, ones: random.beta(ones, ones),
    "gamma": lambda random, ones: random.gamma(ones, ones),
    "poisson": lambda random, ones: random.poisson(ones),
    "permutation": lambda random, ones: random.permutation(9),
}


@pytest.mark.parametrize("is_global", [True, False])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_that_would_repeat_fail_the_capture(cupy, name, is_global):
    random, ones = cupy.random if is_global else cupy.random.RandomState(0), cupy.ones(4)
    DRAWS[name](random, ones)
    graph = ug.CUDAGraph()
    with pytest.raises(ug.CaptureError), ug.graph(graph):
        DRAWS[name](random, ones)
    with ug.graph(graph):
        ones += 1
    graph.replay()
    assert ones.tolist() == [2] * 4


def test_a_kernel_on_the_null_stream_fails_the_capture(cupy):
    x = cupy.ones(4)
    x += 1
    with pytest.raises(ug.CaptureError, match="default stream"), ug.graph(ug.CUDAGraph()):
        x += 1
        with cupy.cuda.Stream.null:
            x += 1
    assert x.tolist() == [2] * 4


def test_arrays_cross_to_the_cuda_backend_and_back(cupy):
    x = cupy.arange(6.0).reshape(2, 3).T
    shared = ug.asarray(x, backend="cuda")
    for back in (cupy.asarray(shared), cupy.from_dlpack(shared), ug.asarray(shared)):
        assert (back.data.ptr, back.tolist()) == (x.data.ptr, x.tolist())


def test_graphed_with_cupys_operators(cupy):
    weights = {"w": cupy.arange(6.0)}

    def step(x, total):
        total += x.sum(axis=0)
        return cupy.tanh(x * weights["w"]).T, x[1:]

    fast = ug.graphed(step)
    for call in range(6):
        if call == 3:
            weights["w"] = weights["w"] + 1
        x, ours, theirs = cupy.random.rand(6, 8)[::-1, ::2].T, cupy.ones(6), cupy.ones(6)
        (y, tail), (expected, _) = fast(x, ours), step(x, theirs)
        assert (y.tolist(), y.strides) == (expected.tolist(), expected.strides)
        assert (ours.tolist(), tail.data.ptr) == (theirs.tolist(), x[1:].data.ptr)
    assert fast.stats().replays == 4


def test_an_eager_function_writes_an_argument_between_unseen_kernels(cupy):
    def results(wrap):
        late = []

        @ug.eager
        def touch(tail):
            tail += 1
            for each in late:
                each *= 3

        def function(x):
            x += 2
            touch(x[1:])
            return x * 2

        fast, found = wrap(function), []
        for call in range(7):
            x = cupy.full(4, float(call))
            late[:] = [x] * (call > 3)
            found.append((fast(x).tolist(), x.tolist()))
        return found, fast

    found, fast = results(ug.graphed)
    assert found == results(lambda function: function)[0]
    assert fast.stats().replays >= 4


def test_a_random_state_in_a_garbage_cycle_outlasts_a_capture(cupy):
    x, cycle = cupy.zeros(4), [cupy.random.RandomState(0)]
    cycle.append(cycle)
    x += cycle[0].rand(4) * 0
    with ug.graph(ug.CUDAGraph()) as graph:
        del cycle
        x += 1
        assert len([[] for _ in range(1_000_000)])  # enough to set off a full collection
    graph.replay()
    assert x.tolist() == [1] * 4 and 0 <= cupy.random.rand(4).min() < 1
