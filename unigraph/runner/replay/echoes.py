"""Finds echoes: the tuples and containers that an eager function is given, and returns.

A capture stands a new object in for each part of the result, so the rest of its graph takes an echo
for a copy. `is`, a write or the caller could tell the two apart.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

from unigraph import trees


def parts_in(values: Iterable[Any], state: Container[int]) -> list[Any]:
    """Return the mutable containers within some values, then the non-empty tuples, less state."""
    flattener = trees.Flattener(state, objects=True)
    for each in values:
        flattener.add(each)
    return flattener.containers + flattener.tuples


def echoes_in(result: Any, arguments: Iterable[Any], state: Container[int]) -> dict[int, Any]:
    """Return the echoes in a result, by their positions in `parts_in(arguments)`."""
    returned = set(map(id, parts_in([result], state)))
    return {at: each for at, each in enumerate(parts_in(arguments, state)) if id(each) in returned}


def may_echo(result: trees.TreeSpec, arguments: Iterable[trees.TreeSpec]) -> bool:
    """Return whether a result of this structure could hold a part of such arguments."""
    given = {form for each in arguments for form in _forms_in(each)}
    return not given.isdisjoint(_forms_in(result))


def _forms_in(spec: trees.TreeSpec) -> Iterator[tuple[type, int]]:
    if isinstance(spec, trees.Branch):
        yield spec.kind, len(spec.children)
        for child in spec.children:
            yield from _forms_in(child)
