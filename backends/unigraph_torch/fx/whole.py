"""Runs all pieces as one graphed function, in which the eager ones are breaks.

The others are then segments of one capture: they share a pool, reuse its memory, and hand their
results on in place. Values that no graph can take go from break to break beside it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import unigraph as ug
from unigraph_torch.fx import pieces
from unigraph_torch.fx.pieces import Piece, Stage

_LARGE = 1 << 20  # bytes; a smaller input is copied for next to nothing


class _Aside(threading.local):
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}


_aside = _Aside()


def _eager_stage(piece: Piece, hidden: Collection[str]) -> Stage:
    inputs, outputs, last_uses = (tuple(n for n in names if n not in hidden) for names in piece[2:])
    stage = Stage(piece.module, *piece[2:])

    def eager_piece(*given: Any) -> tuple[Any, ...]:
        values = _aside.values
        values.update(zip(inputs, given, strict=True))
        pieces.run([stage], values)
        for name in inputs:
            values.pop(name, None)
        return tuple([values.pop(name) for name in outputs])

    eager_piece.__qualname__ = f"the piece that gives {', '.join(piece.outputs) or 'nothing'}"
    return Stage(ug.eager(eager_piece), inputs, outputs, last_uses)


def _run_all(
    stages: Sequence[Stage], fixed: dict[str, Any], copied: dict[str, Any]
) -> dict[str, Any]:
    values = fixed | copied
    pieces.run(stages, values)
    return values


class Whole:
    def __init__(
        self,
        parts: Sequence[Piece],
        hidden: Collection[str],
        fixed: Collection[str],
        options: Mapping[str, Any],
    ) -> None:
        stages = tuple(
            _eager_stage(each, hidden) if each.is_eager else Stage(each.module, *each[2:])
            for each in parts
        )
        function = partial(_run_all, stages)
        function.__name__ = "A partitioned module"  # type: ignore[attr-defined]
        self.graphed = ug.graphed(function, static="fixed", **options)
        self._hidden, self._fixed = hidden, fixed
        self._always: set[str] = set()
        self._steady: dict[str, weakref.ref[Any]] | None = None

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        values = dict(values)
        aside = {name: values.pop(name) for name in self._hidden if name in values}
        steady = self._still_steady(values)
        in_place = {n: value for n, value in values.items() if n in self._always or n in steady}
        copied = {n: value for n, value in values.items() if n not in in_place}
        outer, _aside.values = _aside.values, aside
        try:
            return self.graphed(in_place, copied) | aside
        finally:
            _aside.values = outer

    def _still_steady(self, values: dict[str, Any]) -> Collection[str]:
        """State and large inputs are used in place while every call brings the same.

        Large state always is, since modules that share this graph each bring their own.
        """
        if self._steady is None:
            tensors = {n: each for n, each in values.items() if isinstance(each, torch.Tensor)}
            large = {n for n, each in tensors.items() if _is_large(each)}
            self._always = {n for n in self._fixed if n in large or n not in tensors}
            self._steady = {
                n: weakref.ref(tensors[n]) for n in {*large, *self._fixed} & tensors.keys()
            }
        self._steady = {n: last for n, last in self._steady.items() if last() is values[n]}
        return self._steady


def _is_large(value: Any) -> bool:
    try:
        return isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() >= _LARGE
    except RuntimeError:  # a sparse or batched one has no storage
        return False
