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

_WORD = ctypes.c_void_p
_ENUMS = ("Operation", "DataType", "SpMVAlg", "SpMMAlg")
_TYPES: dict[str, Any] = {"intptr_t": _WORD, "size_t": _WORD, "long long": ctypes.c_longlong}
_TYPES |= dict.fromkeys(("int", *_ENUMS), ctypes.c_int)


def _c_function(module: Any, symbol: str, parameters: list[str]) -> Any:
    """Return a function of the very library that a module is linked to.

    Return None if it has no such function, or if a parameter's type is unknown.
    """
    function = getattr(ctypes.CDLL(module.__file__), symbol, None)
    if not (function and parameters and _TYPES.keys() >= set(parameters)):
        return None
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
    if kwargs or not stream.is_capturing():
        return wrapper(*args, **kwargs)
    module.check_status(set_stream(args[0], stream.ptr))
    module.check_status(function(*args))
    return None


@functools.cache
def _places_in(module: Any) -> list[tuple[Any, str, Callable[..., Any]]]:
    setter, names = private.PRODUCTS[module.__name__]
    set_stream = _c_function(module, setter, ["intptr_t", "size_t"])
    places: list[tuple[Any, str, Callable[..., Any]]] = []
    for name in names:
        symbol = f"{module.__name__.rpartition('.')[2]}{name[0].upper()}{name[1:]}"
        parameters = private.parameters_of(getattr(module, name, None))
        if set_stream and (function := _c_function(module, symbol, parameters)):
            places.append((module, name, partial(_call_directly, module, set_stream, function)))
    return places


def _places() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Yield the wrappers of those libraries that earlier calls have loaded."""
    for module in filter(None, map(sys.modules.get, private.PRODUCTS)):
        yield from _places_in(module)


stand_ins: StandIns[object] = StandIns(_places)
