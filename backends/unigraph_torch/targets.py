"""Keeps a dispatched operator and its arguments, so that it can run again on other memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from unigraph.backend import Extent, Layout
from unigraph.fusion.expression import Target
from unigraph_torch import libraries, private
from unigraph_torch.dispatch import at_kernel
from unigraph_torch.operators import map_tensors, tensors_in
from unigraph_torch.tensors import tensor_over, torch_dtype

Tensor = torch.Tensor
_ON_DEVICE = torch.empty(0, device="meta")
"""Stands for each tensor on the device among an operator's arguments."""


def target_of(operator: Any, args: Any, kwargs: dict[str, Any], device_type: str) -> Target | None:
    """Return None if an argument is more than memory with a layout."""
    if not all(map(_is_plain, tensors_in((args, kwargs)))):
        return None

    def kept(tensor: Tensor) -> Tensor:
        return _ON_DEVICE if tensor.device.type == device_type else tensor.detach().clone()

    template = map_tensors(kept, (args, kwargs))
    return functools.partial(_run, operator, template, device_type, torch.is_grad_enabled())


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (is_dense and type(tensor) in (Tensor, torch.nn.Parameter)):
        return False
    return bool(tensor.data_ptr() or not tensor.numel())  # autograd's zeros have no memory


def _run(
    operator: Any,
    template: Any,
    device_type: str,
    is_grad_enabled: bool,
    values: Sequence[tuple[Extent, Layout]],
) -> list[Tensor]:
    remaining, tensors = iter(values), dict[tuple[Extent, Layout], Tensor]()

    def filled(tensor: Tensor) -> Tensor:
        if tensor is not _ON_DEVICE:
            return tensor
        if (value := next(remaining)) not in tensors or not value[1].nbytes:
            tensors[value] = _tensor_at(*value, device_type)
        return tensors[value]

    args, kwargs = map_tensors(filled, template)
    libraries.notice(operator, args, kwargs)
    # No tensor requires a gradient, but a kernel may ask for the mode, as an RNN's does.
    with torch.set_grad_enabled(is_grad_enabled), at_kernel(operator):
        results = tensors_in(operator(*args, **kwargs))
    return [each for each in results if each.device.type == device_type]


def _tensor_at(block: Extent, layout: Layout, device_type: str) -> Tensor:
    device = _device(device_type, layout.device)
    if not layout.nbytes:  # it may be an `out=`, which has to be able to grow
        return torch.empty(layout.shape, dtype=torch_dtype(layout.dtype), device=device)
    storage = private.storage_at(block.start, block.stop - block.start, device)
    return tensor_over(storage, layout, layout.address - block.start)


@functools.cache
def _device(device_type: str, index: int) -> torch.device:
    return torch.device("cpu") if device_type == "cpu" else torch.device(device_type, index)
