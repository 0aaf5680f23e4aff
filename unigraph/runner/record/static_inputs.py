"""What a function gets during its capture, in place of the caller's arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from unigraph.backend import backend_of, wrappers
from unigraph.backend.memory import Imitation, Ranges, without_broadcast
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.runner.autograd.backward import Backward
from unigraph.runner.autograd.leaves import TapeLeaves
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.walk import Walk
from unigraph.runner.host.script import Frame
from unigraph.runner.record.host import HostCapture
from unigraph.runner.replay.executable import Input
from unigraph.runner.replay.outputs import Outputs
from unigraph.runner.replay.races import Races, registers_of
from unigraph.runner.signature.arguments import GRADIENTS, REBOUND, Arguments
from unigraph.runner.signature.call import Call
from unigraph.runner.state import gradients, rebinding
from unigraph.runner.state.edits import Edit, EditWatch

_LONG_NUMBER = re.compile(r"0x[0-9a-f]{6,16}|[1-9][0-9]{6,19}")
_BEFOREHAND = "Do that before the call. For a nested tensor, give min_seqlen= and max_seqlen="


def change_to_arguments(
    call: Call, arguments: Arguments, watch: EditWatch, operands: dict[int, Operand], may_edit: bool
) -> Change | None:
    if changed := arguments.changed_wrappers():
        name = f"a {type(changed[0]).__name__} among its arguments"
        return Change(name, "was given other metadata or inner arrays", remedy=_BEFOREHAND)
    is_recast = list(map(type, arguments.containers)) != arguments.kinds
    if is_recast or (not may_edit and arguments.changed()):
        return Change("a list, dict or dataclass among its arguments", "was changed")
    if watch.has_edited_tuple():
        return Change("an attribute of a tuple among its arguments", "was set")
    differentiable = set(call.differentiable)
    for number, (array, backend, layout) in operands.items():
        if backend.layout(array) != layout:
            return Change(f"argument {arguments.paths()[number]}", "was moved or reshaped")
        if number in call.copied and not backend.semantics.can_copy(array):
            return Change(f"argument {arguments.paths()[number]}", "was given an attribute")
        is_constant = number in call.copied and number not in differentiable
        if is_constant and backend.semantics.is_parameter(array):
            return Change(f"argument {arguments.paths()[number]}", "was given a gradient")
        if backend.semantics.requires_gradient(array) != (number in differentiable):
            return Change(f"argument {arguments.paths()[number]}", "changed its need for gradients")
    return None


class StaticInputs:
    """Each copied argument becomes a buffer in the pool."""

    def __init__(
        self,
        capture: Capture,
        call: Call,
        walk: Walk,
        carried: gradients.Carried,
        is_taped: bool,
        host: HostCapture,
    ) -> None:
        self._call, self._walk = call, walk
        for wrapper in call.arguments.wrappers:
            if obstacle := wrappers.obstacle(wrapper):
                raise refusal(Code.ARGUMENT, f"an argument {obstacle}", "Name it in static=")
        leaves = self._buffers(capture)
        self._leaves = TapeLeaves(capture.backend, call, leaves, walk.guards, is_taped)
        self.originals = self._leaves.originals
        for number, first in call.repeats.items():
            leaves[number] = leaves[first]
        sealed = set(call.sealed())
        for number in sorted(call.traced):
            leaves[number] = host.argument(number, leaves[number], number in sealed)
        self._host = host
        self.grad_buffers = gradients.GradBuffers(capture, call, leaves)
        self._owners, self._slots = carried.owners(), carried.slots
        self._gradients = self.grad_buffers.take(leaves)
        self.edits: list[Edit] = []
        self._edit_watch = EditWatch(())
        self.left: dict[str, Any] = {}
        """What is carried, as the call leaves it."""
        self.arguments = call.arguments.with_leaves(leaves)
        self.operands = {
            number: Operand.of(leaves[number])
            for number in (*call.copied, *call.in_place)
            if leaves[number] is not None
        }
        version = walk.semantics.version
        parts = self.arguments.parts
        counted = (*self.operands, *range(len(parts) - len(self.arguments.wrappers), len(parts)))
        self._versions = {number: version(parts[number]) for number in counted}

    def _buffers(self, capture: Capture) -> list[Any]:
        call = self._call
        leaves = list(call.arguments.leaves)
        for extent, numbers in call.groups:
            backend, *others = {call.copied[number].backend for number in numbers}
            if others:
                raise ValueError("arguments of two libraries share memory")
            layouts = [call.copied[number].layout for number in numbers]
            buffers, shift = Imitation(backend, extent, [leaves[n] for n in numbers]).allocate()
            for number, buffer, layout in zip(numbers, buffers, layouts, strict=True):
                made = backend.layout(buffer)
                is_exact = made.address == layout.address + shift and made.steps_like(layout)
                if layout.nbytes and not (is_exact and made.dtype == layout.dtype):
                    raise ValueError(
                        f"{backend.name} cannot imitate {call.arguments.paths()[number]}"
                    )
                leaves[number] = buffer
            capture.memory_tracker.note_allocation(backend.storage(buffers[0]).extent)
        return leaves

    @contextmanager
    def in_place(self) -> Iterator[Arguments]:
        """Put the stand-ins for parameters and gradients where the function will find them."""
        with self._leaves.lent() as stand_in:
            owners = list(map(stand_in, self._owners))
            if self.originals:
                self.arguments = self.arguments.with_leaves([*map(stand_in, self.arguments.leaves)])
            values = self.arguments.kwargs.get(REBOUND, {}).values()
            lent = rebinding.Lent(self._slots, values, self._host.growing_list, self._walk)
            self.lent = lent
            given = _drain(self._gradients, self.arguments.kwargs.get(GRADIENTS, ()))
            with closing(lent), gradients.swapped(owners, given):
                self._edit_watch = EditWatch(self.arguments.containers, self.arguments.tuples)
                yield self.arguments
                self.edits = self._edit_watch.edits()
                self._edit_watch.release_containers()
                self.left = {GRADIENTS: gradients.read(owners), REBOUND: lent.left()}

    def has_edits(self) -> bool:
        """Return whether the call has changed a container among its arguments so far."""
        return bool(self._edit_watch.edits())

    def leaves(self) -> list[Any]:
        """The arguments' stand-ins that are still alive, and then their containers and tuples."""
        survivors = self.grad_buffers.survivors()
        return [survivors.get(number, leaf) for number, leaf in enumerate(self.arguments.parts)]

    def require_unnamed(self, values: Iterable[tuple[str, Any]]) -> None:
        """Refuse results that hold a copy's id, hash or address. Each comes with its path."""
        operands = [each for number, each in self.operands.items() if number in self._call.copied]
        copies = [*(each.array for each in operands), *self.arguments.containers]
        names = {*map(id, copies), *map(object.__hash__, copies)}
        names.update(each.layout.address for each in operands if each.layout.nbytes)
        for path, value in values:
            if not names.isdisjoint(_numbers_in(value)):
                cause = f"{path} is the id of an argument, or its hash or address"
                raise refusal(Code.RESULT, cause, "Name it in static=")

    def change(self, may_edit: bool) -> Change | None:
        return change_to_arguments(
            self._call, self.arguments, self._edit_watch, self.operands, may_edit
        )

    def versioned(self) -> tuple[list[int], list[Any]]:
        """The arguments, and the state that autograd may have saved, that the call has written."""
        version, parts = self._walk.semantics.version, self.arguments.parts
        state = (array for array, old in self._walk.versions if version(array) != old)
        return (
            [n for n, old in self._versions.items() if version(parts[n]) != old],
            [each for each in state if _may_be_saved(each)],
        )

    def races(
        self, stored: dict[int, Any], latest: dict[int, Callable[[Frame], Any]]
    ) -> Races | None:
        """Return what a replay needs if another thread sets a carried slot, if there is a slot.

        It takes what slots hold after the last eager call, in the capture and in a replay.
        """
        arguments = self._call.arguments
        if not (self._slots and self.left):
            return None
        part = list(map(id, arguments.parts)).index(id(arguments.kwargs[REBOUND]))
        pairs = zip(self.lent.start, self.left[REBOUND][0], strict=True)
        registers = {
            at: registers_of(stored.get(at, old), new) for at, (old, new) in enumerate(pairs)
        }
        by_path = {self._slots[at].path: get for at, get in latest.items()}
        return Races(part, self._host.tracing.script, registers, by_path)

    def unset_gradients(self) -> list[int]:
        """The positions of the carried gradients that the call at most writes in place."""
        return self.grad_buffers.unset(self.left[GRADIENTS]) if self.left else []

    def copied_leaves(self) -> list[int]:
        return [number for number in self.operands if number in self._call.copied]

    def passed_containers(self) -> list[int]:
        """Return the places of the caller's own containers, among the arguments' parts."""
        arguments = self._call.arguments
        passed, start = set(map(id, arguments.passed())), len(arguments.leaves)
        return [at for at, each in enumerate(arguments.containers, start) if id(each) in passed]

    def retained(self) -> list[int]:
        """The arguments that the call has told to keep their gradients."""
        return self._leaves.retained()

    def inputs(self, seen: tuple[Ranges, Ranges] | None) -> list[Input]:
        """`seen` is all the memory that the graph uses and all that it writes, if that is known."""
        grad_buffers = self.grad_buffers
        buffers = {n: each.layout for n, each in self.operands.items() if n in self._call.copied}
        for number, buffer in grad_buffers.buffers.items():
            if grad_buffers.dropped.get(number, True) and (
                not seen or seen[0].overlaps(buffer.extent)
            ):
                buffers[number] = buffer
        return [
            Input(
                number,
                without_broadcast(buffer),
                number not in grad_buffers.dropped
                and (not seen or seen[1].overlaps(buffer.extent)),
            )
            for number, buffer in buffers.items()
            if buffer.nbytes
        ]

    def backward(self, outputs: Outputs, spent: set[Hashable]) -> Backward | None:
        """What differentiates the results, if any of them needs it."""
        made = outputs.take_made()
        return self._leaves.backward(made, outputs.positions, outputs.has_aliases, spent)


def _numbers_in(value: Any) -> list[int]:
    if type(value) is str:
        return [int(each, 0) for each in _LONG_NUMBER.findall(value)]
    return [value] if type(value) is int else []


def _may_be_saved(array: Any) -> bool:
    semantics = backend_of(array).semantics
    return semantics.gradients_enabled() or semantics.requires_gradient(array)


def _drain(taken: dict[int, Any], others: Iterable[Any]) -> Iterator[Any]:
    """Yield each position's item from `taken`, which then no longer holds it, or else the other."""
    for at, other in enumerate(others):
        yield taken.pop(at, other)
