"""Moves attention's dropout seeds to the host, for a backward that runs outside a capture.

Memory-efficient attention saves its seed and offset on the device when it is captured, and on the
host when it is not. Its backward assumes that it runs in the same way, and reads them through a
bare pointer. But a graphed module's forward is always captured, and its backward may run eagerly.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from unigraph_torch import private

_SEEDS = ("philox_seed", "philox_offset")

_on_device: weakref.WeakSet[Any] = weakref.WeakSet()
"""The storages of seeds that only a capture has put there."""


@functools.cache
def _seeds_among_results(operator: Any) -> list[int]:
    """cuDNN's attention gives results of the same names, but always keeps them on the device."""
    schema = private.schema_of(operator)
    names = [each.name for each in schema.returns] if "efficient_attention" in schema.name else []
    return [at for at, name in enumerate(names) if name in _SEEDS]


def has_seeds(operator: Any) -> bool:
    return bool(_seeds_among_results(operator))


def note_captured(operator: Any, results: Any) -> None:
    """Remember any such seeds among the results of an operator that has just been captured."""
    for at in _seeds_among_results(operator):
        _on_device.add(results[at].untyped_storage())


def for_backward(saved: torch.Tensor) -> torch.Tensor:
    """Return a saved tensor, on the side of the bus where its backward will look for it."""
    with private.without_modes():
        is_seed = saved.dtype is torch.int64 and saved.is_cuda and saved.layout is torch.strided
        is_seed = is_seed and not saved.ndim and saved.untyped_storage() in _on_device
        return saved.cpu() if is_seed and not torch.cuda.is_current_stream_capturing() else saved
