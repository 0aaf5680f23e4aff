"""Replays whose effects are undone, to compare a graph with eager or with another graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from unigraph import portable, trees
from unigraph.backend import Array, Layout, Storage
from unigraph.backend.memory import without_broadcast
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.driver.layout import numpy_dtype
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.inputs.call import Call
from unigraph.runner.replay.executable import Executable


class Reading(NamedTuple):
    dtype: str
    values: np.ndarray[Any, Any]


class DryRun:
    """Saves all that an executable may write for this call, and the random states."""

    def __init__(self, executable: Executable, call: Call, guards: GuardSet) -> None:
        backend, device = executable.program.backend, executable.program.device.index
        self._call, self._guards, self._mark = call, guards, guards.mark()
        self._semantics = backend.semantics
        layouts = [Layout.of_bytes(extent, device) for extent in executable.written.extents]
        layouts += (
            without_broadcast(call.copied[each.leaf].layout)
            for each in executable.inputs
            if each.may_be_written
        )
        regions = [Array(backend, each, Storage(each.extent, None)) for each in layouts]
        self._saved = [(region, portable.empty(like=region)) for region in regions]
        for region, copy in self._saved:
            portable.copy(copy, region)
        paths, operands = call.arguments.paths(), call.copied | call.in_place
        self._effects = {f"argument {paths[n]}": each.array for n, each in operands.items()}
        self._effects |= {
            readable(each.path): each.array
            for each in guards.arrays
            if executable.written.overlaps(each.storage.extent)
        }

    @contextmanager
    def replayed(self, executable: Executable) -> Iterator[Any]:
        """Gives a replay's result, and undoes its effects after the block."""
        try:
            yield executable.replay(self._call, is_dry_run=True)
        finally:
            self._undo()

    def _undo(self) -> None:
        for region, copy in self._saved:
            portable.copy(region, copy)
        for each in self._mark:
            if each.change():
                each.restore()

    def read(self, result: Any) -> dict[str, Any]:
        """A call's result and its effects, on the host, by name."""
        return dict(self._readings(result))

    def _readings(self, result: Any) -> Iterator[tuple[str, Any]]:
        closed = {*self._guards.ids, *map(id, self._call.arguments.containers)}
        flattener = trees.Flattener(closed, objects=True)
        paths = trees.leaf_paths(flattener.add(result), "result")
        for name, value in (*zip(paths, flattener.leaves, strict=True), *self._effects.items()):
            # State that is only handed back is the same object in any run.
            is_state = id(value) in self._guards.ids and name not in self._effects
            if self._semantics.is_host_array(value) and not is_state:
                value = np.asarray(value)
                yield name, Reading(value.dtype.name, value)
                continue
            yield name, _reading(Operand.of(value)) if find_owner(value) and not is_state else value


def _reading(operand: Operand) -> Reading:
    dtype = operand.layout.dtype
    layout = operand.layout._replace(dtype=numpy_dtype(dtype).name)
    values = portable.to_numpy(Array(operand.backend, layout, operand.storage))
    if dtype == "bfloat16":  # the upper half of a float32
        values = np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return Reading(dtype, values)
