"""A call's arguments with all objects opened, and the key of the calls that differ only in size."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unigraph import trees
from unigraph.backend import Semantics
from unigraph.runner.guards.slot import Slot
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.signature.sealed import sealable
from unigraph.values import is_number, is_plain_type, token


class _Records(frozenset[type]):
    """Stands for the set of all classes whose objects can be opened."""

    def __contains__(self, kind: Any) -> bool:
        return trees.is_record(kind)

    def __bool__(self) -> bool:
        return True


_RECORDS = _Records()


class Parts(NamedTuple):
    """The leaves, mutable containers and tuples of a call's arguments, in order of meeting."""

    leaves: list[Any]
    containers: list[Any]
    tuples: list[Any]


class Sample:
    """One call's arguments, taken apart. What `slots` hold is one more, a dict that it may edit."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: list[str],
        slots: Sequence[Slot],
        semantics: Semantics,
        counts_numbers: bool,
    ) -> None:
        self.args, self.kwargs, self.slots = args, kwargs, slots
        self.state = {each.path: each.get() for each in slots}
        carried = {REBOUND: self.state} if slots else {}
        self.arguments = arguments = Arguments(args, kwargs | carried, names, _RECORDS)
        self.parts = Parts(arguments.leaves, arguments.containers, arguments.tuples)
        self.objects: list[Any] = []
        """The leaves that are matched by identity."""
        self.sealed = sealable(arguments)
        """The positions of the leaves that are matched by class, and that a listing cannot use."""
        self.key: Hashable = None
        """The key of its family. None if the call cannot be listed."""
        self._semantics, self._counts_numbers = semantics, counts_numbers
        copied = [*arguments.tuples, *(arguments.leaves[at] for at in self.sealed)]
        is_plain = len(set(map(id, copied))) == len(copied)  # a copy would part their twins
        is_plain &= not arguments.wrappers
        if is_plain and len(arguments.leaves) <= thresholds.MOST_LEAVES:
            tokens = self._tokens()
            self.key = None if tokens is None else (arguments.spec, tokens, semantics.modes())

    def _tokens(self) -> tuple[object, ...] | None:
        tokens: list[object] = []
        first: dict[int, int] = {}
        for number, leaf in enumerate(self.arguments.leaves):
            kind: type = type(leaf)
            if is_plain_type(kind):
                tokens.append(kind if is_number(leaf) else token(leaf))
            elif (traits := self._semantics.traits_of(leaf)) and self._semantics.can_copy(leaf):
                tokens.append((traits, first.setdefault(id(leaf), number)))
            elif kind is np.ndarray or trees.looks_like_array(kind):
                return None
            elif number in self.sealed:
                tokens.append(kind)
            else:
                tokens.append(id(leaf))
                self.objects.append(leaf)
        return tuple(tokens)

    def release(self) -> None:
        """Let go of the arrays, ahead of an eager call."""
        self.arguments.release()
        self.state.clear()

    @cached_property
    def sizes(self) -> int:
        """A hash that tells this call from its family's others: of its layouts, and any numbers."""
        leaves = self.arguments.leaves
        numbers = filter(is_number, leaves) if self._counts_numbers else ()
        return hash((*map(self._semantics.form_of, leaves), *numbers))
