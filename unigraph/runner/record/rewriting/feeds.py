"""Captures an operator that takes traced numbers in line, for a fused kernel to stand in for.

The operator is given a sentinel in place of each number: a value that no other argument has, by
which the backend knows it in what is dispatched. So unless a kernel does that work, the capture is
wrong.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.fusion.expression import Formula
from unigraph.runner.host.number_table import NumberTable, is_whole
from unigraph.runner.host.tracers import NumberTracer, Tracer
from unigraph.runner.host.tracing import Tracing, replaced
from unigraph.values import is_number

_FIRST_SENTINEL = 1237  # any float can hold it, and no framework has a short cut for it
_LARGEST_WHOLE = (1 << 63) - 1


class Feeds:
    """A feed is one call that may be fused. They are numbered in order, and `chosen` by a pass."""

    def __init__(self, capture: Capture, chosen: Collection[int]) -> None:
        self.count = 0
        self.table = NumberTable(capture.backend, capture.device)
        self.steps: dict[int, list[int]] = {}
        """For each whose formulas load all its numbers: the steps that do so."""
        self.sentinels: dict[float, Tracer] = {}
        """Those of the feed in progress."""
        self._chosen = chosen
        self._found: list[tuple[float, float, int]] = []  # each sentinel, its limit, and the step
        self._has_formulas = True

    def takes_next(self) -> bool:
        self.count += 1
        return self.count - 1 in self._chosen

    def call(
        self, tracing: Tracing, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        constants = [each for each in (*args, *kwargs.values()) if is_number(each)]
        unused = _values_unlike(constants)

        def sentinel(tracer: Tracer) -> Any:
            value = next(unused) + (0 if is_whole(tracer.example) else 0.5)
            self.sentinels[value] = tracer
            return type(tracer.example)(value)

        self._found, self._has_formulas = [], True
        try:
            args, kwargs = replaced((args, kwargs), sentinel)
            result = function(*args, **kwargs)
            is_each_found = sorted(each for each, *_ in self._found) == sorted(self.sentinels)
            if self._has_formulas and is_each_found and self._are_in_range(tracing):
                self.steps[self.count - 1] = [step for *_, step in self._found]
            return result
        finally:
            self.sentinels = {}

    def cells_of(self, step: int, formula: Formula | None) -> list[Operand]:
        """For each step of the capture: the numbers that its formula reads after its arrays."""
        self._has_formulas &= formula is not None
        cells = []
        for sentinel, largest in formula.numbers if formula else ():
            tracer = self.sentinels[sentinel]
            self._found.append((sentinel, largest, step))
            cells.append(
                self.table.cell(tracer.register, tracer.tracing.stage(tracer), tracer.example)
            )
        return cells

    def _are_in_range(self, tracing: Tracing) -> bool:
        """A kernel cannot raise, so a number for which the operator might takes another path."""
        for sentinel, largest, _ in self._found:
            tracer = self.sentinels[sentinel]
            if is_whole(tracer.example):
                fits = partial(_whole_fits, min(largest, _LARGEST_WHOLE))
            elif largest < math.inf or not tracing.is_early(tracer):
                # A check also has the replay undone if the arithmetic after a read raises.
                fits = partial(_float_fits, largest)
            else:
                continue
            if not tracing.check(fits, tracer):
                return False
        return True


def numbers_in(args: Any, kwargs: dict[str, Any]) -> list[Tracer]:
    """Empty, unless each tracer is a number that is an argument by itself."""
    tracers: list[Tracer] = []
    replaced((args, kwargs), tracers.append)
    plain = [each for each in (*args, *kwargs.values()) if issubclass(type(each), NumberTracer)]
    return plain if len(plain) == len(tracers) else []


def _values_unlike(constants: Collection[Any]) -> Iterator[int]:
    values = itertools.count(_FIRST_SENTINEL)
    return (each for each in values if each not in constants and each + 0.5 not in constants)


def _whole_fits(largest: float, number: Any) -> bool:
    return abs(int(number)) <= largest


def _float_fits(largest: float, number: Any) -> bool:
    return not largest < abs(float(number)) < math.inf
