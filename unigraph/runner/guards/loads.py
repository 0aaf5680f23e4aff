"""Finds the values with effects that a frame may load, for calls that Python does not report.

None is reported for `map(out.write, lines)` or `for line in file`, nor before Python 3.12 for a
`partial` or a Cython function. So to load such a value counts as calling it.
"""

from __future__ import annotations

import sys
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from unigraph.location import is_library
from unigraph.runner.guards import purity
from unigraph.runner.guards.bytecode import Variable, evaluate_in, reads_of
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.purity import Role
from unigraph.runner.guards.walk import Walk

_PRESENT = ("now", "today")


class _Loaded(NamedTuple):
    owner: Any
    value: Any


def effectful_loads(
    frame: FrameType, walk: Walk, frameworks: frozenset[str], writes_back: bool
) -> dict[int, str]:
    """Name the effects that a starting frame may load, by offset. `writes_back` is a monitor's."""
    if is_library(frame.f_globals.get("__name__")):
        return {}
    # Before 3.13, reading a frame's variables copies them, which keeps a rebound one alive.
    reads, found = reads_of(frame.f_code), {}
    rebound = reads.rebound if sys.version_info < (3, 13) else ()
    are_readable = not ((rebound and writes_back) or all(each.is_global for each in reads.loads))
    variables = frame.f_locals if are_readable else None  # once, since it copies them all
    for variable, offsets in reads.loads.items():
        scope = frame.f_globals if variable.is_global else variables
        loaded = None if scope is None else _look_up(variable, scope, frame)
        if loaded and (name := _effect_of(loaded, frame.f_code, walk, frameworks)):
            found.update(dict.fromkeys(offsets, name))
    if rebound and not writes_back:
        frame.f_locals.clear()
    return found


def _effect_of(
    loaded: _Loaded, code: CodeType, walk: Walk, frameworks: frozenset[str]
) -> str | None:
    kind: type = type(loaded.value)
    if loaded.value is np.datetime64 and any(each in code.co_consts for each in _PRESENT):
        return "numpy.datetime64"
    subject = loaded.value if loaded.owner is None else loaded.owner
    owner = subject if issubclass(type(subject), type) else type(subject)
    if listed := purity.listed_class(owner, walk.semantics.effectful):
        return f"a method of {listed.__name__}"
    if purity.is_file(kind):
        is_source = id(loaded.value) in walk.guards.ids and purity.is_source(loaded.value)
        return f"a method of {kind.__name__}" if is_source else None
    if issubclass(kind, type):
        return _finalizer_of(loaded.value, frameworks)
    used = loaded.owner if loaded.value is None else loaded.value  # as by its `__getattr__`
    if issubclass(type(used), type):
        return None
    return purity.native_effect(used, loaded.owner, walk.guards.ids, frameworks)


def _finalizer_of(kind: type, frameworks: frozenset[str]) -> str | None:
    """Name what runs as an instance dies, which a capture would do once more than eager."""
    if kind is weakref.finalize:
        return "weakref.finalize"
    found = (vars(each)["__del__"] for each in kind.__mro__ if "__del__" in vars(each))
    if type(method := next(found, None)) is not FunctionType:
        return None
    role = purity.role_of(method.__globals__.get("__name__"), frameworks)
    return f"{kind.__name__}.__del__" if role is Role.PROGRAM else None


def _look_up(variable: Variable, scope: dict[str, Any], frame: FrameType) -> _Loaded:
    """Evaluate an expression without running code, also if it ends in a method."""
    if (value := evaluate_in(variable, scope)) is not MISSING:
        return _Loaded(None, value)
    if not variable.attributes:
        return _Loaded(None, frame.f_builtins.get(variable.name) if variable.is_global else None)
    owner = evaluate_in(variable._replace(attributes=variable.attributes[:-1]), scope)
    members = (vars(each).get(variable.attributes[-1]) for each in type(owner).__mro__)
    return _Loaded(owner, next((each for each in members if each is not None), None))
