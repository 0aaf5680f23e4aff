"""Kernel names as people read them. The C++ runtime demangles them."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

_LONGEST_READ = 4000  # of a name, to shorten it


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


# Controls, line breaks, marks that reorder text, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::|^void |^std::enable_if<.*?>::type ")
# PyTorch's kernels are a few templates, and the work is named among their arguments.
_TELLING = re.compile(
    r"\w*(?:Functor_\w+|[a-z]Functor|FunctorOnSelf_\w+|_kernel_cuda|_kernel_impl|Ops|_functor)\b"
)
_WRAPPERS = re.compile(r"(?:[AB]?Unary|Binary|ReduceOp|gpu_kernel|func_wrapper|TensorList)")


@functools.lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """A kernel's name without its namespaces, template arguments and parameters."""
    head, _, rest = _ANONYMOUS.sub("", name[:_LONGEST_READ]).partition("<")
    if " " in head.partition("(")[0] or not ("::" in head or name.endswith(")")):
        return name
    base = head.partition("(")[0].rpartition("::")[2]
    if head.startswith("cutlass::Kernel"):
        return re.split(r"[<>,]", rest)[0].rpartition("::")[2] or base
    if base == "kernel":
        return "::".join(head.partition("(")[0].split("::")[-2:])
    work = next((each for each in _TELLING.findall(rest) if not _WRAPPERS.match(each)), None)
    return f"{work} ({base})" if work else base or name


def printable(text: str) -> str:
    """For one line of a terminal or a label."""
    return _UNPRINTABLE.sub(" ", text)
