"""Finds the shared library that holds an address, and tells whether that could launch device work.

To launch anything, a library has to load CUDA, or pass a stream or a graph on to code that does.
Either leaves a name among its constants, or among those of a library that it loads: `libcuda.so.1`,
also with a static runtime, or `__cuda_stream__`. One with no such name stays on the host.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
import re
from typing import NamedTuple

# One pattern each, since a search for a fixed prefix is many times quicker than for a choice.
_SIGNS = [
    re.compile(each) for each in b"libcuda cuda_stream cudaStream CUDAStream CudaGraph".split()
]
_LIBRARY = re.compile(rb"lib[\w.+-]{1,200}\.so")


class _Mapping(NamedTuple):
    start: int
    stop: int
    access: str
    file: str


_code: list[_Mapping] = []  # the executable ones, in order, as they were last read


def _mappings() -> list[_Mapping]:
    with open("/proc/self/maps", "rb") as listing:
        rows = [os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in listing]
    return [
        _Mapping(int(start, 16), int(stop, 16), row[1], "".join(row[5:]))
        for row in rows
        for start, stop in [row[0].split("-")]
    ]


@functools.lru_cache(maxsize=4096)
def file_at(address: int) -> str:
    """Return the real path of the file that some machine code is from; empty if it is generated."""
    for is_stale in (False, True):
        if is_stale:
            _code[:] = [each for each in _mappings() if "x" in each.access]
        at = bisect.bisect(_code, address, key=lambda each: each.start) - 1
        if at >= 0 and address < _code[at].stop:
            return _code[at].file
    return ""


@functools.cache
def may_launch(file: str) -> bool:
    """Return whether a loaded library, or any other that it names, shows a sign of using CUDA."""
    mappings = _mappings()
    loaded = {each.file for each in mappings if "x" in each.access and each.file[:1] == "/"}
    constants = [each for each in mappings if each.file in loaded and each.access[:2] == "r-"]
    waiting = [file]
    loaded.discard(file)
    for current in waiting:
        for start, stop, *_ in (each for each in constants if each.file == current):
            memory = memoryview((ctypes.c_char * (stop - start)).from_address(start))
            if any(sign.search(memory) for sign in _SIGNS):
                return True
            names = tuple(os.fsdecode(each)[:-3] for each in set(_LIBRARY.findall(memory)))
            named = {each for each in loaded if _is_one_of(os.path.basename(each), names)}
            waiting += named
            loaded -= named
    return False


def _is_one_of(file: str, names: tuple[str, ...]) -> bool:
    """Return whether a file has one of these names, followed by a version or a suffix."""
    return any(file.startswith((f"{name}.", f"{name}-")) for name in names)
