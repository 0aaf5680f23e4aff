"""A word of host memory that a kernel writes to. That is quicker than a copy after the graph."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections import defaultdict
from typing import Any

from unigraph.driver.gpu import GpuDevice
from unigraph.driver.kernels import strided_copy
from unigraph.driver.layout import Layout
from unigraph.errors import UnigraphError

FORMATS = {"bool": "?", "int32": "i", "int64": "q", "float16": "e", "float32": "f", "float64": "d"}
_PAGE, _WORD = 4096, 8
_MAPPED = 2

# Pages are never freed, since that would wait for the whole device.
_free_words: defaultdict[GpuDevice, list[int]] = defaultdict(list)


@functools.cache
def has_mailboxes(device: GpuDevice) -> bool:
    """Not without NVRTC."""
    byte = Layout(0, (), (), "uint8", device.index)
    try:
        device.load(strided_copy(byte, byte)[0])
    except UnigraphError:
        return False
    return True


class Mailbox:
    """Keep it for as long as a graph may write to it."""

    def __init__(self, device: GpuDevice, source: Layout, stream: int) -> None:
        """Launches the kernel that posts the one element of `source`."""
        self._device, free = device, _free_words[device]
        if not free:
            with device.relaxed():
                page = int(device.context.call("cuMemHostAlloc", _PAGE, _MAPPED))
            free += range(page, page + _PAGE, _WORD)
        address = free.pop()
        weakref.finalize(self, free.append, address)
        self._word = (ctypes.c_char * _WORD).from_address(address)
        self._unpack = struct.Struct(FORMATS[source.dtype]).unpack_from
        device.launch(*strided_copy(source._replace(address=address), source), stream)

    def read(self, stream: int) -> Any:
        self._device.synchronize(stream)
        return self._unpack(self._word)[0]
