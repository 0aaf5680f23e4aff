"""Compares a padded replay with the unpadded eager call. Only the eager call's effects stay."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from unigraph.backend.memory import Ranges
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.location import Location
from unigraph.runner.buckets.padding import Padding, Shapes
from unigraph.runner.buckets.rounding import allowance, coarsest_type
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.hold import BrokenHoldError
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.options import Options
from unigraph.runner.passes.dry_run import DryRun, Reading, alone
from unigraph.runner.passes.verify import (
    NOT_ALONE,
    TOLERANCES,
    Verdict,
    call_like,
    difference,
    maybe_borrowed,
)
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import Call
from unigraph.trees import Flattener

_MOST_COMPARED = 2 << 30  # bytes of arguments and state, which the host holds three times


class Unpaddable(Exception):
    """Says, before a call has had any effect, that it has to be made at its real size."""

    def __init__(self, reason: str, remedy: str, where: Location | None = None) -> None:
        super().__init__(reason)
        self.fallback = Fallback(Code.PADDING, reason, remedy, where)


class Comparison(NamedTuple):
    verdict: Verdict
    real: Shapes
    padded: Shapes
    is_telling: bool
    """False if the two could well have agreed by chance, as indices, zeros and branches do."""
    obstacle: Fallback | None
    """Why the graph may serve no padded call, even if the two agree."""


def eager_breaks() -> Unpaddable:
    return Unpaddable(
        "it has an eager break, which cannot run a second time to check the padding",
        "Graph the parts around the break, each with buckets",
    )


def compare(
    executable: Executable,
    call: Call,
    guards: GuardSet,
    padding: Padding,
    function: Callable[..., Any],
    options: Options,
) -> Comparison:
    """Make the unpadded call, after a replay of the padded `call` that is undone."""
    _require_undoable(executable, guards, padding)
    own = padding.counterparts()
    with ExitStack() as held:
        held.enter_context(executable.program.fence.lock)
        exposed = maybe_borrowed([*call.copied.values(), *padding.originals()], options)
        try:
            with alone(executable.program, lambda: Refusal(NOT_ALONE)):
                dry_run = DryRun(executable, call, guards, exposed)
                dry_run.effects = _worth_reading(dry_run.effects, executable, call)
                before = dry_run.read(None, own)
                with dry_run.replayed(executable) as graph:
                    theirs, has_drawn = dry_run.read(graph), dry_run.snapshot.has_drawn()
        except (BrokenHoldError, GuardFailure, Unpaddable):
            raise
        except Exception as error:  # such as no memory for the copies; the real call may work
            refused = error.fallback if isinstance(error, Refusal) else None
            if refused and (refused.code is Code.GRADIENTS or refused is NOT_ALONE):
                raise  # the graph awaits a backward, or a thread is busy, which will pass
            reason = f"a padded replay could not be checked: {type(error).__name__}: {error}"
            raise Unpaddable(reason, "Choose another fill, or smaller buckets") from error
        if has_drawn:
            reason = "it draws random numbers, which differ with the size"
            raise Unpaddable(reason, "Turn dropout off, or draw outside the function")
        if not executable.written.extents:  # so other threads' replays cannot disturb the check
            held.close()
        was_guarded = guards.check()
        eager, outcome = call_like(executable, function, padding.original)
        ours = dry_run.read(outcome, own)
    graph = graph[0] if executable.has_effects else graph
    closed, obstacle = {*guards.ids, *own, *map(id, own.values())}, None
    if padding.original.changed() or (was_guarded and not guards.check()):
        reason = "only its unpadded call changes Python's state"
        obstacle = Fallback(Code.PADDING, reason, "Make that change outside the function")
    if _returns_other_aliases(eager, graph, closed, padding):
        reason = "a result shares memory with an argument, of which it would get a padded copy"
        obstacle = Fallback(Code.PADDING, reason, "Return a clone of that result")
    program = executable.program
    types = [*{each.layout.dtype for op in program.ops for each in op.reads}]
    types += (each.dtype for each in ours.values() if isinstance(each, Reading))
    if program.has_untraced_nodes():  # such kernels may read any of the state
        types += (each.backend.layout(each.array).dtype for each in guards.arrays)
    if program.backend.semantics.uses_tf32({each.name or "" for each in program.ops}):
        types.append("tf32")
    precision = coarsest_type(types)
    mismatch = _mismatch(before, ours, theirs, own, precision, options)
    if executable.backward and not mismatch:
        mismatch = _poison(ours, theirs)
    has_branches = executable.playback and executable.playback.last_check >= 0
    return Comparison(
        Verdict(eager, graph, mismatch),
        _shapes(eager, closed, guards),
        _shapes(graph, closed, guards),
        not has_branches and _is_telling(before, ours),
        obstacle,
    )


def _require_undoable(executable: Executable, guards: GuardSet, padding: Padding) -> None:
    if executable.has_eager_calls:
        raise eager_breaks()
    if executable.uses_collectives:
        reason = "it has a collective, which cannot run a second time to check the padding"
        raise Unpaddable(reason, "Pad the arguments yourself, or move the collective out")
    if executable.uses_raw_pointers:
        reason = "a kernel's writes through a raw pointer cannot be undone, to check the padding"
        raise Unpaddable(reason, "Wrap the pointer with ug.from_pointer")
    if executable.retained:
        reason = "it retains the gradient of an argument, of which it may get a padded copy"
        raise Unpaddable(reason, "Call retain_grad() outside the function")
    needs = (each.backend.semantics.requires_gradient(each.array) for each in padding.originals())
    if guards.usage.reads_gradients and any(needs):
        reason = "it may set the gradient of an argument, of which it would get a padded copy"
        raise Unpaddable(reason, "Detach that argument, or call backward() outside")


def _returns_other_aliases(eager: Any, graph: Any, closed: set[int], padding: Padding) -> bool:
    """Return whether only one of the results has an array in a padded argument's own memory."""
    own = padding.counterparts()
    for want, got in zip(_leaves(eager, closed), _leaves(graph, closed), strict=False):
        if id(got) in own:
            if own[id(got)] is not want:
                return True
        elif find_owner(want) and padding.shares_memory_with(
            Ranges([Operand.of(want).layout.extent])
        ):
            return True
    return False


