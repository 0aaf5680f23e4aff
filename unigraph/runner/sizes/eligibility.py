"""Decides from a warm-up whether a call can be listed, and which of its state grows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unigraph.backend import Backend, Semantics
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.slot import Slot
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.signature.sealed import may_be_sealed
from unigraph.runner.sizes.sample import Parts
from unigraph.runner.state.rebinding import slots_for_all_changes


def objection(done: WarmUp) -> Fallback | None:
    """Return what rules a listing out, other than a change to Python's state."""
    findings, guards = done.findings, done.guards
    usage = guards.usage
    causes = {
        "it needs gradients": findings.needs_gradients,
        "it draws random numbers": findings.has_drawn,
        "it has effects or eager breaks": findings.breaks,
        "it may run kernels that are not PyTorch's own": (
            guards.foreign or findings.uses_extensions or usage.assumes_all
        ),
        "it has an operator that a function mode would change": not findings.host.may_be_traced,
        "it may tell a changing size from a number, by type() or is": usage.tells_tracers,
        "it is a whole loop, whose path would seldom come again": done.is_whole_loop,
        "it uses an array subclass that holds other arrays": findings.uses_wrappers,
        "it computes with ids": usage.computes_with_ids,
    }
    cause = next((text for text, holds in causes.items() if holds), None)
    return done.fallback or (Fallback(Code.CAPTURE, cause) if cause else None)


def writes_older(done: WarmUp, leaves: Sequence[Any], semantics: Semantics) -> bool:
    """Return whether a call has written in place to its state, or to one of these leaves."""
    arrays = filter(semantics.traits_of, (*leaves, *(each.array for each in done.guards.arrays)))
    written = done.findings.written
    return bool(written) and not written.isdisjoint(map(semantics.memory_of, arrays))


def growing_slots(done: WarmUp, backend: Backend) -> list[Slot]:
    """Return the slots that a call has rebound, if an array changed shape and nothing else did."""
    if not done.findings.mutations or done.findings.rebound:
        return []
    slots = slots_for_all_changes(done.guards, backend, may_resize=True)
    return [] if any(each.grows for each in slots) else list(slots)


def shares_with_state(parts: Parts, guards: GuardSet) -> bool:
    """Return whether the code could reach a part of its arguments as state too, and tell."""
    copied: list[Any] = []  # besides the containers
    if guards.usage.compares_identity:
        copied = [*parts.tuples, *(each for each in parts.leaves if may_be_sealed(type(each)))]
    is_apart = guards.ids.keys().isdisjoint(map(id, (*parts.containers, *copied)))
    return not (is_apart and guards.identities.isdisjoint(map(id, parts.leaves)))
