"""Makes any stream PyTorch's current one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar

import torch

from unigraph.backend import Stream
from unigraph_torch.private import current_device, raw_stream_getter, stream_switcher


class OwnStream(torch.cuda.ExternalStream):
    """A stream that unigraph made. `torch.cuda.Stream()` hands out the same 32 to everyone."""

    all: ClassVar[dict[int, OwnStream]] = {}
    """By handle. None is ever destroyed."""
    has_workspace = False
    """Whether a dead pool, or eager work, is known to have left one of cuBLAS's on it."""
    is_suspect = False
    """Whether its present pools may have. If neither holds, a capture needs no search."""

    @functools.cached_property
    def pools(self) -> set[object]:
        """The ids of the live pools that have captured on it."""
        return set()


@functools.lru_cache(maxsize=64)  # a wrapper holds only the handle, so it suits any later stream
def _wrapped(handle: int, device: int) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


@contextmanager
def on_stream(stream: Stream, device: int) -> Iterator[None]:
    native = stream.owner
    if not isinstance(native, torch.cuda.Stream):
        native = _wrapped(stream.handle, device)
    previous_device = current_device()
    previous, set_stream = stream_switcher(native.device_index)
    set_stream(native.stream_id, native.device_index, native.device_type)  # and the device
    try:
        yield
    finally:
        set_stream(*previous)
        if previous_device != native.device_index:
            torch.cuda.set_device(previous_device)


def briefly_on(stream: Stream, device: int) -> AbstractContextManager[object]:
    """The same for a block that switches neither stream nor device itself. Mostly it is free."""
    is_current = raw_stream_getter()(device) == stream.handle and current_device() == device
    return nullcontext() if is_current else on_stream(stream, device)
