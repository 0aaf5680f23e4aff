"""DLPack capsules to and from layouts, with no compiled code."""

from __future__ import annotations

import ctypes
from typing import Any

from unigraph.driver.layout import ITEM_SIZES, Layout

HOST, CUDA, CUDA_MANAGED = 1, 2, 13
_TYPE_CODES = {
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
}
_CODES = {
    name: next(code for prefix, code in _TYPE_CODES.items() if name.startswith(prefix))
    for name in ITEM_SIZES
}
_NAMES = {(code, ITEM_SIZES[name] * 8, 1): name for name, code in _CODES.items()}
_VERSIONED_HEADER = 32  # version, manager, deleter and flags come before the tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def capsule_pointer(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def _tensor_in(capsule: object) -> _Tensor:
    header = _VERSIONED_HEADER if _capsule_name(capsule) == b"dltensor_versioned" else 0
    return _Tensor.from_address(capsule_pointer(capsule) + header)


def export(layout: Layout, owner: object, device_type: int, max_version: Any) -> object:
    """NumPy makes the capsule, for its deleter is C and safe on any thread; we relabel it."""
    view: Any = layout.host_view(owner)
    try:
        capsule = view.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy before 2.1
        capsule = view.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.data = layout.address
    tensor.device_type, tensor.device_id = device_type, layout.device
    tensor.code = _CODES[layout.dtype]
    return capsule


def read(capsule: object) -> Layout:
    """The capsule stays unconsumed, so holding it holds the memory."""
    tensor = _tensor_in(capsule)
    dtype = _NAMES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"Unsupported DLPack dtype. Use one of: {', '.join(ITEM_SIZES)}.")
    shape = tuple(tensor.shape[: tensor.ndim])
    layout = Layout.row_major(tensor.data + tensor.byte_offset, shape, dtype, tensor.device_id)
    if not tensor.strides:
        return layout
    strides = tensor.strides[: tensor.ndim]
    return layout._replace(strides=tuple(stride * layout.itemsize for stride in strides))
