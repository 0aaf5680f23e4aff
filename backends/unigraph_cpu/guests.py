"""Lets one rehearsed capture record both PyTorch's operators and Paddle's, whichever leads it."""

from __future__ import annotations

from contextlib import AbstractContextManager

from unigraph.backend import ArenaPool, Device, Guest, Stream, get_backend
from unigraph_cpu.backend import CpuBackend


class _HostGuest(Guest):
    def can_join(self, device: Device) -> bool:
        return bool(self.backend and self.backend.device(0) is device)

    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[object]:
        assert self.backend
        return self.backend.capturing()  # the two share their current stream anyway


class TorchGuest(_HostGuest):
    def __init__(self) -> None:
        self.backend = get_backend("cpu")

    def create_pool(self, device: Device) -> ArenaPool:
        assert isinstance(self.backend, CpuBackend)
        return ArenaPool(device, self.backend.route)


class PaddleGuest(_HostGuest):
    def __init__(self) -> None:
        from unigraph_cpu.paddle_backend import rehearsal  # which imports Paddle

        self.backend = self._rehearsal = rehearsal()

    def create_pool(self, device: Device) -> ArenaPool:
        assert self._rehearsal
        return self._rehearsal.create_pool(device)
