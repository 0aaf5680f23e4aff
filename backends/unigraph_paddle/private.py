"""Every private Paddle API that unigraph uses, each with its reason."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import paddle
from paddle.base import core, framework

Begin = Callable[[int, int, int], None]  # device, mode, pool id

_BEGIN_SYMBOL = "_ZN6paddle8platform21BeginCUDAGraphCaptureEN3phi8GPUPlaceE21cudaStreamCaptureModel"
_GPU_PLACE = 2
_IS_VERSION_2 = paddle.__version__.startswith("2.")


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

    def call(device: int, mode: int, pool: int) -> None:
        # A GPUPlace goes in two registers: its type and device, then a device type's id.
        begin(_GPU_PLACE << 8 | device, 0, mode, pool)

    return call


def create_library_handles(device: int) -> None:
    """Create the handles of cuBLAS, cuDNN and cuSOLVER, which stay on the current stream for good.

    Only the start of a capture does that for all three. This one also loads the libraries where
    Python can catch a failure, unlike `_exported_begin`.
    """
    core.CUDAGraph.begin_capture(paddle.CUDAPlace(device), 2)  # relaxed
    end_capture().reset()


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


def forces_host(argument: object) -> bool:
    """Return whether it names the host in spite of the default place, as for a range's ends."""
    return type(argument) is paddle.CPUPlace and argument is not framework._current_expected_place()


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


def on_host() -> AbstractContextManager[object]:
    """Make new tensors on the host, whatever the default place."""
    if current_gpu() is None:
        return nullcontext()
    return framework._dygraph_place_guard(paddle.CPUPlace())  # type: ignore[no-any-return]


def generator_position(device: int) -> object:
    """Return a value that changes when a GPU operator draws from the default generator.

    The public getter would touch every GPU.
    """
    return core.default_cuda_generator(device).get_state().__getstate__()


def state_text(state: Any) -> str:
    """Return a generator's state as text that can be compared, since states have no equality.

    Paddle 3 also prints a heap address. The pickled form would not do: 2.6.2 omits the engine.
    """
    return re.sub(r" 0x[0-9a-f]+", "", str(state), count=1)


def storage_offset(tensor: Any) -> int:
    """Bytes from the start of the tensor's block; it has no public name in 2.6.2."""
    return int(tensor._offset())


def hold_memory(tensor: Any) -> Any:
    """Return a second, contiguous owner of the tensor's block.

    `detach` would follow the tensor to a new block. Paddle 3 shares only a contiguous tensor's
    buffer, and 2.6.2 takes `as_strided` only of a contiguous one.
    """
    if not (_IS_VERSION_2 or tensor.is_contiguous()):
        return paddle.as_strided(tensor.detach(), [1], [1], storage_offset(tensor))
    holder = paddle.Tensor()
    tensor._share_buffer_to(holder)
    return holder


def first_element(tensor: Any) -> Any:
    """Return a view of the first element of the tensor's block."""
    needs_holder = _IS_VERSION_2 and not tensor.is_contiguous()
    return paddle.as_strided(hold_memory(tensor) if needs_holder else tensor, [1], [1], 0)


def retyped(first: Any, dtype: str) -> Any:
    """Return the result of `first_element` as another dtype.

    `view(dtype)` scales a nonzero offset wrongly, and in 2.6.2 it crashes for a wider type.
    """
    if not _IS_VERSION_2:
        return paddle.as_strided(
            first.view("uint8"), [paddle.empty([0], dtype).itemsize], [1]
        ).view(dtype)
    place = first.place
    place = paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()
    first.get_tensor()._mutable_data(place, framework.convert_np_dtype_to_dtype_(dtype))
    return first


def undefined_place() -> Any:
    return core.Place()


def has_memory(tensor: Any) -> bool:
    """Return False for a placeholder, such as an LSTM's dropout state, whose address is None."""
    return bool(tensor._is_initialized())


def host_generator() -> Any:
    return core.default_cpu_generator()


def gpu_generator(device: int) -> Any:
    return core.default_cuda_generator(device)


def amp_state() -> Hashable:
    """Return the settings of automatic mixed precision, which have no public getter."""
    tracer = framework._dygraph_tracer()
    lists = map(frozenset, tracer._get_amp_op_list())
    return str(tracer._amp_level), tracer._amp_dtype, tracer._use_promote, *lists


# These choose among kernels that round differently, or between views and copies.
_KERNEL_FLAGS = [
    flag
    for name in (
        "cudnn_deterministic",
        "cudnn_exhaustive_search",
        "cudnn_batchnorm_spatial_persistent",
        "cudnn_allow_tf32",
        "cublas_allow_tf32",
        "conv2d_disable_cudnn",
        "embedding_deterministic",
        "gemm_use_half_precision_compute_type",
        "use_accuracy_compatible_kernel",
        "use_fast_math",
        "use_stride_kernel",
    )
    if (flag := f"FLAGS_{name}") in core.globals()
]
_TF32_SWITCHES = [
    getattr(core, name) for name in ("get_cublas_switch", "get_cudnn_switch") if hasattr(core, name)
]


