"""Reads a ufunc's call back from its kernel's launch, since CuPy has no hook for operators.

All of this is CuPy's own affair, so `self_test` and the proofs of rules check it on each build:

- A kernel is named after its ufunc and the dtypes of its parameters, without a scalar's width.
- An array is passed as its address, size, shape and strides, after broadcasting. A scalar is
  passed in the loop's dtype. The index space comes last: size, shape, and room for an index.
- The name does not tell the loop, which `dtype=` can change. The ufunc's memo of kernels does.
- Every kernel is compiled to flush denormals.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from unigraph.backend import KernelCall, Layout
from unigraph.fusion.expression import Claim, Expression, Library, Read, Scalar
from unigraph.fusion.operation import Operation
from unigraph_cupy import private
from unigraph_cupy.pool import pointer_to
from unigraph_cupy.ufuncs import DTYPES, RULES, Loop, expression_of

COMPILER_OPTIONS = ("--ftz=true",)
_WORD = 8
_ANY_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class _Unexpected(Exception):
    pass


def library() -> Library:
    compiled = sorted(Path(cupy.__file__).parent.glob("*/*.so"))
    return Library("cupy", cupy.__version__, (cupy.__file__, *map(str, compiled)))


def read_kernel(kernel: KernelCall, device: int) -> Operation | None:
    try:
        return (_fill if kernel.name == "cupy_fill" else _ufunc_call)(kernel, device)
    except _Unexpected:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unexpected


def _ufunc_call(kernel: KernelCall, device: int) -> Operation | None:
    prefixed, _, types = kernel.name.partition("__")
    name, words = prefixed.removeprefix("cupy_"), types.split("_")
    if name not in RULES or not (loop := _loop_of(name, kernel.function)):
        return None
    _require(len(kernel.arguments) - 1 == len(words) == len(loop.inputs) + 1)
    *inputs, output, indexer = kernel.arguments
    shape = _index_space(indexer)
    operands: list[Expression] = []
    given: list[Layout] = []
    for data, word, dtype in zip(inputs, words, loop.inputs, strict=False):
        if len(data) > _WORD:
            operands.append(Read(len(given), word))
            given.append(_array(data, word, shape, device))
        else:
            _require(dtype in DTYPES and word == dtype.rstrip("0123456789"))
            _require(len(data) == Layout(0, (), (), dtype, device).itemsize)
            operands.append(Scalar(data, dtype))
    target = _array(output, words[-1], shape, device)
    _require(not target.repeats_elements)
    expression = expression_of(name, loop, operands, target.dtype)
    moved = partial(_moved, kernel.arguments)
    claim = Claim(library, partial(_call_again, name, loop, operands))
    return Operation(name, expression, target, tuple(given), moved, claim) if expression else None


def _call_again(
    name: str, loop: Loop, operands: Sequence[Expression], target: Layout, given: Sequence[Layout]
) -> None:
    """Calls the ufunc on arrays of any size. Operands of the loop's own types choose that loop."""

    def array(layout: Layout) -> Any:
        pointer = pointer_to(layout.address, layout.nbytes, None, layout.device)
        return cupy.ndarray(layout.shape, layout.dtype, pointer)

    def converted(operand: Expression, dtype: str) -> Any:
        if isinstance(operand, Scalar):
            return np.frombuffer(operand.data, dtype)[0]
        assert isinstance(operand, Read)
        return array(given[operand.slot]).astype(dtype, copy=False)

    with cupy.cuda.Device(target.device):
        private.ufunc(name)(*map(converted, operands, loop.inputs), array(target), casting="unsafe")


def _fill(kernel: KernelCall, device: int) -> Operation:
    """It is no ufunc, and its name has no dtype."""
    _require(len(kernel.arguments) == 3 and len(kernel.arguments[0]) in _ANY_OF_SIZE)
    value, output, indexer = kernel.arguments
    dtype = _ANY_OF_SIZE[len(value)]
    target = _array(output, dtype, _index_space(indexer), device)
    _require(not target.repeats_elements)
    moved = partial(_moved, kernel.arguments)
    return Operation("fill", Scalar(value, dtype), target, (), moved, is_typed=False)


def _loop_of(name: str, function: int) -> Loop | None:
    """None for a kernel that only has the ufunc's name."""
    dtypes = private.loop_dtypes(private.ufunc(name), function)
    return Loop(dtypes[:-1], dtypes[-1]) if dtypes else None


def _words(data: bytes) -> tuple[int, ...]:
    _require(data and not len(data) % _WORD)
    return struct.unpack(f"{len(data) // _WORD}q", data)


def _index_space(data: bytes) -> tuple[int, ...]:
    size, *rest = _words(data)
    shape = tuple(rest[: len(rest) // 2])
    _require(not len(rest) % 2 and size == math.prod(shape) and min(shape, default=1) > 0)
    return shape


def _array(data: bytes, dtype: str, shape: tuple[int, ...], device: int) -> Layout:
    """Without its axes of one element, whose strides mean nothing."""
    words, rank = _words(data), len(shape)
    _require(dtype in DTYPES and len(words) == 2 + 2 * rank)
    _require(words[0] > 0 and words[1 : 2 + rank] == (math.prod(shape), *shape))
    strides = tuple(step for size, step in zip(shape, words[2 + rank :], strict=True) if size > 1)
    layout = Layout(words[0], tuple(size for size in shape if size > 1), strides, dtype, device)
    _require(all(each >= 0 and not each % layout.itemsize for each in (words[0], *strides)))
    return layout


def _moved(arguments: Sequence[bytes], target: Layout, given: Sequence[Layout]) -> list[bytes]:
    addresses = (struct.pack("q", each.address) for each in (*given, target))
    *values, indexer = arguments
    return [*(next(addresses) + e[_WORD:] if len(e) > _WORD else e for e in values), indexer]
