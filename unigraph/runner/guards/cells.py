"""Cells for the places where Python keeps a value."""

from __future__ import annotations

import pickle
import random
import weakref
from contextvars import ContextVar
from functools import partial
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np

from unigraph.backend import Cell
from unigraph.runner.guards.guard import MISSING


class _Weak(weakref.ref[Any]):
    pass


def weakly(value: Any) -> Any:
    """A holder for `attribute` that lets the object die, where its type allows."""
    try:
        return _Weak(value)
    except TypeError:
        return value


def held_by(holder: Any) -> Any:
    return holder() if type(holder) is _Weak else holder


def attribute(path: str, holder: Any, name: str) -> Cell:
    get, put = partial(_get_attribute, holder, name), partial(_set_attribute, holder, name)
    member: Any = vars(type(holder)).get(name)
    is_slot = type(member) in (GetSetDescriptorType, MemberDescriptorType)
    is_simple = is_slot and type(holder) is not _Weak and get() is not MISSING
    return Cell(path, get, put, peek=partial(member.__get__, holder) if is_simple else None)


def closure(name: str, cell: CellType) -> Cell:
    return attribute(name, cell, "cell_contents")


def holder_of(cell: Cell) -> Any:
    """Return the object of a cell that `attribute` or `closure` has made, or None for any other."""
    is_attribute = type(cell.get) is partial and cell.get.func is _get_attribute
    return held_by(cell.get.args[0]) if is_attribute else None  # type: ignore[attr-defined]


def closure_cell_of(cell: Cell) -> CellType | None:
    return holder if type(holder := holder_of(cell)) is CellType else None


def attribute_of(cell: Cell) -> str | None:
    """Return the name by which code reaches a cell that `attribute` or `closure` has made."""
    if not (type(cell.get) is partial and cell.get.func is _get_attribute):
        return None
    return cell.name if closure_cell_of(cell) is not None else cell.get.args[1]


def _get_attribute(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(held_by(holder), name)
    except (AttributeError, ValueError):  # an empty slot, or an empty closure cell
        return MISSING


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    target = held_by(holder)
    if value is MISSING:
        object.__delattr__(target, name)
    else:
        object.__setattr__(target, name, value)


def key_order(path: str, table: dict[Any, Any]) -> Cell:
    def put(keys: Any) -> None:
        table.update({key: table.pop(key) for key in keys if key in table})

    return Cell(f"the order of {path}", partial(tuple, table), put)


def subclasses(kind: type) -> Cell:
    return Cell(f"{kind.__name__}.__subclasses__()", lambda: tuple(type.__subclasses__(kind)))


def context_variable(path: str, variable: ContextVar[Any]) -> Cell:
    def get() -> Any:
        try:
            return variable.get()
        except LookupError:
            return MISSING

    return Cell(
        path, get, peek=partial(variable.get, MISSING) if get() is MISSING else variable.get
    )


def random_state(path: str, source: Any) -> Cell:
    """For `random`, `numpy.random`, and their generators."""
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        get, put = partial(getattr, bits, "state"), partial(setattr, bits, "state")
    elif hasattr(source, "getstate"):
        get, put = source.getstate, source.setstate
    else:
        get, put = partial(source.get_state, legacy=False), source.set_state
    # Pickled only because NumPy's states hold arrays, which have no plain equality.
    return Cell(
        path, lambda: pickle.dumps(get()), lambda old: put(pickle.loads(old)), "host_random"
    )


GLOBAL_RANDOM: dict[str, Any] = {
    "Python's random state": vars(random)["random"].__self__,
    "NumPy's random state": vars(np.random)["random"].__self__,
}