def kernel_switches() -> Hashable:
    """Return the settings that choose kernels. Older releases show TF32's in no flag."""
    return *map(flags().__getitem__, _KERNEL_FLAGS), *(get() for get in _TF32_SWITCHES)


# What stand-ins replace. Paddle has no hook for operators, so the only way to see one is to stand
# in for the C function that Python calls. stand_ins.py does the replacing.

_RUNS_MANY_OPERATORS = ("run_backward", "run_partial_grad", "jit_function_call", "_run_custom_op")
_OPERATOR_METHODS = ("clone", "contiguous", "copy_", "set_tensor")
_INDEXING = ("_getitem_dygraph", "_setitem_dygraph")
HOST_READS = ("numpy", "_getitem_from_offset")
"""Every read of a tensor goes through one of these, as `item`, `bool` and `tolist` do."""
CONVERSIONS = (
    *("item", "__array__", "__bool__", "__nonzero__"),
    *("__complex__", "__float__", "__index__", "__int__"),
)
"""Python methods around those reads. A capture has to give their results, which no tracer fits."""
SCALINGS = ("scale", "scale_")
"""Python functions that call `float` on a number, which would fix its value for every replay."""
UPLOADS = ("__init__", "get_tensor")
"""These lead to memory that no operator writes, as in `to_tensor` and `set_value`."""
OPAQUE = (
    *_RUNS_MANY_OPERATORS,
    *("run_program", "_run_python_op", "tensor_copy", "_copy_to", "_apply", "_apply_"),
    *("clear_gradient", "_zero_grads", "_copy_gradient_from", "_inplace_assign"),
)
"""These do work that is not one operator on their arguments."""


def diverted_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    """The code that a layer's `__call__` has during a diversion, with that function's globals.

    `to_static` simulates it, or else translates each frame that it starts, and can follow none of
    unigraph's. Nothing public tells either.
    """
    if paddle.base.dygraph.base.in_sot_simulation_mode():
        return self._dygraph_call_func(*args, **kwargs)
    translator = core.set_eval_frame(None)
    core.set_eval_frame(translator)
    diverter: Any = "the diverter"
    route = diverter.route_of(self) if translator is None else None
    return (route or diverter.plain)(self, *args, **kwargs)


def is_simulated_layer_call(call: Any) -> bool:
    """Return whether a layer's `__call__` has all that `diverted_call` needs, as Paddle 3's has."""
    has_names = {"in_sot_simulation_mode", "_dygraph_call_func"} <= set(call.__code__.co_names)
    has_globals = call.__globals__.get("core") is core and call.__globals__.get("paddle") is paddle
    return has_names and has_globals and hasattr(core, "set_eval_frame")


def operator_functions() -> dict[str, list[Any]]:
    """Return the C functions that run operators, by name. Several modules may have one each."""
    found: dict[str, list[Any]] = {}
    for module in (paddle._C_ops, paddle._legacy_C_ops, core.eager.ops, core.eager):
        for name, member in vars(module).items():
            is_operator = module is not core.eager or name in OPAQUE
            if type(member) is BuiltinFunctionType and is_operator and "core_ops" not in name:
                found.setdefault(name, []).append(member)
    return found


def operator_methods() -> list[str]:
    """Return the names of the tensor's methods that touch its memory without those functions."""
    named = {*_OPERATOR_METHODS, *_INDEXING, *HOST_READS, *UPLOADS, *OPAQUE}
    return [
        name
        for name, member in vars(paddle.Tensor).items()
        if name in named or (name.startswith("__") and type(member) is MethodDescriptorType)
    ]


def python_methods(names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the tensor's methods that are in Python, and still Paddle's own."""
    found = {name: vars(paddle.Tensor).get(name) for name in names}
    return {
        name: each
        for name, each in found.items()
        if type(each) is FunctionType and each.__module__.startswith("paddle.")
    }


@contextmanager
def around_dropout(call: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Pass each plain dropout to `call`, which tells its draws from those of other operators."""
    operator = paddle._C_ops.dropout
    paddle._C_ops.dropout = lambda *args, **kwargs: call(lambda: operator(*args, **kwargs))
    try:
        yield
    finally:
        paddle._C_ops.dropout = operator


@contextmanager
def counting_kernels() -> Iterator[None]:
    """Make Paddle count its kernels, as it does for AMP's statistics."""
    flag = "FLAGS_low_precision_op_list"
    usual = flags()[flag]
    flags()[flag] = usual or 1
    try:
        yield
    finally:
        flags()[flag] = usual


def kernel_counts() -> dict[str, str]:
    """Return the counts by operator. C++ keeps them, so they include calls past every stand-in."""
    return dict(core.get_low_precision_op_list())
