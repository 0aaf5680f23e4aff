"""Every private Paddle API that unigraph uses, each with its reason."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle.base import core, framework

Begin = Callable[[int, int, int], None]  # device, mode, pool id

_BEGIN_SYMBOL = "_ZN6paddle8platform21BeginCUDAGraphCaptureEN3phi8GPUPlaceE21cudaStreamCaptureModel"
_GPU_PLACE = 2


def begin_function() -> Begin:
    """The core's begin with a pool id. The public class has none before 3.x, and hides the rest."""
    if hasattr(core.CUDAGraph, "begin_capture_with_pool_id"):
        begin = core.CUDAGraph.begin_capture_with_pool_id
        # The development branch adds enable_replace. pybind11 puts the signature in the docstring.
        more = (False,) if "bool" in (begin.__doc__ or "") else ()
        return lambda device, mode, pool: begin(paddle.CUDAPlace(device), mode, pool, *more)
    if shares_pools():
        return _exported_begin()
    return lambda device, mode, pool: core.CUDAGraph.begin_capture(paddle.CUDAPlace(device), mode)


def shares_pools() -> bool:
    return hasattr(core.CUDAGraph, "begin_capture_with_pool_id") or paddle.__version__ == "2.6.2"


def _exported_begin() -> Begin:
    """2.6.2 exports the C++ function. An exception there ends the process, so check before."""
    begin = ctypes.PyDLL(paddle.base.libpaddle.__file__)[_BEGIN_SYMBOL]
    begin.argtypes, begin.restype = [ctypes.c_int64] * 4, None
    handles_made: set[int] = set()

    def call(device: int, mode: int, pool: int) -> None:
        if device not in handles_made:
            # The first capture loads cuDNN and others: let that fail where Python can catch it.
            core.CUDAGraph.begin_capture(paddle.CUDAPlace(device), mode)
            end_capture().reset()
            handles_made.add(device)
        # A GPUPlace goes in two registers: its type and device, then a device type's id.
        begin(_GPU_PLACE << 8 | device, 0, mode, pool)

    return call


def end_capture() -> Any:
    return core.CUDAGraph.end_capture()


def new_pool_id() -> int:
    return int(core.CUDAGraph.gen_new_memory_pool_id())


def flags() -> Any:
    """The flags as a mapping. The public getter takes as long as a small capture."""
    return core.globals()


def current_gpu() -> int | None:
    """The default place's GPU, if it is one. The public getter formats and parses a string."""
    place = framework._current_expected_place()
    return place.get_device_id() if isinstance(place, paddle.CUDAPlace) else None


def is_capturing() -> bool:
    return bool(core.is_cuda_graph_capturing())


# The public getter costs several replays.
current_stream = core._get_current_stream


def set_stream(stream: Any) -> None:
    """Takes what `current_stream` gives, which the public setter does not."""
    core._set_current_stream(stream)


def is_stream(value: object) -> bool:
    return isinstance(value, core.CUDAStream)


def on_device(device: int) -> AbstractContextManager[object]:
    """2.6.2 has no public device guard, and `empty` takes no place there."""
    if current_gpu() == device:
        return nullcontext()  # the guard sets a global, so it is unsafe among threads
    return framework._dygraph_place_guard(paddle.CUDAPlace(device))  # type: ignore[no-any-return]


def generator_state(device: int) -> Any:
    """The public getter would touch every GPU."""
    return core.default_cuda_generator(device).get_state()


def storage_offset(tensor: Any) -> int:
    """Bytes from the start of the tensor's block; it has no public name in 2.6.2."""
    return int(tensor._offset())


def hold_memory(tensor: Any) -> Any:
    """A second owner of the tensor's block. `detach` would follow the tensor to a new one."""
    holder = paddle.Tensor()
    tensor._share_buffer_to(holder)
    return holder


def generators(device: int) -> list[Any]:
    return [core.default_cpu_generator(), core.default_cuda_generator(device)]


def amp_state() -> tuple[object, ...]:
    """Automatic mixed precision can be set in public, but not read."""
    tracer = framework._dygraph_tracer()
    return str(tracer._amp_level), tracer._amp_dtype
