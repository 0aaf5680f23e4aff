"""C++ symbols as people read them, through the C++ runtime's own demangler."""

from __future__ import annotations

import ctypes
import functools
from typing import Any


@functools.cache
def _runtime() -> tuple[Any, Any] | None:
    try:
        demangler, free = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], ctypes.CDLL(None)["free"]
    except (OSError, AttributeError):
        return None
    demangler.argtypes = (ctypes.c_char_p, *[ctypes.c_void_p] * 3)
    demangler.restype = ctypes.c_void_p
    free.argtypes = (ctypes.c_void_p,)
    return demangler, free


@functools.lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """The readable name, or the symbol itself if it is not a C++ one."""
    runtime = _runtime() if symbol.startswith("_Z") else None
    if runtime is None:
        return symbol
    demangler, free = runtime
    text = demangler(symbol.encode(), None, None, None)
    if not text:
        return symbol
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        free(text)