def _worth_reading(effects: dict[str, Any], executable: Executable, call: Call) -> dict[str, Any]:
    """Leave out the static arguments and parameters that the call only reads.

    An opaque kernel counts as writing all that it can reach, and a whole model is too much to
    compare on the host. Without gradients, such a kernel is taken to leave parameters alone.
    """
    known = {*map(id, executable.versioned_state), *(id(e.array) for e in call.copied.values())}
    spares_parameters = executable.program.has_untraced_nodes() and not executable.carried
    kept, nbytes = {}, 0
    for name, each in effects.items():
        _, backend, layout = Operand.of(each)
        is_spared = spares_parameters and backend.semantics.is_parameter(each)
        if id(each) in known or (executable.written.overlaps(layout.extent) and not is_spared):
            kept[name], nbytes = each, nbytes + layout.nbytes
    if nbytes > _MOST_COMPARED:
        reason = f"it may write over {_MOST_COMPARED >> 30} GiB, too much to check the padding by"
        raise Unpaddable(reason, "Pass it only the part that it writes, or pad it yourself")
    return kept


def _mismatch(
    before: dict[str, Any],
    ours: dict[str, Any],
    theirs: dict[str, Any],
    own: dict[int, Any],
    precision: str,
    options: Options,
) -> str | None:
    """Say where the padded call's readings, cut to the real shapes, first differ from eager's."""
    if list(ours) != list(theirs):
        return "the results have different structures"
    for name in ours:
        want, got = _as_reading(ours[name]), _as_reading(own.get(id(theirs[name]), theirs[name]))
        extra: Any = 0.0
        if isinstance(want, Reading) and isinstance(got, Reading):
            if want.values.ndim == got.values.ndim:
                head: Any = (*map(slice, want.values.shape), ...)
                got = got._replace(values=got.values[head])
            if (want.dtype, want.values.shape) == (got.dtype, got.values.shape):
                if np.array_equal(want.values, got.values):
                    continue
                if options.rtol is None and options.atol is None:
                    extra = allowance(want, got, before.get(name), precision)
        if how := difference(want, got, options, extra):
            return f"{name} {how}"
    return None


def _as_reading(value: Any) -> Any:
    """A float may have been read from the device, so it has a float32's tolerance."""
    return Reading("float32", np.array(value)) if isinstance(value, float) else value


def _poison(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Find NaN or infinity in a result's padding, which the backward would multiply by zero."""
    for name, got in theirs.items():
        is_result = name.startswith("result") and isinstance(got, Reading)
        if is_result and np.isfinite(ours[name].values).all() and not np.isfinite(got.values).all():
            return f"the padding of {name} is not finite, which would reach the gradients"
    return None


def _is_telling(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Return whether all that a call computed is continuous, and large enough to show an error."""
    for name, value in after.items():
        value, old = _as_reading(value), before.get(name)
        if isinstance(value, int):
            return False
        if not isinstance(value, Reading):
            continue
        if isinstance(old, Reading) and np.array_equal(old.values, value.values):
            continue  # an argument or state that was left alone
        if value.dtype not in TOLERANCES:
            return False
        if not (np.abs(value.values) > TOLERANCES[value.dtype][1]).any():
            return False
    return True


def _leaves(result: Any, closed: set[int]) -> list[Any]:
    flattener = Flattener(closed, objects=True)
    flattener.add(result)
    return flattener.leaves


def _shapes(result: Any, closed: set[int], guards: GuardSet) -> Shapes:
    return {
        at: tuple(leaf.shape) if isinstance(leaf, np.ndarray) else Operand.of(leaf).layout.shape
        for at, leaf in enumerate(_leaves(result, closed))
        if id(leaf) not in guards.ids and (isinstance(leaf, np.ndarray) or find_owner(leaf))
    }
