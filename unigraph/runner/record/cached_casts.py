"""Keeps a graph from seeing a weight's update, where eager code would not.

Autocast casts a weight once in a block. If the program updates the weight inside that block, eager
goes on with the old cast, while a graph would cast the new value.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from unigraph.backend import Semantics
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet


def weights_of(semantics: Semantics, guards: GuardSet) -> list[Any]:
    """Return the arrays of a call's state that need gradients."""
    own = (each.array for each in guards.arrays if each.backend.semantics is semantics)
    return list(filter(semantics.requires_gradient, own))


def objection(
    semantics: Semantics, guards: GuardSet, just_cast: Set[int] = frozenset()
) -> Fallback | None:
    """Return a fallback if a weight has changed since its cached cast was made.

    Weights that a call has `just_cast` do not count. A training step updates them afterwards, and
    its block may end before they are used again.
    """
    weights = [e for e in weights_of(semantics, guards) if not _is_in(just_cast, semantics, e)]
    if (stale := semantics.with_stale_cast(weights)) is None:
        return None
    path = readable(next(each.path for each in guards.arrays if each.array is stale))
    return Fallback(
        Code.STATE,
        f"{path} was updated inside an autocast block, which goes on using its old value",
        "End the block before the update, or pass cache_enabled=False",
        stops_parts=True,
    )


def writes_weights(semantics: Semantics, guards: GuardSet, written: Set[int]) -> bool:
    """Return whether the memory that a call has `written` holds a weight."""
    return any(_is_in(written, semantics, each) for each in weights_of(semantics, guards))


def _is_in(memory: Set[int], semantics: Semantics, array: Any) -> bool:
    # A backend that notes no memory need not have `memory_of`.
    return bool(memory) and semantics.memory_of(array) in memory
