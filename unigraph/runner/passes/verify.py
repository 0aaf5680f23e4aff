"""Compares a replay with an eager call from the same start. Only the eager call's effects stay."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from unigraph.backend.operand import Operand
from unigraph.errors import UnsupportedError, VerificationError
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.options import Options
from unigraph.runner.passes.dry_run import DryRun, Reading, alone
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.arguments import GRADIENTS, REBOUND, Arguments
from unigraph.runner.signature.call import Call
from unigraph.runner.state import gradients, rebinding
from unigraph.runner.state.edits import EditWatch
from unigraph.values import same

_REMEDY = (
    "Look for state that unigraph cannot see; or, if the function is not deterministic, loosen "
    "rtol and atol"
)
NOT_ALONE = Fallback(Code.LIMIT, "another thread could notice its check", may_pass=True)
TOLERANCES = {  # (rtol, atol); other types must be equal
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


def mismatch_fallback() -> Fallback:
    return Fallback(Code.MISMATCH, "a replay differed from eager", _REMEDY)


def mismatch_error(name: str, mismatch: str) -> VerificationError:
    return VerificationError(f"A replay of {name} is wrong: {mismatch}. {_REMEDY}.")


def verify(
    executable: Executable,
    call: Call,
    guards: GuardSet,
    function: Callable[..., Any],
    options: Options,
) -> Verdict:
    if executable.uses_raw_pointers:
        raise UnsupportedError(
            "verify cannot undo a kernel's writes through a raw pointer, so it cannot run the call "
            "twice. Wrap the pointer with ug.from_pointer, or turn verify off."
        )
    if executable.uses_collectives or executable.has_eager_calls:
        what = "collectives" if executable.uses_collectives else "eager functions"
        raise UnsupportedError(
            f"verify makes a call twice, and {what} must run exactly once. Turn it off."
        )
    with executable.program.fence.lock:
        with alone(executable.program, lambda: Refusal(NOT_ALONE)):
            exposed = maybe_borrowed(call.copied.values(), options)
            dry_run = DryRun(executable, call, guards, exposed)
            with dry_run.replayed(executable) as graph:
                theirs = dry_run.read(graph)
        eager, outcome = call_like(executable, function, call.arguments)
        ours = dry_run.read(outcome)
    graph = graph[0] if executable.has_effects else graph
    if list(ours) != list(theirs):
        return Verdict(eager, graph, "the results have different structures")
    mismatches = ((name, difference(ours[name], theirs[name], options)) for name in ours)
    return Verdict(eager, graph, next((f"{name} {how}" for name, how in mismatches if how), None))


def maybe_borrowed(arguments: Iterable[Operand], options: Options) -> Iterable[Operand]:
    """Return the arguments if they could be borrowed results, which the next replay overwrites."""
    return arguments if options.may_borrow else ()


def call_like(
    executable: Executable, function: Callable[..., Any], arguments: Arguments
) -> tuple[Any, Any]:
    """Make an eager call. Return its result, and its outcome in the form that a dry run gives."""
    carried = executable.carried
    lengths, watch = rebinding.lengths(carried.slots), EditWatch(arguments.containers)
    result = arguments.call(function)
    left = {
        GRADIENTS: gradients.read(carried.owners()),
        REBOUND: rebinding.left_since(carried.slots, lengths),
    }
    return result, (result, left, watch.edits()) if executable.has_effects else result


def difference(eager: Any, graph: Any, options: Options, allowance: Any = 0.0) -> str | None:
    """Say how two readings differ, if they do. `allowance` adds to `atol`, for each element."""
    if not (isinstance(eager, Reading) and isinstance(graph, Reading)):
        return None if same(eager, graph) else f"is {graph!r} in the replay and {eager!r} in eager"
    want, got = eager.values, graph.values
    if (eager.dtype, want.shape) != (graph.dtype, got.shape):
        return f"is {graph.dtype} {got.shape} in the replay and {eager.dtype} {want.shape} in eager"
    if eager.dtype in TOLERANCES:
        rtol, atol = TOLERANCES[eager.dtype]
        rtol = rtol if options.rtol is None else options.rtol
        atol = atol if options.atol is None else options.atol
        wrong = ~np.isclose(got, want, rtol, atol + allowance, equal_nan=True)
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
