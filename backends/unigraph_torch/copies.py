"""Copies the tensors that a replay gives to a host call, which may keep or print them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from unigraph.errors import UnsupportedError
from unigraph_torch.private import apply
from unigraph_torch.tensors import holds_own_values

Tensor = torch.Tensor


def copier(tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return what copies the tensor's values. A leaf that needs gradients can have no copy."""
    if not holds_own_values(tensor):
        return None
    if not tensor.requires_grad:
        return _plain
    node = tensor.grad_fn
    return None if node is None else functools.partial(_with_history, _node(type(node).__name__))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _with_history(node: Any, tensor: Tensor) -> Any:
    with torch.enable_grad():
        result = apply(node, tensor.detach().requires_grad_())
    type(result.grad_fn).__name__ = node.__name__
    return result


@functools.cache
def _node(name: str) -> Any:
    """Return a function whose results print with `grad_fn=<name>`, and have no backward."""

    def forward(_: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def backward(*_: Any) -> None:
        raise UnsupportedError(
            "This tensor is the copy that a replay gave to a call with an effect, so it has no "
            "backward. Return it from the graphed function instead."
        )

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)
