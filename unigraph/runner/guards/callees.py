"""Tells whether the call into C that another thread is in may be a framework's operator.

A thread in `zlib.compress(data)` or in NumPy's `a @ b` runs none, so a capture need not await it.
"""

from __future__ import annotations

from functools import partial
from types import BuiltinFunctionType, FrameType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np

from unigraph.location import is_standard
from unigraph.runner.guards import origin
from unigraph.runner.guards.extensions import host_code
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.operands import Named, value_of
from unigraph.runner.guards.sites import actors_at

# The modules whose functions call what they are given, as `sum` and `functools.reduce` do.
_GENERIC = {"builtins", "_operator", "_functools", "itertools", "math"}
_GENERIC |= {"_collections", "_heapq", "_bisect"}


def may_run_operator(frame: FrameType) -> bool:
    """Return False only if the instruction in a thread's innermost frame is known to run none."""
    actors = actors_at(frame.f_code, frame.f_lasti)
    return not (actors and all(_runs_none(*_look_up(each, frame)) for each in actors))


def _look_up(operand: Any, frame: FrameType) -> tuple[Any, Any]:
    """Return an operand's value; and if that is a method, its object."""
    value = value_of(operand, frame, writes_back=False)
    if value is not MISSING or type(operand) is not Named:
        return value, None
    owner = value_of(operand.owner, frame, writes_back=False)
    members = (vars(each).get(operand.name) for each in type(owner).__mro__)
    return next((each for each in members if each is not None), None), owner


def _runs_none(value: Any, owner: Any) -> bool:
    while type(value) is partial:
        value = value.func
    module = origin.module_of(type(value))
    if type(value) is MethodDescriptorType:
        module = origin.module_of(value.__objclass__)
    elif type(value) is BuiltinFunctionType:
        is_method = not isinstance(value.__self__, ModuleType | None)
        module = origin.module_of(type(value.__self__)) if is_method else str(value.__module__)
    elif type(value) is np.ndarray:
        return not value.dtype.hasobject
    is_in_c = type(value) in (MethodDescriptorType, BuiltinFunctionType)
    if origin.package_of(module) == "numpy" or (is_in_c and is_standard(module)):
        return module not in _GENERIC
    return host_code(value, owner, frozenset()) is not None
