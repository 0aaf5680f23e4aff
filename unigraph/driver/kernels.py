"""Loads compiled kernels, and launches them."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from unigraph.driver import nvrtc
from unigraph.driver.api import DriverError, bindings, call, driver_info
from unigraph.driver.context import Context
from unigraph.driver.layout import Layout
from unigraph.driver.protocol import KernelSource, Launch
from unigraph.errors import UnsupportedError

_HOPPER = (9, 0)


@functools.cache
def _load_kernel(
    source: str, name: str, capability: tuple[int, int], flags: tuple[str, ...]
) -> Any:
    """A `CUkernel`, for any context. Its library is never unloaded, since graphs may use it."""
    nvrtc.check_fits(driver_info().version)
    compiled = nvrtc.compile_kernel(source, name, capability, flags)
    library = call("cuLibraryLoadData", compiled.cubin, [], [], 0, [], [], 0)
    return call("cuLibraryGetKernel", library, compiled.symbol)


def parameter_spans(function: Any) -> list[tuple[int, int]]:
    """The offset and size of each of a kernel's parameters."""
    spans: list[tuple[int, int]] = []
    while True:
        status, offset, size = bindings().cuFuncGetParamInfo(function, len(spans))
        if status:  # the driver's only way to say "no more"
            return spans
        spans.append((offset, size))


class Parameters:
    """Values in the form that the driver takes: an array of pointers to each one's bytes."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._data = ctypes.create_string_buffer(b"".join(values))
        pointers, position = [], ctypes.addressof(self._data)
        for value in values:
            pointers.append(position)
            position += len(value)
        self._pointers = (ctypes.c_void_p * len(values))(*pointers)
        self.address = ctypes.addressof(self._pointers) if values else 0


class Function:
    """A kernel, loaded into one context."""

    def __init__(self, context: Context, capability: tuple[int, int], kernel: KernelSource) -> None:
        self._context = context
        self._name = kernel.name
        self._starts_early = kernel.starts_early and capability >= _HOPPER
        with context.entered():
            loaded = _load_kernel(kernel.source, kernel.name, capability, kernel.options)
            self._handle = call("cuKernelGetFunction", loaded)
            self._sizes = [size for _, size in parameter_spans(self._handle)]
            self.symbol: str = call("cuFuncGetName", self._handle).decode()
        self.handle = int(self._handle)
        self._shared_limit = 0

    def packed(self, launch: Launch) -> list[bytes]:
        values = [
            struct.pack("Q", value.address) if isinstance(value, Layout) else value.tobytes()
            for value in launch.arguments
        ]
        sizes = [len(value) for value in values]
        if sizes != self._sizes:
            raise TypeError(
                f"Kernel {self._name!r} takes parameters of {self._sizes} bytes, and was given "
                f"{sizes}. Pass one array or NumPy scalar of the exact type for each."
            )
        return values

    def launch(self, launch: Launch, stream: int) -> None:
        parameters = Parameters(self.packed(launch))
        try:
            if launch.shared_bytes > self._shared_limit:
                self._allow_shared(launch.shared_bytes)
            if self._starts_early:
                config = _dependent_launch(launch, stream)
                self._context.call("cuLaunchKernelEx", config, self._handle, parameters.address, 0)
            else:
                self._context.call(
                    "cuLaunchKernel",
                    *(self._handle, *launch.grid, *launch.block, launch.shared_bytes),
                    *(stream, parameters.address, 0),
                )
        except DriverError as error:
            error.add_note(
                f"While launching {self._name!r} with grid {launch.grid}, block {launch.block} "
                f"and {launch.shared_bytes} shared bytes."
            )
            raise

    def _allow_shared(self, nbytes: int) -> None:
        attribute = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._context.call("cuFuncSetAttribute", self._handle, attribute, nbytes)
        self._shared_limit = nbytes


def _dependent_launch(launch: Launch, stream: int) -> Any:
    driver = bindings()
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes, config.hStream = launch.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    return config


_MOST_AXES = 16
_STRIDED_COPY = KernelSource(
    source=f"""
struct Axes {{ long long size[{_MOST_AXES}], to[{_MOST_AXES}], from[{_MOST_AXES}], count; }};

extern "C" __global__ void unigraph_strided_copy(
        char* to, const char* from, long long words, int width,
        const __grid_constant__ Axes axes) {{
    long long step = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < words; i += step) {{
        char* target = to;
        const char* origin = from;
        long long rest = i;
        for (int axis = 0; axis < axes.count; ++axis) {{
            long long index = rest % axes.size[axis];
            rest /= axes.size[axis];
            target += index * axes.to[axis];
            origin += index * axes.from[axis];
        }}
        if (width == 8) *(long long*)target = *(const long long*)origin;
        else if (width == 4) *(int*)target = *(const int*)origin;
        else if (width == 2) *(short*)target = *(const short*)origin;
        else *target = *origin;
    }}
}}
""",
    name="unigraph_strided_copy",
    reference=None,
)


def strided_copy(destination: Layout, source: Layout) -> tuple[KernelSource, Launch]:
    """The launch that copies between any two layouts of one shape."""
    width = math.gcd(
        *(8, source.itemsize, destination.address, source.address),
        *(*destination.strides, *source.strides),
    )
    axes = [
        (source.itemsize // width, width, width),
        *zip(source.shape, destination.strides, source.strides, strict=True),
    ]
    # Neighbouring threads write neighbouring words.
    axes = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: abs(axis[1]))
    if len(axes) > _MOST_AXES:
        raise UnsupportedError(f"A strided copy has at most {_MOST_AXES} axes. Reshape the arrays.")
    table = np.zeros((3, _MOST_AXES), np.int64)
    table[:, : len(axes)] = np.reshape(axes, (-1, 3)).T
    words = source.nbytes // width
    packed = np.void(table.tobytes() + struct.pack("q", len(axes)))
    arguments = (destination, source, np.int64(words), np.int32(width), packed)
    return _STRIDED_COPY, Launch((min(-(-words // 256), 1 << 16), 1, 1), (256, 1, 1), 0, arguments)
