"""A captured call, and its replay: copy in, launch, copy back, copy out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend import Layout
from unigraph.capture.program import Program
from unigraph.runner.call import Call
from unigraph.runner.memory import Ranges
from unigraph.runner.results import Results


class Input(NamedTuple):
    """An argument's place in the pool. It is free between replays, like a temporary's."""

    leaf: int
    buffer: Layout
    may_be_written: bool


@dataclass(eq=False)
class Plan:
    program: Program
    inputs: list[Input]
    results: Results | None  # None for a call that raised
    borrows: bool
    versioned: list[int]
    """The arguments whose version a call raises."""
    outside: Ranges
    """The memory, other than the pool's, that the graph may use."""
    written: Ranges
    """The part of that which it may write."""
    uses_raw_pointers: bool
    uses_libraries: bool
    barriers: frozenset[int] | None
    """Where parallel branches would have to join; None if it cannot have any."""
    replays: int = 0

    def __post_init__(self) -> None:
        self.writes_inputs = any(each.may_be_written for each in self.inputs)
        self.buffers = Ranges(each.buffer.extent for each in self.inputs)
        if self.results and not self.borrows:
            self.results.arrays.clear()

    def entangled(self, call: Call) -> list[int]:
        """The arguments whose copies would miss a write, since they share memory with state."""
        found = {
            leaf
            for leaf, _, may_be_written in self.inputs
            if (self.outside if may_be_written else self.written).overlaps(
                call.copied[leaf].layout.extent
            )
        }
        return [leaf for _, group in call.groups if found.intersection(group) for leaf in group]

    def replay(self, call: Call, is_trial: bool = False) -> Any:
        program, results = self.program, self.results
        backend, fence = program.backend, program.fence
        pairs = [
            (each, each.buffer._replace(address=call.copied[each.leaf].layout.address))
            for each in self.inputs
        ]
        with fence.lock:
            stream = backend.current_stream(program.device.index)
            copy = partial(program.device.copy, stream=stream.handle)
            with fence.passed_by(stream):
                self._copy_in(pairs, copy)
                for step in program.steps:
                    step.launch(stream)
                arrays = {}
                if results:
                    arrays = (
                        results.arrays if self.borrows and not is_trial else results.allocate(copy)
                    )
                for each, argument in pairs:
                    # A borrowed result that is passed back in expired with this replay.
                    if each.may_be_written and not self._is_borrowed(argument):
                        copy(argument, each.buffer)
            self.replays += 1
        return self.finish(call.arguments.leaves, arrays, is_trial)

    def finish(self, leaves: list[Any], arrays: dict[int, Any], is_trial: bool = False) -> Any:
        for leaf in () if is_trial else self.versioned:
            self.program.backend.semantics.mark_written(leaves[leaf])
        return self.results.build(leaves, arrays) if self.results else None

    def _is_borrowed(self, argument: Layout) -> bool:
        if not (self.borrows and self.results):
            return False
        return any(each.extent.overlaps(argument.extent) for each in self.results.copies.values())

    def _copy_in(self, pairs: list[tuple[Input, Layout]], copy: Any) -> None:
        backend, staged = self.program.backend, []
        sources = [argument for _, argument in pairs]
        for at, source in enumerate(sources):
            # Another graph's borrowed result may lie where this one's inputs go.
            if self.buffers.overlaps(source.extent):
                staged.append(backend.empty(source.shape, source.dtype, source.device))
                sources[at] = backend.layout(staged[-1])
                copy(sources[at], source)
        for (each, _), source in zip(pairs, sources, strict=True):
            copy(each.buffer, source)
