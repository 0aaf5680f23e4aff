"""The array of backends that have no framework."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unigraph.backend import dlpack
from unigraph.backend.contract import Backend, Storage
from unigraph.driver.layout import NOT_IN_NUMPY, Layout, numpy_dtype
from unigraph.driver.protocol import Device

_NO_ORDERING = -1


def read_back(device: Device, layout: Layout, stream: int) -> np.ndarray[Any, Any]:
    """A row-major host copy of an array, after the stream's work."""
    if layout.dtype in NOT_IN_NUMPY:
        raise TypeError(f"NumPy has no {layout.dtype}. Convert the array to float32 first.")
    extent = layout.extent
    data = device.download(extent, stream)
    dtype = numpy_dtype(layout.dtype)
    if not data.size:
        return np.empty(layout.shape, dtype)
    view = np.ndarray(layout.shape, dtype, data, layout.address - extent.start, layout.strides)
    return view if layout.is_row_major else view.copy()


class Array:
    """Device memory with a shape and a dtype. It has views, and no arithmetic."""

    __slots__ = ("__weakref__", "backend", "layout", "storage")

    def __init__(self, backend: Backend, layout: Layout, storage: Storage) -> None:
        self.backend = backend
        self.layout = layout
        self.storage = storage

    @property
    def ptr(self) -> int:
        return self.layout.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def dtype(self) -> np.dtype[Any] | str:
        name = self.layout.dtype
        return name if name in NOT_IN_NUMPY else np.dtype(name)

    @property
    def device(self) -> int:
        return self.layout.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def T(self) -> Array:
        return self._view(self.layout.host_view().T)

    def __getitem__(self, key: Any) -> Array:
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
            if not basic or isinstance(part, bool):
                raise TypeError(f"Cannot index by {part!r}. Use integers and slices.")
        # NumPy works out the view. The ellipsis keeps it from reading a single element.
        return self._view(self.layout.host_view()[parts if ... in parts else (*parts, ...)])

    def _view(self, view: np.ndarray[Any, Any]) -> Array:
        address = view.ctypes.data if self.ptr else 0
        layout = self.layout._replace(address=address, shape=view.shape, strides=view.strides)
        return Array(self.backend, layout, self.storage)

    def __len__(self) -> int:
        return len(self.layout.host_view())

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __repr__(self) -> str:
        where = f"{self.backend.name}:{self.device}"
        return f"Array(shape={self.shape}, dtype={self.layout.dtype}, at={where} {self.ptr:#x})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("Reading a device array makes a copy. Leave out copy=False.")
        stream = self.backend.stream_handle(self.device)
        return np.asarray(read_back(self.backend.device(self.device), self.layout, stream), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST if self.backend.device(self.device).is_host else dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        place = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != place):
            raise BufferError("The array is exported only in place. Use ug.copy or ug.to_numpy.")
        if place[0] == dlpack.CUDA and stream != _NO_ORDERING:
            consumer = 0 if stream in (None, 1) else stream
            self.backend.device(self.device).order(
                self.backend.stream_handle(self.device), consumer or 0
            )
        return dlpack.export(self.layout, self, place[0], max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.backend.device(self.device).is_host or self.layout.dtype in NOT_IN_NUMPY:
            raise AttributeError("__cuda_array_interface__ cannot describe this array. Use DLPack.")
        return {
            "version": 3,
            "data": (self.ptr if self.size else 0, False),
            "shape": self.shape,
            "strides": None if self.layout.is_row_major else self.strides,
            "typestr": numpy_dtype(self.layout.dtype).str,
            "stream": self.backend.stream_handle(self.device) or 1,
        }
