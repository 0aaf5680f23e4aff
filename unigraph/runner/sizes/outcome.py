"""Describes a listed call's result and its edits to its arguments, so that a replay makes them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any

from unigraph import trees
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.sizes.lister import Lister
from unigraph.runner.sizes.listing import Value
from unigraph.runner.sizes.shapes import Shape
from unigraph.runner.state import edits
from unigraph.values import is_plain_type


def outcome_of(
    result: Any,
    arguments: Arguments,
    watch: edits.EditWatch,
    values: list[Value],
    lister: Lister,
    guards: GuardSet,
) -> tuple[list[Any], Callable[[list[Any]], Any]] | Fallback:
    """Return a listing's `outcome` and `finish`. `values` are those of the arguments' parts."""
    pairs = zip(arguments.parts, values, strict=True)
    given = {id(part): value for part, value in pairs if not is_plain_type(type(part))}
    stores, others = watch.split()
    flattener = trees.Flattener(ChainMap(given, guards.ids), objects=True)
    spec = flattener.add((result, tuple(others), tuple(each for store in stores for each in store)))
    leaves = []
    for leaf in flattener.leaves:
        value = lister.value_of(leaf) or given.get(id(leaf))
        is_made = value and (not value.form or lister.semantics.can_copy(leaf))
        if not (is_made or is_plain_type(type(leaf)) or id(leaf) in guards.ids):
            reason = f"it returns or stores a {type(leaf).__name__}, which a listing cannot make"
            return Fallback(Code.RESULT, reason, "Return arrays, in plain containers")
        leaves.append(value or leaf)
    return leaves, partial(_finish, trees.builder(_with_plain_shapes(spec)))


def _finish(build: Callable[[list[Any]], Any], leaves: list[Any]) -> Any:
    result, others, stores = build(leaves)
    edits.apply(others)
    each = iter(stores)
    for record, name, value in zip(each, each, each, strict=True):
        record.__dict__[name] = value
    return result


def _with_plain_shapes(spec: trees.TreeSpec) -> trees.TreeSpec:
    if not isinstance(spec, trees.Branch):
        return spec
    kind = spec.kind.original if issubclass(spec.kind, Shape) else spec.kind
    return spec._replace(kind=kind, children=tuple(map(_with_plain_shapes, spec.children)))
