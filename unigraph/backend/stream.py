"""One stream type for every framework's streams."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_LEGACY_DEFAULT = 1  # CUDA's explicit name for stream 0


@dataclass(frozen=True, slots=True)
class Stream:
    """A stream's handle. cuda-python takes it wherever it takes a stream.

    `owner` is the framework's own object, if any. `lasting` promises that the handle stays valid,
    and means the same on every thread, for as long as this object is held.
    """

    handle: int
    owner: Any = field(default=None, compare=False, repr=False)
    lasting: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def of(cls, stream: Any) -> Stream:
        if isinstance(stream, Stream):
            return stream
        handle = _handle_of(stream)
        return cls(0, stream, lasting=True) if handle <= _LEGACY_DEFAULT else cls(handle, stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __index__(self) -> int:
        return self.handle

    __int__ = __index__  # what cuda.bindings looks for


def _handle_of(stream: Any) -> int:
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    inner = getattr(stream, "stream_base", stream)  # Paddle wraps its streams twice
    if hasattr(inner, "cuda_stream"):
        return int(inner.cuda_stream)
    if type(stream).__name__ in ("int", "CUstream", "cudaStream_t") and int(stream) >= 0:
        return int(stream)
    raise TypeError(
        f"{stream!r} is not a stream. Pass a framework's stream, an object with "
        "__cuda_stream__, or a raw handle."
    )
