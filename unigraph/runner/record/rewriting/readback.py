"""Makes a dataflow of the operators that were read back from a chain's nodes, a step for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unigraph.backend.memory import Index, Ranges
from unigraph.driver.layout import ITEM_SIZES, Extent, Layout, row_major_strides
from unigraph.errors import UnsupportedError
from unigraph.fusion.dataflow import Dataflow, Step, View, origin_of
from unigraph.fusion.expression import Formula, Read, Reference, Scalar
from unigraph.fusion.operation import Operation
from unigraph.location import Location


@dataclass
class Life:
    """A block that the capture allocated. Its times are counts of nodes."""

    extent: Extent
    birth: int
    where: Location | None = None
    death: int | None = None

    def includes(self, node: int) -> bool:
        return self.birth <= node and (self.death is None or node < self.death)


class Readback(NamedTuple):
    flow: Dataflow
    extents: list[Extent]
    """By buffer: first the capture's blocks, then the other memory, in order of use."""

    def origin(self, buffer: int) -> int:
        return origin_of(self.extents[buffer].start)


Known = tuple[Operation, Reference]


def read_back(nodes: Sequence[Known | None], lives: Sequence[Life]) -> Readback:
    """A node that is not known may read and write all that lives, so a barrier follows it."""
    buffers = _Buffers(nodes, lives)
    views = [
        [buffers.view(each, at) for each in (node[0].target, *node[0].given)] if node else []
        for at, node in enumerate(nodes)
    ]
    dtypes = {
        view.buffer: view.layout.dtype
        for node, own in zip(nodes, views, strict=True)
        if node and node[0].is_typed
        for view in own
    }
    steps: list[Step] = []
    for at, (node, own) in enumerate(zip(nodes, views, strict=True)):
        follows_barrier = bool(steps) and not steps[-1].formula
        step = Step("", (), (), follows_barrier)
        if node:
            (operation, reference), (target, *given) = node, own
            is_new = target.buffer < len(lives) and lives[target.buffer].birth == at
            where = lives[target.buffer].where if is_new else None
            formula = Formula(operation.expression, reference, operation.claim)
            known = Step(operation.name, tuple(given), (target,), follows_barrier, formula, where)
            step = known if operation.is_typed else _typed(known, dtypes) or step
        steps.append(step)
    deaths = {number: each.death for number, each in enumerate(lives) if each.death is not None}
    ends_unseen = bool(steps) and not steps[-1].formula
    return Readback(Dataflow(_unflattened(steps), deaths, ends_unseen), buffers.extents)


class _Buffers:
    """Outside the capture's blocks, views that overlap are taken for one buffer."""

    def __init__(self, nodes: Sequence[Known | None], lives: Sequence[Life]) -> None:
        self.extents = [each.extent for each in lives]
        self._lives, self._pool = lives, Ranges(self.extents)
        self._waiting = list(enumerate(lives))[::-1]
        self._born: list[int] = []
        used = (each.extent for node in nodes if node for each in (node[0].target, *node[0].given))
        outside = Ranges(each for each in used if not self._pool.overlaps(each))
        self._outside = Index((each, each) for each in outside.extents)
        self._numbers: dict[Extent, int] = {}

    def view(self, layout: Layout, node: int) -> View:
        """Ask in the order of the nodes."""
        if self._pool.overlaps(extent := layout.extent):
            buffer = self._block(extent, node)
        else:
            (whole,) = self._outside.overlapping(extent)
            if (buffer := self._numbers.setdefault(whole, len(self.extents))) == len(self.extents):
                self.extents.append(whole)
        offset = layout.address - origin_of(self.extents[buffer].start)
        return View(buffer, layout._replace(address=offset))

    def _block(self, extent: Extent, node: int) -> int:
        while self._waiting and self._waiting[-1][1].birth <= node:
            self._born.append(self._waiting.pop()[0])
        self._born = [each for each in self._born if self._lives[each].includes(node)]
        for number in reversed(self._born):
            start, stop = self.extents[number]
            if start <= extent.start and extent.stop <= stop:
                return number
        raise UnsupportedError("an operator uses memory of the pool's that no array holds")


def _typed(step: Step, dtypes: dict[int, str]) -> Step | None:
    """A copy or a fill, under the dtype that other operators give its memory. None if none does."""
    assert step.formula
    views = (*step.given, *step.writes)
    if not (dtype := next((dtypes[each.buffer] for each in views if each.buffer in dtypes), None)):
        return None
    size, retyped = ITEM_SIZES[dtype], []
    for buffer, layout in views:
        if layout.itemsize != size:
            is_bytes = layout.itemsize == 1 and layout.is_row_major
            if not is_bytes or layout.address % size or layout.nbytes % size:
                return None
            shape = (layout.nbytes // size,) if layout.nbytes > size else ()
            layout = Layout.row_major(layout.address, shape, dtype, layout.device)
        retyped.append(View(buffer, layout._replace(dtype=dtype)))
        dtypes.setdefault(buffer, dtype)
    old, reference = step.formula.expression, step.formula.reference
    new = Scalar((old.data * size)[:size], dtype) if isinstance(old, Scalar) else Read(0, dtype)
    *given, target = retyped
    return step._replace(given=tuple(given), writes=(target,), formula=Formula(new, reference))


def _unflattened(steps: list[Step]) -> list[Step]:
    """Gives an operator that was launched over one axis the shape that its neighbours have.

    Groups are cut where the shape changes, which would otherwise be in the middle of a formula.
    """
    shapes: dict[tuple[int, int, int], tuple[int, ...]] = {}
    for at in (*range(len(steps)), *reversed(range(len(steps)))):
        step = steps[at]
        keys = [
            (buffer, layout.address, math.prod(layout.shape))
            for buffer, layout in (*step.given, *step.writes)
            if layout.is_row_major
        ]
        if not keys:
            continue
        if len(shape := step.writes[0].layout.shape) == 1:
            if not (shape := next(filter(None, map(shapes.get, keys)), ())):
                continue
            given, writes = (_reshaped(each, shape) for each in (step.given, step.writes))
            steps[at] = step._replace(given=given, writes=writes)
        shapes.update(dict.fromkeys(keys, shape))
    return steps


def _reshaped(views: Sequence[View], shape: tuple[int, ...]) -> tuple[View, ...]:
    return tuple(
        View(buffer, flat._replace(shape=shape, strides=row_major_strides(shape, flat.strides[0])))
        for buffer, flat in views
    )
