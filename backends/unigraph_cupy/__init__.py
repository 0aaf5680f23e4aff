"""unigraph on CuPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from unigraph.backend import (
    Array,
    Device,
    Extent,
    GpuBackend,
    Layout,
    Storage,
    Stream,
    dtype_name,
    require_gpu,
)
from unigraph.errors import BackendUnavailableError
from unigraph_cupy import pressure, private
from unigraph_cupy.pool import CupyPool, pointer_to
from unigraph_cupy.semantics import CupySemantics

__all__ = ["CupyBackend"]

_HEADROOM = 2  # the free memory that a capture should find, as a multiple of the cache
_SMALL_CACHE = 64 << 20  # bytes, too few to be worth asking the driver how many are free


class CupyBackend(GpuBackend):
    name = "cupy"

    def __init__(self) -> None:
        if cupy.cuda.runtime.is_hip:
            raise BackendUnavailableError("This CuPy is built for ROCm", "Install a CUDA build")
        require_gpu()
        cupy.cuda.runtime.getDevice()  # fails if CuPy's runtime is too new for the driver
        self.semantics = CupySemantics(self)

    def current_device(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def current_stream(self, device: int) -> Stream:
        stream = cupy.cuda.get_current_stream(device)
        return Stream(stream.ptr, stream, lasting=stream.ptr == 0 or _is_cupys_own(stream))

    def stream_handle(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr  # type: ignore[no-any-return]

    @contextmanager
    def use_stream(self, stream: Stream, device: int) -> Iterator[None]:
        with cupy.cuda.Device(device), _native(stream):
            yield

    def create_pool(self, device: Device) -> CupyPool:
        pressure.observe_allocator()
        return CupyPool(device)

    def release_cache(self, device: int, only_if_short: bool) -> None:
        with cupy.cuda.Device(device) as current:
            pool = cupy.get_default_memory_pool()
            cached = pool.free_bytes()
            if only_if_short and (
                cached < _SMALL_CACHE or current.mem_info[0] > _HEADROOM * cached
            ):
                return
            pool.free_all_blocks()

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), cupy.ndarray)

    def layout(self, array: Any) -> Layout:
        data = array.data
        return Layout(data.ptr, array.shape, array.strides, dtype_name(array.dtype), data.device_id)

    def storage(self, array: Any) -> Storage:
        memory = array.data.mem
        # CuPy rounds a block up, so the array that it was made for gives the true size.
        stop = self._stop_of(array)
        if array.base is not None:
            stop = max(stop, self._stop_of(array.base))
        return Storage(Extent(memory.ptr, stop), memory)

    def _stop_of(self, array: Any) -> int:
        """Return the address at which an array's elements end."""
        if array.flags.c_contiguous:
            return int(array.data.ptr + array.nbytes)
        return self.layout(array).extent.stop

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        with cupy.cuda.Device(device):
            return cupy.empty(shape, dtype)

    def adopt(self, view: Array) -> Any:
        start, stop = view.layout.extent
        pointer = pointer_to(start, stop - start, view, view.device) + (view.ptr - start)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)


def _is_cupys_own(stream: Any) -> bool:
    return (
        type(stream) is cupy.cuda.Stream
        and stream.ptr != cupy.cuda.Stream.ptds.ptr
        and not private.is_borrowed(stream)
    )


def _native(stream: Stream) -> Any:
    if isinstance(stream.owner, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return stream.owner
    if not stream.handle:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.handle)
