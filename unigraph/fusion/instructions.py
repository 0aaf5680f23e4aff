"""What a thread of a fused kernel does. An operand is the position of an earlier instruction."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from unigraph.fusion.dataflow import View
from unigraph.fusion.expression import Scalar, SumOrder
from unigraph.fusion.indices import Index, Variable, index_of, weighted_sum

THREAD, LANE, ROW, ELEMENT = "thread", "lane", "row", "element"


class Pointer(NamedTuple):
    buffer: int
    dtype: str


@dataclass(frozen=True, slots=True)
class Load:
    pointer: Pointer
    offset: Index
    dtype: str


@dataclass(frozen=True, slots=True)
class Compute:
    code: str
    operands: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class InRange:
    index: Index
    range: range
    dtype: str = "bool"


@dataclass(frozen=True, slots=True)
class Sum:
    """Over all the threads of a row."""

    operand: int
    order: SumOrder
    dtype: str = "float32"


@dataclass(frozen=True, slots=True)
class Moments:
    """Likewise."""

    operand: int
    interpolates: bool
    dtype: str = "Moments"


Instruction = Load | Scalar | Compute | InRange | Sum | Moments


class Store(NamedTuple):
    pointer: Pointer
    offset: Index
    operand: int
    is_per_row: bool


class Space(NamedTuple):
    """The elements that some of a kernel's blocks work on. With `columns`, each has one row."""

    size: int
    columns: int = 0


@dataclass
class Section:
    """Each thread takes `lanes` elements: neighbours, or ones that lie a block apart."""

    space: Space
    lanes: int
    are_neighbours: bool
    instructions: list[Instruction] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    loaded: set[tuple[View, Index]] = field(default_factory=set)

    @property
    def threads(self) -> int:
        """In all, or for each row."""
        return -(-(self.space.columns or self.space.size) // self.lanes)

    @property
    def row(self) -> Index:
        return index_of(Variable(ROW, self.space.size // (self.space.columns or self.space.size)))

    @property
    def element(self) -> Index:
        if not self.are_neighbours:
            return index_of(Variable(ELEMENT, self.space.size))
        thread, lane = Variable(THREAD, self.threads), Variable(LANE, self.lanes)
        parts = (self.row, self.space.columns), (index_of(thread), self.lanes), (index_of(lane), 1)
        return weighted_sum(parts)

    def vector_start(self, offset: Index) -> Index | None:
        """If the lanes' elements are adjacent and aligned: the first one's offset."""
        lane = (Variable(LANE, self.lanes), 1)
        start = Index(offset.terms - {lane}, offset.constant)
        parts = (start.constant, *(factor for _, factor in start.terms))
        is_aligned = not any(each % self.lanes for each in parts)
        return start if lane in offset.terms and is_aligned and not start.uses(LANE) else None
