"""Fusion for a framework whose operators cannot be watched: its graph is read, and then edited.

The first capture gives the dataflow. A second holds back the blocks that each planned kernel uses,
so that none is reused among its operators, and then has those operators' nodes replaced.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from unigraph.backend import ArenaRecording, Backend, Extent, GpuDevice, KernelCall, Layout
from unigraph.backend.arena import Block
from unigraph.backend.memory import Index
from unigraph.capture.ops import Buffer, Kind, Op, Value
from unigraph.capture.program import Program
from unigraph.capture.session import Capture
from unigraph.driver import chains
from unigraph.errors import UnsupportedError
from unigraph.fusion.dataflow import Dataflow, Step
from unigraph.fusion.expression import Read, Scalar
from unigraph.fusion.grouping import stores_enough
from unigraph.fusion.kernel import placed
from unigraph.fusion.operation import Operation
from unigraph.location import model_line
from unigraph.runner.record.rewriting.readback import Known, Life, Readback, read_back
from unigraph.runner.stats import log
from unigraph.runner.trace.trace import Fusion


class Fused(NamedTuple):
    flow: Dataflow | None = None
    titles: tuple[str, ...] = ()
    is_undoable: bool = False
    """Whether every node is known, and writes nothing that a dry run would not put back."""


class _Lease:
    """What the framework holds in place of a block, which may then outlive it."""

    def __init__(self, block: Block) -> None:
        self.block = block


class NodeFuser:
    """Make it just before the function is called, and close it as soon as that has returned."""

    def __init__(self, capture: Capture, plan: Fusion) -> None:
        self._capture, self._plan = capture, plan.flow if plan.kernels else None
        kernels = plan.kernels.items() if plan.kernels else ()
        self._kernels = [each for at, each in sorted(kernels) if each.ends_at(at) and each.stored]
        self._last_uses = {b: each.group.steps[-1] for each in self._kernels for b in each.buffers}
        self._lives: list[Life] = []
        self._leases: list[weakref.ref[_Lease]] = []
        self._held: dict[int, Block] = {}
        self._recording = capture.recording
        if isinstance(self._recording, ArenaRecording):
            self._recording.lease = self._lease

    def close(self) -> None:
        if isinstance(self._recording, ArenaRecording):
            self._recording.lease = None
        self._recording = None
        self._leases.clear()
        self._held.clear()

    def _lease(self, block: Block) -> _Lease:
        if (number := len(self._lives)) in self._last_uses:
            self._held[number] = block
        extent, lease = Extent(block.address, block.address + block.nbytes), _Lease(block)
        self._lives.append(life := Life(extent, self._now(), model_line()))
        self._leases.append(weakref.ref(lease, partial(self._note_death, life)))
        return lease

    def _note_death(self, life: Life, _: object) -> None:
        if threading.current_thread() is self._capture.thread:  # on another, its time is unsure
            life.death = self._now()

    def _now(self) -> int:
        """Also lets go of the blocks whose kernels have passed."""
        count = self._capture.node_count()
        for number in list(self._held):
            if self._last_uses[number] < count:
                self._held.pop(number, None)
        return count

    def finish(self, program: Program, saved: Iterable[Extent]) -> Fused:
        """`saved` is what a dry run puts back. With a plan, a failure raises."""
        try:
            readback = self._read(program)
        except Exception as reason:
            if self._plan:
                raise
            report = log.info if isinstance(reason, UnsupportedError) else log.warning
            report("A graph's operators cannot be read back: %r.", reason)
            return Fused()
        if self._plan:
            self._require_as_planned(readback, self._plan)
            self._replace(program, readback)
        titles = tuple(each.title for each in self._kernels)
        return Fused(readback.flow, titles, self._is_undoable(readback, saved))

    def _read(self, program: Program) -> Readback:
        backend, device = program.backend, program.device
        if program.has_breaks or program.aside or not isinstance(device, GpuDevice):
            raise UnsupportedError("it is not one graph on a GPU")
        links = chains.links(device, program.segments[0].graph)
        return read_back([_known(each, backend, device) for each in links], self._lives)

    def _is_undoable(self, readback: Readback, saved: Iterable[Extent]) -> bool:
        steps, index = readback.flow.steps, Index((each, each) for each in saved)
        outside = (view for step in steps for view in step.writes if view[0] >= len(self._lives))
        written = {placed(v, {v.buffer: readback.origin(v.buffer)}).extent for v in outside}
        return all(step.formula for step in steps) and all(
            any(
                start <= each.start and each.stop <= stop for start, stop in index.overlapping(each)
            )
            for each in written
        )

    def _require_as_planned(self, readback: Readback, plan: Dataflow) -> None:
        planned, flow = plan.steps, readback.flow
        if len(planned) != len(flow.steps) or not all(map(Step.is_like, planned, flow.steps)):
            raise UnsupportedError("its operators were not the same in two captures")
        for kernel in self._kernels:
            extents = sorted(readback.extents[each] for each in kernel.buffers)
            is_reused = any(itertools.starmap(Extent.overlaps, itertools.pairwise(extents)))
            if is_reused or not stores_enough(kernel.group, flow):
                raise UnsupportedError("its arrays did not live as long in two captures")

    def _replace(self, program: Program, readback: Readback) -> None:
        (segment,), device = program.segments, program.device
        assert isinstance(device, GpuDevice)
        runs, ops = {}, []
        for kernel in self._kernels:
            run = range(kernel.group.steps[0], kernel.group.steps[-1] + 1)
            addresses = kernel.addresses(readback.origin)
            runs[run] = kernel.code, kernel.launch_at(addresses)
            reads, writes = (
                tuple(_value_at(placed(view, addresses)) for view in views)
                for views in (kernel.loaded, kernel.stored)
            )
            where = next(filter(None, (readback.flow.steps[at].where for at in run)), None)
            ops.append(Op(Kind.KERNEL, kernel.title, where, reads, writes, nodes=run[:1]))
        positions = chains.replace_runs(device, segment.graph, runs)
        segment.note_edit(positions)
        segment.instantiate()
        replaced = set(itertools.chain(*runs))
        ops += (each for each in program.ops if replaced.isdisjoint(each.nodes))
        nodes = sorted((positions[at], number) for number, op in enumerate(ops) for at in op.nodes)
        program.ops[:] = (ops[number]._replace(nodes=range(at, at + 1)) for at, number in nodes)


def _value_at(layout: Layout) -> Value:
    return Value(Buffer(layout.extent), layout)


def _known(link: chains.Link, backend: Backend, device: GpuDevice) -> Known | None:
    operation, read_kernel = None, backend.semantics.read_kernel
    if isinstance(link, KernelCall):
        operation = read_kernel(link, device.index) if read_kernel else None
    elif link:
        target, *given = (Layout.of_bytes(each, device.index) for each in link)
        name, value = ("copy", Read(0, "uint8")) if given else ("fill", Scalar(b"\0", "uint8"))
        operation = Operation(name, value, target, tuple(given), is_typed=False)
    return operation and (operation, partial(_run, link, operation, backend, device))


def _run(
    link: chains.Link,
    operation: Operation,
    backend: Backend,
    device: GpuDevice,
    target: Layout,
    given: Sequence[Layout],
) -> None:
    """The node's own work, on other memory."""
    stream = backend.stream_handle(device.index)
    if isinstance(link, KernelCall):
        assert operation.arguments_for
        moved = link._replace(arguments=operation.arguments_for(target, given))
        chains.launch_again(device, moved, stream)
    elif given:
        device.copy(target, given[0], stream)
    else:
        device.zero(target.extent, stream)
