import ctypes

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import GpuGraph
from unigraph.testing.programs import (
    SIZE,
    affine,
    captured,
    full,
    increment,
    on_thread,
    run_program,
    value_of,
)


@pytest.fixture
def backend(choose):
    return choose("cuda")


@pytest.fixture
def driver(backend):
    from cuda.bindings import driver

    return driver


def test_peoples_own_launches_are_captured(driver):
    from cuda.bindings import runtime
    from cuda.core import Device, LaunchConfig, Program, launch

    x, y = full(0), full(0)
    device = Device()
    device.set_current()
    source = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    twice = Program(source, "c++").compile("cubin").get_kernel("twice")
    three = int(np.float32(3).view("uint32"))
    with ug.graph(ug.CUDAGraph()) as graph:
        stream = ug.current_stream()
        assert not driver.cuMemsetD32Async(x.ptr, three, SIZE, stream)[0]
        launch(device.create_stream(stream), LaunchConfig(grid=1, block=SIZE), twice, x.ptr)
        kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        assert not runtime.cudaMemcpyAsync(y.ptr, x.ptr, x.nbytes, kind, stream)[0]
        affine(driver.CUdeviceptr(y.ptr), y, 1, 1)
    assert value_of(y) == 0
    graph.replay()
    assert value_of(y) == 7


def test_packed_launch_arguments_are_replaced_or_refused(driver, tmp_path):
    from cuda.core import Program

    old, new = full(1), full(1)
    source = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    twice = Program(source, "c++").compile("cubin").get_kernel("twice")
    packed, size = ctypes.c_size_t(old.ptr), ctypes.c_size_t(8)
    extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
    with ug.graph(ug.CUDAGraph()) as graph:
        shape = (1, 1, 1, SIZE, 1, 1, 0)
        function, stream = int(twice.handle), ug.current_stream()
        assert not driver.cuLaunchKernel(function, *shape, stream, 0, ctypes.addressof(extra))[0]
    assert "twice" in graph.debug_dump(tmp_path / "graph.dot").read_text()
    raw = GpuGraph(ug.get_backend().device(0).context, graph.raw_cuda_graph())
    assert raw.argument_words(lambda name: name == "twice") == {old.ptr}
    with pytest.raises(ug.UnsupportedError, match="packed"):
        graph.replace_input_ptrs(old, new)
    graph.replay()
    assert (value_of(old), value_of(new)) == (2, 1)


def test_the_callers_context_is_used(driver):
    def in_own_context():
        arguments = (0, 0) if hasattr(driver, "cuCtxCreate_v4") else (None, 0, 0)
        context = driver.cuCtxCreate(*arguments)[1]
        x = full(0)
        captured(lambda: increment(x)).replay()
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        owner = driver.cuPointerGetAttribute(attribute, x.ptr)[1]
        return value_of(x), {int(owner), int(driver.cuCtxGetCurrent()[1])} == {int(context)}

    assert on_thread(in_own_context) == (1, True)


def test_arrays_by_protocol_alone_are_shared(backend):
    x = full(1)

    class ByInterface:
        __cuda_array_interface__ = x.__cuda_array_interface__

    class ByDLPack:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    increment(ug.asarray(ByInterface()))
    increment(ug.asarray(ByDLPack()))
    assert value_of(x) == 3


def test_a_compile_error_shows_the_log(backend):
    with pytest.raises(ug.UnigraphError, match=r"(?s)kernel\.cu\(2\).*\"oops\" is undefined"):
        ug.Kernel("__global__ void bad(float* x) {\n *x = oops; }", "bad")(1, 1, full(0))


def test_toolkit_headers_can_be_included(backend):
    source = "#include <cuda_fp16.h>\n__global__ void put(half* x, half value) { *x = value; }"
    x = ug.zeros(1, "float16")
    ug.Kernel(source, "put")(1, 1, x, 1.5)
    assert ug.to_numpy(x).tolist() == [1.5]


def test_no_framework_is_needed(backend):
    code = """
    sys.modules.update(torch=None, cupy=None, paddle=None)
    print(ug.current_stream().handle)
    check_capture_works()
    """
    result = run_program(backend, code)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
