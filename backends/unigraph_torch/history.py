"""The nodes of a tape's history, which ends at the stand-ins for the caller's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from unigraph_torch import private

Tensor = torch.Tensor


class _Earlier(torch.autograd.Function):
    """A node that stands for all the history that a tensor has from before the call."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.variable = leaf
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return gradients


_EARLIER = private.node_class(_Earlier)


def with_history(leaf: Tensor) -> Tensor:
    """Return a tensor over a leaf's memory that is neither a leaf nor a view."""
    with torch.inference_mode(False), torch.enable_grad():
        tensor: Tensor = private.apply(_Earlier, leaf)
    vars(tensor).update(vars(leaf))
    return tensor


def leaf_at(node: Any) -> Tensor | None:
    """Return the leaf that gets a node's gradient as it is, if the history ends at that node."""
    is_end = type(node) is _EARLIER or (node and node.name() == "torch::autograd::AccumulateGrad")
    return node.variable if is_end else None


def is_custom(node: Any) -> bool:
    """Return whether a node is a custom Function's, in Python or in C++."""
    is_python = isinstance(node, BackwardCFunction) and type(node) is not _EARLIER
    return is_python or "CppNode" in node.name()


def edges_of(node: Any) -> Sequence[tuple[Any, int]]:
    """Return the edges that lead on from a node, within the tape."""
    return () if type(node) is _EARLIER else node.next_functions


def nodes_behind(tensors: Sequence[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += (earlier for earlier, _ in edges_of(node))


def meeting(outputs: Sequence[Tensor]) -> list[list[int]]:
    """Return the outputs' positions, in groups whose histories meet before they end."""
    parent = list(range(len(outputs)))

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    reached_from: dict[Any, int] = {}
    for at, output in enumerate(outputs):
        waiting: list[Any] = [output.grad_fn]
        while waiting:
            if (node := waiting.pop()) in reached_from:
                parent[root(reached_from[node])] = at
            elif node is not None and (edges := edges_of(node)):
                reached_from[node] = at
                waiting += (earlier for earlier, _ in edges)
    groups: dict[int, list[int]] = {}
    for at in range(len(outputs)):
        groups.setdefault(root(at), []).append(at)
    return list(groups.values())


def add_hook(node: Any, method: str, hook: Callable[..., Any]) -> Any:
    """Hook a node itself, also a replayed one, whose own methods may hook its tape instead."""
    kind = BackwardCFunction if isinstance(node, BackwardCFunction) else type(node)
    return getattr(kind, method)(node, hook)
