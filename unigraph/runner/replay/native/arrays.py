"""Describes arrays to the extension, which then recognises their like without Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from unigraph.backend import Array, Backend
from unigraph.backend.dlpack import capsule_pointer
from unigraph.class_cache import per_class
from unigraph.runner.replay.native import load

_TENSOR_READER = 5  # the slot of dltensor_from_py_object_no_sync in DLPack's table
_OWN_LAYOUT = operator.attrgetter("layout")


class NotNativeError(Exception):
    """Something that only the Python path handles."""


@per_class
def _reader(kind: Any) -> int:
    table = getattr(kind, "__dlpack_c_exchange_api__", None)
    if table is None:
        return 0
    address = table if isinstance(table, int) else capsule_pointer(table)
    if ctypes.c_uint32.from_address(address).value != 1:  # the major version
        return 0
    return int((ctypes.c_size_t * (_TENSOR_READER + 1)).from_address(address)[_TENSOR_READER])


@functools.lru_cache(maxsize=64)
def _shared(checks: Any) -> Any:
    return checks  # one object for equal ones, which then stays in the processor's cache


def _flags_of(array: Any, offsets: Sequence[int]) -> bytes:
    """The pointer's offset; then each word's offset and value."""
    if not offsets:
        return b""
    pointer, *others = offsets
    inner = ctypes.c_uint64.from_address(id(array) + pointer).value
    words = ((at, ctypes.c_uint64.from_address(inner + at).value) for at in others)
    return struct.pack(f"{2 * len(others) + 1}Q", pointer, *chain.from_iterable(words))


def describe(extension: Any, backend: Backend, array: Any, is_argument: bool) -> tuple[Any, ...]:
    semantics = backend.semantics
    kind: Any = type(array)
    probes = tuple(
        (probe, probe(array) if callable(probe) else probe.__get__(array))
        for probe in semantics.array_probes(array, is_argument)
    )
    checks = _shared((probes, _flags_of(array, semantics.flag_offsets(array))))
    if getter := _OWN_LAYOUT if kind is Array else semantics.layout_getter():
        return kind, getter, getter(array), *checks
    if reader := _reader(kind):
        try:
            return kind, None, extension.describe_tensor(reader, array), *checks
        except (RuntimeError, BufferError, TypeError, ValueError):  # a dtype that DLPack lacks
            pass
    raise NotNativeError


def likeness_test(backend: Backend, arrays: Sequence[Any]) -> Callable[[tuple[Any, ...]], bool]:
    """Return a quick test that passes only arrays which differ from these in layout alone.

    It may fail such arrays too, as it fails all without the extension.
    """
    if extension := load()[0]:
        with contextlib.suppress(NotNativeError):
            descriptions = tuple(describe(extension, backend, each, True) for each in arrays)
            return functools.partial(extension.are_alike, descriptions)
    return lambda _: False
