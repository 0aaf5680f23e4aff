"""The cpu backend. Its arrays are unigraph's own, and PyTorch's CPU tensors.

Paddle's CPU tensors have an owner of their own, in paddle_backend.py.
"""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from unigraph.backend import (
    Array,
    BareBackend,
    Capabilities,
    Layout,
    Semantics,
    Storage,
)
from unigraph_cpu.device import HostDevice


@functools.cache
def _tensors() -> Any:
    # Only reached once the user has imported PyTorch.
    from unigraph_cpu import tensors

    return tensors


class CpuBackend(BareBackend):
    name = "cpu"
    capabilities = Capabilities(raw_graphs=False, watches_operators=True)

    def __init__(self) -> None:
        super().__init__()
        self._device = HostDevice()
        self._with_torch: Semantics | None = None

    @property
    def semantics(self) -> Semantics:
        if self._with_torch is None and sys.modules.get("torch"):
            self._with_torch = _tensors().TorchSemantics(self, "cpu")
        return self._with_torch or Semantics(self)

    def device(self, index: int) -> HostDevice:
        if index != 0:
            raise ValueError(f"The cpu backend has no device {index}. Use 0.")
        return self._device

    def capturing(self) -> AbstractContextManager[object]:
        return _tensors().recorded(self) if sys.modules.get("torch") else nullcontext()

    def owns(self, value: Any) -> bool:
        torch = sys.modules.get("torch")
        return super().owns(value) or bool(
            torch and issubclass(type(value), torch.Tensor) and value.is_cpu
        )

    def layout(self, array: Any) -> Layout:
        return array.layout if isinstance(array, Array) else _tensors().layout_of(array)

    def storage(self, array: Any) -> Storage:
        return array.storage if isinstance(array, Array) else _tensors().storage_of(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        if isinstance(like, Array) or not self.owns(like):
            return super().empty(shape, dtype, device)
        return _tensors().empty(shape, dtype)
