"""Reads the trace of a captured call off its executable."""

from __future__ import annotations

from collections.abc import Iterator

from unigraph import trees
from unigraph.backend import Layout
from unigraph.backend.memory import Index
from unigraph.capture.ops import Buffer, Kind, Op, Value
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.script import UNCHECKED, Instruction
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.outputs import Fresh
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.trace.printer import text_of
from unigraph.runner.trace.trace import Trace


def trace_of(executable: Executable) -> Trace:
    """Return the inputs, ops and outputs. What a pass may do with them is left to the caller."""
    program = executable.program
    buffers = Index((each.extent, each) for each in program.buffers)
    kept = Index((each, Buffer(each)) for each in program.kept)

    def value_at(layout: Layout, which: int) -> Value:
        found = buffers.overlapping(layout.extent) or kept.overlapping(layout.extent)
        return Value(found[which] if found else Buffer(layout.extent), layout)

    # Inputs are allocated first, and outputs live to the end, so nothing later takes their memory.
    inputs = {each.leaf: value_at(each.buffer, 0) for each in executable.inputs}
    sources = enumerate(executable.outputs.sources if executable.outputs else ())
    outputs = {at: value_at(each.layout, -1) for at, each in sources if isinstance(each, Fresh)}
    return Trace(inputs, tuple(_with_checks(executable)), outputs)


def printed_trace(executable: Executable, guards: GuardSet, arguments: Arguments) -> str:
    """Return the trace as text, with the program's own names for arguments, state and gradients."""
    assert executable.outputs
    paths = {id(each.array): readable(each.path) for each in reversed(guards.arrays)}
    state = {each.storage.extent: paths[id(each.array)] for each in reversed(guards.arrays)}
    carried, spec = executable.carried, executable.outputs.spec
    gradients = [f"{paths.get(id(each), 'an argument')}.grad" for each in carried.owners()]
    arguments = arguments.carrying(carried.read()) if carried else arguments
    inputs = arguments.paths()
    for leaf, at in arguments.gradient_leaves().items():
        inputs[leaf] = gradients[at]
    outputs = list(trees.leaf_paths(spec, "result"))
    if executable.has_effects and isinstance(spec, trees.Branch):
        named = [*trees.leaf_paths(spec.children[0], "result"), *gradients]
        outputs = named + ["the state that it leaves"] * (len(outputs) - len(named))
    return text_of(trace_of(executable), inputs, outputs, state)


def _with_checks(executable: Executable) -> Iterator[Op]:
    """Yield the ops. A stage of the script runs at the start, and another after each host step."""
    stages = iter(executable.playback.script.stages if executable.playback else ())
    yield from _checks_in(next(stages, []))
    for op in executable.program.ops:
        if op.kind is not Kind.OPAQUE or op.nodes or op.reads or op.results:
            yield op  # but not one that does nothing on the device, such as a profiler's range
        if op.kind in (Kind.HOST_CALL, Kind.EAGER_CALL):
            yield from _checks_in(next(stages, []))


def _checks_in(stage: list[Instruction]) -> Iterator[Op]:
    for each in stage:
        if each.expected is not UNCHECKED:
            name = getattr(each.function, "__name__", "the value").strip("_")
            name = "the value" if name == "identity" else name
            yield Op(Kind.CHECK, f"that {name} is {each.expected!r:.60}", each.where, (), ())
