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
    """Give a gradient to a node that the running backward is yet to run. Return False otherwise."""
    if gradient is None or not private.will_run(node) or node.is_spent:
        return False
    if node.last_backward == private.backward_number():
        return False
    give(node, end, gradient)
    return True


def give(node: Any, end: tuple[Any, int], gradient: Tensor) -> None:
    """Have a node start the sum at `end` with a gradient, when the running backward gets to it."""
    given = node.handed.setdefault(private.backward_number(), [])
    given.append((GradientEdge(*end), gradient, _stream_of(gradient)))


def add_up(node: Any) -> None:
    """Add up what a node has been given for each sum so far, where this stream can do that."""
    given: list[Any] = []
    last: dict[GradientEdge, int | None] = {}
    for end, gradient, stream in node.handed.get(private.backward_number(), ()):
        is_plain = not gradient.is_sparse and stream == _stream_of(gradient)
        if is_plain and (at := last.get(end)) is not None:
            given[at] = end, given[at][1] + gradient, stream
        else:
            last[end] = len(given) if is_plain and end not in last else None
            given.append((end, gradient, stream))
    if given:
        node.handed[private.backward_number()] = given


def _stream_of(gradient: Tensor) -> Any:
    return torch.cuda.current_stream(gradient.device) if gradient.is_cuda else None


def take(node: Any) -> Sequence[Start]:
    """Return, in order, what a node has been given in the running backward, which now runs it."""
    node.last_backward, starts = private.backward_number(), []
    for end, gradient, stream in node.handed.pop(node.last_backward, ()):
        if stream is not None and stream != (own := torch.cuda.current_stream(stream.device)):
            own.wait_stream(stream)  # as autograd does along an edge
            if not (gradient.is_sparse or private.is_batched(gradient)):
                gradient.record_stream(own)
        starts.append((end, gradient))
    return starts
