"""Checks a changing number against the ranges of number types, beyond which an operator raises.

A number that leaves its range takes a side exit, so that the operator raises in an eager call.
"""

from __future__ import annotations

import math
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import numpy as np

from unigraph.runner.host.tracers import NumberTracer, Tracer
from unigraph.runner.host.tracing import Tracing, replaced

# The largest numbers of float16, of the wide integer types, of bfloat16, float32 and float64.
_LARGEST: list[float] = [65504, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1]
_LARGEST += 2**128 - 2**120, 2**128 - 2**104, sys.float_info.max
_NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")
_LARGEST_FLOAT8 = {"float8_e4m3fn": 448, "float8_e5m2": 57344}


def check_magnitudes(tracing: Tracing, numbers: Iterable[Tracer]) -> None:
    """Have each replay check that the same wide types can hold these numbers."""
    for each in numbers:
        tracing.check(_magnitude_of, each)


def check_narrow_ranges(tracing: Tracing, numbers: Iterable[Tracer], dtypes: list[str]) -> None:
    """Have each replay check these numbers against the limits of an operator's narrow types."""
    if has_float8(dtypes) or any("int" in each for each in dtypes):
        for number in numbers:
            tracing.check(partial(_sides_of, _narrow_limits(dtypes)), number)


def has_float8(dtypes: Iterable[str]) -> bool:
    return not _LARGEST_FLOAT8.keys().isdisjoint(dtypes)


def numbers_among(*values: Any) -> list[Tracer]:
    tracers: list[Tracer] = []
    replaced(values, tracers.append)
    return [each for each in tracers if issubclass(type(each), NumberTracer)]


def _narrow_limits(dtypes: Collection[str]) -> list[float]:
    """Return the numbers at which an operator on these types may begin or cease to raise."""
    ranges = [np.iinfo(each) for each in _NARROW_INTEGERS if each in dtypes]
    limits: list[float] = [0, *(each.min for each in ranges), *(each.max + 1 for each in ranges)]
    for largest in filter(None, map(_LARGEST_FLOAT8.get, dtypes)):
        limits += -largest, math.nextafter(largest, math.inf)
    return limits


def _sides_of(limits: list[float], number: Any) -> int:
    return sum(bool(number.real >= each) for each in limits)


def _magnitude_of(number: Any) -> int:
    """Return how many of the number types are too small for a number, or -1 if it is NaN."""
    size = abs(number if type(number) is int else complex(number))
    return bisect_left(_LARGEST, size) if size == size else -1
