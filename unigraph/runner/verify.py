"""Compares a replay with an eager call from the same start. Only the eager call's effects stay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unigraph.errors import UnsupportedError
from unigraph.runner import gradients
from unigraph.runner.call import Call
from unigraph.runner.options import Options
from unigraph.runner.plan import Plan
from unigraph.runner.state import Snapshot
from unigraph.runner.trial import Reading, Trial
from unigraph.values import same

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


def verify(
    plan: Plan, call: Call, state: Snapshot, run_eagerly: Callable[[], Any], options: Options
) -> Verdict:
    if plan.uses_raw_pointers:
        raise UnsupportedError(
            "verify cannot undo a kernel's writes through a raw pointer, so it cannot run the call "
            "twice. Wrap the pointer with ug.from_pointer, or turn verify off."
        )
    if plan.uses_collectives or plan.program.has_breaks:
        what = "collectives" if plan.uses_collectives else "eager functions"
        raise UnsupportedError(
            f"verify makes a call twice, and {what} must run exactly once. Turn it off."
        )
    with plan.program.fence.lock:
        trial = Trial(plan, call, state)
        with trial.replayed(plan) as graph:
            theirs = trial.read(graph)
        eager = run_eagerly()
        ours = trial.read((eager, gradients.read(plan.slots.owners())) if plan.slots else eager)
    graph = graph[0] if plan.slots else graph
    if list(ours) != list(theirs):
        return Verdict(eager, graph, "the results have different structures")
    mismatches = ((name, _difference(ours[name], theirs[name], options)) for name in ours)
    return Verdict(eager, graph, next((f"{name} {how}" for name, how in mismatches if how), None))


def _difference(eager: Any, graph: Any, options: Options) -> str | None:
    if not (isinstance(eager, Reading) and isinstance(graph, Reading)):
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
