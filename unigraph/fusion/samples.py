"""Makes the values that a rule is proven on. An array of them holds bits, as unsigned integers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from unigraph.driver.layout import ITEM_SIZES, numpy_dtype
from unigraph.fusion.expression import FLOATS, Scalar

Bits = np.ndarray[Any, Any]

INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
"""The bits of each floating-point type's infinity. Any greater magnitude is a NaN."""
RANDOM_COUNT = 1 << 19
ORDINARY_COUNT = 65_537  # a prime, so that no row or stride falls in step with it

_BRANCH_POINTS = (0.0, 0.5, 1.0, 2.0, 3.0, 20.0, 88.8, 104.0, 710.0, np.inf, np.nan)
# Halfway between two whole numbers, and between two values of each narrower floating-point type.
_TIES = (1.5, 2.5, 65_520.0, *(1 + odd * 2.0**-digits for digits in (8, 11, 24) for odd in (1, 3)))
_INTEGER_LIMITS = (128.0, 256.0, 2.0**31, 2.0**63)
_INTEGERS = (0, 1, 2, 3, 127, 128, 255, *(2**digits + 1 for digits in (8, 11, 24, 53)))


def bits_of(values: Any, dtype: str) -> Bits:
    """Converts numbers to `dtype`. NumPy has no bfloat16, so that is a truncated float32."""
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            return (np.asarray(values).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return np.asarray(values).astype(dtype).view(f"u{ITEM_SIZES[dtype]}")


def numbers_of(data: Any, dtype: str) -> np.ndarray[Any, Any]:
    """Reads a buffer as values of `dtype`. Halves are widened."""
    values = np.frombuffer(data, numpy_dtype(dtype))
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if dtype == "float16" else values


def awkward(dtype: str, scalars: Iterable[Scalar] = ()) -> Bits:
    """Returns the values at which two formulas are most likely to part, with either sign.

    They include the rule's own `scalars` and their neighbours, where a comparison turns.
    """
    if dtype == "bool":
        return bits_of([False, True], dtype)
    parts = [bits_of(numbers_of(each.data, each.dtype), dtype) for each in scalars]
    one = bits_of([0], dtype) + 1
    parts += [neighbour for each in parts for neighbour in (each - one, each + one)]
    if dtype in FLOATS:
        infinity = INFINITY[dtype]
        smallest_normal = infinity & -infinity
        limits = 1, smallest_normal // 4, smallest_normal - 1, smallest_normal, infinity - 1
        parts += [bits_of((*_BRANCH_POINTS, *_TIES, *_INTEGER_LIMITS), dtype)]
        values = np.concatenate([*parts, np.array(limits, one.dtype)])
        return np.unique([values, values ^ bits_of([-0.0], dtype)])
    info = np.iinfo(dtype)
    values = np.concatenate([*parts, bits_of((*_INTEGERS, info.max, info.min), dtype)])
    return np.unique([values, -values])


@functools.lru_cache(maxsize=16)
def ordinary(dtype: str, seed: int, centre: float = 0.5) -> Bits:
    """Returns random values of modest size, whose sums stay finite."""
    generator = np.random.default_rng(seed)
    if dtype == "bool":
        return bits_of(generator.integers(0, 2, ORDINARY_COUNT), dtype)
    values = generator.normal(0, 2, ORDINARY_COUNT) * generator.lognormal(0, 1, ORDINARY_COUNT)
    values += centre
    return bits_of(values if dtype in FLOATS else np.rint(values * 8).astype(np.int64), dtype)


@functools.lru_cache(maxsize=8)
def at_random(dtype: str, seed: int) -> Bits:
    """Returns random bits, then values of modest size with some awkward ones among them.

    For a type of 8 or 16 bits, the random bits include every value.
    """
    generator, half, size = np.random.default_rng(seed), RANDOM_COUNT // 2, ITEM_SIZES[dtype]
    if dtype == "bool":
        return bits_of(generator.integers(0, 2, RANDOM_COUNT), dtype)
    if size <= 2:
        noise = np.resize(generator.permutation(1 << 16).astype(f"u{size}"), half)
    else:
        noise = np.frombuffer(generator.bytes(half * size), f"u{size}")
    values = generator.normal(0, 3, half)
    modest = bits_of(values if dtype in FLOATS else np.rint(values).astype(np.int64), dtype)
    modest[generator.integers(0, half, half // 8)] = generator.choice(awkward(dtype), half // 8)
    return np.concatenate([noise, modest])
