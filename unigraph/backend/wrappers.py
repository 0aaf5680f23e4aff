"""Wrappers: arrays with no memory of their own, which hold other arrays and some metadata.

A sharded, a ragged and a quantised array are examples. Among arguments and results, a wrapper is a
container of its inner arrays, and its metadata is part of the tree's spec.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend.registry import find_owner
from unigraph.class_cache import per_class
from unigraph.location import is_library
from unigraph.values import Traced, is_plain_type, token

_CODE = type | FunctionType | BuiltinFunctionType


def is_wrapper(value: object) -> bool:
    owner = find_owner(value)
    return owner is not None and owner.semantics.is_wrapper(value)


def unwrap(value: Any) -> trees.Unwrapped | None:
    """Take a wrapper apart. Return None for one that cannot be, and for any other value."""
    owner = find_owner(value)
    if owner is None or not owner.semantics.is_wrapper(value):
        return None
    try:
        return owner.semantics.unwrap(value)
    except Exception:  # `obstacle` tells why
        return None


def obstacle(wrapper: Any) -> str | None:
    """Say why no wrapper just like this one could be made from its inner arrays, if none could."""
    owner = find_owner(wrapper)
    assert owner
    name, semantics = type(wrapper).__name__, owner.semantics
    try:
        wrapping, inner = semantics.unwrap(wrapper)
    except TypeError as error:
        return f"is a {name} that {error}"
    except Exception as error:
        return f"is a {name} that cannot be taken apart: {error!r}"
    try:
        twin = wrapping.wrap(list(inner.values()))
        again, held = semantics.unwrap(twin)
    except Exception as error:
        return f"is a {name} that cannot be made again: {error!r}"
    is_same = type(twin) is type(wrapper) and again == wrapping
    if is_same and list(map(id, held.values())) == list(map(id, inner.values())):
        return None
    return f"is a {name} with attributes that a rebuilt one would lack"


class Frozen(NamedTuple):
    """A wrapper's metadata, as it was at one time."""

    key: Hashable
    copy: Callable[[], Any]
    objects: tuple[int, ...]
    """As `Wrapping.objects`."""
    mutable: tuple[int, ...]
    """As `Wrapping.mutable`."""


def frozen(value: Any, describe: Callable[[Any], Hashable]) -> Frozen:
    """Take down a wrapper's metadata as it is now.

    `describe` gives the key of an object that only the framework knows, and None for others.
    Metadata that no key could stand for is a `TypeError`.
    """
    flattener = trees.Flattener(objects=True, is_atom=_is_atom)
    spec = flattener.add(value)
    keys = tuple([_key_of(each, describe) for each in flattener.leaves])
    objects = tuple([id(each) for each in flattener.containers if type(each) not in (dict, list)])
    mutable = [id(e) for e in flattener.containers if e is not value and not _is_frozen(type(e))]
    copy = partial(trees.rebuild, spec, flattener.leaves)
    return Frozen((spec, keys), copy, objects, tuple(mutable))


@per_class
def _is_frozen(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) and bool(kind.__dataclass_params__.frozen)  # type: ignore[union-attr]


@per_class
def _goes_by_value(kind: Any) -> bool:
    """Return whether a class is a library's value, as a mesh is. Its other fields are caches."""
    is_compared = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    is_own = is_library(kind.__module__) and kind.__module__ != "builtins"
    return (is_compared and is_own and not issubclass(kind, tuple)) or kind is frozenset


def _is_atom(kind: type) -> bool:
    return _goes_by_value(kind) or issubclass(kind, Traced)


def _key_of(leaf: Any, describe: Callable[[Any], Hashable]) -> Hashable:
    kind: Any = type(leaf)
    if issubclass(kind, Traced):
        raise TypeError("holds a number that changes from call to call")
    if is_plain_type(kind):
        return token(leaf)
    if (key := describe(leaf)) is not None:
        return key
    if _goes_by_value(kind) or issubclass(kind, _CODE):
        return kind, leaf
    raise TypeError(f"holds a {kind.__name__}, whose changes could not be seen")
