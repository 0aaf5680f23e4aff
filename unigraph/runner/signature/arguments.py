"""A call's arguments, flattened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Set
from itertools import chain
from typing import Any

from unigraph import trees
from unigraph.backend.wrappers import unwrap

GRADIENTS = "the gradients"
REBOUND = "the state that it changes"
CARRIED = (GRADIENTS, REBOUND)
"""The keywords under which those travel. The function is never given them."""


class Arguments:
    """The arguments taken apart into leaves. Objects of the `opened` classes are containers too."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: list[str],
        opened: frozenset[type] = frozenset(),
        closed: Set[int] = frozenset(),
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self.names = [*names, *kwargs]
        self.opened = opened
        self.closed = closed | {id(args[0])} if names[:1] == ["self"] else closed
        flattener = trees.Flattener(self.closed, kinds=opened, unwrap=unwrap)
        self.leaves, self.containers = flattener.leaves, flattener.containers
        self.tuples, self.wrappers = flattener.tuples, flattener.wrappers
        self.unwrapped = flattener.unwrapped
        self.owners: list[str] = []
        """For each leaf, the name of the argument that holds it."""
        specs = []
        for name, value in zip(self.names, (*args, *kwargs.values()), strict=True):
            specs.append(flattener.add(value))
            self.owners += [name] * (len(self.leaves) - len(self.owners))
        self.kinds = list(map(type, self.containers))
        self.spec = trees.Branch(tuple, None, tuple(kwargs), (), tuple(specs))

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that the caller has passed, without what is carried."""
        return {name: value for name, value in self.kwargs.items() if name not in CARRIED}

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.keywords)

    def carrying(self, carried: dict[str, Any]) -> Arguments:
        kwargs = self.kwargs | carried
        return self._with(self.args, kwargs, self.closed)

    def closing(self, ids: Iterable[int]) -> Arguments:
        return self._with(self.args, self.kwargs, self.closed | set(ids))

    def _with(self, args: tuple[Any, ...], kwargs: dict[str, Any], closed: Set[int]) -> Arguments:
        return Arguments(args, kwargs, self.names[: len(args)], self.opened, closed)

    @property
    def parts(self) -> list[Any]:
        """The leaves, containers, tuples and wrapper arrays: all that a result may refer to.

        `Parts` and the extension list them in this order too.
        """
        return self.leaves + self.containers + self.tuples + self.wrappers

    def release(self) -> None:
        """Empty `leaves` and `tuples`, so that a call frees each array as it replaces it."""
        self.leaves.clear()
        self.tuples.clear()
        self.wrappers.clear()
        self.unwrapped.clear()

    def passed(self) -> list[Any]:
        """Return the containers, tuples and wrappers that the caller has passed itself."""
        flattener = trees.Flattener(self.closed, kinds=self.opened, unwrap=unwrap)
        for name, value in zip(self.names, (*self.args, *self.kwargs.values()), strict=True):
            if name not in CARRIED:
                flattener.add(value)
        return flattener.containers + flattener.tuples + flattener.wrappers

    def records(self) -> list[Any]:
        """The objects that were opened."""
        return (
            [each for each in self.containers if type(each) in self.opened] if self.opened else []
        )

    def gradient_leaves(self) -> dict[int, int]:
        """Return the places of the carried gradients that are no wrappers, by their leaves."""
        if GRADIENTS not in self.owners:
            return {}
        spec, number = self.spec.children[self.names.index(GRADIENTS)], self.owners.index(GRADIENTS)
        assert isinstance(spec, trees.Branch)
        places = {}
        for at, child in enumerate(spec.children):
            if child is None:
                places[number] = at
            number += 1 if child is None else len(list(trees.leaf_paths(child, "")))
        return places

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        values, count = trees.rebuild(self.spec, leaves), len(self.args)
        kwargs = dict(zip(self.kwargs, values[count:], strict=True))
        return self._with(values[:count], kwargs, self.closed)

    def paths(self) -> list[str]:
        paths: list[str] = []
        totals, met = Counter(self.names), Counter[str]()
        for spec, name in zip(self.spec.children, self.names, strict=True):
            index = f"[{met[name]}]" if totals[name] > 1 else ""
            met[name] += 1
            if name == REBOUND and isinstance(spec, trees.Branch):  # by the state's own paths
                paths += chain(*map(trees.leaf_paths, spec.children, spec.keys or ()))
            else:
                paths += trees.leaf_paths(spec, name + index)
        return paths

    def labels(self) -> list[str]:
        """What a message calls each leaf."""
        pairs = zip(self.owners, self.paths(), strict=True)
        return [path if owner == REBOUND else f"argument {path}" for owner, path in pairs]

    def changed_wrappers(self) -> list[Any]:
        """Return the wrappers that have been given other metadata, or other inner arrays."""
        pairs = zip(self.wrappers, self.unwrapped, strict=True)
        return [each for each, old in pairs if _state_of(unwrap(each)) != _state_of(old)]

    def changed(self) -> bool:
        """Whether a container among the arguments has been changed since they were taken apart."""
        now = self._with(self.args, self.kwargs, self.closed)
        return now.spec != self.spec or any(
            a is not b for a, b in zip(now.leaves, self.leaves, strict=True)
        )


def _state_of(unwrapped: trees.Unwrapped | None) -> object:
    return unwrapped and (unwrapped[0], *map(id, unwrapped[1].values()))
