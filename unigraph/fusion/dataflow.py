"""A capture's operators, and the buffers that pass between them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unigraph.driver.layout import Layout
from unigraph.fusion.expression import Formula, reads_in
from unigraph.location import Location

ALIGNMENT = 16
"""A buffer's origin is a multiple of this, so an offset tells how an access is aligned."""


def origin_of(address: int) -> int:
    return address // ALIGNMENT * ALIGNMENT


class View(NamedTuple):
    buffer: int
    layout: Layout
    """Its address is an offset from the buffer's origin."""

    def overlaps(self, other: View) -> bool:
        return self.buffer == other.buffer and self.layout.extent.overlaps(other.layout.extent)

    def covers(self, other: View) -> bool:
        if self == other or self.buffer != other.buffer:
            return self == other
        own, theirs = self.layout.extent, other.layout.extent
        return own.start <= theirs.start and theirs.stop <= own.stop and self.layout.is_dense


class Step(NamedTuple):
    """One operator. A formula gives the first view that it writes."""

    name: str
    given: tuple[View, ...]
    writes: tuple[View, ...]
    follows_barrier: bool
    formula: Formula | None = None
    where: Location | None = None

    @property
    def reads(self) -> Sequence[View]:
        if not self.formula:
            return self.given
        return [self.given[each.slot] for each in reads_in(self.formula.expression)]

    def is_like(self, other: Step) -> bool:
        own, theirs = (each.formula and each.formula.expression for each in (self, other))
        return self[:4] == other[:4] and own == theirs


class Dataflow:
    """A buffer is one allocation, from its birth to its death, whatever its address."""

    def __init__(
        self,
        steps: Sequence[Step],
        deaths: dict[int, int],
        ends_unseen: bool,
        feeds: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        """`deaths` are of the steps' own buffers, by the number of steps that had ended."""
        self.steps, self._deaths, self._ends_unseen = steps, deaths, ends_unseen
        self.feeds = feeds or {}
        """For each call that takes changing numbers: the steps that only a kernel can do."""
        self._barriers = [at for at, step in enumerate(steps) if step.follows_barrier]
        self._barriers.append(len(steps) + (not ends_unseen))
        self._last_read = {view.buffer: at for at, step in enumerate(steps) for view in step.reads}
        self.first_write = {
            view.buffer: at for at in reversed(range(len(steps))) for view in steps[at].writes
        }

    def with_steps(self, steps: Sequence[Step]) -> Dataflow:
        """Returns the same dataflow, with other formulas for its steps."""
        return Dataflow(steps, self._deaths, self._ends_unseen, self.feeds)

    def is_needed_after(self, buffer: int, step: int) -> bool:
        """By a later step; or by work that cannot be seen into, which may read all that lives."""
        barrier = self._barriers[bisect.bisect_right(self._barriers, step)]
        is_read = self._last_read.get(buffer, -1) > step
        return is_read or self._deaths.get(buffer, math.inf) >= barrier

    def is_fusible(self, at: int) -> bool:
        step = self.steps[at]
        is_any_needed = any(self.is_needed_after(view.buffer, at) for view in step.writes[1:])
        return bool(step.formula) and not is_any_needed
