"""Gives calls whose meaning is known, on which the core tests how `launches` reads this CuPy."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import cupy

from unigraph.backend import Backend
from unigraph.fusion.expression import Expression, Read, Scalar
from unigraph.fusion.operation import Operation
from unigraph.fusion.reading import Example
from unigraph_cupy.ufuncs import Loop, expression_of


@contextmanager
def examples(backend: Backend, device: int) -> Iterator[tuple[int, list[Example]]]:
    """Covers offsets, strides, broadcasting, a scalar, a loop that `dtype=` chose, and a fill."""

    def meaning(
        name: str, loop: str, operands: list[Expression], *arrays: cupy.ndarray
    ) -> Operation:
        *given, target = map(backend.layout, arrays)
        expression = expression_of(name, Loop((loop, loop), loop), operands, "float32")
        assert expression
        return Operation(name, expression, target, tuple(given))

    with cupy.cuda.Device(device):
        memory = cupy.empty((12, 13), "float32")
        strided, out, row, other = memory[1:4, 1:10:2], memory[4:7, :5], memory[8], memory[9]
        repeated = cupy.broadcast_to(row[:5], out.shape)
        first, second = Read(0, "float32"), Read(1, "float32")
        half = Scalar(struct.pack("d", 0.5), "float64")
        filled = backend.layout(row)._replace(dtype="int32")
        known = [
            Example(
                partial(cupy.subtract, strided, row[:5], out),
                meaning("subtract", "float32", [first, second], strided, repeated, out),
            ),
            Example(
                partial(cupy.multiply, 0.5, row, other, dtype="float64"),
                meaning("multiply", "float64", [half, first], row, other),
            ),
            Example(
                partial(row.fill, 1.5),
                Operation("fill", Scalar(struct.pack("f", 1.5), "int32"), filled, ()),
            ),
        ]
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr, known
