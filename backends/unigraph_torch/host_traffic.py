"""Reads that never reach the dispatcher, or look like none on the CPU."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection
from importlib.machinery import EXTENSION_SUFFIXES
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


def raw_access(names: Collection[str], packages: Collection[str]) -> str | None:
    """Say how code with these names and native packages may reach a CPU tensor's memory unseen."""
    if "to_dlpack" in names:
        return "to_dlpack hands a tensor's memory to host code"
    if "data_ptr" in names and (packages or "__array_interface__" in names):
        return f"data_ptr may hand a tensor's memory to {min(packages, default='NumPy')}"
    if package := next(filter(_takes_tensors, sorted(packages)), None):
        return f"it calls {package}, whose C++ code may use a tensor's memory on the host"
    return None


def _takes_tensors(package: str) -> bool:
    """Whether a package has an extension module that links to PyTorch's Python library."""
    if package not in sys.modules:
        return True  # torch.utils.cpp_extension does not list the modules that it loads
    own = (each for name, each in sys.modules.copy().items() if name.partition(".")[0] == package)
    files = (str(getattr(each, "__dict__", {}).get("__file__")) for each in own)
    extensions = (each for each in files if each.endswith(tuple(EXTENSION_SUFFIXES)))
    return any(hasattr(ctypes.CDLL(each), "THPVariableClass") for each in extensions)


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
