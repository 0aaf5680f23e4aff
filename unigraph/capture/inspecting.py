"""Describes, dumps and times a program."""

from __future__ import annotations

import itertools
import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from unigraph import config
from unigraph.backend import Extent, Stream
from unigraph.capture.ops import Op, written_by
from unigraph.capture.program import Program, Step
from unigraph.capture.segment import FlowSegment, Segment
from unigraph.errors import UnsupportedError
from unigraph.inspection import Description, Profile
from unigraph.inspection.builder import Builder, Origin
from unigraph.inspection.description import in_order
from unigraph.inspection.nesting import nested
from unigraph.location import warn

_dump_numbers = itertools.count(1)


def describe(program: Program, title: str = "CUDA graph") -> Description:
    origins: defaultdict[int, dict[int, Origin]] = defaultdict(dict)
    for op in program.ops:
        origins[op.step].update(dict.fromkeys(op.nodes, Origin(op.name, op.where)))
    builder = Builder()
    with program.fence.lock, program.device.relaxed():
        for number, step in enumerate(program.steps):
            if isinstance(step, FlowSegment):
                flat = step.graph.topology(bodies=True)
                builder.add_segment(*nested(step.block, flat, origins[number]))
            elif isinstance(step, Segment):
                builder.add_segment(step.graph.topology(bodies=True), origins[number])
            else:
                builder.add_eager_call(step.name, step.where)
    return builder.finish(title)


def dump_folder() -> Path | None:
    setting = config.from_environment("UNIGRAPH_DUMP")
    return Path(setting.value.strip()) if setting else None


def dump_into(folder: Path, program: Program, title: str = "CUDA graph") -> None:
    """A dump that fails must not fail the program, which did not ask for it."""
    name = re.sub(r"\W+", "-", title)[:60].strip("-")
    stem = f"{os.getpid()}-{next(_dump_numbers):04}-{name}"
    try:
        description = describe(program, title)
        for suffix in ("json", "dot", "html"):
            description.dump(folder / f"{stem}.{suffix}")
    except (OSError, ValueError, RuntimeError) as error:
        warn(f"A capture was not dumped: {error}. Set UNIGRAPH_DUMP to a writable folder.")


def profile(program: Program, replays: int) -> Description:
    if any(isinstance(each, FlowSegment) for each in program.steps):
        raise UnsupportedError(
            "A graph with loops or branches cannot be profiled: CUDA allows no timing events in "
            "their bodies. Capture a body by itself and profile that, or use Nsight Systems."
        )
    description = describe(program)
    samples = _time_steps(program, replays)
    # The first replay also uploads the timed copy of the graph.
    medians = iter([statistics.median(times[1:] or times) for times in zip(*samples, strict=True)])
    nodes = tuple(
        replace(node, time_us=round(next(medians), 3)) if node.parent is None else node
        for node in description.nodes
    )
    timed = replace(description, nodes=nodes)
    return replace(timed, profile=Profile(replays, *_ideal_time(program, timed)))


def _time_steps(program: Program, replays: int) -> list[list[float]]:
    """For each replay, the microseconds of each node and eager call."""
    device = program.device
    samples: list[list[float]] = []

    def launch(step: Step, stream: Stream) -> None:
        if not isinstance(step, Segment):
            start = time.perf_counter()
            step.launch(stream)
            device.synchronize(stream.handle)
            samples[-1].append((time.perf_counter() - start) * 1e6)
            return
        step.launch(stream, timers[step].launch)
        device.synchronize(stream.handle)
        samples[-1] += timers[step].times()

    with ExitStack() as stack, device.relaxed():
        segments = [each for each in program.segments if not each.is_empty]
        timers = {each: stack.enter_context(closing(device.timer(each.graph))) for each in segments}
        for _ in range(replays):
            samples.append([])
            program.launch(None, launch)
    return samples


def _ideal_time(program: Program, timed: Description) -> tuple[float, int]:
    """The end of a schedule in which work waits only for its data, and the nodes of unknown work.

    New memory waits for nothing, as parallel branches do not reuse each other's.
    """
    places: defaultdict[int, list[int]] = defaultdict(list)  # a segment's nodes, by its step
    for at, node in enumerate(timed.nodes):
        if node.parent is None and node.kind != "eager":
            places[2 * node.segment].append(at)
    op_of = {places[op.step][node]: op for op in program.ops for node in op.nodes}
    clock = _Clock([each for op in op_of.values() for part in _memory_of(op) for each in part])
    done, opaque = set(), 0
    for at in in_order(len(timed.nodes), timed.edges):
        if timed.nodes[at].parent is not None:
            continue
        if (op := op_of.get(at)) is None:
            opaque += timed.nodes[at].kind != "eager"
            clock.barrier(timed.nodes[at].time_us or 0)
        elif id(op) not in done:
            done.add(id(op))
            duration = sum(timed.nodes[places[op.step][n]].time_us or 0 for n in op.nodes)
            clock.schedule(*_memory_of(op), duration)
    return round(clock.end, 3), opaque


def _memory_of(op: Op) -> tuple[Sequence[Extent], Sequence[Extent], Sequence[Extent]]:
    """Return what is new before an op runs, what it reads, and what it writes."""
    written = [*written_by([op]), *(each.extent for each in op.new_buffers)]
    return op.allocations, [each.layout.extent for each in op.reads], written


class _Clock:
    """When each stretch of memory was last written, and last used."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        bounds = sorted({bound for extent in extents for bound in extent})
        self._index = {bound: at for at, bound in enumerate(bounds)}
        self._written, self._used = np.zeros((2, len(bounds)))
        self.end = self._floor = 0.0

    def barrier(self, duration: float) -> None:
        self.end = self._floor = self.end + duration

    def schedule(
        self, new: Sequence[Extent], reads: Sequence[Extent], writes: Sequence[Extent], time: float
    ) -> None:
        fresh, read, written = (
            [slice(self._index[start], self._index[stop]) for start, stop in extents]
            for extents in (new, reads, writes)
        )
        for cells in fresh:
            self._written[cells] = self._used[cells] = 0
        waits = [self._written[cells] for cells in read] + [self._used[cells] for cells in written]
        end = time + max([self._floor, *(float(each.max(initial=0)) for each in waits)])
        for cells in read + written:
            self._used[cells] = np.maximum(self._used[cells], end)
        for cells in written:
            self._written[cells] = end
        self.end = max(self.end, end)
