"""Finds the objects that a container carries beside its items, and that a graph need not know.

A tokenizer gives a dict of arrays, with an attribute that lists an extension's object for each
row. Those are new at each call, and a model never looks at them. So they are *sealed*: keyed by
their class alone. A capture gets stand-ins that refuse every use, and the first use unseals them.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator

from unigraph import trees
from unigraph.class_cache import per_class
from unigraph.location import is_library
from unigraph.runner.signature.arguments import CARRIED, Arguments
from unigraph.values import is_plain_type

_MARKS_OF_OTHERS = frozenset(("__array__", "__cuda_array_interface__", "__call__"))


@per_class
def may_be_sealed(kind: type) -> bool:
    """Return whether a class is an extension's, and its objects are no arrays or functions."""
    # A constructor in C is bound to the class that has it. One in Python is bound to nothing.
    compiled = getattr(kind.__new__, "__self__", None) or object
    if is_library(compiled.__module__) or is_plain_type(kind) or trees.looks_like_array(kind):
        return False
    return _MARKS_OF_OTHERS.isdisjoint(dir(kind))


def sealable(arguments: Arguments) -> list[int]:
    """Return the positions of extensions' objects that lie in attributes of dicts or lists."""
    leaves, owners = arguments.leaves, arguments.owners
    found = [at for at, leaf in enumerate(leaves) if may_be_sealed(type(leaf))]
    is_aside = list(_are_aside(arguments.spec, False)) if found else []
    return [at for at in found if is_aside[at] and owners[at] not in CARRIED]


def _are_aside(spec: trees.TreeSpec, is_aside: bool) -> Iterator[bool]:
    """Yield, for each leaf, whether it lies in an attribute of a dict or a list."""
    if spec is None:
        yield is_aside
    elif isinstance(spec, trees.Branch):
        names = (*[None] * (len(spec.children) - len(spec.attributes)), *spec.attributes)
        has_items = issubclass(spec.kind, dict | list | UserDict)
        of_items = (None, "data") if issubclass(spec.kind, UserDict) else (None,)
        for name, child in zip(names, spec.children, strict=True):
            yield from _are_aside(child, is_aside or (has_items and name not in of_items))
