"""Settles the races between a replay and other threads, over the slots that it carries.

A replay reads `s.calls` as it starts and stores the new count as it ends, where eager does both at
once. If another thread has set the slot in between, a plain store would lose that write. So the
count is computed again from the newer number. Any other kind of value stays the other thread's, as
if it had been set just after the call.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import Frame, Script


class Races(NamedTuple):
    """What a replay needs in order to notice and settle them."""

    part: int
    """Which of a call's parts is the dict of what its slots held at the start."""
    script: Script
    registers: dict[int, tuple[int, int]]
    """By the position of each slot with a traced number: the registers of its old and new one."""

    def settle(self, slots: Sequence[Slot], contested: Iterable[int], frame: Frame) -> None:
        """Update the slots at these positions, which others have set during the replay."""
        for at in self.registers.keys() & contested:
            is_stored = False
            while not is_stored:
                number = slots[at].get()
                is_stored = slots[at].replace(number, self._updated(at, number, frame))

    def _updated(self, at: int, number: Any, frame: Frame) -> Any:
        """Return what the call makes of this number in a slot, or failing that, the number."""
        source, target = self.registers[at]
        if type(number) is not type(frame[source]):
            return number
        values = {source: number}
        for each in chain(*self.script.stages):
            if each.target <= target and not values.keys().isdisjoint(each.operands):
                operands = (values.get(register, frame[register]) for register in each.operands)
                try:
                    values[each.target] = each.function(*operands)
                except (ArithmeticError, LookupError, ValueError):
                    return number
        return values.get(target, number)
