"""Compares a replay with an eager call from the same start. Only the eager call's effects stay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from unigraph import portable
from unigraph.backend import Array, Backend, Extent, Layout, Storage
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.driver.layout import numpy_dtype
from unigraph.errors import UnsupportedError
from unigraph.runner import trees
from unigraph.runner.call import Call
from unigraph.runner.memory import without_broadcast
from unigraph.runner.options import Options
from unigraph.runner.plan import Plan
from unigraph.runner.state import Snapshot, readable
from unigraph.runner.values import same

_TOLERANCES = {  # (rtol, atol); other types must be equal
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex128": (1e-7, 1e-7),
}


class Verdict(NamedTuple):
    eager: Any
    graph: Any
    mismatch: str | None


class _Reading(NamedTuple):
    dtype: str
    values: np.ndarray[Any, Any]


def verify(
    plan: Plan, call: Call, state: Snapshot, run_eagerly: Callable[[], Any], options: Options
) -> Verdict:
    if plan.uses_raw_pointers:
        raise UnsupportedError(
            "verify cannot undo a kernel's writes through a raw pointer, so it cannot run the call "
            "twice. Wrap the pointer with ug.from_pointer, or turn verify off."
        )
    backend, device = plan.program.backend, plan.program.device.index
    written = [call.copied[each.leaf] for each in plan.inputs if each.may_be_written]
    regions = [_bytes(backend, device, each) for each in plan.written.extents]
    regions += (Array(backend, without_broadcast(each.layout), each.storage) for each in written)
    paths = call.arguments.paths()
    effects = {
        f"argument {paths[n]}": each.array for n, each in (call.copied | call.in_place).items()
    }
    effects |= {
        readable(each.path): each.array
        for each in state.arrays
        if plan.written.overlaps(each.storage.extent)
    }
    with plan.program.fence.lock:
        mark = state.mark()
        saved = [_clone(region) for region in regions]
        graph = plan.replay(call, borrow=False)
        theirs = dict(_read(graph, effects, state))
        for region, copy in zip(regions, saved, strict=True):
            portable.copy(region, copy)
        del saved
        state.restore(mark)
        eager = run_eagerly()
        ours = dict(_read(eager, effects, state))
    if list(ours) != list(theirs):
        return Verdict(eager, graph, "the results have different structures")
    mismatches = ((name, _difference(ours[name], theirs[name], options)) for name in ours)
    return Verdict(eager, graph, next((f"{name} {how}" for name, how in mismatches if how), None))


def _bytes(backend: Backend, device: int, extent: Extent) -> Array:
    layout = Layout.row_major(extent.start, (extent.stop - extent.start,), "uint8", device)
    return Array(backend, layout, Storage(extent, None))


def _clone(array: Array) -> Any:
    copy = portable.empty(like=array)
    portable.copy(copy, array)
    return copy


def _read(result: Any, effects: dict[str, Any], state: Snapshot) -> Iterator[tuple[str, Any]]:
    flattener = trees.Flattener(closed=state.ids, objects=True)
    paths = trees.leaf_paths(flattener.add(result), "result")
    for name, value in (*zip(paths, flattener.leaves, strict=True), *effects.items()):
        yield name, _reading(Operand.of(value)) if find_owner(value) else value


def _reading(operand: Operand) -> _Reading:
    dtype = operand.layout.dtype
    layout = operand.layout._replace(dtype=numpy_dtype(dtype).name)
    values = portable.to_numpy(Array(operand.backend, layout, operand.storage))
    if dtype == "bfloat16":  # the upper half of a float32
        values = np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return _Reading(dtype, values)


def _difference(eager: Any, graph: Any, options: Options) -> str | None:
    if not (isinstance(eager, _Reading) and isinstance(graph, _Reading)):
        return None if same(eager, graph) else f"is {graph!r} in the replay and {eager!r} in eager"
    want, got = eager.values, graph.values
    if (eager.dtype, want.shape) != (graph.dtype, got.shape):
        return f"is {graph.dtype} {got.shape} in the replay and {eager.dtype} {want.shape} in eager"
    if eager.dtype in _TOLERANCES:
        rtol, atol = _TOLERANCES[eager.dtype]
        rtol = rtol if options.rtol is None else options.rtol
        atol = atol if options.atol is None else options.atol
        wrong = ~np.isclose(got, want, rtol, atol, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        errors = np.where(wrong, np.abs(got.astype(complex) - want), 0)
    at = np.unravel_index(errors.argmax(), errors.shape)
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements. The largest error is "
        f"{errors[at]:.6g}, at {tuple(map(int, at))} ({got[at]} in the replay, {want[at]} in eager)"
    )
