"""Which padded calls a graph may serve, going by the checks that it has passed."""

from __future__ import annotations

import hashlib
import math

from unigraph.runner.buckets.check import Comparison
from unigraph.runner.buckets.padding import Padding, Shapes
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.passes.dry_run import reading

_WEAK_CHECKS = 8  # distinct inputs that must pass, if results could agree by chance
_PROMPT_CHECKS = 16  # after these, ever more calls run eagerly between two checks
_STATE_CHECKS = 3  # writes to the state that each bring a check, as a zero bias may hide padding
_FIRST_SPOT_CHECK = 64  # padded replays; each later one comes after four times as many


class Sample:
    """A hash of a call's inputs, and whether they look like padding. Take it before the call."""

    def __init__(self, padding: Padding) -> None:
        arrays = [reading(each).values for each in padding.originals()]
        data = b"".join(each.tobytes() for each in arrays)
        self.key = padding.length, hashlib.sha256(data).digest()
        self.packing = padding.packing()
        is_uniform = all((each.ravel() == each.flat[:1]).all() for each in arrays)
        pairs = zip(arrays, padding.fills(), strict=True)
        self.is_blank = is_uniform and any((values == fill).all() for values, fill in pairs)
        """Whether they are a dummy input, such as zeros, that looks just like its padding."""


class Evidence:
    """The checks that one graph has passed, and the real shapes that they showed."""

    def __init__(self) -> None:
        self.obstacle: Fallback | None = None
        """Why this graph cannot be checked, and so serves no padded call."""
        self.replays = 0
        """How many padded calls it has served unchecked."""
        self._padded: Shapes = {}
        self._real: dict[int, Shapes] = {}  # by length
        self._samples: dict[tuple[int, bytes], Shapes] = {}  # by `Sample.key`
        self._packings: set[tuple[bool, ...]] = set()
        self._weight = self._checks = self._wait = self._state_checks = 0
        self._versions: list[int] | None = None
        self._next_spot_check = _FIRST_SPOT_CHECK

    def shapes_for(self, padding: Padding) -> Shapes | None:
        """Return the shapes of a call's real results, or None if no check vouches for the call."""
        # A reshape, say, copies a strided argument, but gives a view of its padded copy.
        if padding.packing() not in self._packings:
            return None
        shapes = self._for_any_data(padding.length, padding.size)
        if shapes is None and any(length == padding.length for length, _ in list(self._samples)):
            return self._samples.get(Sample(padding).key)
        return shapes

    def _for_any_data(self, length: int, size: int) -> Shapes | None:
        if self._weight < _WEAK_CHECKS:
            return None
        if length in self._real:
            return self._real[length]
        # More padding can show what less did not. So can a length that a stride does not divide.
        if length < min(self._real) or length % math.gcd(size, *self._real):
            return None
        return self._between(length, size)

    def _between(self, length: int, size: int) -> Shapes | None:
        """Return the shapes at a new length, if every axis has been linear in the length."""
        shapes = {}
        for at, padded in self._padded.items():
            shape = []
            for axis, full in enumerate(padded):
                slopes = {(full - real[at][axis]) / (size - n) for n, real in self._real.items()}
                slope = slopes.pop()
                # One length cannot tell a multiple of the length from, say, its square.
                if slopes or not slope.is_integer() or (slope > 1 and len(self._real) == 1):
                    return None
                shape.append(full - int(slope) * (size - length))
            shapes[at] = tuple(shape)
        return shapes

    def is_stale(self, guards: GuardSet) -> bool:
        """Return whether a call that is vouched for should be checked all the same."""
        if self.replays >= self._next_spot_check:
            return True
        return self._state_checks < _STATE_CHECKS and versions_of(guards) != self._versions

    def defers_check(self) -> bool:
        """Return whether a call should only run eagerly, since a check costs several calls."""
        self._wait -= 1
        return self._wait >= 0

    def note_fresh(self, versions: list[int]) -> None:
        """Note that a check has passed, from a state that had these `versions`."""
        self._state_checks += self._versions not in (None, versions)
        self._versions = versions
        if self.replays >= self._next_spot_check:
            self._next_spot_check *= 4

    def add(self, length: int, sample: Sample, passed: Comparison) -> None:
        """Vouch for more calls, since one that nothing vouched for has passed its check."""
        self._checks += 1
        self._wait = 2 ** (self._checks - _PROMPT_CHECKS) if self._checks >= _PROMPT_CHECKS else 0
        self._packings.add(sample.packing)
        is_new = sample.key not in self._samples
        self._padded, self._samples[sample.key] = passed.padded, passed.real
        if not sample.is_blank:
            self._real = self._real | {length: passed.real}  # other threads may be reading it
            self._weight += _WEAK_CHECKS if passed.is_telling else is_new


def versions_of(guards: GuardSet) -> list[int]:
    """Return how often each array of the state has been written, where its framework counts."""
    return [each.backend.semantics.version(each.array) for each in guards.arrays]
