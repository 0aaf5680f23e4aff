"""Finds out whether code outside a tape adds to the sums at its casts in autocast's cache.

These are too dear to take apart at every call, since each would cost two eager kernels. If other
code adds to a sum that a tape makes itself, that backward has to run eagerly. So its first replays
do take them apart, until a backward has shown that each sum consists of the tape's shares alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from unigraph_torch import private

Tensor = torch.Tensor


class OutsideGradients:
    """Whether gradients from outside a tape join its sums, as far as its backwards have shown."""

    def __init__(self) -> None:
        self.is_present = False
        self._backward: int | None = None
        self._is_finite = False  # of that backward's sums; an infinity would hide other shares

    @property
    def is_absent(self) -> bool:
        return not self.is_present and self._is_finite

    @property
    def is_known(self) -> bool:
        """Whether the running backward has nothing left to show."""
        return self.is_present or (self._is_finite and self._backward != private.backward_number())

    def look_at(self, cast: Any, shares: Sequence[Tensor | None]) -> None:
        """Compare the shares, in turn, with what this backward brings to a cast's node."""
        given = [each for each in shares if each is not None]
        if not given or any(map(private.is_batched, given)):
            return
        backward = private.backward_number()

        def compare(arrived: Sequence[Tensor | None]) -> None:
            handle.remove()
            if arrived[0] is not None and private.backward_number() == backward:
                self._compare(backward, arrived[0], reduce(torch.add, given))

        handle = cast.register_prehook(compare)

    def _compare(self, backward: int, arrived: Tensor, own: Tensor) -> None:
        is_finite = bool(arrived.to_dense().isfinite().all())
        self.is_present |= is_finite and not torch.equal(arrived.to_dense(), own.to_dense())
        self._is_finite = is_finite and (self._is_finite or backward != self._backward)
        self._backward = backward
