"""Makes any stream PyTorch's current one."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

from unigraph.backend import Stream
from unigraph_torch.private import raw_stream_getter


class OwnStream(torch.cuda.ExternalStream):
    """A stream that unigraph made. `torch.cuda.Stream()` hands out the same 32 to everyone."""


def on_stream(stream: Stream, device: int) -> AbstractContextManager[object]:
    if raw_stream_getter()(device) == stream.handle and torch.cuda.current_device() == device:
        return nullcontext()
    if isinstance(stream.owner, torch.cuda.Stream):
        return torch.cuda.stream(stream.owner)
    if not stream.handle:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device))
