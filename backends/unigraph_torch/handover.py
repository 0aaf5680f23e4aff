"""Hands gradients to sums inside a replayed node's section, to which no edge can lead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from unigraph_torch import private

Tensor = torch.Tensor
Start = tuple[GradientEdge, Tensor]
"""Where a sum inside a tape is made, and a gradient that comes before the tape's own."""


def offer(node: Any, end: tuple[Any, int], gradient: Tensor | None) -> bool:
    """Give a gradient to a node, if the running backward is yet to run that. Return whether."""
    if gradient is None or not private.will_run(node) or node.is_spent:
        return False
    if node.last_backward == private.backward_number():
        return False
    give(node, end, gradient)
    return True


def give(node: Any, end: tuple[Any, int], gradient: Tensor) -> None:
    node.handed.setdefault(private.backward_number(), []).append((GradientEdge(*end), gradient))


def take(node: Any) -> Sequence[Start]:
    """Return, in order, what a node has been given in the running backward, which now runs it."""
    node.last_backward = private.backward_number()
    starts: Sequence[Start] = node.handed.pop(node.last_backward, ())
    return starts
