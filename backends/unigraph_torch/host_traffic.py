"""Reads that never reach the dispatcher, or look like none on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigraph_torch.dispatch import are_modes_skipped
from unigraph_torch.operators import tensors_in
from unigraph_torch.watcher import KEEP_ON_DEVICE

_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}
_CONVERSIONS = {"__index__", "__int__", "__float__"}  # dispatched, except inside a constructor


def undispatched_read(name: str, args: Any) -> list[torch.Tensor]:
    """The tensors whose values the function of that name reads on the host."""
    if name == "tensor_split":
        return tensors_in(args[1:])
    if name in _CONVERSIONS:
        return tensors_in(args[:1]) if are_modes_skipped() else []
    lists = [each for each in args if isinstance(each, list | tuple)]
    return tensors_in(args[:1] if name in _READS else lists if name in _FROM_DATA else ())


class HostTraffic(TorchFunctionMode):
    def __init__(self, note: Callable[[str, str], None], device_type: str) -> None:
        super().__init__()
        self._note, self._type = note, device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        read = tensors_in(args[:1]) if name == "cpu" else undispatched_read(name, args)
        if any(each.device.type == self._type for each in read):
            self._note(f"each replay waits for the device, for {name}", KEEP_ON_DEVICE)
        return func(*args, **kwargs)
