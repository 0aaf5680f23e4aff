"""Traffic with the host that never reaches the dispatcher, or looks like none on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigraph_torch.operators import tensors_in
from unigraph_torch.watcher import KEEP_ON_DEVICE, MAKE_OUTSIDE

_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}
_READS |= {"__index__", "__int__", "__float__"}  # dispatched, but not from inside a constructor


def undispatched_read(name: str, args: Any) -> list[torch.Tensor]:
    """The tensors whose values the function of that name reads on the host."""
    if name == "tensor_split":
        return tensors_in(args[1:])
    lists = [each for each in args if isinstance(each, list | tuple)]
    return tensors_in(args[:1] if name in _READS else lists if name in _FROM_DATA else ())


class HostTraffic(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str, str], None], device_type: str) -> None:
        super().__init__()
        self._refuse, self._type = refuse, device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        read = tensors_in(args[:1]) if name == "cpu" else undispatched_read(name, args)
        if is_read := any(each.device.type == self._type for each in read):
            self._refuse(f"{name} reads a tensor on the host", KEEP_ON_DEVICE)
        result = func(*args, **kwargs)
        if name in _FROM_DATA and not is_read and result.device.type == self._type:
            data = args[-1] if args else None
            is_scalar = not (result.ndim or name == "new_tensor" or "device" in kwargs)
            if not (isinstance(data, torch.Tensor) or is_scalar):
                self._refuse(f"{name} builds a host tensor and uploads it", MAKE_OUTSIDE)
        return result
