"""Adds to the state that a function's calls carry, as warm-ups find more of it.

Carried state is part of every signature, so each addition drops all graphs. So there are few.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unigraph.runner.guards.slot import Slot
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.call import Call
from unigraph.runner.state.gradients import Carried


@dataclass
class Missing:
    """What calls would have to carry, and do not yet. Nothing is captured until they do."""

    gradients: list[Any] = field(default_factory=list)
    """The arrays whose gradients they use."""
    slots: list[Slot] = field(default_factory=list)
    """The slots that keep changing."""
    eager_methods: bool = False
    """Whether spare methods should become eager calls."""

    def __bool__(self) -> bool:
        return bool(self.gradients or self.slots or self.eager_methods)


class Carrying:
    def __init__(self) -> None:
        self._widenings = 0
        self._holders: set[int] | None = None
        self._deaths: list[weakref.ref[object]] = []
        self.is_stale = False
        """Whether an object has died, whose attributes the slots keep alive."""

    @property
    def may_widen(self) -> bool:
        return self._widenings < thresholds.MOST_WIDENINGS

    def wider(self, carried: Carried, missing: Missing) -> Carried | None:
        """Return what calls should carry from now on, or None if that stays as it is."""
        if self.is_stale:
            self.is_stale, self._holders, self._deaths = False, set(), []
            return Carried(carried.owners(), (), carried.diverts_all)
        if not (missing and self.may_widen):
            return None
        self._widenings += 1
        owners, slots = [*carried.owners(), *missing.gradients], [*carried.slots, *missing.slots]
        return Carried(owners, slots, carried.diverts_all or missing.eager_methods)

    def may_add_slots(self, call: Call) -> bool:
        """For one set of objects among the arguments, since each would add slots of its own."""
        is_same = not call.objects or self._holders in (None, set(map(id, call.by_identity)))
        return is_same and self.may_widen

    def note_slots(self, call: Call) -> None:
        if call.objects and self._holders is None:
            self._holders = set(map(id, call.by_identity))
            for each in call.by_identity:
                with suppress(TypeError):  # it has no weak references, and so is kept anyway
                    self._deaths.append(weakref.ref(each, partial(_note_death, weakref.ref(self))))


def _note_death(carrying: weakref.ref[Carrying], _: object) -> None:
    if alive := carrying():
        alive.is_stale = True
