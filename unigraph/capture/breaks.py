"""The step of a capture that is an eager call."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import Any

from unigraph import trees
from unigraph.backend import Backend, Layout, Stream
from unigraph.backend.operand import Operand
from unigraph.capture.ops import Kind
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.errors import CaptureError
from unigraph.location import calling_line


class EagerCall:
    """One call of an eager function, taken apart. Objects in `closed` stay as they are."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        backend: Backend,
        closed: Container[int],
        opens_objects: bool,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = name_of(function)
        self._settings = closed, opens_objects
        self.specs, self.leaves, self.containers = self._flatten()
        self.numbers = [at for at, leaf in enumerate(self.leaves) if backend.owns(leaf)]
        self.arrays = [self.leaves[at] for at in self.numbers]
        self.operands = [Operand.of(array) for array in self.arrays]

    def _flatten(self) -> tuple[list[trees.TreeSpec], list[Any], list[Any]]:
        flattener = trees.Flattener(*self._settings)
        specs = [flattener.add(value) for value in (*self.args, *self.kwargs.values())]
        return specs, flattener.leaves, flattener.containers

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def changed_containers(self) -> bool:
        specs, leaves, _ = self._flatten()
        return specs != self.specs or any(
            a is not b for a, b in zip(leaves, self.leaves, strict=True)
        )

    def moved_arrays(self) -> bool:
        return any(backend.layout(array) != layout for array, backend, layout in self.operands)


def name_of(function: object) -> str:
    qualified = getattr(function, "__qualname__", None) or str(function)
    return re.sub(r"^.*<locals>\.|^pybind11\w*\.", "", qualified)


class Diverged(CaptureError):
    """An eager call gave something that the rest of its graph was not captured for."""

    def __init__(self, step: Break, how: str, result: Any) -> None:
        super().__init__(
            f"The replay stopped after the eager call of {step.name} ({step.where}): {how}. "
            "Return arrays of one shape, or move the work that depends on this into that function."
        )
        self.step, self.how, self.result = step, how, result


class Break:
    """It holds no memory of the pool's, which later segments can therefore reuse."""

    def __init__(self, capture: Capture, call: EagerCall) -> None:
        """Made while `capture` is between two segments."""
        self.name, self.where = call.name, calling_line()
        self.function = call.function
        self.modes = capture.backend.semantics.local_modes()
        self.outcome: Outcome | None = None
        self.buffers: dict[int, Layout] = {}
        self.allocations = len(capture.memory_tracker.allocations)
        self.borrowed: list[Any] = []
        self._device = capture.device
        leaves = list(call.leaves)
        aliases: dict[int, Any] = {}
        for number, operand in zip(call.numbers, call.operands, strict=True):
            extent, owner = operand.storage
            if extent in capture.program.kept or not capture.memory_tracker.allocated(extent.start):
                capture.program.keep(extent, owner)
                continue
            if id(operand.array) not in aliases:
                aliases[id(operand.array)] = capture.backend.semantics.unowned(operand.array)
                self.borrowed.append(aliases[id(operand.array)])
            leaves[number] = aliases[id(operand.array)]
        operands = call.operands
        capture.memory_tracker.add_call(Kind.EAGER_CALL, self.name, self.where, operands, operands)
        self.next_op = len(capture.program.ops)
        self._numbers, self._names = call.numbers, tuple(call.kwargs)
        self._spec = trees.Branch(tuple, None, (), (), tuple(call.specs))
        self._set_arguments(leaves)

    def _set_arguments(self, leaves: list[Any]) -> None:
        self._leaves, self.arrays = leaves, [leaves[number] for number in self._numbers]
        values = trees.rebuild(self._spec, leaves)
        count = len(values) - len(self._names)
        self.args, self.kwargs = values[:count], dict(zip(self._names, values[count:], strict=True))

    def expect(self, capture: Capture, outcome: Outcome, call: EagerCall) -> Any:
        """In the next segment: gives what stands in for the call's result."""
        result, self.buffers = outcome.imitate(capture, call.arrays)
        self.outcome = outcome
        self.returns_nothing = result is None
        return result

    def launch(self, stream: Stream) -> None:
        result = self.function(*self.args, **self.kwargs)
        if not (result is None and self.returns_nothing):
            self.carry(result, self.arrays, stream)

    def carry(self, result: Any, given: list[Any], stream: Stream) -> None:
        """Copy a result to where the next segment reads it."""
        assert self.outcome
        copies = self.outcome.copies(result, given, self.buffers)
        if isinstance(copies, str):
            raise Diverged(self, copies, result)
        for buffer, source in copies:
            self._device.copy(buffer, source, stream.handle)
