"""What a walk has to know of a leader and its guests together.

No guest's operators are watched, so a replay does nothing on a guest's behalf: its random state
must not move, and its gradients are state like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from unigraph.backend import Backend, Cell, Needs, Semantics
from unigraph.backend.guests import Guest, stream_aside
from unigraph.capture.session import current_capture
from unigraph.runner.guards.origin import package_of


class WithGuests(Semantics):
    def __init__(self, leader: Backend, guests: Mapping[str, Guest], device: int) -> None:
        super().__init__(leader)
        self._leader, self._device = leader.semantics, device
        self._guests = {name: g.backend.semantics for name, g in guests.items() if g.backend}
        self._all = every = [self._leader, *self._guests.values()]
        self._modes = {name: _modes_of(each) for name, each in self._guests.items()}
        inert = tuple(prefix for each in guests.values() for prefix in each.machinery)
        self.machinery = inert + tuple(prefix for each in every for prefix in each.machinery)
        self.compilers = inert + tuple(prefix for each in every for prefix in each.compilers)
        self.dispatchers = self._leader.dispatchers
        self.native_packages = self._leader.native_packages
        self.array_properties = self._leader.array_properties
        self.array_questions = {k: v for each in every for k, v in each.array_questions.items()}
        self.address_names = tuple(name for each in every for name in each.address_names)
        self.patchable = self._leader.patchable
        self.effectful = {k: v for each in every for k, v in each.effectful.items()}
        self.packages = {package_of(name): name for name in guests} | {
            package: name for name, each in self._guests.items() for package in each.native_packages
        }
        """The guest that each package belongs to."""

    def guest_cells(self, name: str) -> Iterator[Cell]:
        """For a guest that the call turns out to use. Its modes are those from before the call."""
        if guest := self._guests.get(name):
            yield Cell(f"{name}'s modes", partial(_has_modes, guest, self._modes[name]))
            yield from (self._as_guests(guest, each) for each in guest.global_cells(self._device))

    def _as_guests(self, guest: Semantics, cell: Cell) -> Cell:
        if cell.kind == "gradient":
            return cell._replace(kind="backward")
        if cell.kind != "device_random":
            return cell

        backend, index = guest.backend, self._device

        def outside(function: Any, *arguments: Any) -> Any:  # a capture has a count of its own
            with backend.use_stream(stream_aside(backend.device(index)), index):
                return function(*arguments)

        return Cell(
            cell.name, partial(outside, cell.get), partial(outside, cell.set), "host_random"
        )

    def cells_of(self, value: Any) -> list[Cell]:
        cells = self._leader.cells_of(value)
        for guest in self._guests.values():
            cells += (self._as_guests(guest, each) for each in guest.cells_of(value))
            if guest.autograd and guest.gradients_enabled() and guest.autograd.has_history(value):
                cells.append(Cell("'s history", partial(guest.version, value)))
        return cells

    def class_cells(self, kind: type) -> list[Cell]:
        return [cell for each in self._all for cell in each.class_cells(kind)]

    def needs_of(self, value: object) -> Needs | None:
        if needs := self._leader.needs_of(value):
            return needs
        needs = next(filter(None, (each.needs_of(value) for each in self._guests.values())), None)
        return needs and Needs(scratch=needs.scratch)

    def host_view(self, value: object) -> np.ndarray[Any, Any] | None:
        if any(each.backend.owns(value) for each in self._guests.values()):
            return None  # in a rehearsal, a guest's arrays are the device's
        views = (each.host_view(value) for each in self._all)
        return next((each for each in views if each is not None), None)

    def version(self, array: Any) -> int:
        return max(each.version(array) for each in self._all)

    def uses_gradients(self, value: object) -> bool:
        return any(each.uses_gradients(value) for each in self._all)

    def is_compiled(self, function: Any) -> bool:
        return any(each.is_compiled(function) for each in self._all)

    def global_cells(self, device: int) -> list[Cell]:
        return self._leader.global_cells(device)

    def is_split(self, value: object, names: Collection[Any]) -> bool:
        return self._leader.is_split(value, names)

    def unwatched(self) -> AbstractContextManager[object]:
        return self._leader.unwatched()


def _modes_of(guest: Semantics) -> tuple[object, object]:
    """Return its switches, and then all of its modes, with any that watch its operators."""
    return (guest.local_modes(), guest.fixed_modes()), (guest.modes(), guest.is_transformed())


def _has_modes(guest: Semantics, modes: tuple[object, object]) -> bool:
    if (capture := current_capture()) and capture.device.is_host:
        # A rehearsal records the guest's operators through modes of its own.
        return (guest.local_modes(), guest.fixed_modes()) == modes[0]
    return (guest.modes(), guest.is_transformed()) == modes[1]
