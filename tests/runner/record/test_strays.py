"""Work that another library sends outside the capture."""

import contextlib
import ctypes
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import unigraph as ug
from processes import output
from twins import as_eager, is_cupti_taken
from unigraph.driver import cupti, strays
from unigraph.testing import require_backend

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.paths("native")
SOURCE = 'extern "C" __global__ void add_one(float* y) { y[threadIdx.x] += 1; }'


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    require_backend("torch")
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed.")
    library = tmp_path_factory.mktemp("extension") / "extension.so"
    source = Path(__file__).with_name("extension.cu")
    command = ["nvcc", "-arch=native", "-shared", "-Xcompiler=-fPIC", "-o", library, source]
    subprocess.run(command, check=True)
    loaded = ctypes.CDLL(library)

    def call(name, y, stream=0):
        getattr(loaded, name)(ctypes.c_void_p(y.data_ptr()), 64, ctypes.c_void_p(stream))

    return call


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@contextlib.contextmanager
def busy_thread():
    """It works on the default stream all the while, and none of that may fail or be lost."""
    total, stop, counts = torch.zeros(8, device="cuda"), threading.Event(), []

    def work():
        count = 0
        while not stop.is_set() or not count:
            total.add_(1)
            count += 1
        counts.append(count)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert total.tolist() == counts * 8


@pytest.fixture(params=["alone", "busy"])
def company(request, gpu):
    if request.param == "busy" and is_cupti_taken():
        pytest.skip("A profiler has taken CUPTI in this process.")
    with strays.detector(ug.get_backend().device(0)) as detector:
        if isinstance(detector, str):
            pytest.skip("A profiler has taken CUPTI, and an earlier test has left a thread.")
    with busy_thread() if request.param == "busy" else contextlib.nullcontext():
        yield


def accumulates(launch):
    """The stray work writes to state, where an effect that came twice would show."""

    def program(wrap):
        total = torch.arange(64.0, device="cuda")

        def step(x):
            total.add_(x)
            launch(total)
            return total * 2

        fast = wrap(step)
        for _ in range(6):
            yield fast(torch.randn(64, device="cuda")), total

    return program


def assert_noticed(program, cause, **options):
    with pytest.warns(ug.UnigraphWarning, match=f"{cause}.*left out of the graph"):
        as_eager(program, replays=0, **options)


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_cupy_kernel(cupy, company, warmup):
    kernel = cupy.RawKernel(SOURCE, "add_one")
    as_eager(accumulates(lambda y: kernel((1,), (64,), (y.data_ptr(),))), replays=5, warmup=warmup)
    null = cupy.cuda.Stream.null
    program = accumulates(lambda y: kernel((1,), (64,), (y.data_ptr(),), stream=null))
    assert_noticed(program, "default stream, probably by cupy", warmup=warmup)


@pytest.mark.parametrize("way", ["asarray", "from_dlpack"])
def test_a_cupy_function_on_a_tensor(cupy, company, way):
    def program(wrap):
        convert = getattr(cupy, way)
        fast = wrap(lambda x: torch.as_tensor(cupy.sin(convert(x * 2)), device="cuda") + 1)
        yield [fast(torch.randn(64, device="cuda")) for _ in range(6)]

    as_eager(program, replays=5)


@pytest.mark.parametrize("name", ["launch", "launch_with_config", "shift", "clear", "count_up"])
def test_an_extension(extension, company, name):
    assert_noticed(accumulates(lambda y: extension(name, y)), "default stream, probably by ctypes")


def test_an_extension_behind_a_custom_operator(extension, company):
    name = f"unigraph_tests::stray_{threading.active_count()}_{id(extension)}"
    operator = torch.library.custom_op(
        name, lambda y: extension("launch", y), mutates_args=["y"], schema="(Tensor(a!) y) -> ()"
    )
    assert_noticed(accumulates(operator), "default stream")


def test_a_stream_of_its_own(extension, gpu):
    if is_cupti_taken():
        pytest.skip("A profiler has taken CUPTI in this process.")
    handle = ug.get_backend().device(0).create_stream(blocking=True)
    assert_noticed(accumulates(lambda y: extension("launch", y, handle)), "a stream of its own")


