"""Replays whose effects are undone, to compare a graph with eager or with another graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from unigraph import portable, trees
from unigraph.backend import Array, Layout
from unigraph.backend.memory import Ranges, without_broadcast
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.backend.wrappers import unwrap
from unigraph.capture.program import Program
from unigraph.driver.layout import numpy_dtype
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.hold import Hold, has_other_threads
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.snapshot import Snapshot, device_generators
from unigraph.runner.signature.call import Call


class Reading(NamedTuple):
    dtype: str
    values: np.ndarray[Any, Any]


class DryRun:
    """Saves all that an executable may write for this call, and the random states."""

    def __init__(
        self, executable: Executable, call: Call, guards: GuardSet, exposed: Iterable[Operand] = ()
    ) -> None:
        """`exposed` arrays may lie in the pool, so they are put back right after each replay."""
        backend, device = executable.program.backend, executable.program.device.index
        self._call, self._guards = call, guards
        self._semantics = backend.semantics
        layouts = [Layout.of_bytes(extent, device) for extent in executable.written.extents]
        layouts += (
            without_broadcast(call.copied[each.leaf].layout)
            for each in executable.inputs
            if each.may_be_written
        )
        written = Ranges(each.extent for each in layouts)
        self.snapshot = Snapshot(backend, device, device_generators(guards))
        self.snapshot.add(layouts)
        read_only = (each.layout for each in exposed if not written.overlaps(each.layout.extent))
        self._exposed = Snapshot(backend, device)
        self._exposed.add(map(without_broadcast, read_only))
        paths, operands = call.arguments.paths(), call.copied | call.in_place
        self.effects = {f"argument {paths[n]}": each.array for n, each in operands.items()}
        """The arguments and state that `read` takes besides the result, by name."""
        self.effects |= {
            readable(each.path): each.array
            for each in guards.arrays
            if executable.written.overlaps(each.storage.extent)
        }

    @contextmanager
    def replayed(self, executable: Executable) -> Iterator[Any]:
        """Gives a replay's result, and undoes its effects after the block."""
        try:
            try:
                result = executable.replay(self._call, is_dry_run=True)
            finally:
                self._exposed.restore()
            yield result
        finally:
            self.snapshot.restore()

    def read(
        self, result: Any, instead: Mapping[int, Any] = MappingProxyType({})
    ) -> dict[str, Any]:
        """Return a call's result and its effects, on the host, by name.

        `instead` is for a call that was given other arrays and containers: it maps the id of each
        of this call's to the one that took its place.
        """
        return dict(self._readings(result, instead))

    def _readings(self, result: Any, instead: Mapping[int, Any]) -> Iterator[tuple[str, Any]]:
        containers = (instead.get(id(each), each) for each in self._call.arguments.containers)
        older = {*self._guards.ids, *map(id, containers)}
        flattener = trees.Flattener(older, objects=True, unwrap=unwrap)
        paths = trees.leaf_paths(flattener.add(result), "result")
        effects = ((name, instead.get(id(each), each)) for name, each in self.effects.items())
        for name, value in (*zip(paths, flattener.leaves, strict=True), *effects):
            # State that is only handed back is the same object in any run.
            is_state = id(value) in self._guards.ids and name not in self.effects
            if self._semantics.is_host_array(value) and not is_state:
                value = np.asarray(value)
                yield name, Reading(value.dtype.name, value)
                continue
            yield name, reading(Operand.of(value)) if find_owner(value) and not is_state else value


@contextmanager
def alone(program: Program, error: Callable[[], Exception]) -> Iterator[None]:
    """Make other threads wait while a dry run lasts, or raise `error()` if some cannot.

    They would see its writes, and lose their own writes and draws as it is undone. The caller holds
    the lock of the program's fence.
    """
    has_others = has_other_threads()
    with Hold().closed_after("A trial replay") as hold:
        if not (hold.begin() and hold.await_operators()):
            raise error()
        try:
            yield
        finally:
            if has_others:  # which have streams of their own
                program.device.synchronize(program.backend.stream_handle(program.device.index))


def reading(operand: Operand) -> Reading:
    """Copy an array to the host, in a type that NumPy can compute with."""
    dtype = operand.layout.dtype
    layout = operand.layout._replace(dtype=numpy_dtype(dtype).name)
    values = portable.to_numpy(Array(operand.backend, layout, operand.storage))
    if dtype == "bfloat16":  # the upper half of a float32
        values = np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return Reading(dtype, values)
