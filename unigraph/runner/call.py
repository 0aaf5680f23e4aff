"""One call's arguments: which are arrays, and the key under which its graph is cached."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.backend.memory import ALIGNMENT, overlapping
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.runner.report import Blocker
from unigraph.values import is_plain_type, token

GRADIENTS = "the gradients"
"""The keyword under which they travel. The function is never given it."""


class Arguments:
    """The arguments taken apart into leaves."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]) -> None:
        self.args, self.kwargs = args, kwargs
        self.names = [*names, *kwargs]
        flattener = trees.Flattener(closed=[id(args[0])] if names[:1] == ["self"] else ())
        self.leaves, self.containers = flattener.leaves, flattener.containers
        self.owners: list[str] = []
        """For each leaf, the name of the argument that holds it."""
        forms = []
        for name, value in zip(self.names, (*args, *kwargs.values()), strict=True):
            forms.append(flattener.add(value))
            self.owners += [name] * (len(self.leaves) - len(self.owners))
        self.form = trees.Branch(tuple, None, tuple(kwargs), (), tuple(forms))

    def call(self, function: Callable[..., Any]) -> Any:
        kwargs = {name: value for name, value in self.kwargs.items() if name != GRADIENTS}
        return function(*self.args, **kwargs)

    def gradient_leaves(self) -> list[int]:
        return [number for number, owner in enumerate(self.owners) if owner == GRADIENTS]

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        values, count = trees.rebuild(self.form, leaves), len(self.args)
        kwargs = dict(zip(self.kwargs, values[count:], strict=True))
        return Arguments(values[:count], kwargs, self.names[:count])

    def paths(self) -> list[str]:
        paths: list[str] = []
        for at, (form, name) in enumerate(zip(self.form.children, self.names, strict=True)):
            index = f"[{self.names[:at].count(name)}]" if self.names.count(name) > 1 else ""
            paths += trees.leaf_paths(form, name + index)
        return paths

    def changed(self) -> bool:
        """Whether a container among the arguments has been changed since they were taken apart."""
        now = Arguments(self.args, self.kwargs, self.names[: len(self.args)])
        return now.form != self.form or any(
            a is not b for a, b in zip(now.leaves, self.leaves, strict=True)
        )


class Call:
    """Arguments sorted by how a graph gets them. Each collection goes by the leaf's number.

    `pinned` arrays are used in place because they share memory with the function's state.
    """

    def __init__(
        self, arguments: Arguments, static: Collection[str], pinned: Collection[int] = ()
    ) -> None:
        self.arguments, self.pinned = arguments, pinned
        self.copied: dict[int, Operand] = {}
        self.in_place: dict[int, Operand] = {}
        self.repeats: dict[int, int] = {}
        """Arrays that are passed again, and their first leaf."""
        self.objects: list[int] = []
        self.differentiable: list[int] = []
        self.by_identity: list[Any] = []
        self.tokens: list[object] = []
        first: dict[int, int] = {}
        statics = {
            id(leaf)
            for leaf, name in zip(arguments.leaves, arguments.owners, strict=True)
            if name in static
        }
        for number, leaf in enumerate(arguments.leaves):
            kind: type = type(leaf)
            if is_plain_type(kind):
                self.tokens.append(token(leaf))
            elif find_owner(leaf) is None:
                self.tokens.append(self._add_object(number, leaf))
            elif first.setdefault(id(leaf), number) != number:
                self.repeats[number] = first[id(leaf)]
                self.tokens.append(first[id(leaf)])
            else:
                self.tokens.append(
                    self._add_array(number, leaf, id(leaf) in statics, number in pinned)
                )
        self.groups = overlapping({n: each.layout.extent for n, each in self.copied.items()})

    def _add_object(self, number: int, leaf: Any) -> object:
        if (
            isinstance(leaf, np.ndarray)
            or hasattr(type(leaf), "__dlpack__")
            or hasattr(type(leaf), "data_ptr")
        ):
            raise Blocker(
                f"argument {self.arguments.paths()[number]} is a host array, or one that no "
                "usable backend owns",
                "Move it to the device first, as with ug.asarray",
            )
        self.objects.append(number)
        # A bound method is made anew at each lookup.
        parts = (leaf.__self__, leaf.__func__) if type(leaf) is MethodType else (leaf,)
        self.by_identity += parts
        return ("object", *map(id, parts))

    def _add_array(self, number: int, leaf: Any, is_static: bool, is_pinned: bool) -> object:
        try:
            operand = Operand.of(leaf)
            if operand.layout.nbytes and not operand.layout.address:
                raise TypeError("It has no memory. Pass an array that does")
        except (TypeError, RuntimeError) as error:
            cause = f"argument {self.arguments.paths()[number]} has no plain layout"
            raise Blocker(cause, str(error).rstrip(".")) from None
        _, backend, layout = operand
        semantics = backend.semantics
        traits = (backend, type(leaf), semantics.requires_gradient(leaf))
        if traits[-1]:
            self.differentiable.append(number)
        if is_pinned:
            self.in_place[number] = operand
            return layout, traits
        if is_static or semantics.is_parameter(leaf):
            self.in_place[number] = operand
            self.by_identity.append(leaf)
            return id(leaf), layout, traits
        if not semantics.can_copy(leaf):
            raise Blocker(
                f"argument {self.arguments.paths()[number]} is of a subclass or has attributes, "
                "which a copy would lack",
                "Pass a plain array, or name the argument in static=",
            )
        self.copied[number] = operand
        return layout[1:], layout.address % ALIGNMENT, traits

    def key(self, modes: object) -> object:
        aliasing = frozenset(
            tuple((number, self.copied[number].layout.address - extent.start) for number in numbers)
            for extent, numbers in self.groups
            if len(numbers) > 1
        )
        return self.arguments.form, tuple(self.tokens), aliasing, modes

    def operands(self) -> list[Operand]:
        return [*self.copied.values(), *self.in_place.values()]
