"""The driver's entry points and the copy kernel, for native code that links to no CUDA library."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any, NoReturn

from unigraph.driver import nodes
from unigraph.driver.api import bindings, call, error_for
from unigraph.driver.gpu import GpuDevice
from unigraph.driver.graph import GpuGraph
from unigraph.driver.kernels import Parameters
from unigraph.driver.protocol import KernelSource

_FUNCTIONS = (
    *("cuLaunchKernel", "cuMemcpyAsync", "cuGraphLaunch"),
    *("cuCtxGetCurrent", "cuStreamIsCapturing", "cuGraphExecKernelNodeSetParams_v2"),
)
_CAPACITIES = (2, 16, 128)
_TRANSFER_BYTES = 24
MOST_TRANSFERS = _CAPACITIES[-1]
LARGE_COPY = 2 << 20  # bytes from which the driver's own copy, at memory speed, repays its launch

_SOURCE = """
struct Transfer { char* to; const char* from; unsigned long long nbytes; };
template <int N> struct Batch { Transfer each[N]; };

// One row of blocks for each transfer. From 16 bytes on, its two ends are misaligned alike.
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


def _kernel(device: GpuDevice, count: int) -> int:
    capacity = next(each for each in _CAPACITIES if each >= count)
    return device.load(KernelSource(_SOURCE, f"unigraph_transfer_{capacity}", None)).handle


@functools.cache
def table(device: GpuDevice | None) -> bytes:
    """The `Driver` structure of native.h, from which C also takes its limits."""
    limits = (*_CAPACITIES, LARGE_COPY)
    pointer_count = len(_FUNCTIONS) + 1 + len(_CAPACITIES)
    layout = struct.Struct(f"{pointer_count + len(limits)}Q")
    if device is None:
        return layout.pack(*[0] * pointer_count, *limits)
    library = ctypes.CDLL("libcuda.so.1")
    functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS]
    kernels = [_kernel(device, count) for count in _CAPACITIES]
    return layout.pack(*functions, device.context.handle, *kernels, *limits)


class CopyingGraph:
    """A graph with a copy kernel before it and one after it, for native code to patch."""

    def __init__(self, device: GpuDevice, plain: GpuGraph, gathers: int, scatters: int) -> None:
        self._device = device
        self._graph = plain.clone()
        try:
            with device.relaxed(), device.context.entered():
                self.gather, self.scatter = self._add_ends(gathers, scatters)
                self.executable = self._graph.instantiate()
        except BaseException:
            self._graph.close()
            raise

    def _add_ends(self, gathers: int, scatters: int) -> tuple[int, int]:
        graph = self._graph.handle
        handles = nodes.handles(graph)
        edges = nodes.edges(handles)
        earlier, later = ({edge[side] for edge in edges} for side in (0, 1))
        roots = [node for at, node in enumerate(handles) if at not in later]
        leaves = [node for at, node in enumerate(handles) if at not in earlier]
        gather = self._add_copy(gathers, []) if gathers else 0
        if gathers:
            nodes.add_edges(graph, [gather] * len(roots), roots)
        return int(gather), int(self._add_copy(scatters, leaves)) if scatters else 0

    def _add_copy(self, count: int, after: list[Any]) -> Any:
        nothing = Parameters([bytes(_TRANSFER_BYTES * MOST_TRANSFERS)])
        node = bindings().CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = _kernel(self._device, count), nothing.address
        node.gridDimX = node.gridDimY = node.gridDimZ = 1
        node.blockDimX = node.blockDimY = node.blockDimZ = 1
        return call("cuGraphAddKernelNode", self._graph.handle, after, len(after), node)

    def close(self) -> None:
        with self._device.relaxed():
            self.executable.close()
            self._graph.close()


def fail(status: int) -> NoReturn:
    raise error_for(bindings().CUresult(status), "A replay")
