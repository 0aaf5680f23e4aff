"""What a function gets during its capture, in place of the caller's arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from unigraph.backend.memory import Imitation, Ranges, without_broadcast
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.errors import UnsupportedError
from unigraph.runner import gradients
from unigraph.runner.backward import Backward
from unigraph.runner.call import Arguments, Call
from unigraph.runner.lesson import with_history
from unigraph.runner.plan import Input
from unigraph.runner.records import Change
from unigraph.runner.report import Blocker
from unigraph.runner.results import Results
from unigraph.runner.state import Snapshot

_WHOLE_STEP = "Graph the whole training step, from zero_grad to the optimizer's step"


def change_to_arguments(
    call: Call, arguments: Arguments, operands: dict[int, Operand]
) -> Change | None:
    if arguments.changed():
        return Change("a list, dict or dataclass among its arguments", "was changed")
    for number, (array, backend, layout) in operands.items():
        if backend.layout(array) != layout:
            return Change(f"argument {arguments.paths()[number]}", "was moved or reshaped")
        if number in call.copied and not backend.semantics.can_copy(array):
            return Change(f"argument {arguments.paths()[number]}", "was given an attribute")
        if backend.semantics.requires_gradient(array) != (number in call.differentiable):
            return Change(f"argument {arguments.paths()[number]}", "changed its need for gradients")
    return None


class StandIns:
    """Each copied argument becomes a buffer in the pool.

    For a tape, each array that needs gradients also becomes a leaf of its own. The real ones have
    hooks that must run once a backward, and accumulators that are tied to the caller's stream.
    """

    def __init__(
        self, capture: Capture, call: Call, state: Snapshot, slots: gradients.Slots, is_taped: bool
    ) -> None:
        self._backend, self._call, self._state = capture.backend, call, state
        semantics = capture.backend.semantics
        autograd = semantics.autograd
        leaves = self._buffers(capture)
        self._tape = autograd.tape() if autograd and is_taped else None
        self._swaps: dict[int, Any] = {}
        self._leaves: list[tuple[Any, Any]] = []  # each with its argument's number, or its array
        for number in call.differentiable if autograd else ():
            if autograd and (is_taped or number in call.copied):
                real, leaves[number] = leaves[number], autograd.leaf(leaves[number])
                self._leaves.append((leaves[number], number))
                if number in call.in_place:
                    self._swaps[id(real)] = leaves[number]
        for each in state.arrays if is_taped else ():
            is_new = id(each.array) not in self._swaps
            if autograd and is_new and semantics.requires_gradient(each.array):
                self._swaps[id(each.array)] = autograd.leaf(each.array)
                self._leaves.append((self._swaps[id(each.array)], each.array))
        for number, first in call.repeats.items():
            leaves[number] = leaves[first]
        self.originals = {id(leaf): real for leaf, real in self._leaves if type(real) is not int}
        self.loan = gradients.Loan(capture, call, leaves)
        self._owners = [self._swaps.get(id(owner), owner) for owner in slots.owners()]
        self.gradients = self.loan.take(leaves)
        """As they are before the call, and then as it leaves them."""
        self.arguments = call.arguments.with_leaves(leaves)
        self.operands = {
            number: Operand.of(leaves[number])
            for number in (*call.copied, *call.in_place)
            if leaves[number] is not None
        }
        self._versions = self._read_versions()

    def _buffers(self, capture: Capture) -> list[Any]:
        call, backend = self._call, self._backend
        leaves = list(call.arguments.leaves)
        for extent, numbers in call.groups:
            layouts = [call.copied[number].layout for number in numbers]
            buffers, shift = Imitation(backend, extent, [leaves[n] for n in numbers]).allocate()
            for number, buffer, layout in zip(numbers, buffers, layouts, strict=True):
                made = backend.layout(buffer)
                is_exact = made.address == layout.address + shift and made.steps_like(layout)
                if layout.nbytes and not (is_exact and made.dtype == layout.dtype):
                    raise ValueError(
                        f"{backend.name} cannot imitate {call.arguments.paths()[number]}"
                    )
                capture.ledger.note_allocation(backend.storage(buffer).extent)
                leaves[number] = buffer
        return leaves

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the stand-ins for parameters and gradients where the function will find them."""
        with (
            gradients.swapped(self._owners, _drain(self.gradients)),
            self._state.substituted(self._swaps),
            self._tape.recording() if self._tape else nullcontext(),
        ):
            yield
            self.gradients = gradients.read(self._owners)

    def leaves(self) -> list[Any]:
        """The arguments' stand-ins that are still alive."""
        survivors = self.loan.survivors()
        return [survivors.get(number, leaf) for number, leaf in enumerate(self.arguments.leaves)]

    def change(self) -> Change | None:
        return change_to_arguments(self._call, self.arguments, self.operands)

    def _read_versions(self) -> list[int]:
        arrays = [each.array for each in self.operands.values()]
        arrays += (each.array for each in self._state.arrays)
        return list(map(self._backend.semantics.version, arrays))

    def versioned(self) -> tuple[list[int], list[Any]]:
        """The arguments, and the state that autograd may have saved, that the call has written."""
        semantics, count = self._backend.semantics, len(self.operands)
        raised = [a != b for a, b in zip(self._versions, self._read_versions(), strict=True)]
        state = (
            each.array
            for each, is_raised in zip(self._state.arrays, raised[count:], strict=True)
            if is_raised
        )
        return (
            [number for at, number in enumerate(self.operands) if raised[at]],
            [a for a in state if semantics.gradients_enabled() or semantics.requires_gradient(a)],
        )

    def inputs(self, seen: tuple[Ranges, Ranges] | None) -> list[Input]:
        """`seen` is all the memory that the graph uses and all that it writes, if that is known."""
        loan = self.loan
        buffers = {n: each.layout for n, each in self.operands.items() if n in self._call.copied}
        for number, buffer in loan.buffers.items():
            if loan.dropped.get(number, True) and (not seen or seen[0].overlaps(buffer.extent)):
                buffers[number] = buffer
        return [
            Input(
                number,
                without_broadcast(buffer),
                number not in loan.dropped and (not seen or seen[1].overlaps(buffer.extent)),
            )
            for number, buffer in buffers.items()
            if buffer.nbytes
        ]

    def backward(self, results: Results, spent: set[Hashable]) -> Backward | None:
        """What differentiates the results, if any of them needs it."""
        lent = set(map(id, self._owners))
        if any(leaf.grad is not None for leaf, _ in self._leaves if id(leaf) not in lent):
            raise Blocker(
                "its backward reaches an argument that needs gradients",
                "Compute that argument inside the function, or detach it",
            )
        outputs, _ = with_history(self._backend, results.take_made(), (), spent)
        if not outputs:
            return None
        if not self._tape:
            raise Blocker("its results need gradients in the capture alone", "Make its calls alike")
        positions = [results.positions[id(output)] for output in outputs]
        if results.has_aliases(positions):  # autograd would not know of a later write to one
            raise Blocker(
                "a result that needs gradients is a view of another, of an argument or of state",
                "Take the view outside the function",
            )
        try:
            used = self._tape.close(outputs, [leaf for leaf, _ in self._leaves])
        except UnsupportedError as error:
            raise Blocker(str(error), _WHOLE_STEP) from None
        in_place = [(each.array, number) for number, each in self._call.in_place.items()]
        in_place += ((each.array, each.array) for each in self._state.arrays)
        return Backward(
            self._tape,
            inputs=[self._leaves[number][1] for number in used],
            saved=[source for array, source in in_place if self._tape.saves(array)],
            positions=positions,
            objects=self._call.objects,
        )


def _drain(items: list[Any]) -> Iterator[Any]:
    """Each item, which the list then no longer holds."""
    items.reverse()
    while items:
        yield items.pop()
