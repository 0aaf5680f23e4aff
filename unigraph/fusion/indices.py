"""Index arithmetic that simplifies as it goes, so that a contiguous access shows as one.

No value is ever negative.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Variable(NamedTuple):
    name: str
    size: int

    def __str__(self) -> str:
        return self.name


class Digit(NamedTuple):
    """`of // divisor % size`."""

    of: Index
    divisor: int
    size: int

    def __str__(self) -> str:
        quotient = f"({self.of})" + f" / {self.divisor}" * (self.divisor > 1)
        wraps = self.of.largest // self.divisor >= self.size
        return f"({quotient} % {self.size})" if wraps else f"({quotient})"


Atom = Variable | Digit


class Index(NamedTuple):
    """A constant, and a sum of atoms with their factors."""

    terms: frozenset[tuple[Atom, int]] = frozenset()
    constant: int = 0

    @property
    def largest(self) -> int:
        return self.constant + sum(factor * (atom.size - 1) for atom, factor in self.terms)

    @property
    def digits(self) -> int:
        """How many its text has, with those inside others."""
        return sum(1 + atom.of.digits for atom, _ in self.terms if isinstance(atom, Digit))

    def uses(self, name: str) -> bool:
        return any(
            atom.of.uses(name) if isinstance(atom, Digit) else atom.name == name
            for atom, _ in self.terms
        )

    def __str__(self) -> str:
        terms = sorted(f"{atom}" + f" * {factor}" * (factor > 1) for atom, factor in self.terms)
        return " + ".join(terms + [str(self.constant)] * bool(self.constant or not terms))


def index_of(atom: Atom) -> Index:
    return Index(frozenset([(atom, 1)] if atom.size > 1 else []))


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    factors: defaultdict[Atom, int] = defaultdict(int)
    for index, weight in parts:
        constant += weight * index.constant
        for atom, factor in index.terms if weight else ():
            factors[atom] += weight * factor
    digits = [atom for atom in factors if isinstance(atom, Digit)]
    for low in sorted(digits, key=lambda each: each.divisor):
        for high in digits:
            is_next = high.of == low.of and high.divisor == low.divisor * low.size
            if is_next and factors[high] == factors[low] * low.size:
                joined, factor = digit(low.of, low.divisor, low.size * high.size), factors.pop(low)
                del factors[high]
                rest = Index(frozenset(factors.items()), constant)
                return weighted_sum([(rest, 1), (joined, factor)])
    return Index(frozenset(factors.items()), constant)


def digit(index: Index, divisor: int, size: int) -> Index:
    """`index // divisor % size`."""
    period = divisor * size
    index = Index(frozenset(e for e in index.terms if e[1] % period), index.constant % period)
    if size == 1 or not index.terms or index.largest < divisor:
        return Index(constant=index.constant // divisor % size)
    if divisor == 1 and index.largest < size:
        return index
    for radix in sorted({math.gcd(factor, period) for _, factor in index.terms} - {1}):
        high, low = _divided(index, radix)
        if low.largest < radix and divisor % radix == 0:
            return digit(high, divisor // radix, size)
        if low.largest < radix and radix % divisor == 0:
            weight = radix // divisor
            parts = [(digit(low, divisor, weight), 1), (digit(high, 1, period // radix), weight)]
            return weighted_sum(parts)
    (inner, factor), *others = index.terms
    if isinstance(inner, Digit) and factor == 1 and not (others or index.constant):
        if inner.size % period == 0:
            return digit(inner.of, inner.divisor * divisor, size)
        if inner.size % divisor == 0 and inner.size < period:
            return digit(inner.of, inner.divisor * divisor, inner.size // divisor)
    return index_of(Digit(index, divisor, min(size, index.largest // divisor + 1)))


def _divided(index: Index, radix: int) -> tuple[Index, Index]:
    """`high` and `low`, such that `index` is `high * radix + low`."""
    high = frozenset((atom, factor // radix) for atom, factor in index.terms if not factor % radix)
    low = frozenset(each for each in index.terms if each[1] % radix)
    return Index(high, index.constant // radix), Index(low, index.constant % radix)
