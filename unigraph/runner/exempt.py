"""What eager functions name. State that only they touch needs no guard, as they run every time."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from unigraph.location import is_library
from unigraph.runner import cells
from unigraph.runner.code import names_in

_COMPUTED = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "copy", "deepcopy"}


def eager_names(functions: Iterable[Any], classes: Collection[type]) -> set[str]:
    """The names in their code, and in the user's functions and methods that those lead to."""
    names: set[str] = set()
    waiting, seen = list(functions), {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, MethodType | staticmethod | classmethod):
            waiting.append(value.__func__)
        elif isinstance(value, property):
            waiting += (value.fget, value.fset)
        elif isinstance(value, functools.partial):
            waiting += (value.func, *value.args)
        elif isinstance(value, ModuleType):
            waiting += () if is_library(value.__name__) else map(vars(value).get, names)
        elif type(value) is not FunctionType:
            members = getattr(value, "__dict__", {}).values() if callable(value) else ()
            waiting += (each for each in members if type(each) is FunctionType)
        else:
            waiting += (cells.closure("", cell).get() for cell in value.__closure__ or ())
            if not is_library(value.__globals__.get("__name__")):
                found = names_in(value.__code__)
                new = (found.others | set(value.__code__.co_freevars)) - names
                names |= new
                waiting += map(value.__globals__.get, found.globals)
                own = (vars(kind) for kind in classes if not is_library(kind.__module__))
                waiting += (members[name] for members in own for name in new if name in members)
    return names


def exempt_attributes(
    eager: set[str], captured: set[str], classes: Collection[type]
) -> frozenset[str]:
    """The attributes that eager code names, and no other code could."""
    if captured & _COMPUTED or not eager - captured:
        return frozenset()
    inherited = (_names_of(kind) for kind in classes if is_library(kind.__module__))
    return frozenset(eager.difference(captured, *inherited))


@functools.lru_cache(maxsize=1024)
def _names_of(kind: type) -> set[str]:
    names: set[str] = set()
    for member in vars(kind).values():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        while type(member) is FunctionType:
            names |= names_in(member.__code__).others
            member = vars(member).get("__wrapped__")
    return names
