"""Paddle's tensors as layouts, on any device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from unigraph.backend import Extent, Layout, Storage, dtype_name
from unigraph.errors import UnsupportedError
from unigraph_paddle import private, stand_ins

_NOWHERE = private.undefined_place()


def place_of(tensor: Any) -> Any:
    """Return the tensor's place. One that was never given memory may have none."""
    try:
        return tensor.place
    except RuntimeError:
        return _NOWHERE


def layout_of(tensor: Any) -> Layout:
    """Return the tensor's layout. One that has no memory yet counts as empty."""
    if not tensor.is_dense():
        raise TypeError("It is sparse or distributed. Use a dense tensor")
    shape, place = tuple(tensor.shape), place_of(tensor)
    if 0 not in shape and not private.has_memory(tensor):
        shape = (0,)
    device = place.gpu_device_id() if place.is_gpu_place() else 0
    address = 0 if 0 in shape else tensor.data_ptr()
    layout = Layout.row_major(address, shape, dtype_name(tensor.dtype), device)
    if not address or tensor.is_contiguous():
        return layout
    return layout._replace(strides=tuple(step * layout.itemsize for step in tensor.get_strides()))


def storage_of(tensor: Any) -> Storage:
    layout = layout_of(tensor)
    if not layout.address:
        return Storage(Extent(0, 0), None)
    start = layout.address - private.storage_offset(tensor)
    with stand_ins.bypassed():
        # Paddle 2.6.2 does not say where the block ends.
        return Storage(Extent(start, layout.extent.stop), private.hold_memory(tensor))


def view_of(base: Any, layout: Layout) -> Any:
    """Return a tensor with that layout over `base`'s block. Either may be of any dtype."""
    with stand_ins.bypassed():
        if not layout.nbytes:
            return paddle.empty(list(layout.shape), layout.dtype)
        start = base.data_ptr() - private.storage_offset(base)
        if dtype_name(base.dtype) != layout.dtype:
            base = private.retyped(private.first_element(base), layout.dtype)
        elif not base.is_contiguous():
            base = private.first_element(base)
        strides = [stride // layout.itemsize for stride in layout.strides]
        return paddle.as_strided(base, list(layout.shape), strides, layout.address - start)


def leaves_in(value: Any) -> list[Any]:
    """Return all that an operator's arguments hold, outside their containers and slices.

    Unlike `tensors_in`, this opens no subclass of a container, where the core could not replace a
    tracer.
    """
    kind = type(value)
    if kind is slice:
        return leaves_in((value.start, value.stop, value.step))
    if kind not in (list, tuple, dict):
        return [value]
    return [leaf for e in (value.values() if kind is dict else value) for leaf in leaves_in(e)]


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = paddle.Tensor) -> Any:
    """Return an operator's arguments or results, with `function` applied to each tensor."""
    inner = partial(map_tensors, function, kind=kind)
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(inner, value))
    if isinstance(value, dict):
        return {key: inner(each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*map(inner, (value.start, value.stop, value.step)))
    return value


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors that `map_tensors` would be given."""
    found: list[Any] = []
    map_tensors(found.append, value)
    return found


def alias_of(tensor: Any) -> Any:
    """Return a second tensor on the same memory, whose layout no change to the first reaches."""
    alias = view_of(tensor, layout := layout_of(tensor))
    if layout_of(alias) != layout:
        raise UnsupportedError("Paddle copies a tensor in place of a view, as AMP's O2 level may.")
    return alias


def require_dtype(dtype: str) -> None:
    if dtype in ("uint16", "uint32", "uint64"):  # to Paddle, uint16 means bfloat16
        raise UnsupportedError(f"Paddle has no {dtype}. Use the signed type.")
