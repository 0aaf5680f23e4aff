"""A CUDA C kernel that any backend can launch and capture."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unigraph.backend import KernelSource, Launch
from unigraph.backend.operand import Operand
from unigraph.capture.session import current_capture
from unigraph.driver.api import is_device_pointer
from unigraph.driver.layout import ITEM_SIZES, NOT_IN_NUMPY
from unigraph.driver.protocol import Dim3, KernelArgument
from unigraph.portable.signature import UNKNOWN, Parameter, read_signature
from unigraph.portable.work import submit
from unigraph.values import Traced

# CUDA's limits, checked here so that a rehearsal refuses what a GPU would.
_LARGEST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}
_MOST_THREADS = 1024
_INTEGERS: Any = (int, np.bool_, numbers.Integral)
_REALS: Any = (float, *_INTEGERS, numbers.Real)
_PARTS = {"complex64": "float32", "complex128": "float64"}


class Kernel:
    """The `__global__` function `name` in `source`, compiled at its first launch.

    The cpu backend calls `reference` in its place, with arrays as writable NumPy views.
    """

    __slots__ = ("_kernel", "_parameters")

    def __init__(
        self, source: str, name: str, *, reference: Callable[..., object] | None = None
    ) -> None:
        if not (isinstance(source, str) and isinstance(name, str)):
            raise TypeError("A Kernel takes CUDA C source and a function's name, both as str.")
        if reference is not None and not callable(reference):
            raise TypeError(f"reference is {reference!r}. Give a function of the same arguments.")
        self._kernel = KernelSource(source, name, reference)
        self._parameters = read_signature(source, name)

    def __repr__(self) -> str:
        return f"<Kernel {self._kernel.name!r}>"

    def __call__(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        shared_bytes: int = 0,
        stream: Any = None,
    ) -> None:
        """Launch on the arrays' current stream, or on `stream`. An empty grid launches nothing."""
        name = self._kernel.name
        parameters = (UNKNOWN,) * len(args) if self._parameters is None else self._parameters
        if len(parameters) != len(args):
            raise TypeError(
                f"{name}({', '.join(each.text for each in parameters)}) takes {len(parameters)} "
                f"arguments after the grid and the block, and was given {len(args)}."
            )
        if operator.index(shared_bytes) < 0:
            raise ValueError(f"shared_bytes is {shared_bytes}. Give 0 or more.")
        traced = [each for each in args if issubclass(type(each), Traced)]
        if traced and stream is None:
            sizes = _sizes("grid", grid), _sizes("block", block)
            launcher = functools.partial(self, *sizes, shared_bytes=int(shared_bytes))
            traced[0].feed(name, launcher, args)
            return
        values: list[KernelArgument] = []
        reads: list[Operand] = []
        writes: list[Operand] = []
        for number, (parameter, argument) in enumerate(zip(parameters, args, strict=True), 1):
            try:
                value = _convert(parameter, argument)
            except (TypeError, ValueError) as error:
                where = f"Argument {number} of {name} ({parameter.text})"
                raise type(error)(f"{where}: {error}") from None
            if isinstance(value, Operand):
                (reads if parameter.is_read_only else writes).append(value)
            elif _is_raw_pointer(parameter, value) and (capture := current_capture()):
                capture.uses_raw_pointers = True
            values.append(value.layout if isinstance(value, Operand) else value)
        launch = Launch(_sizes("grid", grid), _sizes("block", block), int(shared_bytes), values)
        if 0 not in launch.grid:
            with submit(name, reads, writes, stream) as (device, handle):
                device.launch(self._kernel, launch, handle)


def _sizes(what: str, given: Any) -> Dim3:
    try:
        sizes = [
            operator.index(size) for size in (given if hasattr(given, "__len__") else (given,))
        ]
    except TypeError:
        raise TypeError(f"The {what} is {given!r}. Give one to three integers.") from None
    x, y, z, *_ = (*sizes, 1, 1, 1)
    fits = all(0 <= size <= most for size, most in zip((x, y, z), _LARGEST[what], strict=True))
    if what == "block":
        fits = fits and 0 < x * y * z <= _MOST_THREADS
    if not (fits and 1 <= len(sizes) <= 3):
        raise ValueError(
            f"The {what} is {given!r}. Give one to three sizes within {_LARGEST[what]}"
            + (f", for 1 to {_MOST_THREADS} threads in all." if what == "block" else ".")
        )
    return x, y, z


def _convert(parameter: Parameter, value: Any) -> Operand | np.generic:
    if isinstance(value, int | float | np.generic | numbers.Number):
        scalar: np.generic = _scalar(parameter, value)
        return scalar
    if parameter.is_pointer is False:
        raise TypeError(f"Got a {type(value).__name__}. Give a number.")
    if value is None or is_device_pointer(value):
        return np.uint64(0 if value is None else int(value))
    operand = Operand.of(value)
    dtype = operand.layout.dtype
    if not operand.layout.is_row_major:
        raise ValueError(
            "The array is not contiguous, and a pointer has no strides. Copy it first."
        )
    if not _may_point_to(parameter.dtype, dtype):
        raise TypeError(f"Got a {dtype} array. Convert it, or declare the pointer void*.")
    return operand


def _is_raw_pointer(parameter: Parameter, value: np.generic) -> bool:
    if isinstance(value, np.void):  # a structure may hold one
        return True
    return parameter.is_pointer is not False and isinstance(value, np.uint64) and bool(value)


def _may_point_to(declared: str | None, actual: str) -> bool:
    if declared in (None, "int8", "uint8", actual, _PARTS.get(actual)):
        return True
    assert declared
    return "int" in declared and "int" in actual and ITEM_SIZES[declared] == ITEM_SIZES[actual]


def _scalar(parameter: Parameter, value: Any) -> Any:
    dtype = parameter.dtype
    if parameter.is_pointer:
        if isinstance(value, np.uint64):
            return value
        raise TypeError(f"Got the number {value!r}. Give an array, a CUdeviceptr or None.")
    if dtype is None or dtype in NOT_IN_NUMPY:
        if isinstance(value, np.generic):
            return value
        raise TypeError(
            "Its type cannot be read from the source. Give a NumPy scalar of that "
            f"type, such as np.float32({value!r})."
        )
    kind, low, high = _scalar_type(dtype)
    if not isinstance(value, _INTEGERS if high else _REALS):
        raise TypeError(f"Got {value!r}, which {dtype} cannot hold. Convert it first.")
    if high and not low <= int(value) <= high:
        raise ValueError(f"Got {value}. Give a number from {low} to {high}, or widen the type.")
    return kind(value)


@functools.cache
def _scalar_type(dtype: str) -> tuple[type[Any], int, int]:
    """The NumPy type, and its range unless it is a float."""
    if "int" in dtype:
        return np.dtype(dtype).type, np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.dtype(dtype).type, 0, int(dtype == "bool")
