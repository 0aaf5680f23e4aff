"""What an operator computes for each element of its result. Backends translate into this."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from unigraph.driver.layout import Extent, Layout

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
    interpolates: bool = False
    """Whether two means merge by a step from one towards the other, and not as a weighted sum."""
    dtype: str = "Moments"


@dataclass(frozen=True, slots=True)
class OneOf:
    """Formulas of which a build of the framework follows one. A proof finds out which.

    They all read the same arrays.
    """

    formulas: tuple[Expression, ...]

    @property
    def dtype(self) -> str:
        return self.formulas[0].dtype


Expression = Read | Scalar | Apply | Select | RowSum | RowMoments | OneOf
Reference = Callable[[Layout, Sequence[Layout]], None]
"""Runs the operator itself, given the memory of its result and of each of its arrays."""


class Library(NamedTuple):
    """A build of a framework. The `files` that hold its kernels tell two of one version apart."""

    name: str
    version: str
    files: tuple[str, ...]


class Claim(NamedTuple):
    """Says that a formula follows a framework's kernel, which has to be proven on each build."""

    library: Callable[[], Library]
    at_any_size: Reference | None
    """Runs the operator on arrays of any one size, if each element is computed on its own."""


class Formula(NamedTuple):
    expression: Expression
    reference: Reference
    claim: Claim | None = None
    """None if the operator only moves bytes, as the driver's copies do."""
    numbers: tuple[tuple[float, float], ...] = ()
    """Each sentinel that it was given, and the largest finite size at which it cannot raise.

    For the expression and the reference, these are further arrays: one int64 or float64 each.
    """
    side_results: int = 0
    """How many more results follow the first. It is fused only if nothing needs those."""


Target = Callable[[Sequence[tuple[Extent, Layout]]], Sequence[Any]]
"""Runs an operator again on other memory, and returns its results on the device.

It is given the block and the layout of each array that it reads, and then of each that it writes.
"""


class Fusion(Protocol):
    """The core's side. Use it inside `Observer.operator`."""

    @property
    def wants_targets(self) -> bool:
        """Whether the trace may yet be closed. If not, `note_target` is of no use."""

    def deferred_results(self) -> Sequence[Layout]:
        """If a fused kernel is to do the operator's work: the layouts of results to allocate."""

    def sentinels(self) -> Collection[float]:
        """An argument that equals one of these stands for a number that changes at each call."""

    def note_formula(self, formula: Formula) -> None:
        """For an operator that has no effect but its results."""

    def note_target(self, target: Target) -> None:
        """For an operator that can be run again without the code that called it."""


def _leaves_of(expression: Expression) -> Iterator[Expression]:
    """Yield what a formula is computed from. Of several formulas, the first stands for all."""
    match expression:
        case Apply(operands=operands):
            for each in operands:
                yield from _leaves_of(each)
        case Select(inside=inside, outside=outside):
            yield from _leaves_of(inside)
            yield from _leaves_of(outside)
        case OneOf(formulas):
            yield from _leaves_of(formulas[0])
        case _:
            yield expression


def reads_in(expression: Expression) -> Iterator[Read | RowSum | RowMoments]:
    return (each for each in _leaves_of(expression) if isinstance(each, Read | RowSum | RowMoments))


def scalars_in(expression: Expression) -> Iterator[Scalar]:
    return (each for each in _leaves_of(expression) if isinstance(each, Scalar))


def formulas_in(expression: Expression) -> list[Expression]:
    """Returns each formula that the expression may stand for, with no `OneOf` left in it."""
    match expression:
        case OneOf(formulas):
            return [each for formula in formulas for each in formulas_in(formula)]
        case Apply(code, dtype, operands):
            choices = itertools.product(*map(formulas_in, operands))
            return [Apply(code, dtype, each) for each in choices]
        case Select(inside=inside, outside=outside):
            pairs = itertools.product(formulas_in(inside), formulas_in(outside))
            return [replace(expression, inside=one, outside=other) for one, other in pairs]
    return [expression]
