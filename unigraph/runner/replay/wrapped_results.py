"""Refuses the results that involve wrapper arrays, and that a replay could not make as eager does.

A replay makes a wrapper again from its inner arrays and a copy of its metadata. That loses whatever
else ties the wrapper to other objects.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from unigraph import trees
from unigraph.backend import Backend, wrappers
from unigraph.backend.memory import family_of
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.guards.guard_set import GuardSet


def require_rebuildable(
    backend: Backend, result: trees.Flattener, given: list[Any], guards: GuardSet, older: set[int]
) -> None:
    """Refuse a result that rebuilt wrappers would change.

    `given` has the call's arguments, and `older` the ids of those and of the state.
    """
    for each in (*result.wrappers, *filter(wrappers.is_wrapper, result.leaves)):
        if id(each) not in older and (obstacle := wrappers.obstacle(each)):
            raise refusal(Code.RESULT, f"a result {obstacle}", "Return plain arrays, or detach it")
    if not (result.wrappers or guards.wrappers or any(map(wrappers.is_wrapper, given))):
        return
    if backend.semantics.autograd:
        made = [each for each in _outermost(result) if id(each) not in older]
        state = (*guards.wrappers, *(each.array for each in guards.arrays))
        _require_no_views(backend, made, (*given, *state))
    _require_own_metadata(result, given, older)


def _outermost(result: trees.Flattener) -> list[Any]:
    """Return the wrappers, and the leaves that stand somewhere outside them."""
    times = Counter(map(id, result.leaves))
    times.subtract(id(each) for _, inner in result.unwrapped for each in inner.values())
    return result.wrappers + [each for each in result.leaves if times[id(each)] > 0]


def _require_no_views(backend: Backend, made: list[Any], older: Iterable[Any]) -> None:
    """Refuse a new array that autograd knows as a view of another, if either is a wrapper."""
    families: dict[int, dict[int, Any]] = {}
    for each in filter(backend.owns, made):
        families.setdefault(family_of(backend, each), {})[id(each)] = each
    for each in filter(backend.owns, older):
        families.get(family_of(backend, each), {})[id(each)] = each
    for members in families.values():
        if len(members) > 1 and any(map(wrappers.is_wrapper, members.values())):
            raise refusal(
                Code.RESULT,
                "a result is a view that ties an array subclass to another array",
                "Take the view outside the call",
            )


def _require_own_metadata(result: trees.Flattener, given: list[Any], older: set[int]) -> None:
    """Refuse a new wrapper whose metadata could be changed through anything else."""
    taken = {*older, *map(id, result.containers)}
    for wrapping, _ in filter(None, map(wrappers.unwrap, given)):
        taken.update(wrapping.mutable)
    for wrapping, _ in result.unwrapped:
        if not taken.isdisjoint(wrapping.mutable):
            raise refusal(
                Code.RESULT,
                "a result of an array subclass shares metadata that can change",
                "Give it a copy, or keep the metadata in a frozen dataclass",
            )
        taken.update(wrapping.mutable)
