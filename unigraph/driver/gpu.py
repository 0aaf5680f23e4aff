"""The device protocol on a GPU."""

from __future__ import annotations

import functools
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from unigraph.driver import context as contexts
from unigraph.driver.api import DriverError, bindings, call, driver_info
from unigraph.driver.context import Context
from unigraph.driver.graph import LAST_DEFAULT_STREAM, GpuGraph
from unigraph.driver.kernels import Function, strided_copy
from unigraph.driver.layout import Extent, Layout
from unigraph.driver.protocol import CaptureStatus, KernelSource, Launch
from unigraph.driver.timing import GpuTimer, event_overhead

_NON_BLOCKING = 1
_DISABLE_TIMING = 2


class GpuEvent:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._handle = context.call("cuEventCreate", _DISABLE_TIMING)
        weakref.finalize(self, bindings().cuEventDestroy, self._handle).atexit = False

    def record(self, stream: int) -> None:
        self._context.call("cuEventRecord", self._handle, stream)

    def hold_back(self, stream: int) -> None:
        self._context.call("cuStreamWaitEvent", stream, self._handle, 0)

    def synchronize(self) -> None:
        self._context.call("cuEventSynchronize", self._handle)


class GpuDevice:
    is_host = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.index = context.device
        self.name = device_name(self.index)
        self.compute_capability = compute_capability(self.index)
        self.own_kernels: set[str] = set()
        """The symbols of the kernels that unigraph compiled."""
        self._call = context.call
        self._functions: dict[tuple[str, str, tuple[str, ...]], Function] = {}
        self._ordering = GpuEvent(context)
        self._ordering_lock = threading.RLock()

    def __repr__(self) -> str:
        return f"GPU {self.index}"

    def create_stream(self, blocking: bool = False) -> int:
        return int(self._call("cuStreamCreate", 0 if blocking else _NON_BLOCKING))

    def create_event(self) -> GpuEvent:
        return GpuEvent(self.context)

    def order(self, earlier: int, later: int) -> None:
        if earlier != later:
            with self._ordering_lock:
                self._ordering.record(earlier)
                self._ordering.hold_back(later)

    def synchronize(self, stream: int | None = None) -> None:
        if stream is None:
            self._call("cuCtxSynchronize")
        else:
            self._about("cuStreamSynchronize", stream)

    def begin_capture(self, stream: int, mode: str) -> None:
        self._call("cuStreamBeginCapture", stream, contexts.capture_mode(mode))

    def end_capture(self, stream: int) -> GpuGraph:
        return GpuGraph(self.context, int(self._call("cuStreamEndCapture", stream)))

    def capture_status(self, stream: int) -> CaptureStatus:
        if stream in (0, 1):  # the legacy default stream cannot capture
            return CaptureStatus.NONE
        return CaptureStatus(int(self._about("cuStreamIsCapturing", stream)))

    def capture_id(self, stream: int) -> int | None:
        if stream in (0, 1):
            return None
        status, identifier, *_ = self._about("cuStreamGetCaptureInfo", stream)
        return int(identifier) if int(status) == CaptureStatus.ACTIVE else None

    def first_error(self, stream: int) -> None:
        return None  # the driver does not keep it

    def captured_nodes(self, stream: int) -> int:
        status, _, graph, *_ = self._about("cuStreamGetCaptureInfo", stream)
        return call("cuGraphGetNodes", graph)[-1] if int(status) == CaptureStatus.ACTIVE else 0

    def graph_so_far(self, stream: int) -> GpuGraph:
        """The graph that a healthy capture is recording into."""
        handle = int(self._about("cuStreamGetCaptureInfo", stream)[2])
        return GpuGraph(self.context, handle, is_borrowed=True)

    def _about(self, function: str, stream: int) -> Any:
        return (self.context.ask if stream > LAST_DEFAULT_STREAM else self._call)(function, stream)

    def timer(self, graph: GpuGraph) -> GpuTimer:
        return GpuTimer(self.context, graph, event_overhead(self, self.context))

    def relaxed(self) -> AbstractContextManager[object]:
        return contexts.Relaxed()

    def allocate(self, nbytes: int) -> int:
        with self.relaxed():
            return int(self._call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        with self.relaxed():
            self._call("cuMemFree", address)

    def used_memory(self) -> int:
        free, total = self._call("cuMemGetInfo")
        return int(total - free)

    def is_half_full(self) -> bool:
        free, total = self._call("cuMemGetInfo")
        return bool(2 * free < total)

    def allocation_at(self, address: int) -> Extent | None:
        try:
            start, size = self._call("cuMemGetAddressRange", address)
        except DriverError:
            return None
        return Extent(int(start), int(start) + size)

    def allocation_id(self, address: int) -> int | None:
        """A number that no other allocation ever has; None if the address is not allocated."""
        try:
            return int(self.context.ask("cuPointerGetAttribute", _buffer_id(), address))
        except DriverError:
            return None

    def copy(self, destination: Layout, source: Layout, stream: int) -> None:
        nbytes = source.nbytes
        if not nbytes:
            return
        if source.is_dense and source.steps_like(destination):
            self._call("cuMemcpyAsync", destination.address, source.address, nbytes, stream)
        else:
            self.launch(*strided_copy(destination, source), stream)

    def zero(self, extent: Extent, stream: int) -> None:
        if extent.stop > extent.start:
            self._call("cuMemsetD8Async", extent.start, 0, extent.stop - extent.start, stream)

    def upload(self, address: int, source: np.ndarray[Any, Any], stream: int) -> None:
        if source.nbytes:
            with self.relaxed():
                self._call("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)
                self.synchronize(stream)  # a pinned source is read later, not at the call

    def download(self, extent: Extent, stream: int) -> np.ndarray[Any, Any]:
        host = np.empty(extent.stop - extent.start, np.uint8)
        if host.size:
            with self.relaxed():
                self._call("cuMemcpyDtoHAsync", host.ctypes.data, extent.start, host.size, stream)
                self.synchronize(stream)
        return host

    def launch(self, kernel: KernelSource, launch: Launch, stream: int) -> None:
        self.load(kernel).launch(launch, stream)

    def load(self, kernel: KernelSource) -> Function:
        key = (kernel.source, kernel.name, kernel.options)
        function = self._functions.get(key)
        if function is None:
            with self.relaxed():
                function = Function(self.context, self.compute_capability, kernel)
            self._functions[key] = function
            self.own_kernels.add(function.symbol)
        return function


@functools.cache
def _buffer_id() -> Any:
    return bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID


def require_gpu() -> None:
    """Raise `BackendUnavailableError`, with the reason, unless a GPU is usable."""
    driver_info()


def device_name(index: int) -> str:
    return str(call("cuDeviceGetName", 256, index).partition(b"\0")[0].decode())


def total_memory(index: int) -> int:
    return int(call("cuDeviceTotalMem", index))


def compute_capability(index: int) -> tuple[int, int]:
    attribute = bindings().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", part, index)
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return major, minor


_devices: dict[Context, GpuDevice] = {}


def _device_in(context: Context) -> GpuDevice:
    return _devices.get(context) or _devices.setdefault(context, GpuDevice(context))


@functools.cache
def primary_gpu(index: int) -> GpuDevice:
    """The device as the CUDA runtime, and so every framework, sees it."""
    return _device_in(contexts.primary_context(index))


def callers_gpu(index: int) -> GpuDevice:
    """The device in this thread's own context, where the thread has one on it."""
    return _device_in(contexts.callers_context(index))
