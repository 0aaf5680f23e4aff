"""Keeps a container that an eager function has kept in step with the one that the call changes.

A replay gives the function a container of its own making. If the function keeps that, the call is
finished eagerly, where its Python makes the container again. In eager the two would be one.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.runner.guards.edits import are_same


def containers_in(
    args: tuple[Any, ...], kwargs: dict[str, Any], state: Container[int]
) -> list[Any]:
    """Return the mutable containers among a call's arguments, other than state."""
    flattener = trees.Flattener(state, objects=True)
    for each in (*args, *kwargs.values()):
        flattener.add(each)
    return flattener.containers


class Contents(NamedTuple):
    """The keys, items and attributes that a container had."""

    parts: list[Any]

    @classmethod
    def of(cls, container: Any) -> Contents:
        items, attributes = trees.contents(container)
        values = items.values() if type(items) is dict else ()
        return cls([*items, *values, *attributes, *attributes.values()])

    def are_in(self, container: Any) -> bool:
        return are_same(self.parts, Contents.of(container).parts)


class KeptContainers:
    def __init__(self) -> None:
        self._pairs: list[tuple[Any, Any, Contents]] = []

    def pair(self, kept: list[Any], remade: list[Any]) -> None:
        """Take each of a replay's containers for the one that the call has made in its place."""
        if list(map(type, kept)) == list(map(type, remade)):
            self._pairs = [
                (old, new, Contents.of(old)) for old, new in zip(kept, remade, strict=True)
            ]
            self.update()

    def update(self) -> None:
        """Copy what the eager function has changed to the call's containers, and the rest back."""
        for at, (kept, remade, contents) in enumerate(self._pairs):
            source, target = (remade, kept) if contents.are_in(kept) else (kept, remade)
            trees.set_contents(target, *trees.contents(source))
            self._pairs[at] = kept, remade, Contents.of(kept)
