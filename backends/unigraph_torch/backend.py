"""PyTorch's devices, streams and tensors."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

import torch

from unigraph.backend import (
    Array,
    Capabilities,
    Device,
    Extent,
    GpuBackend,
    Layout,
    Storage,
    Stream,
    require_gpu,
)
from unigraph.errors import BackendUnavailableError
from unigraph_torch import casts, memory, pressure, private
from unigraph_torch.pool import TorchPool
from unigraph_torch.semantics import TorchSemantics
from unigraph_torch.streams import OwnStream, on_stream
from unigraph_torch.tensors import layout_of, storage_of, torch_dtype

_OLDEST = (2, 11)
_DEFAULT_STREAM = Stream(0, lasting=True)


class TorchBackend(GpuBackend):
    name = "torch"
    capabilities = Capabilities(watches_operators=True)

    def __init__(self) -> None:
        version = str(torch.__version__)
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            raise BackendUnavailableError(
                f"PyTorch {version} is too old", "Upgrade to 2.11 or later"
            )
        install = "Install a CUDA build, as https://pytorch.org/get-started/locally shows"
        if torch.version.cuda is None:
            raise BackendUnavailableError(f"PyTorch {version} is built without CUDA", install)
        require_gpu()
        if not torch.cuda.is_available():
            raise BackendUnavailableError(f"PyTorch {version} cannot use this driver", install)
        torch.cuda.init()
        self.semantics = TorchSemantics(self, "cuda")
        self.stream_handle = private.raw_stream_getter()  # type: ignore[assignment,method-assign]

    def current_device(self) -> int:
        return private.current_device()

    def current_stream(self, device: int) -> Stream:
        if not self.stream_handle(device):
            return _DEFAULT_STREAM
        stream = torch.cuda.current_stream(device)
        # PyTorch never destroys its own streams. An external one's id is its handle.
        return Stream(stream.cuda_stream, stream, lasting=stream.stream_id != stream.cuda_stream)

    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[object]:
        return on_stream(stream, device)

    def create_stream(self, device: int) -> Stream:
        handle = self.device(device).create_stream()
        OwnStream.all[handle] = OwnStream(handle, device)  # type: ignore[no-untyped-call]
        return Stream(handle, OwnStream.all[handle], lasting=True)

    def create_pool(self, device: Device) -> TorchPool:
        pressure.observe_allocator()
        return TorchPool(self.device(device.index))

    def release_cache(self, device: int, only_if_short: bool) -> None:
        if not only_if_short or memory.is_short(device):
            torch.cuda.empty_cache()

    def capturing(self) -> AbstractContextManager[object]:
        return casts.emptied()

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor) and value.is_cuda

    def layout(self, array: torch.Tensor) -> Layout:
        return layout_of(array)

    def storage(self, array: torch.Tensor) -> Storage:
        return storage_of(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        kind, place = torch_dtype(dtype), torch.device("cuda", device)
        if not torch.are_deterministic_algorithms_enabled():
            return torch.empty(shape, dtype=kind, device=place)
        # `empty` would then fill it, and in a capture that would overwrite the graph's inputs.
        storage = torch.UntypedStorage(math.prod(shape) * kind.itemsize, device=place)
        return torch.empty(0, dtype=kind, device=place).set_(storage).view(shape)

    def adopt(self, view: Array) -> torch.Tensor:
        if any(stride < 0 for stride in view.strides):
            raise ValueError("PyTorch has no negative strides. Make the array contiguous first.")
        return torch.from_dlpack(view.__dlpack__(stream=-1))  # type: ignore[attr-defined]

    def allocation_at(self, address: int, device: int) -> Extent | None:
        live = memory.live_blocks(memory.segments(None))
        blocks = (block for block in live if block.start <= address < block.stop)
        return next(blocks, None) or super().allocation_at(address, device)
