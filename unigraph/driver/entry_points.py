"""The driver's entry points and the copy kernel, for native code that links to no CUDA library."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import NoReturn

from unigraph.driver.api import bindings, error_for
from unigraph.driver.gpu import GpuDevice
from unigraph.driver.protocol import KernelSource

_FUNCTIONS = (
    *("cuLaunchKernel", "cuMemcpyAsync", "cuGraphLaunch"),
    *("cuCtxGetCurrent", "cuStreamIsCapturing"),
)
_CAPACITIES = (2, 16, 128)

_SOURCE = """
struct Transfer { char* to; const char* from; unsigned long long nbytes; };
template <int N> struct Batch { Transfer each[N]; };

// One row of blocks for each transfer, whose two ends are misaligned by the same amount.
template <int N> __device__ void transfer(const Batch<N>& batch) {
    const Transfer job = batch.each[blockIdx.y];
    const unsigned nbytes = job.nbytes, thread = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned head = min(nbytes, unsigned(-(unsigned long long)job.to % 16));
    const unsigned words = (nbytes - head) / 16, tail = head + 16 * words;
    for (unsigned word = thread; word < words; word += gridDim.x * blockDim.x)
        ((int4*)(job.to + head))[word] = ((const int4*)(job.from + head))[word];
    if (thread < head) job.to[thread] = job.from[thread];
    if (tail + thread < nbytes) job.to[tail + thread] = job.from[tail + thread];
}
""" + "".join(
    f'extern "C" __global__ void unigraph_transfer_{count}'
    f"(const __grid_constant__ Batch<{count}> batch) {{ transfer(batch); }}\n"
    for count in _CAPACITIES
)


@functools.cache
def table(device: GpuDevice | None) -> bytes:
    """The `Driver` structure of native.h. It is all zero for the host."""
    layout = struct.Struct(f"{len(_FUNCTIONS) + 1 + 2 * len(_CAPACITIES)}Q")
    if device is None:
        return bytes(layout.size)
    library = ctypes.CDLL("libcuda.so.1")
    functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS]
    kernels = [
        device.load(KernelSource(_SOURCE, f"unigraph_transfer_{count}", None)).handle
        for count in _CAPACITIES
    ]
    return layout.pack(*functions, device.context.handle, *kernels, *_CAPACITIES)


def fail(status: int) -> NoReturn:
    raise error_for(bindings().CUresult(status), "A replay")
