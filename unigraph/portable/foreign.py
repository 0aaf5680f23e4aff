"""Views of GPU memory that another library owns."""

from __future__ import annotations

from typing import Any

from unigraph.backend import Array, Backend, Layout, Storage, Stream, dlpack, dtype_name
from unigraph.capture.session import current_capture


def foreign_view(data: Any, owner: Backend | None, backend: Backend, index: int) -> Array | None:
    """A view that is safe to use on the backend's current stream; None for host data."""
    memory: object = data
    producer: int | None = None
    if owner is not None:
        layout = owner.layout(data)
        if owner.device(layout.device).is_host:
            return None
        memory, producer = owner.storage(data).owner, owner.stream_handle(layout.device)
    elif _dlpack_device(data) in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        consumer = backend.stream_handle(data.__dlpack_device__()[1])
        memory = data.__dlpack__(stream=-1 if current_capture() else consumer or 1)
        layout = dlpack.read(memory)
    elif interface := getattr(data, "__cuda_array_interface__", None):
        dtype = dtype_name(interface["typestr"])
        layout = Layout.row_major(interface["data"][0], tuple(interface["shape"]), dtype, index)
        layout = layout._replace(strides=tuple(interface.get("strides") or layout.strides))
        if interface.get("stream") is not None:
            producer = Stream.of(interface["stream"]).handle
    else:
        return None
    # A capture cannot wait for work outside it, and has no need to: it runs nothing.
    if producer is not None and not current_capture():
        backend.device(layout.device).order(producer, backend.stream_handle(layout.device))
    return Array(backend, layout, Storage(layout.extent, memory))


def _dlpack_device(data: Any) -> int | None:
    return int(data.__dlpack_device__()[0]) if hasattr(data, "__dlpack_device__") else None
