"""Plain values: those that are the same thing whenever they are equal."""

from __future__ import annotations

import enum
import queue
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from unigraph.class_cache import per_class
from unigraph.location import is_library

EXACT = frozenset((int, bool, str, bytes, type(None), type(...)))
C_FUNCTIONS: tuple[type, ...] = (types.BuiltinFunctionType, type(queue.SimpleQueue().get))
"""The classes of functions and bound methods in C. Python has no name for the second."""
BOUND_TYPES = (*C_FUNCTIONS, types.MethodType, types.MethodWrapperType)
_SINGLETONS = ("dtype", "layout", "memory_format", "DataType", "VarType")

_NUMBERS = frozenset((int, float, np.float64, np.float32, np.int64, np.int32))


class Traced:
    """Stands, in a capture, for a value that changes from call to call."""

    example: Any
    """The value in this call."""

    def feed(self, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Make this call now, and again in each replay, with the values of the time."""
        raise NotImplementedError


def is_number(value: object) -> bool:
    """Of a type that can be traced."""
    return type(value) in _NUMBERS


@per_class
def is_plain_type(kind: Any) -> bool:
    if kind in EXACT or kind in (float, complex, range) or kind.__name__ == "CUdeviceptr":
        return True
    if issubclass(kind, enum.Enum | np.number | np.bool_ | np.str_ | np.dtype):
        return True
    if issubclass(kind, tuple | frozenset | slice) or not is_library(kind.__module__):
        return False
    # Such as torch.device and Fraction: compared by value, with nothing in them to change.
    members = dir(kind)
    by_value = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    is_inert = not {"__dict__", "__call__", "__len__", "shape"}.intersection(members)
    return is_inert and (by_value or kind.__name__ in _SINGLETONS)


def token(value: Any) -> object:
    """Tells 1, 1.0 and True apart, and 0.0 from -0.0; NaN equals itself."""
    kind = type(value)
    if kind in EXACT:
        return kind, value
    if kind is float or kind is complex or kind.__name__ == "CUdeviceptr":
        return kind, repr(value)
    if isinstance(value, enum.Enum) and kind.__hash__ is None:  # as with a dataclass mixed in
        return kind, value.name
    return kind, value.tobytes() if isinstance(value, np.generic) else value


def same(one: Any, other: Any) -> bool:
    """Whether code could not tell the two apart."""
    if one is other:
        return True
    kind: Any = type(one)
    if type(other) is not type(one):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, types.MethodType):
        return one.__self__ is other.__self__ and one.__func__ is other.__func__
    return is_plain_type(kind) and token(one) == token(other)