@pytest.mark.parametrize("name", ["launch", "launch_with_config", "clear"])
def test_on_the_current_stream_it_replays(extension, company, name):
    program = accumulates(lambda y: extension(name, y, ug.current_stream().handle))
    as_eager(program, replays=5)


def test_in_an_eager_function_it_replays(extension, company):
    as_eager(accumulates(ug.eager(lambda y: extension("launch", y))), replays=5)


def write_seven(call, target, source, stream):
    if call == "cuStreamWriteValue32":
        return driver.cuStreamWriteValue32(stream, target, 7, 0)[0]
    if call == "cuMemcpyAsync":
        return driver.cuMemcpyAsync(target, source, 4, stream)[0]
    how = driver.CUmemcpyAttributes()
    how.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    ends = [driver.CUdeviceptr(target)], [driver.CUdeviceptr(source)]
    return driver.cuMemcpyBatchAsync(*ends, [4], 1, [how], [0], 1, stream)[0]


@pytest.mark.parametrize("call", ["cuMemcpyAsync", "cuMemcpyBatchAsync", "cuStreamWriteValue32"])
def test_each_way_to_write_on_another_stream(gpu, call):
    if is_cupti_taken():
        pytest.skip("A profiler has taken CUPTI in this process.")
    side, source = torch.cuda.Stream(), torch.full((1,), 7, dtype=torch.int32, device=gpu)
    target = torch.zeros_like(source)
    addresses = target.data_ptr(), source.data_ptr(), side.cuda_stream

    def function(x):
        assert write_seven(call, *addresses) == driver.CUresult.CUDA_SUCCESS
        return x + 1

    fast = ug.graphed(function)
    with pytest.warns(ug.UnigraphWarning, match="a stream of its own"):
        for _ in range(5):
            target.zero_()
            torch.cuda.synchronize()
            fast(source)
            torch.cuda.synchronize()
            assert target.item() == 7


def test_a_driver_that_ignores_the_callback_is_found_out(extension, gpu, monkeypatch):
    if is_cupti_taken():
        pytest.skip("A profiler has taken CUPTI in this process.")
    tracer = strays._Tracer.load()
    monkeypatch.setattr(tracer, "_can_divert", None)
    monkeypatch.setattr(tracer, "armed", lambda *_: contextlib.nullcontext())
    with busy_thread(), pytest.warns(ug.UnigraphWarning, match="does not let CUPTI"):
        as_eager(accumulates(lambda y: extension("launch", y)), replays=0)


BY_HAND = {
    "an extension": lambda extension, y: extension("launch", y),
    "an extension's fill": lambda extension, y: extension("clear", y),
    "an operator": lambda extension, y: on_default_stream(y.add_, 1),
}


def on_default_stream(function, *arguments):
    with torch.cuda.stream(torch.cuda.default_stream()):
        function(*arguments)


@pytest.mark.parametrize("name", BY_HAND)
def test_by_hand_the_default_stream_fails_the_capture(extension, company, name):
    y, graph = torch.ones(64, device="cuda"), ug.CUDAGraph()
    with pytest.raises(ug.CaptureError, match=r"default stream.*current_stream"), ug.graph(graph):
        y *= 2
        BY_HAND[name](extension, y)
    y.fill_(1)
    with ug.graph(graph):
        extension("launch", y, ug.current_stream().handle)
    graph.replay()
    assert y.tolist() == [2] * 64


def test_by_hand_an_eager_function_may_use_the_default_stream(extension, company):
    def launch(y):
        torch.cuda.current_stream().synchronize()
        extension("launch", y)
        torch.cuda.default_stream().synchronize()

    y = torch.ones(64, device="cuda")
    with ug.graph(graph := ug.CUDAGraph()):
        ug.eager(launch)(y.mul_(2))
        y *= 2
    graph.replay()
    assert y.tolist() == [26] * 64


