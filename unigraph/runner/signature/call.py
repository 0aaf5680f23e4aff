"""One call's arguments: which are arrays, and the key under which its graph is cached."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from unigraph import trees
from unigraph.backend import wrappers
from unigraph.backend.memory import alignment_of, overlapping
from unigraph.backend.operand import Operand
from unigraph.backend.registry import backend_of, find_owner
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.signature.arguments import GRADIENTS, Arguments
from unigraph.runner.signature.sealed import may_be_sealed
from unigraph.values import is_number, is_plain_type, token


class CallKey(NamedTuple):
    """With the guards, what selects a cache entry."""

    spec: trees.TreeSpec
    tokens: tuple[object, ...]
    aliasing: object
    modes: object
    device: object
    awaiting: int
    """How many earlier calls of this kind, each with a graph, still await their backward."""
    kinds: tuple[Hashable, ...] = ()
    """`Call.kinds`, if the usual graph depends on them and was captured with others."""


class Call:
    """Arguments sorted by how a graph gets them. Each collection goes by the leaf's number.

    `pinned` arrays are used in place because they share memory with the function's state, and
    `identical` ones because the function may tell them from a copy. `traced` numbers, host
    arrays and sealed objects are keyed by their type alone, and a capture gets tracers for them.
    """

    def __init__(
        self,
        arguments: Arguments,
        static: Collection[str],
        pinned: Collection[int] = (),
        identical: Collection[int] = (),
        traced: Collection[int] = (),
    ) -> None:
        self.arguments, self.pinned, self.traced = arguments, pinned, traced
        self._static, self._identical = static, identical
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
            for number, (leaf, name) in enumerate(
                zip(arguments.leaves, arguments.owners, strict=True)
            )
            if name in static or number in identical
        }
        for number, leaf in enumerate(arguments.leaves):
            kind: type = type(leaf)
            if number in traced:
                self.tokens.append(form_of(leaf))
            elif is_plain_type(kind):
                self.tokens.append(token(leaf))
            elif find_owner(leaf) is None:
                self.tokens.append(self._add_object(number, leaf))
            elif trees.may_wrap(kind) and wrappers.is_wrapper(leaf):
                self.tokens.append(self._add_wrapper(number, leaf))
            elif first.setdefault(id(leaf), number) != number:
                self.repeats[number] = first[id(leaf)]
                self.tokens.append(first[id(leaf)])
            else:
                self.tokens.append(
                    self._add_array(number, leaf, id(leaf) in statics, number in pinned)
                )
        self.groups = overlapping({n: each.layout.extent for n, each in self.copied.items()})

    def _add_object(self, number: int, leaf: Any) -> object:
        if isinstance(leaf, np.ndarray) or trees.looks_like_array(type(leaf)):
            raise refusal(
                Code.ARGUMENT,
                f"argument {self.arguments.paths()[number]} is a host array, or one that no "
                "usable backend owns",
                "Move it to the device first, as with ug.asarray",
            )
        self.objects.append(number)
        # A bound method is made anew at each lookup.
        parts = (leaf.__self__, leaf.__func__) if type(leaf) is MethodType else (leaf,)
        self.by_identity += parts
        return ("object", *map(id, parts))

    def _add_wrapper(self, number: int, leaf: Any) -> object:
        """Key a wrapper that was not taken apart by its identity. It is guarded as state is."""
        semantics = backend_of(leaf).semantics
        if not (id(leaf) in self.arguments.closed or semantics.is_parameter(leaf)):
            cause = f"{self.arguments.labels()[number]} {wrappers.obstacle(leaf)}"
            raise refusal(Code.ARGUMENT, cause, "Pass plain arrays, or name it in static=")
        self.objects.append(number)
        self.by_identity.append(leaf)
        return "object", id(leaf)

    def _add_array(self, number: int, leaf: Any, is_static: bool, is_pinned: bool) -> object:
        try:
            operand = Operand.of(leaf)
            if operand.layout.nbytes and not operand.layout.address:
                raise TypeError("It has no memory, and does not flatten. Pass an array that does")
        except (TypeError, RuntimeError) as error:
            cause = f"argument {self.arguments.paths()[number]} has no plain layout"
            raise refusal(Code.ARGUMENT, cause, str(error).rstrip(".")) from None
        _, backend, layout = operand
        semantics = backend.semantics
        traits: tuple[object, ...] = (backend, type(leaf), semantics.requires_gradient(leaf))
        if traits[-1]:
            self.differentiable.append(number)
        if traits[-1] and GRADIENTS in self.arguments.kwargs:  # a backward may go on into it
            traits += (semantics.autograd and semantics.autograd.has_history(leaf),)
        if is_pinned:
            self.in_place[number] = operand
            return layout, traits
        if is_static or semantics.is_parameter(leaf):
            self.in_place[number] = operand
            self.by_identity.append(leaf)
            return id(leaf), layout, traits
        if not semantics.can_copy(leaf):
            raise refusal(
                Code.ARGUMENT,
                f"argument {self.arguments.paths()[number]} is of a subclass or has attributes, "
                "which a copy would lack",
                "Pass a plain array, or name the argument in static=",
            )
        self.copied[number] = operand
        return layout[1:], layout.address % alignment_of(layout), traits

    def with_pinned(self, numbers: Collection[int]) -> Call:
        pinned = {*self.pinned, *numbers}
        return Call(self.arguments, self._static, pinned, self._identical, self.traced)

    def with_identical(self, numbers: Collection[int]) -> Call:
        identical = {*self._identical, *numbers}
        return Call(self.arguments, self._static, self.pinned, identical, self.traced)

    def with_traced(self, numbers: Collection[int]) -> Call:
        traced = {*self.traced, *numbers}
        return Call(self.arguments, self._static, self.pinned, self._identical, traced)

    def with_arguments(self, arguments: Arguments) -> Call:
        return Call(arguments, self._static, self.pinned, self._identical, self.traced)

    def host_arrays(self) -> list[int]:
        """The traced leaves that are arrays."""
        return [each for each in self.traced if not is_keyed_by_type(self.arguments.leaves[each])]

    def sealed(self) -> list[int]:
        """Return the positions of the sealed objects: those that are keyed by class alone."""
        return [each for each in self.traced if may_be_sealed(type(self.arguments.leaves[each]))]

    def among(self, ids: Collection[int]) -> list[int]:
        """The copied arrays that have one of these ids."""
        return [number for number, each in self.copied.items() if id(each.array) in ids]

    def key(self, modes: object, device: object, awaiting: int = 0) -> CallKey:
        aliasing = frozenset(
            tuple((number, self.copied[number].layout.address - extent.start) for number in numbers)
            for extent, numbers in self.groups
            if len(numbers) > 1
        )
        return CallKey(self.arguments.spec, tuple(self.tokens), aliasing, modes, device, awaiting)

    def family(self, key: CallKey) -> Hashable:
        """Return what its key shares with those of calls that differ only in arrays' sizes."""
        tokens = list(key.tokens)
        for number, (_, _, layout) in self.copied.items():
            traits = tokens[number][-1]  # type: ignore[index]
            tokens[number] = len(layout.shape), layout.dtype, layout.device, traits
        return key._replace(tokens=tuple(tokens))

    def kinds(self) -> tuple[Hashable, ...]:
        """Return what autograd makes of each copied argument that needs gradients."""
        given = (self.copied[number] for number in self.differentiable if number in self.copied)
        return tuple([a.kind(e.array) for e in given if (a := e.backend.semantics.autograd)])

    def sizes(self) -> tuple[int, ...]:
        return tuple([size for each in self.copied.values() for size in each.layout.shape])

    def operands(self) -> list[Operand]:
        return [*self.copied.values(), *self.in_place.values()]


def is_keyed_by_type(leaf: Any) -> bool:
    """Return whether a traced leaf is a number or a sealed object, and so has no layout."""
    return is_number(leaf) or may_be_sealed(type(leaf))


def form_of(leaf: Any) -> object:
    """All that a graph relies on, of a traced leaf."""
    kind = type(leaf)
    if is_keyed_by_type(leaf):
        return kind
    if kind is np.ndarray:
        return kind, leaf.shape, leaf.strides, leaf.dtype
    owner = find_owner(leaf)
    if owner is None or not owner.device(0).is_host:
        return None
    return kind, owner.layout(leaf)[1:], owner.semantics.requires_gradient(leaf)
