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
    sums = node.handed.setdefault(private.backward_number(), {})
    sums.setdefault(end, []).append((gradient, _stream_of(gradient)))


def add_up(node: Any, end: tuple[Any, int]) -> Any:
    """Add up what a node has been given for a sum, where this stream can. Return any last node."""
    given, addition = node.handed.get(private.backward_number(), {}).get(end, ()), None
    while len(given) > 1 and all(not e.is_sparse and on == _stream_of(e) for e, on in given[:2]):
        total = given[0][0] + given[1][0]
        given[:2], addition = [(total, given[0][1])], private.unbatched(total).grad_fn
    return addition


def _stream_of(gradient: Tensor) -> Any:
    return torch.cuda.current_stream(gradient.device) if gradient.is_cuda else None


def take(node: Any) -> Sequence[Start]:
    """Return, in order, what a node has been given in the running backward, which now runs it."""
    node.last_backward, starts = private.backward_number(), []
    sums = node.handed.pop(node.last_backward, {})
    for end, gradient, stream in ((at, *each) for at, given in sums.items() for each in given):
        if stream is not None and stream != (own := torch.cuda.current_stream(stream.device)):
            own.wait_stream(stream)  # as autograd does along an edge
            if not (gradient.is_sparse or private.is_batched(gradient)):
                gradient.record_stream(own)
        starts.append((GradientEdge(*end), gradient))
    return starts
