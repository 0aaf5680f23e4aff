"""What an operator computes for each element of its result. Backends translate into this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from unigraph.driver.layout import Layout

FLOATS = frozenset(("float16", "bfloat16", "float32", "float64"))
DTYPES = FLOATS | {"bool", "uint8", "int8", "int16", "int32", "int64"}
LONGEST_ROW = 8192


@dataclass(frozen=True, slots=True)
class Read:
    """An element of one of the operator's arrays, which is broadcast unless `axes` are given."""

    slot: int
    dtype: str
    axes: tuple[int, ...] = ()
    """For each of its axes, the result's axis that indexes it."""
    shifts: tuple[int, ...] = ()
    """Where each of its axes starts on that one. The index wraps around."""


@dataclass(frozen=True, slots=True)
class Scalar:
    data: bytes
    dtype: str


@dataclass(frozen=True, slots=True)
class Apply:
    """CUDA C with `{0}` for its first operand. It is never contracted, so spell out each `fma`."""

    code: str
    dtype: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Select:
    """`inside` where the result's index on an axis is in the range."""

    axis: int
    range: range
    inside: Expression
    outside: Expression
    dtype: str


class SumOrder(NamedTuple):
    """`width * height` threads take turns at a row, `vector` elements at a time.

    Each fills four partial sums in turn, and adds those from the first to the last. The threads'
    sums are then folded in half until one is left: first along the width, then along the height.
    """

    width: int
    height: int
    vector: int


@dataclass(frozen=True, slots=True)
class RowSum:
    """Over the last axis of a row-major array of float32."""

    slot: int
    order: SumOrder
    dtype: str = "float32"


@dataclass(frozen=True, slots=True)
class RowMoments:
    """The `.mean` and `.variance` of the element's row, in an array of the result's shape.

    They are computed in float32, as `row_moments` in rows.cuh says.
    """

    slot: int
    dtype: str = "Moments"


Expression = Read | Scalar | Apply | Select | RowSum | RowMoments
Reference = Callable[[Layout, Sequence[Layout]], None]
"""Runs the operator itself, given the memory of its result and of each of its arrays."""


class Formula(NamedTuple):
    expression: Expression
    reference: Reference
    numbers: tuple[tuple[float, float], ...] = ()
    """Each marker that it was given, and the largest finite size at which it is sure not to raise.

    For the expression and the reference, these are further arrays: one int64 or float64 each.
    """
    side_results: int = 0
    """How many more results follow the first. It is fused only if nothing needs those."""


class Fusion(Protocol):
    """The core's side. Use it inside `Observer.operator`."""

    def deferred_results(self) -> Sequence[Layout]:
        """If a fused kernel is to do the operator's work: the layouts of results to allocate."""

    def markers(self) -> Collection[float]:
        """An argument that equals one of these stands for a number that changes at each call."""

    def note_formula(self, formula: Formula) -> None:
        """For an operator that has no effect but its results."""


def reads_in(expression: Expression) -> Iterator[Read | RowSum | RowMoments]:
    match expression:
        case Read() | RowSum() | RowMoments():
            yield expression
        case Apply(operands=operands):
            for each in operands:
                yield from reads_in(each)
        case Select(inside=inside, outside=outside):
            yield from reads_in(inside)
            yield from reads_in(outside)
