"""Cells for the places where Python keeps a value."""

from __future__ import annotations

import pickle
import random
import weakref
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np

from unigraph.backend import Cell
from unigraph.runner.records import MISSING


class _Weak(weakref.ref[Any]):
    pass


def weakly(value: Any) -> Any:
    """A holder for `attribute` that lets the object die, where its type allows."""
    try:
        return _Weak(value)
    except TypeError:
        return value


def item(path: str, namespace: Mapping[str, Any], name: str) -> Cell:
    put = partial(_set_item, namespace, name) if isinstance(namespace, dict) else None
    return Cell(path, partial(namespace.get, name, MISSING), put)


def _set_item(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        del namespace[name]
    else:
        namespace[name] = value


def size(path: str, namespace: dict[str, Any]) -> Cell:
    return Cell(path, namespace.__len__, partial(_keep_only, namespace, set(namespace)))


def _keep_only(namespace: dict[str, Any], names: set[str], _: int) -> None:
    for name in namespace.keys() - names:
        del namespace[name]


def attribute(path: str, holder: Any, name: str) -> Cell:
    get, put = partial(_get_attribute, holder, name), partial(_set_attribute, holder, name)
    is_simple = type(holder) in (CellType, FunctionType) and get() is not MISSING
    return Cell(path, get, put, peek=partial(getattr, holder, name) if is_simple else None)


def closure(name: str, cell: CellType) -> Cell:
    return attribute(name, cell, "cell_contents")


def _get_attribute(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder() if type(holder) is _Weak else holder, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty closure cell
        return MISSING


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    target = holder() if type(holder) is _Weak else holder
    if value is MISSING:
        object.__delattr__(target, name)
    else:
        object.__setattr__(target, name, value)


def random_state(path: str, source: Any) -> Cell:
    """For `random`, `numpy.random`, and their generators."""
    if isinstance(source, random.SystemRandom):
        return Cell(path, object, None, "host_random")  # never the same twice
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


def global_random() -> list[Cell]:
    return [
        random_state("Python's random state", random),
        random_state("NumPy's random state", np.random),
    ]
