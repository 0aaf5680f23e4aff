"""Notes a capture's dataflow, and launches the kernels that a pass has planned from an earlier."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend import Array, Extent, Layout, Storage
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.fusion.dataflow import Dataflow, Step, View, origin_of
from unigraph.fusion.expression import Formula, Target
from unigraph.fusion.grouping import stores_enough
from unigraph.fusion.kernel import FusedKernel, placed
from unigraph.location import model_line
from unigraph.runner.host.number_table import is_cell
from unigraph.runner.record.rewriting.feeds import Feeds
from unigraph.runner.trace.trace import Fusion

Launcher = Callable[[str, list[Operand], list[Operand], list[Operand]], AbstractContextManager[Any]]


class _Buffer(NamedTuple):
    number: int
    extent: Extent
    owner: weakref.ref[Any]

    @property
    def origin(self) -> int:
        return origin_of(self.extent.start)


class Fuser:
    """Hears of each operator's formula. With a plan, it checks that the capture follows that."""

    def __init__(self, capture: Capture, plan: Fusion) -> None:
        self.is_sound = True
        """If not, the dataflow is incomplete, or differs from the plan's."""
        self.launched: list[str] = []
        self.targets: list[Target | None] = []
        """For each step, what would run it again."""
        self.feeds = Feeds(capture, plan.fused_feeds)
        self._capture, self._fed = capture, plan.fused_feeds
        self._kernels = plan.kernels or {}
        self._planned = plan.flow.steps if plan.flow and plan.kernels else ()
        self._target: Target | None = None
        self._modes = capture.backend.semantics.fixed_modes()
        self._steps: list[Step] = []
        self._formula: Formula | None = None
        self._mark: object = None
        self._live: dict[int, _Buffer] = {}  # by the id of the owner
        self._buffers: list[_Buffer] = []
        self._extents: list[Extent] = []  # of the live ones, in order
        self._dead: list[tuple[int, int]] = []  # ids, and when: any thread may add to this
        self._own: set[int] = set()
        self._deaths: dict[int, int] = {}
        self._held: dict[FusedKernel, dict[int, object]] = {}  # their steps may alternate
        self._unwritten: set[int] = set()  # allocated for kernels that are to come

    @property
    def kernel(self) -> FusedKernel | None:
        """The one that stands in for the next step."""
        return self._kernels.get(len(self._steps))

    @property
    def wants_targets(self) -> bool:
        return not self._kernels

    def deferred_results(self) -> Sequence[Layout]:
        if self.kernel:
            return [each.layout for each in self._planned[len(self._steps)].writes]
        return ()

    def sentinels(self) -> Collection[float]:
        return self.feeds.sentinels

    def note_formula(self, formula: Formula) -> None:
        self._formula = formula

    def note_target(self, target: Target) -> None:
        """Keep it, unless the function has changed a switch that the operator may go by."""
        is_alike = self._capture.backend.semantics.fixed_modes() == self._modes
        self._target = target if is_alike else None

    def note_barrier(self) -> None:
        self._mark = None

    def follows_barrier(self) -> bool:
        """Whether anything has been captured since the last step, or since this was last asked."""
        mark, self._mark = (
            self._mark,
            (len(self._capture.program.steps), self._capture.node_count()),
        )
        return mark != self._mark

    def add_step(
        self,
        name: str,
        given: Sequence[Operand],
        written: Sequence[Operand],
        made: Sequence[Operand],
        follows_barrier: bool,
        launcher: Launcher,
    ) -> None:
        """After each trusted operator, whether it was launched or deferred."""
        self._bury()
        reads, older = self._views(given), len(self._buffers)
        writes = tuple(dict.fromkeys(self._views([*written, *made])))
        newer = len(self._buffers)
        self._own.update(range(older, newer))
        formula, self._formula = self._formula, None
        if formula and (len(reads), len(writes)) != (len(given), 1 + formula.side_results):
            formula = None
        reads += self._views(self.feeds.cells_of(len(self._steps), formula))
        step = Step(name, reads, writes, follows_barrier, formula, formula and model_line())
        self.targets.append(self._target)
        self._target = None
        if self._kernels:
            planned, at = self._planned, len(self._steps)
            self.is_sound &= at < len(planned) and planned[at].is_like(step)
        if (kernel := self.kernel) and self.is_sound:
            self._unwritten.update(range(older, newer))
            self._defer(kernel, step, launcher)
        self._steps.append(step)
        if not kernel or (kernel.stored and kernel.ends_at(len(self._steps) - 1)):
            nodes = self._capture.memory_tracker.latest_nodes.stop
            self._mark = len(self._capture.program.steps), nodes

    def finish(self) -> Dataflow | None:
        """As soon as the function has returned. None if it is not sound."""
        self._bury()
        flow = Dataflow(self._steps, dict(self._deaths), self.follows_barrier(), self.feeds.steps)
        if self._kernels and self.is_sound:
            groups = (each.group for at, each in self._kernels.items() if each.ends_at(at))
            is_whole = len(self._steps) == len(self._planned)
            self.is_sound = is_whole and all(stores_enough(each, flow) for each in groups)
            self.is_sound &= self._has_no_sentinels()
        self.close()
        return flow if self.is_sound else None

    def _has_no_sentinels(self) -> bool:
        """Whether a kernel stood in for each operator that was given one."""
        fed = self.feeds.steps
        is_deferred = all(at in self._kernels for steps in fed.values() for at in steps)
        return is_deferred and fed.keys() == set(self._fed)

    def close(self) -> None:
        self._held.clear()
        self._live.clear()
        self._buffers.clear()

    # Buffers

    def _views(self, operands: Sequence[Operand]) -> tuple[View, ...]:
        views = []
        for operand in operands:
            if (layout := operand.layout).nbytes:
                buffer = self._buffer(operand.storage)
                offset = layout.address - buffer.origin
                views.append(View(buffer.number, layout._replace(address=offset)))
        return tuple(views)

    def _buffer(self, storage: Storage) -> _Buffer:
        extent, owner = storage
        if known := self._live.get(id(owner)):
            self.is_sound &= known.extent == extent
            return known
        at = bisect.bisect(self._extents, extent)
        # A second owner of the same memory, as DLPack makes, would hide what passes through it.
        self.is_sound &= not any(map(extent.overlaps, self._extents[max(at - 1, 0) : at + 1]))
        self._extents.insert(at, extent)
        on_death = partial(_note_death, self._dead, id(owner), self._steps)
        buffer = _Buffer(len(self._buffers), extent, weakref.ref(owner, on_death))
        self._buffers.append(buffer)
        self._live[id(owner)] = buffer
        return buffer

    def _bury(self) -> None:
        while self._dead:
            key, when = self._dead.pop()
            buffer = self._live.pop(key)
            del self._extents[bisect.bisect_left(self._extents, buffer.extent)]
            if buffer.number in self._own:
                self._deaths[buffer.number] = when

    # Kernels

    def _defer(self, kernel: FusedKernel, step: Step, launcher: Launcher) -> None:
        """What the kernel loads and stores must not be reused before it is launched."""
        held = self._held.setdefault(kernel, {})
        for view in (*step.reads, *step.writes):
            if view.buffer in kernel.buffers:
                held[view.buffer] = self._buffers[view.buffer].owner()
        if kernel.ends_at(len(self._steps)):
            if kernel.stored:
                self._launch(kernel, launcher)
            del self._held[kernel]
            self._unwritten -= kernel.buffers

    def _launch(self, kernel: FusedKernel, launcher: Launcher) -> None:
        backend, origins = self._capture.backend, kernel.group.origins
        addresses = kernel.addresses(lambda buffer: self._buffers[buffer].origin)

        def operand(view: View) -> Operand:
            buffer = self._buffers[origins[view.buffer][0]]
            storage = Storage(buffer.extent, self._held[kernel][buffer.number])
            self.is_sound &= is_cell(storage) or not backend.semantics.has_moved(storage)
            return Operand.of(Array(backend, placed(view, addresses), storage))

        reads, writes = list(map(operand, kernel.loaded)), list(map(operand, kernel.stored))
        pairs = zip(kernel.stored, writes, strict=True)
        made = [each for view, each in pairs if origins[view.buffer][0] in self._unwritten]
        with launcher(kernel.title, reads, writes, made):
            kernel.launch(addresses, backend.stream_handle(kernel.device.index))
        self.launched.append(kernel.title)


def _note_death(dead: list[tuple[int, int]], key: int, steps: list[Step], _: object) -> None:
    dead.append((key, len(steps)))
