"""Settles the races between a replay and other threads, over the slots that it carries.

A replay reads `s.calls` as it starts and stores the new count as it ends, where eager does both at
once. If another thread has set the slot in between, a plain store would lose that write. So the
count is computed again from the newer number. Any other kind of value stays the other thread's, as
if it had been set just after the call. The stores ahead of an eager call are settled likewise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import Frame, Script
from unigraph.runner.host.tracers import NumberTracer
from unigraph.values import same


class Store(NamedTuple):
    """A slot's change between two points of a replay."""

    slot: Slot
    old: Callable[[Frame], Any]
    new: Callable[[Frame], Any]
    registers: tuple[int, int] | None
    """The registers of the old and the new value, if both are traced numbers."""

    def make(self, script: Script, frame: Frame) -> None:
        now = self.slot.get()
        if not (same(now, self.old(frame)) and self.slot.replace(now, self.new(frame))):
            _settle(self.slot, self.registers, script, frame)


class Races(NamedTuple):
    """What the end of a replay needs to notice and settle other threads' writes to its slots."""

    part: int
    """Which of a call's parts is the dict of what its slots held at the start."""
    script: Script
    registers: dict[int, tuple[int, int] | None]
    """The registers of each slot's old and new value, by the slot's position."""
    latest: dict[str, Callable[[Frame], Any]]
    """What the slots that changed by the last eager call held then, by path."""

    def expected(self, parts: Sequence[Any], frame: Frame) -> dict[str, Any]:
        """Return what each slot holds unless another thread has set it, by path."""
        given: dict[str, Any] = parts[self.part]
        return (
            given | {path: get(frame) for path, get in self.latest.items()}
            if self.latest
            else given
        )

    def settle(self, slots: Sequence[Slot], contested: Iterable[int], frame: Frame) -> None:
        """Update the slots at these positions, which others have set during the replay."""
        for at in contested:
            _settle(slots[at], self.registers[at], self.script, frame)


def registers_of(old: Any, new: Any) -> tuple[int, int] | None:
    are_traced = all(issubclass(type(each), NumberTracer) for each in (old, new))
    return (old.register, new.register) if are_traced else None


def _settle(slot: Slot, registers: tuple[int, int] | None, script: Script, frame: Frame) -> None:
    while registers:
        number = slot.get()
        if slot.replace(number, _updated(number, *registers, script, frame)):
            return


def _updated(number: Any, source: int, target: int, script: Script, frame: Frame) -> Any:
    """Return what the call makes of this number in a slot, or failing that, the number."""
    if type(number) is not type(frame[source]):
        return number
    values = {source: number}
    for each in chain(*script.stages):
        if each.target <= target and not values.keys().isdisjoint(each.operands):
            operands = (values.get(register, frame[register]) for register in each.operands)
            try:
                values[each.target] = each.function(*operands)
            except (ArithmeticError, LookupError, ValueError):
                return number
    return values.get(target, number)