def test_by_hand_a_thread_that_starts_meanwhile_keeps_the_default_stream(gpu):
    x, y = torch.ones(8, device=gpu), torch.ones(8, device=gpu)
    with ug.graph(graph := ug.CUDAGraph()):
        x += 1
        (thread := threading.Thread(target=y.mul_, args=[3])).start()
        thread.join()
    graph.replay()
    assert (x.tolist(), y.tolist(), threading.getprofile()) == ([2] * 8, [3] * 8, None)


def test_without_cupti(extension, gpu, monkeypatch):
    monkeypatch.setattr(strays._Tracer, "load", lambda: "CUPTI was not found")
    program = accumulates(lambda y: extension("launch", y))
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert_noticed(program, "default stream")
    as_eager(accumulates(lambda y: extension("launch", y, ug.current_stream().handle)), replays=5)
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    with busy_thread():
        with pytest.warns(ug.UnigraphWarning, match="cannot be checked.*CUPTI was not found"):
            as_eager(program, replays=0)
        as_eager(accumulates(torch.Tensor.neg_), replays=5)


def test_many_checks_beside_busy_threads_and_then_the_profiler(gpu):
    code = """
import ctypes, sys, torch, unigraph as ug
sys.path[:0] = sys.argv[1:]
from test_strays import busy_thread
one, x = ctypes.pythonapi.Py_IsInitialized, torch.ones(8, device="cuda")
with busy_thread(), busy_thread(), busy_thread():
    functions = [ug.graphed(lambda x: x + one()) for _ in range(25)]
    assert all(fast(x).tolist() == [2] * 8 for fast in functions for _ in range(3))
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    assert all(fast(x).tolist() == [2] * 8 for fast in functions)
print(sum(fast.stats().replays for fast in functions), "elementwise" in str(profile.key_averages()))
"""
    assert output("-c", code, *map(str, Path(__file__).parents[:3])) == "75 True\n"


def test_a_check_that_finds_cupti_still_attached(extension, gpu):
    if any(is_cupti_taken() for _ in range(5)):
        pytest.skip("A profiler has taken CUPTI in this process.")
    assert cupti.lingering
    assert_noticed(accumulates(lambda y: extension("launch", y)), "default stream")


def test_many_checks_lose_little_memory_and_replays_then_detach_cupti(gpu):
    code = """
import ctypes, torch, unigraph as ug
from unigraph.driver import cupti
one, x = ctypes.pythonapi.Py_IsInitialized, torch.ones(8, device="cuda")
for _ in range(40):
    fast = ug.graphed(lambda x: x + one(), fallback="raise")
    assert all(fast(x).tolist() == [2] * 8 for _ in range(3))
tracer = cupti.lingering
detaches = tracer._detaches
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    results = [fast(x) for _ in range(50)]
graph.replay()
assert cupti.lingering and results[-1].tolist() == [2] * 8
torch.cuda._sleep(50_000_000)
results = [fast(x) for _ in range(50)]
assert all(each.tolist() == [2] * 8 for each in results)
print(detaches < 8, tracer._detaches - detaches, cupti.lingering, fast.stats().replays)
"""
    assert output("-c", code) == "True 1 None 52\n"


def test_numba(gpu, monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # which Numba still asks for
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def add_one(y):
        y[cuda.threadIdx.x] += 1

    try:
        add_one[1, 64](cuda.as_cuda_array(torch.zeros(64, device=gpu)))
    except Exception as error:
        pytest.skip(f"Numba cannot launch here: {error}")
    with pytest.warns(ug.UnigraphWarning):
        as_eager(accumulates(lambda y: add_one[1, 64](cuda.as_cuda_array(y))), replays=0)


def test_the_null_stream_under_cupy(choose):
    choose("cupy")
    cupy = pytest.importorskip("cupy")
    total = cupy.zeros(64, "f")

    def step(x):
        with cupy.cuda.Stream.null:
            cupy.add(total, x, out=total)
        return total * 2

    fast = ug.graphed(step)
    with pytest.warns(ug.UnigraphWarning, match="default stream"):
        results = [float(fast(cupy.ones(64, "f"))[0]) for _ in range(5)]
    assert results == [2, 4, 6, 8, 10]
