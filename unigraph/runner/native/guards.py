"""Lays a guard set out for the extension's `Guards`."""

from __future__ import annotations

from collections import OrderedDict
from itertools import chain
from typing import Any

from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.native.arrays import NotNativeError, describe


def build_guards(extension: Any, guards: GuardSet) -> Any:
    """The state must be as the guards have it."""
    empty: list[Any] = []
    dicts: list[Any] = []
    entries: list[Any] = []
    iterables: list[Any] = []
    for each in guards.containers:
        container = each.container
        # An OrderedDict keeps its order outside the dict that it is built on.
        is_reorderable = isinstance(container, OrderedDict) and len(each.items) > 1
        if not isinstance(container, dict) or is_reorderable:
            for view, items in zip(each.views, (each.items, each.keys or ()), strict=False):
                iterables += (view, tuple(items))
        elif each.items:
            dicts += (container, tuple(chain(*zip(each.keys or (), each.items, strict=True))))
        else:
            empty.append(container)
    for space in guards.namespaces:
        if space.keys is None:
            entries += (space.namespace, tuple(chain(*space.expected.items())))
        elif space.keys:
            pairs = ((key, space.expected.get(key, MISSING)) for key in space.keys)
            dicts += (space.namespace, tuple(chain(*pairs)))
        else:
            empty.append(space.namespace)
    probes = [(each.cell.peek or each.cell.get, each.value) for each in guards.values]
    probes += ((each.change, None) for each in guards.host_arrays)
    instances = [part for each in guards.instances for part in each[1:]]
    arrays: list[Any] = []
    for array in guards.arrays:
        try:
            arrays += (array.array, describe(extension, array.backend, array.array, False))
        except NotNativeError:
            probes.append((array.change, None))
    parts = (empty, dicts, entries, iterables, instances, chain(*guards.functions), arrays, probes)
    return extension.Guards(*map(tuple, parts), MISSING)
