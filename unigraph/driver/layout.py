"""Where an array's elements lie in memory, whichever framework owns it."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

ITEM_SIZES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
NOT_IN_NUMPY = frozenset(("bfloat16", "float8_e4m3fn", "float8_e5m2"))


@functools.cache  # printing a dtype is slow
def dtype_name(dtype: Any) -> str:
    """The portable name of a NumPy, PyTorch or Paddle dtype, or of a string."""
    name = str(dtype).rpartition(".")[2]
    if name not in ITEM_SIZES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = ""
    if name not in ITEM_SIZES:
        raise TypeError(f"Unsupported dtype {dtype!r}. Use one of: {', '.join(ITEM_SIZES)}.")
    return name


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype, or unsigned integers of the same size where NumPy has none."""
    return np.dtype(f"u{ITEM_SIZES[name]}" if name in NOT_IN_NUMPY else name)


def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


class Extent(NamedTuple):
    """The addresses from `start` up to, and not including, `stop`."""

    start: int
    stop: int

    def overlaps(self, other: Extent) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


class Layout(NamedTuple):
    """An array without its owner. `strides` are in bytes; `device` is an index."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int

    @classmethod
    def row_major(cls, address: int, shape: tuple[int, ...], dtype: str, device: int) -> Layout:
        return cls(address, shape, row_major_strides(shape, ITEM_SIZES[dtype]), dtype, device)

    @classmethod
    def of_bytes(cls, extent: Extent, device: int) -> Layout:
        return cls(extent.start, (extent.stop - extent.start,), (1,), "uint8", device)

    @classmethod
    def of_numpy(cls, array: np.ndarray[Any, Any]) -> Layout:
        return cls(array.ctypes.data, array.shape, array.strides, dtype_name(array.dtype), 0)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def extent(self) -> Extent:
        if 0 in self.shape:
            return Extent(self.address, self.address)
        start, stop = self.address, self.address + self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                stop += (size - 1) * stride
        return Extent(start, stop)

    @property
    def is_row_major(self) -> bool:
        return 0 in self.shape or self._is_packed(self._axes()[::-1])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their extent exactly, in any order of the axes."""
        return _is_dense(self.shape, self.strides, self.dtype)

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may share an address, as in a broadcast or a sliding window."""
        reach = self.itemsize
        for stride, size in sorted((abs(stride), size) for stride, size in self._axes()):
            if stride < reach:
                return 0 not in self.shape
            reach += (size - 1) * stride
        return False

    def steps_like(self, other: Layout) -> bool:
        return self[1:3] == other[1:3] or self._axes() == other._axes()

    def host_view(self, owner: object = None) -> np.ndarray[Any, Any]:
        """A NumPy view of the addresses, which only host memory may be read through."""
        return np.asarray(_Interface(self, owner))

    def _axes(self) -> list[tuple[int, int]]:
        return [axis for axis in zip(self.strides, self.shape, strict=True) if axis[1] != 1]

    def _is_packed(self, innermost_first: list[tuple[int, int]]) -> bool:
        expected = self.itemsize
        for stride, size in innermost_first:
            if stride != expected:
                return False
            expected *= size
        return True


_NOWHERE = ctypes.c_longdouble()  # NumPy takes a null address to mean "look for a buffer"


@functools.lru_cache(maxsize=1024)  # each copy asks
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> bool:
    layout = Layout(0, shape, strides, dtype, 0)
    return 0 in shape or layout._is_packed(sorted(layout._axes()))


class _Interface:
    def __init__(self, layout: Layout, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (layout.address or ctypes.addressof(_NOWHERE), False),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": numpy_dtype(layout.dtype).str,
        }
