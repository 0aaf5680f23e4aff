"""Lets a capture have dense and sparse products, whose wrappers in CuPy refuse any capture.

cuBLAS and cuSPARSE themselves do not. So a stand-in calls the C function that the wrapper would,
with the same handle and arguments, and the graph gets eager's kernel.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

from unigraph.backend import StandIns
from unigraph_cupy import private

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "q": ctypes.c_longlong}


@functools.cache
def _c_function(extension: str, symbol: str, parameters: str) -> Callable[..., int] | None:
    """Return a function of the very library that an extension is linked to, if that has it."""
    function = getattr(ctypes.CDLL(extension), symbol, None)
    if function:
        function.argtypes = [_TYPES[each] for each in parameters]
    return function


def _call_directly(
    module: Any,
    set_stream: Any,
    function: Any,
    _: object,
    wrapper: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    stream = cupy.cuda.get_current_stream()
    if kwargs or len(args) != len(function.argtypes) or not stream.is_capturing():
        return wrapper(*args, **kwargs)
    module.check_status(set_stream(args[0], stream.ptr))
    module.check_status(function(*args))
    return None


def _wrappers() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Yield the products of those libraries that earlier calls have loaded."""
    for name, (setter, products) in private.PRODUCTS.items():
        module: Any = sys.modules.get(name)
        set_stream = module and _c_function(module.__file__, setter, "pp")
        for wrapper, (symbol, parameters) in products.items() if set_stream else ():
            function = _c_function(module.__file__, symbol, parameters)
            if function and hasattr(module, wrapper):
                yield module, wrapper, partial(_call_directly, module, set_stream, function)


stand_ins: StandIns[object] = StandIns(_wrappers)
