"""Which numbers among a function's arguments and carried state are traced, and not in the key."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from unigraph.runner.fallback import Fallback
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.signature.call import Call
from unigraph.runner.signature.sealed import sealable
from unigraph.values import is_number, token

_Position = tuple[str, int]
"""An argument's name, and a leaf's place within that argument."""


def _are_many(tokens: set[Any]) -> bool:
    """Return whether an argument has had so many values that more are likely to come."""
    floats = sum(issubclass(kind, float | np.floating) for kind, _ in tokens)
    return len(tokens) >= thresholds.VALUES_IN_ALL or floats >= thresholds.FLOATS_IN_ALL


class Varying:
    """A number is traced once it has had a few values. If that fails, it is keyed by value."""

    def __init__(self, static: Collection[str]) -> None:
        self.traces_reads = True
        """Whether values read from the device are traced, and not specialized."""
        self._static = static
        self._traced: set[_Position] = set()
        self._refused: dict[_Position, Fallback] = {}
        self._unsealed: set[type] = set()
        self._values: dict[_Position, set[Any]] = {}
        self._recent: dict[tuple[_Position, type], set[object]] = {}

    def _numbers(self, arguments: Arguments) -> Iterator[tuple[int, _Position]]:
        owners = arguments.owners
        for number, leaf in enumerate(arguments.leaves):
            if is_number(leaf) and owners[number] not in self._static:
                yield number, (owners[number], number - owners.index(owners[number]))

    def traced(self, arguments: Arguments) -> set[int]:
        leaves = {
            number
            for number, leaf in enumerate(arguments.leaves)
            if type(leaf) is np.ndarray and not leaf.dtype.hasobject
        }
        for number, position in self._numbers(arguments):
            is_moving = position in self._traced or position[0] == REBOUND
            if is_moving and position not in self._refused:
                leaves.add(number)
        kept = (
            at for at in sealable(arguments) if type(arguments.leaves[at]) not in self._unsealed
        )
        return leaves.union(kept)

    def note_new_key(self, call: Call) -> bool:
        """Gives whether more numbers are traced from now on."""
        count, last, self._recent = len(self._traced), self._recent, {}
        for number, position in self._numbers(call.arguments):
            if number in call.traced or position in self._refused:
                continue
            leaf = call.arguments.leaves[number]
            recent = last.get((position, type(leaf)), set()) | {token(leaf)}
            self._recent[position, type(leaf)] = recent
            self._values.setdefault(position, set()).add(token(leaf))
            if len(recent) >= thresholds.VALUES_IN_A_ROW or _are_many(self._values[position]):
                self._traced.add(position)
        return len(self._traced) > count

    def note_reuse(self) -> None:
        self._recent.clear()

    def refuse(self, call: Call, leaves: Collection[int], fallback: Fallback) -> bool:
        """With no leaves, everything is to blame. Gives whether another capture would differ."""
        if self._unseal(call, leaves):
            return True
        numbers = dict(self._numbers(call.arguments))
        if any(each not in numbers for each in leaves):  # a host array has no other way in
            return False
        blamed = [numbers[each] for each in leaves or call.traced if each in numbers]
        self._refused |= dict.fromkeys(blamed, fallback)
        had_reads, self.traces_reads = self.traces_reads, self.traces_reads and bool(leaves)
        return bool(blamed) or had_reads != self.traces_reads or self._unseal(call, call.traced)

    def _unseal(self, call: Call, leaves: Collection[int]) -> bool:
        """Key the sealed objects among some leaves by identity. Return whether there are any."""
        kinds = {type(call.arguments.leaves[at]) for at in call.sealed() if at in leaves}
        self._unsealed |= kinds
        return bool(kinds)

    def stop_tracing(self, fallback: Fallback) -> bool:
        """Key the arguments by value again, in case they settle. Gives whether any was traced."""
        traced = self._traced - self._refused.keys()
        self._refused |= dict.fromkeys(traced, fallback)
        return bool(traced)

    def refusals(self, arguments: Arguments) -> dict[int, Fallback]:
        """Why each of these leaves is keyed by value."""
        numbers = self._numbers(arguments) if self._refused else ()
        return {at: self._refused[each] for at, each in numbers if each in self._refused}
