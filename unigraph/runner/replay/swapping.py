"""Gives an eager function the caller's own arrays, in place of the graph's copies of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import Any

from unigraph import trees
from unigraph.backend import Stream
from unigraph.capture.breaks import Break, EagerCall
from unigraph.capture.session import Capture
from unigraph.runner.replay import native
from unigraph.runner.replay.caller_arrays import CallerArrays
from unigraph.runner.replay.native.guards import array_guards

Check = Callable[[Any], None] | None
"""Takes an eager call's result, and raises if the replay cannot go on."""


class SwappingBreak(Break):
    """A break that swaps in the arrays which `caller_arrays` gives, for the length of each call."""

    def __init__(self, capture: Capture, call: EagerCall) -> None:
        super().__init__(capture, call)
        self.caller_arrays: CallerArrays | None = None
        self._backend = capture.backend
        self._layouts = [each.layout for each in call.operands]
        self._fingerprints = list(map(capture.backend.semantics.fingerprint, self.borrowed))
        self._are_in_place: Callable[[], bool] | None = None  # a quicker test of the same
        self._keys = _keys_of_arrays(call)
        self._replaced: set[int] = set()  # the positions of the caller's arrays in the last call
        self._callers: Iterable[Any] = ()  # the caller's arrays in its containers, during a call

    def _call_with(self, fed: dict[Any, Any], stream: Stream, check: Check) -> None:
        """Make the call with some arguments replaced, by position or name."""
        raise NotImplementedError

    def _forget_counts(self) -> None:
        """Drop what is known of the arrays' holders, since other arrays are swapped now."""
        raise NotImplementedError

    def _forget_arguments(self) -> None:
        """Drop what is known of the arguments, since their containers have been made anew."""
        raise NotImplementedError

    def _call(self, fed: dict[Any, Any], stream: Stream, check: Check) -> None:
        """Make the call, with the caller's own arrays in place of the graph's copies of them."""
        real = self.caller_arrays.before(self, stream) if self.caller_arrays is not None else None
        if real is not None and real.keys() != self._replaced:  # other things hold the rest now
            self._replaced = set(real)
            self._forget_counts()
        if not real:
            self._call_with(fed, stream, check)
        elif real.keys() <= self._keys.keys():
            self.arrays = [real.get(at, each) for at, each in enumerate(self.arrays)]
            try:
                self._call_with(fed | {self._keys[at]: e for at, e in real.items()}, stream, check)
            finally:
                self.arrays = [self._leaves[number] for number in self._numbers]
        else:
            own = {at: self.arrays[at] for at in real}
            try:
                self._replace_arrays(real)
                self._callers = real.values()
                self._call_with(fed, stream, check)
            finally:
                self._replace_arrays(own)
                self._callers = ()

    def _replace_arrays(self, arrays: Mapping[int, Any]) -> None:
        """Make the arguments and their containers anew, with other arrays at some positions."""
        leaves = self._leaves.copy()
        for at, array in arrays.items():
            leaves[self._numbers[at]] = array
        self._set_arguments(leaves)
        self._forget_arguments()

    def _describe_borrowed(self) -> None:
        """Build `_are_in_place`, the native test that no borrowed array has moved.

        It holds the arrays. There is none without the extension, or if one has moved already.
        """
        extension, self._are_in_place = native.load()[0], None
        if extension and self._have_fingerprints():
            self._are_in_place = array_guards(extension, self._backend, self.borrowed)

    def _have_fingerprints(self) -> bool:
        return list(map(self._backend.semantics.fingerprint, self.borrowed)) == self._fingerprints

    def _has_reshaped(self) -> bool:
        """Return whether an array that the function was given is no longer as the graph has it."""
        backend, layouts = self._backend, self._layouts
        if not (self._are_in_place or self._have_fingerprints)():
            lent = (at for at in range(len(layouts)) if at not in self._replaced)
            if any(backend.layout(self.arrays[at]) != layouts[at] for at in lent):
                return True
        for at in self._replaced:
            now = backend.layout(self.arrays[at])
            if now.shape != layouts[at].shape or not now.steps_like(layouts[at]):
                return True
        return False


def _keys_of_arrays(call: EagerCall) -> dict[int, int | str]:
    """Return the position or name of each array that is an argument by itself, by its place."""
    keys: list[int | str] = [*range(len(call.args)), *call.kwargs]
    starts = accumulate(map(_leaf_count, call.specs), initial=0)
    alone = {n: key for n, key, spec in zip(starts, keys, call.specs, strict=False) if spec is None}
    return {at: alone[number] for at, number in enumerate(call.numbers) if number in alone}


def _leaf_count(spec: trees.TreeSpec) -> int:
    return sum(map(_leaf_count, spec.children)) if type(spec) is trees.Branch else int(spec is None)
