"""Lets a capture use the guards of a warm-up or an earlier capture, in place of a new walk.

A walk of BERT takes as long as twenty eager calls, and finds the same state for every size. So a
capture only checks that its code stays within what those guards cover. If it names a new
attribute or runs a new function, it has outgrown them, and is made again with a walk of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Any

from unigraph.backend import Backend, Cell
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.guard_set import GuardSet, first_change
from unigraph.runner.guards.opaque import referent_of
from unigraph.runner.guards.walk import Roots, Walk, has_state
from unigraph.runner.policy import thresholds


def can_reuse(guards: GuardSet, roots: Roots) -> bool:
    """Return whether guards that have covered a whole call hold for one with these roots."""
    if guards.caches is None or guards.times_outgrown >= thresholds.MOST_OUTGROWN:
        return False
    # A cache's new results would be unguarded.
    return guards.roots == roots.ids() and not first_change(guards.caches) and guards.check()


class Rewalk(Walk):
    """Stands in for a walk. Where that would add a guard, this only sets `is_outgrown`."""

    def __init__(self, roots: Roots, backend: Backend, device: int, guards: GuardSet) -> None:
        self._known = guards
        super().__init__(roots, backend, device, guards.usage)

    def _start(self, device: int) -> None:
        self.guards = guards = self._known
        self.mark, self.caches = guards.mark(), list(guards.caches or ())
        gradients = (each for each in self.mark if each.cell.kind == "gradient" and each.cell.set)
        self.gradients = dict(zip(map(id, guards.gradient_owners), gradients, strict=True))
        version = self.semantics.version
        arrays = (*(each.array for each in guards.arrays), *guards.wrappers)
        self.versions = [(each, version(each)) for each in arrays]
        self._met, self._is_compiled = set(self.usage.guests), True

    def enter(self, frame: FrameType) -> bool:
        is_hidden = self.guards.entered.get((id(frame.f_code), id(frame.f_globals)))
        self.is_outgrown |= is_hidden is None
        return bool(is_hidden)

    def meet(self, package: str) -> bool:
        name = self._with_guests.packages.get(package) if self._with_guests else None
        self.is_outgrown |= bool(name) and name not in self._met
        return bool(name)

    def add_names(self, names: Iterable[str]) -> None:
        self.is_outgrown |= not self.usage.names.issuperset(names)

    def add_setting(self, key: Hashable, cell: Cell, before: Any = MISSING) -> None:
        self.is_outgrown |= key not in self.usage.settings

    def open(self, value: Any) -> None:
        value = referent_of(value)
        bases = value.__mro__ if issubclass(type(value), type) else ()
        unopened = set(map(id, (value, *bases, *type(value).__mro__[:-1]))) - self.usage.opened
        self.is_outgrown |= not self.guards.ids.keys().isdisjoint(unopened)

    def open_all(self) -> None:
        self.is_outgrown |= not self.usage.opens_all

    def open_records(self) -> None:
        self.is_outgrown |= not self.usage.opens_records

    def read_gradients(self) -> None:
        self.is_outgrown |= not self.usage.reads_gradients

    def follow(self, path: str, value: Any) -> None:
        is_state = value is not MISSING and has_state(type(value))
        self.is_outgrown |= is_state and id(value) not in self.guards.ids

    def refuse(self, fallback: Fallback) -> None:
        self.is_outgrown = True

    def note_number_test(self) -> None:
        self.is_outgrown |= not self.usage.tells_tracers

    def note_complete(self) -> None:
        pass

    def finish(self) -> GuardSet:
        self.guards.times_outgrown += self.is_outgrown
        self._close()
        return self.guards
