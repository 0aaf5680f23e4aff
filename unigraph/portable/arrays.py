"""Making, copying and reading arrays. Each is the backend's own array type."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from unigraph.backend import Array, Backend, Layout, Storage, dtype_name
from unigraph.backend.array import read_back
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.backend.selection import named_backend
from unigraph.capture.failure import HOST_READ_REMEDY
from unigraph.capture.session import current_capture
from unigraph.capture.streams import ambient, own_stream
from unigraph.driver.api import is_device_pointer
from unigraph.driver.layout import NOT_IN_NUMPY
from unigraph.errors import UnsupportedError
from unigraph.portable.foreign import foreign_view
from unigraph.portable.work import capture_for, place_of, refuse_in_capture, submit

Shape = int | Sequence[int]


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"{shape!r} is not a shape. Give integers, as in (2, 3).") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"The shape {sizes} has a negative size. Give sizes of 0 or more.")
    return sizes


def empty(
    shape: Shape | None = None,
    dtype: Any = None,
    *,
    like: Any = None,
    device: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """A row-major array with no set contents. `like` gives whatever else is not given."""
    if like is not None:
        _, owner, model = Operand.of(like)
        shape, dtype = (
            model.shape if shape is None else shape,
            model.dtype if dtype is None else dtype,
        )
        backend, device = backend or owner, model.device if device is None else device
    chosen, index = ambient(backend, device)
    sizes, name = _shape(shape), dtype_name("float32" if dtype is None else dtype)
    with own_stream(chosen):
        capture = capture_for(chosen, index)
        array = chosen.empty(sizes, name, index, like)
    if capture:
        capture.memory_tracker.note_allocation(chosen.layout(array).extent)
    return array


def zeros(
    shape: Shape | None = None,
    dtype: Any = None,
    *,
    like: Any = None,
    device: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """As `empty`, filled with zeros. In a capture, each replay fills it again."""
    array = empty(shape, dtype, like=like, device=device, backend=backend)
    operand = Operand.of(array)
    if operand.layout.nbytes:
        with submit("ug.zeros", (), [operand]) as (target, stream):
            target.zero(operand.layout.extent, stream)
    return array


def asarray(
    data: Any, dtype: Any = None, *, device: Any = None, backend: str | Backend | None = None
) -> Any:
    """The data as the backend's array: shared if it is on the device, else uploaded."""
    owner = find_owner(data)
    on_gpu = owner is not None and not owner.device(owner.layout(data).device).is_host
    if on_gpu and backend is None and not current_capture():
        backend = named_backend() or owner
    chosen, index = ambient(backend, device)
    if owner is chosen:
        _require_as_is(chosen.layout(data), dtype, None if device is None else index)
        return data
    view = None if chosen.device(index).is_host else foreign_view(data, owner, chosen, index)
    if view is not None:
        _require_as_is(view.layout, dtype, None if device is None else index)
        return _adopt(view)
    host = np.asarray(to_numpy(data) if owner else data)
    name = dtype_name(host.dtype if dtype is None else dtype)
    if name in NOT_IN_NUMPY and str(host.dtype) != name:
        raise TypeError(f"NumPy cannot convert to {name}. Use the framework's own conversion.")
    _refuse_upload_in_capture()
    array = empty(host.shape, name, device=index, backend=chosen)
    _upload(array, host if name in NOT_IN_NUMPY else host.astype(name, copy=False))
    return array


def from_pointer(
    ptr: Any,
    shape: Shape,
    dtype: Any,
    owner: object = None,
    *,
    device: Any = None,
    backend: str | Backend | None = None,
) -> Any:
    """A row-major array over device memory that something else allocated. It keeps `owner`."""
    if not (isinstance(ptr, int | np.integer) or is_device_pointer(ptr)) or isinstance(ptr, bool):
        raise TypeError(f"{ptr!r} is not an address. Give an int or a CUdeviceptr.")
    chosen, index = ambient(backend, device)
    layout = Layout.row_major(int(ptr), _shape(shape), dtype_name(dtype), index)
    if layout.address < 0 or (layout.nbytes and not layout.address):
        raise ValueError(f"{ptr!r} is not an address. Check that the allocation succeeded.")
    if layout.address % layout.itemsize:
        raise ValueError(f"{layout.address:#x} is not aligned for {layout.dtype}. Align it.")
    return _adopt(Array(chosen, layout, Storage(layout.extent, owner)))


def copy(dst: Any, src: Any) -> None:
    """Copy `src` into `dst`, in stream order. Outside a capture `src` may be a NumPy array."""
    from_host = isinstance(src, np.ndarray | np.generic)
    operands = [Operand.of(each) for each in ([dst] if from_host else [dst, src])]
    place_of(operands)
    target = operands[0].layout
    source = Layout.of_numpy(np.asarray(src)) if from_host else operands[1].layout
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise ValueError(
            f"Cannot copy {source.dtype} {source.shape} into {target.dtype} {target.shape}. "
            "Make the shapes and dtypes match."
        )
    if target.repeats_elements:
        raise ValueError("Elements of dst share memory, as in a broadcast. Copy into its base.")
    if from_host:
        _refuse_upload_in_capture()
        _upload(dst, np.asarray(src).astype(str(src.dtype.name), copy=False))
    elif not target.nbytes:
        return
    elif not target.extent.overlaps(source.extent):
        with submit("ug.copy", operands[1:], operands[:1]) as (device, stream):
            device.copy(target, source, stream)
    elif target != source:
        between = empty(like=src)
        copy(between, src)
        copy(dst, between)


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    """A host copy of the array, once the current stream's work is done."""
    if isinstance(array, np.ndarray):
        return array.copy()
    operand = Operand.of(array)
    refuse_in_capture("ug.to_numpy reads an array on the host", HOST_READ_REMEDY)
    with submit("ug.to_numpy", [operand], ()) as (device, stream):
        return read_back(device, operand.layout, stream)


def _require_as_is(layout: Layout, dtype: Any, device: int | None) -> None:
    wanted = (dtype_name(layout.dtype if dtype is None else dtype), device)
    if wanted not in ((layout.dtype, None), (layout.dtype, layout.device)):
        raise ValueError(
            f"The array is {layout.dtype} on device {layout.device}, and asarray shares device "
            "memory as it is. Convert or move it with its own framework."
        )


def _adopt(view: Array) -> Any:
    if not view.backend.capabilities.foreign_memory:
        raise UnsupportedError(
            f"This version of {view.backend.name} cannot view memory that it did not allocate. "
            "Allocate with ug.empty, and hand that array's pointer to the other code."
        )
    return view.backend.adopt(view)


def _refuse_upload_in_capture() -> None:
    refuse_in_capture(
        "host data was uploaded, which a replay could not repeat",
        "Upload it before the capture, and refresh that array between replays",
    )


def _upload(array: Any, host: np.ndarray[Any, Any]) -> None:
    operand = Operand.of(array)
    if operand.layout.is_row_major:
        with submit("ug.copy", (), [operand]) as (device, stream):
            device.upload(operand.layout.address, np.ascontiguousarray(host), stream)
    else:
        between = empty(like=array)
        _upload(between, host)
        copy(array, between)
