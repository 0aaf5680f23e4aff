"""A backend that counts the bytes that it is asked for. It uses the GPU if there is one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from unigraph import BackendUnavailableError
from unigraph.backend import BareBackend, Capabilities, Device, Storage, Stream, callers_gpu
from unigraph_cpu import HostDevice


class MeteredBackend(BareBackend):
    """`BareBackend` brings arrays, streams and pools, and needs only a device."""

    name = "metered"

    def __init__(self) -> None:
        super().__init__()
        self.requested_bytes = 0
        try:
            self._device: Device = callers_gpu(0)
        except BackendUnavailableError:
            self._device = HostDevice()
        self.capabilities = Capabilities(raw_graphs=not self._device.is_host)

    def device(self, index: int) -> Device:
        if index != 0:
            raise ValueError(f"The metered backend has no device {index}. Use 0.")
        return self._device

    @contextmanager
    def use_stream(self, stream: Stream, device: int) -> Iterator[None]:
        context = getattr(self._device, "context", None)  # others' launches need it current
        with context.entered() if context else nullcontext(), super().use_stream(stream, device):
            yield

    def allocate(self, nbytes: int, device: int) -> Storage:
        self.requested_bytes += nbytes
        return super().allocate(nbytes, device)
