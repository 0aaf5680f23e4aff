"""unigraph on cuda-python alone, with no framework."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unigraph.backend import (
    BareBackend,
    GpuDevice,
    Stream,
    callers_gpu,
    current_device,
    require_gpu,
)

__all__ = ["CudaBackend"]


class CudaBackend(BareBackend):
    name = "cuda"

    def __init__(self) -> None:
        require_gpu()
        super().__init__()

    def device(self, index: int) -> GpuDevice:
        return callers_gpu(index)

    def default_device(self) -> int:
        return current_device()

    @contextmanager
    def use_stream(self, stream: Stream, device: int) -> Iterator[None]:
        # The user's own launches need the context as well as the stream.
        with self.device(device).context.entered(), super().use_stream(stream, device):
            yield
