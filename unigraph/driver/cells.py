"""A few words of device memory that the host sets at each call, in stream order."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from unigraph.driver.gpu import GpuDevice
from unigraph.driver.protocol import Device, KernelSource

MOST_CELLS = 256  # a launch takes 4 KiB of parameters
CELL_STRIDE = 16
_WORD, _FEWEST_WORDS = 8, 8
_NAME = "unigraph_set_cells"
_SOURCE = f"""
struct Words {{ unsigned long long values[WORDS]; }};

extern "C" __global__ void {_NAME}(
        unsigned long long* cells, const __grid_constant__ Words words) {{
    cells[threadIdx.x * {CELL_STRIDE // _WORD}] = words.values[threadIdx.x];
}}
"""


class CellWriter:
    """The values travel as a kernel's parameters, which a launch copies, so nothing has to wait.

    `codes` has `struct`'s letter for each cell, `d` or `q`. One thread may write at a time.
    """

    def __init__(self, device: Device, address: int, codes: str) -> None:
        self._count = len(codes)
        self._gpu = device if isinstance(device, GpuDevice) else None
        if not self._gpu:
            padded = "".join(f"{code}{CELL_STRIDE - _WORD}x" for code in codes)
            self._pack = struct.Struct(padded).pack_into
            self._words = (ctypes.c_char * (CELL_STRIDE * len(codes))).from_address(address)
            return
        words = max(1 << (len(codes) - 1).bit_length(), _FEWEST_WORDS)  # so that few are compiled
        kernel = KernelSource(_SOURCE.replace("WORDS", str(words)), _NAME, None)
        self._function = self._gpu.load(kernel).handle
        self._pack = struct.Struct(codes).pack_into
        self._address, self._words = ctypes.c_uint64(address), (ctypes.c_char * (_WORD * words))()
        self._parameters = (ctypes.c_void_p * 2)(
            *map(ctypes.addressof, (self._address, self._words))
        )

    def write(self, values: Sequence[Any], stream: int) -> None:
        self._pack(self._words, 0, *values)
        if self._gpu:
            parameters = ctypes.addressof(self._parameters)
            grid, block = (1, 1, 1), (self._count, 1, 1)
            launch = self._function, *grid, *block, 0, stream, parameters, 0
            self._gpu.context.call("cuLaunchKernel", *launch)
