"""What CuPy caches, and would free under a graph."""

import gc
import sys

import pytest

import unigraph as ug
from processes import output

SCALE = """
extern "C" __global__ void {name}(float* x) {{ x[threadIdx.x] *= 3; }}
"""


@pytest.fixture
def cupy(choose):
    choose("cupy")
    return pytest.importorskip("cupy")


@pytest.fixture
def cache(cupy):
    cache = cupy.fft.config.get_plan_cache()
    size, memsize = cache.get_size(), cache.get_memsize()
    cache.clear()
    yield cache
    cache.set_size(size)
    cache.set_memsize(memsize)
    cache.clear()


def signal(cupy, *shape):
    return cupy.random.rand(*shape).astype("complex64")


def run_other_lengths(cupy):
    for length in range(200, 220):
        cupy.fft.fft(signal(cupy, length))
    gc.collect()


@pytest.mark.parametrize("shape", [(131,), (256,), (65537,), (12, 131)], ids=str)
def test_a_graph_keeps_its_plans(cupy, cache, shape):
    x = signal(cupy, *shape)
    cupy.fft.fftn(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = cupy.fft.fftn(x)
    for free in (lambda: run_other_lengths(cupy), cache.clear):
        free()
        x[...] = signal(cupy, *shape)
        graph.replay()
        assert y.tolist() == cupy.fft.fftn(x).tolist()


@pytest.mark.parametrize("size", [16, 1, 0])
def test_graphed_replays_whatever_the_cache_drops(cupy, cache, size):
    def spectra(x):
        return cupy.concatenate([cupy.fft.fft(x[:length]) for length in (131, 64, 100)])

    cache.set_size(size)
    fast = ug.graphed(spectra)
    for _ in range(4):
        x = signal(cupy, 131)
        assert fast(x).tolist() == spectra(x).tolist()
        run_other_lengths(cupy)
    assert (fast.stats().captures, fast.stats().replays) == (1, 3)
    assert (cache.get_size(), cache.get_memsize(), cache.get_curr_size()) == (size, -1, size)


def test_a_graph_holds_only_the_plans_that_it_uses_and_lets_go(cupy, cache):
    x = signal(cupy, 131)
    cupy.fft.fft(x), cupy.fft.fft(x[:64])
    plans = [node.plan for _, node in cache]
    before = list(map(sys.getrefcount, plans))
    with ug.graph(ug.CUDAGraph()) as graph:
        cupy.fft.fft(x)
    gc.collect()
    assert list(map(sys.getrefcount, plans)) == [before[0], before[1] + 1]
    graph.reset()
    gc.collect()
    assert list(map(sys.getrefcount, plans)) == before


def test_a_failed_capture_leaves_the_cache_as_it_was(cupy, cache):
    x = signal(cupy, 131)
    cupy.fft.fft(x)
    with pytest.raises(ug.CaptureError), ug.graph(ug.CUDAGraph()):
        cupy.fft.fft(x).get()
    assert (cache.get_size(), cache.get_curr_size()) == (16, 1)


@pytest.mark.parametrize("length", [131, 256])
def test_a_plan_that_is_made_and_dropped_in_the_call(cupy, cache, length):
    from cupyx.scipy.fft import get_fft_plan

    def spectrum(x):
        with get_fft_plan(x):
            return cupy.fft.fft(x)

    fast = ug.graphed(spectrum, mode="relaxed", fallback="silent")
    for _ in range(4):
        x = signal(cupy, length)
        assert fast(x).tolist() == spectrum(x).tolist()
        run_other_lengths(cupy)
    # To make a plan for a large prime, cuFFT waits for the device, which no capture allows.
    assert fast.stats().replays == (0 if length == 131 else 3)


def test_a_graph_keeps_its_kernels(cupy):
    def work(x):
        cupy.RawKernel(SCALE.format(name="triple"), "triple")((1,), (4,), (x,))
        cupy.ElementwiseKernel("", "float32 x", "x += 2", "add_two")(x)

    x, expected = cupy.ones(4, "float32"), cupy.ones(4, "float32")
    work(x), work(expected)
    graph, fast = ug.CUDAGraph(), ug.graphed(work)
    with ug.graph(graph):
        work(x)
    for call in range(4):
        if call >= 2:
            cupy.clear_memo()
            gc.collect()
            for name in (f"other_{call}_{number}" for number in range(3)):  # to take their place
                cupy.RawKernel(SCALE.format(name=name), name).compile()
        graph.replay(), fast(x)
        work(expected), work(expected)
        assert x.tolist() == expected.tolist()
    assert fast.stats().replays == 3


@pytest.mark.parametrize("start", ["begin()", "threading.Thread(target=stay, daemon=True).start()"])
def test_exit_with_a_capture_open_leaves_the_dismantled_plan_cache_alone(cupy, start):
    program = f"""
import threading, time
import unigraph as ug
graph, begun = ug.CUDAGraph(backend="cupy"), threading.Event()
import cupy
def begin():
    graph.capture_begin()
    cupy.fft.config.get_plan_cache().clear()
    begun.set()
def stay():
    begin()
    time.sleep(99)
{start}
print(begun.wait(60))
"""
    assert output("-c", program) == "True\n"
