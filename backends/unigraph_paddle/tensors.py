"""Paddle's tensors as layouts, on any device."""

from __future__ import annotations

from typing import Any

from unigraph.backend import Extent, Layout, Storage, dtype_name
from unigraph_paddle import private


def layout_of(tensor: Any) -> Layout:
    shape, place = tuple(tensor.shape), tensor.place
    device = place.gpu_device_id() if place.is_gpu_place() else 0
    address = 0 if 0 in shape else tensor.data_ptr()
    layout = Layout.row_major(address, shape, dtype_name(tensor.dtype), device)
    if not address or tensor.is_contiguous():
        return layout
    return layout._replace(strides=tuple(step * layout.itemsize for step in tensor.get_strides()))


def storage_of(tensor: Any) -> Storage:
    if 0 in tensor.shape:
        return Storage(Extent(0, 0), None)
    start = tensor.data_ptr() - private.storage_offset(tensor)
    # Paddle 2.6.2 does not say where the block ends.
    return Storage(Extent(start, layout_of(tensor).extent.stop), private.hold_memory(tensor))
