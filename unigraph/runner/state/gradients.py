"""Gradients that a function reads or sets, carried as one more argument and one more result.

A training step's graph is then keyed by which gradients exist, and not by where they lie.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from unigraph import trees
from unigraph.backend import Layout
from unigraph.backend.wrappers import unwrap
from unigraph.capture.program import Step
from unigraph.capture.session import Capture
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.slot import Slot
from unigraph.runner.signature.arguments import GRADIENTS, REBOUND, Arguments
from unigraph.runner.signature.call import Call
from unigraph.runner.state import rebinding


def unsupported() -> Fallback:
    return Fallback(
        Code.GRADIENTS,
        "it needs gradients, which only PyTorch can replay",
        "For inference, call it under no_grad(), since eval() alone leaves gradients on; or freeze "
        "the parameters, and clear() it",
    )


def read(owners: Iterable[Any]) -> list[Any]:
    return [None if owner is None else owner.grad for owner in owners]


def write(owners: Iterable[Any], gradients: Iterable[Any]) -> None:
    for owner, gradient in zip(owners, gradients, strict=True):
        if owner is not None and owner.grad is not gradient:
            owner.grad = gradient


def taken_apart(gradients: Any) -> tuple[trees.TreeSpec, list[Any]]:
    """Return the spec and the leaves of a container of gradients, of which some may be wrappers."""
    flattener = trees.Flattener(unwrap=unwrap)
    return flattener.add(gradients), flattener.leaves


@contextmanager
def swapped(owners: Sequence[Any], gradients: Iterable[Any]) -> Iterator[None]:
    real = read(owners)
    write(owners, gradients)
    del gradients  # the block may drop them, to reuse their memory
    try:
        yield
    finally:
        write(owners, real)


class Carried:
    """What travels with each call: some arrays' gradients, and what some slots hold.

    It never changes, and holds the arrays weakly.
    """

    def __init__(
        self, owners: Iterable[Any] = (), slots: Iterable[Slot] = (), diverts_all: bool = False
    ) -> None:
        self.diverts_all = diverts_all
        """Whether spare methods are eager calls, which bears on what else has to be carried."""
        unique = {id(owner): owner for owner in owners if owner is not None}
        self._references = [weakref.ref(owner) for owner in unique.values()]
        self.has_gradients = bool(unique)
        self.slots: list[Slot] = []
        for slot in {each.identity: each for each in slots}.values():
            path = readable(slot.path)
            while any(each.path == path for each in self.slots):
                path = f"another {path}"
            self.slots.append(slot._replace(path=path))

    def __bool__(self) -> bool:
        return self.has_gradients or bool(self.slots)

    def owners(self) -> list[Any]:
        return [reference() for reference in self._references]

    def read(self) -> dict[str, Any]:
        return {GRADIENTS: read(self.owners()), REBOUND: rebinding.read(self.slots)}

    def write(
        self, values: dict[str, Any], given: dict[str, Any] | None = None, unset: Iterable[int] = ()
    ) -> list[int]:
        """Store what a replay leaves. `given` and the result are those of `rebinding.write`.

        `unset` are the positions of gradients that the call does not set, and another thread may.
        """
        owners = self.owners()
        for at in unset:
            owners[at] = None
        write(owners, values[GRADIENTS])
        slots_left, appended = values[REBOUND]
        return rebinding.write(self.slots, slots_left, appended, given) if self.slots else []

    def before(self, arguments: Arguments, known: dict[int, Any]) -> dict[str, Any]:
        """As before a call: what that carried, and then the `known` gradients of other arrays."""
        carried = list(arguments.kwargs.get(GRADIENTS, ()))
        carried += (known.get(id(owner)) for owner in self.owners()[len(carried) :])
        return {GRADIENTS: carried, REBOUND: arguments.kwargs.get(REBOUND, {})}

    def lacks_slots(self, slots: Iterable[Slot]) -> list[Slot]:
        known = {each.identity for each in self.slots}
        return [each for each in slots if each.identity not in known]

    def lacks(self, owners: Iterable[Any]) -> list[Any]:
        known = set(map(id, self.owners()))
        return [owner for owner in owners if id(owner) not in known]


class GradBuffers:
    """The stand-ins for the gradients from before a call. A step usually drops them unread."""

    def __init__(self, capture: Capture, call: Call, leaves: list[Any]) -> None:
        self._capture = capture
        self._numbers = call.arguments.gradient_leaves()
        self._arrays = {n: weakref.ref(leaves[n]) for n in self._numbers if leaves[n] is not None}
        self.buffers: dict[int, Layout] = {}
        self.dropped: dict[int, bool] = {}
        """Those whose memory the call gave up, and whether any work had been recorded by then."""
        self.outlived: dict[int, frozenset[Step]] = {}
        """The steps that ran before each of the `dropped` gradients was given up."""
        self._watches = []
        for number in filter(call.copied.__contains__, self._numbers):
            self.buffers[number] = capture.backend.layout(leaves[number])
            owner = capture.backend.storage(leaves[number]).owner
            self._watches.append(weakref.ref(owner, partial(self._note_drop, number)))

    def take(self, leaves: list[Any]) -> dict[int, Any]:
        """Move the gradients out of `leaves`, and return them by position. Wrappers stay."""
        gradients = {at: leaves[number] for number, at in self._numbers.items()}
        for number in self._numbers:
            leaves[number] = None
        return gradients

    def survivors(self) -> dict[int, Any]:
        return {n: array for n, ref in self._arrays.items() if (array := ref()) is not None}

    def unset(self, left: Sequence[Any]) -> list[int]:
        """Return the positions at which the call has `left` the gradient that it was given."""
        kept = {n: None for n in self._numbers if n not in self._arrays} | self.survivors()
        return [at for n, at in self._numbers.items() if n in kept and kept[n] is left[at]]

    def close(self) -> None:
        self._watches.clear()

    def _note_drop(self, number: int, _: object) -> None:
        if (capture := self._capture).is_open:
            self.dropped[number] = bool(capture.program.steps or capture.node_count())
            self.outlived[number] = frozenset(capture.program.steps)
