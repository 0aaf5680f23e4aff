"""Describes an instruction's operands, and finds their values in a frame without running code."""

from __future__ import annotations

import ctypes
import operator
import sys
from functools import partial
from inspect import CO_OPTIMIZED
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from unigraph.runner.guards.guard import MISSING, namespace_of

_PLAIN_LOOKUPS = [
    vars(each).get("__getattribute__") for each in (object, ModuleType, SimpleNamespace)
]


class Local(NamedTuple):
    name: str


class Constant(NamedTuple):
    value: Any


class Named(NamedTuple):
    """An attribute of `owner`; or with `is_global`, a global or an enclosed variable."""

    name: str
    owner: Any
    is_global: bool
    offset: int


class Item(NamedTuple):
    owner: Any
    key: Any


def value_of(operand: Any, frame: FrameType, writes_back: bool) -> Any:
    """Return an operand's value, or MISSING if it is unknown. `writes_back` is a monitor's."""
    code = frame.f_code
    if operand is None or not code.co_flags & CO_OPTIMIZED:
        return MISSING
    if sys.version_info >= (3, 13):
        return _evaluate(operand, frame, frame.f_locals)
    if "locals" in code.co_names:
        return MISSING
    # Here a frame's variables are copied, and the copy would keep arrays alive. If it is to be
    # written back, that is done in the same step, so as not to undo another thread's write.
    steps: list[Any] = [partial(getattr, frame, "f_locals")]
    if writes_back:
        steps.append(partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), 0))
    variables, *_ = map(operator.call, steps)
    value = _evaluate(operand, frame, variables)
    variables.clear()
    return value


def _evaluate(operand: Any, frame: FrameType, variables: dict[str, Any]) -> Any:
    match operand:
        case Constant(value):
            return value
        case Local(name):
            return variables.get(name, MISSING)
        case Named(name, is_global=True):
            is_enclosed = name in frame.f_code.co_freevars + frame.f_code.co_cellvars
            return (variables if is_enclosed else frame.f_globals).get(name, MISSING)
        case Named(name, owner):
            return _attribute(_evaluate(owner, frame, variables), name)
        case Item(owner, key):
            holder, at = (_evaluate(each, frame, variables) for each in (owner, key))
            if type(holder) is dict and type(at) in (str, int):
                return holder.get(at, MISSING)
            if type(holder) in (list, tuple) and type(at) is int and abs(at + 0.5) < len(holder):
                return holder[at]
    return MISSING


def _attribute(owner: Any, name: str) -> Any:
    kind: Any = type(owner)
    is_plain = kind.__getattribute__ in _PLAIN_LOOKUPS
    if owner is MISSING or not is_plain or any(name in vars(each) for each in kind.__mro__):
        return MISSING
    return dict.get(namespace_of(owner) or {}, name, MISSING)
