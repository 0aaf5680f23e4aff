"""Captures a closed trace, with none of the user's Python and no watcher.

Each op's target is called in turn, on new buffers. A buffer is allocated by the op that makes it,
or when a fused kernel first needs it, and is freed after its last use. A read of one number
ends a segment. The executable is the old one with new graphs, and with its inputs and outputs at
their new addresses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

from unigraph.backend import Array, Layout, Storage
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.operand import Operand
from unigraph.capture import Pool
from unigraph.capture.ops import Buffer, Kind, Op, Value, buffers_of
from unigraph.capture.pool import resources_of
from unigraph.capture.program import Program, Step
from unigraph.capture.session import Capture
from unigraph.errors import UnsupportedError
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.steps import HostStep, post
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.rewriting.branches import STREAMS, Branches
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.rollback import add_rollback
from unigraph.runner.trace.trace import Trace


def emit(trace: Trace, old: Executable, guards: GuardSet, pool: Pool, mode: str) -> Executable:
    """Return an executable for `trace`, which a pass has made from that of `old`."""
    assert trace.is_closed and old.outputs
    semantics = old.program.backend.semantics
    playback = old.playback
    with ExitStack() as stack:
        stack.enter_context(semantics.drawing_from(guards.generators))
        stack.enter_context(capture_lock)
        capture = Capture(pool, mode)
        stack.callback(capture.abort)
        stack.enter_context(semantics.emitting())
        memory = _Memory(capture, old.program, _any_array(old, guards))
        stack.callback(memory.close)
        for value in trace.inputs.values():
            memory.array(value)
        written = (trace.inputs[each.leaf] for each in old.inputs if each.may_be_written)
        lasting = buffers_of([*written, *trace.outputs.values()])
        _run(trace, capture, pool, memory, lasting, old.program.steps)
        program = capture.end()
        playback = playback and playback.for_other(program, pool)
        borrowed = {
            at: memory.view(trace.outputs[at], each) for at, each in old.outputs.arrays.items()
        }
    if program.caveat:
        raise UnsupportedError(program.caveat)
    lines = (op.where for op in trace.ops)
    program.ops[:] = [op._replace(where=next(lines)) if op.name else op for op in program.ops]
    inputs = [each._replace(buffer=memory.placed(trace.inputs[each.leaf])) for each in old.inputs]
    layouts = {at: memory.placed(each) for at, each in trace.outputs.items()}
    outputs = old.outputs.moved(layouts, borrowed)
    executable = replace(
        old,
        program=program,
        pool=pool,
        inputs=inputs,
        outputs=outputs,
        playback=playback,
        replays=0,
    )
    add_rollback(executable, program.ops, guards)
    return executable


def _any_array(old: Executable, guards: GuardSet) -> Any:
    """Return an array of the kind that the call works on, for a backend that has two."""
    results = (imitation.like for _, imitation in (old.outputs.groups if old.outputs else ()))
    return next(results, guards.arrays[0].array if guards.arrays else None)


def _run(
    trace: Trace,
    capture: Capture,
    pool: Pool,
    memory: _Memory,
    lasting: set[Buffer],
    steps: Sequence[Step],
) -> None:
    """Run the ops. Any buffer but the `lasting` ones is freed once no later op uses it."""
    last_use = dict.fromkeys(buffers_of(trace.inputs.values()), 0)
    for at, op in enumerate(trace.ops):
        last_use |= dict.fromkeys(buffers_of((*op.reads, *op.writes, *op.results)), at)
    dying = defaultdict(list)
    for buffer in last_use.keys() - lasting:
        dying[last_use[buffer]].append(buffer)
    branches = None
    if trace.is_scheduled:
        branches = Branches(capture, resources_of(pool).branch_streams(STREAMS), trace)
    observer = CallObserver(capture, branches)
    for at, op in enumerate(trace.ops):
        if op.kind is Kind.HOST_CALL:
            _read(op, cast(HostStep, steps[op.step]), capture, memory)
        else:
            _launch(op, observer, memory)
        memory.free(sorted(dying[at], key=lambda each: each.extent))
    if branches:
        branches.join()


def _launch(op: Op, observer: CallObserver, memory: _Memory) -> None:
    assert op.name and op.target
    reads, writes = list(map(memory.array, op.reads)), list(map(memory.array, op.writes))
    with observer.operator(op.name, reads, writes, True) as results:
        results += op.target([(each.storage.extent, each.layout) for each in (*reads, *writes)])
    memory.take_results(op, results)


def _read(op: Op, old: HostStep, capture: Capture, memory: _Memory) -> None:
    """End the segment, and add a step that reads the same number as `old`."""
    (value,), semantics = op.reads, capture.backend.semantics
    operand = Operand.of(memory.array(value))
    mailbox = post(capture, operand)
    with capture.between_segments(old.name, runs=False), semantics.unwatched():
        capture.memory_tracker.add_call(Kind.HOST_CALL, old.name, op.where, [operand], [])
        step = old.reading(lambda array: semantics.unowned(memory.view(value, array)), mailbox)
        capture.program.steps.append(step)


class _Memory:
    """Where each buffer of a trace lies in the new capture."""

    def __init__(self, capture: Capture, old: Program, like: Any) -> None:
        """`like` is an array of the kind to allocate."""
        self._capture, self._backend, self._like = capture, capture.backend, like
        self._bases: dict[Buffer, Any] = {}  # the array that each new buffer came with
        self._live = {Buffer(extent): Storage(extent, owner) for extent, owner in old.kept.items()}
        self._shifts = dict.fromkeys(self._live, 0)
        capture.program.kept.update(old.kept)
        capture.program.retained += old.retained

    def placed(self, value: Value) -> Layout:
        """Return a value's layout at its new address."""
        layout = value.layout
        return layout._replace(address=layout.address + self._shifts.get(value.buffer, 0))

    def array(self, value: Value) -> Array:
        """Return a value as an array, after allocating its buffer if no op has made that."""
        buffer, backend = value.buffer, self._backend
        if not value.layout.nbytes:
            return Array(backend, value.layout, Storage(value.layout.extent, None))
        if buffer not in self._live:
            nbytes, index = buffer.extent.stop - buffer.extent.start, self._capture.device.index
            self._add(buffer, backend.empty((nbytes,), "uint8", index, self._like))
            self._capture.memory_tracker.note_allocation(self._live[buffer].extent)
        return Array(backend, self.placed(value), self._live[buffer])

    def take_results(self, op: Op, results: Sequence[Any]) -> None:
        backend, new = self._backend, op.new_buffers
        for value, result in zip(op.results, results, strict=True):
            if value.buffer in new:
                self._add(value.buffer, result)
            if value.layout.nbytes and backend.layout(result) != self.placed(value):
                raise UnsupportedError(f"{op.name} gave another layout when it was run again")

    def view(self, value: Value, old: Any) -> Any:
        """Return a value as the framework's array. `old` is that of the first capture."""
        if value.buffer not in self._bases or not value.layout.nbytes:
            return old
        return self._backend.semantics.view(self._bases[value.buffer], self.placed(value))

    def _add(self, buffer: Buffer, array: Any) -> None:
        self._bases[buffer] = array
        self._live[buffer] = storage = self._backend.storage(array)
        self._shifts[buffer] = storage.extent.start - buffer.extent.start

    def free(self, buffers: Sequence[Buffer]) -> None:
        for each in buffers:
            del self._live[each]
            self._bases.pop(each, None)

    def close(self) -> None:
        self._live.clear()
        self._bases.clear()
