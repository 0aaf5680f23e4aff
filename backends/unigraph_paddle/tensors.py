"""Paddle's tensors as layouts, on any device."""

from __future__ import annotations

from typing import Any

from unigraph.backend import Extent, Layout, Storage, dtype_name
from unigraph_paddle import private


def layout_of(tensor: Any) -> Layout:
    shape, place, itemsize = tuple(tensor.shape), tensor.place, tensor.element_size()
    device = place.gpu_device_id() if place.is_gpu_place() else 0
    address = 0 if 0 in shape else tensor.data_ptr()
    layout = Layout.row_major(address, shape, dtype_name(tensor.dtype), device)
    if not address or tensor.is_contiguous():
        return layout
    return layout._replace(strides=tuple(step * itemsize for step in tensor.get_strides()))


def storage_of(tensor: Any) -> Storage:
    start, stop = layout_of(tensor).extent
    if stop > start:
        start = tensor.data_ptr() - private.storage_offset(tensor)
    return Storage(Extent(start, stop), private.hold_memory(tensor) if stop else None)
