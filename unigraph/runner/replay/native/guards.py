"""Lays a guard set out for the extension's `Guards`."""

from __future__ import annotations

import ctypes
import struct
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from unigraph.backend import Backend, Extent
from unigraph.runner.guards.cells import closure_cell_of
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.replay.native.arrays import NotNativeError, describe

_WORD = 8


def build_guards(extension: Any, guards: GuardSet) -> Any:
    """The state must be as the guards have it."""
    empty = [each for each in guards.empties if isinstance(each, dict)]
    dicts: list[Any] = []
    entries: list[Any] = []
    sets = (each for each in guards.empties if type(each) is set)
    iterables: list[Any] = [part for each in sets for part in (each, ())]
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
    cells: list[Any] = []
    probes: list[tuple[Any, Any, Sequence[Extent]]] = []
    for cell, value in guards.values:
        if (closure := closure_cell_of(cell)) is not None and value is not MISSING:
            cells += (closure, value)
        else:
            probes.append((cell.peek or cell.get, value, cell.footprint()))
    probes += ((each.change, None, ()) for each in guards.host_arrays)
    probes += ((each.change, None, ()) for each in guards.others)
    instances = [part for each in guards.instances for part in each[1:]]
    arrays: list[Any] = []
    footprints: list[bytes] = []
    for array in guards.arrays:
        try:
            arrays += (array.array, describe(extension, array.backend, array.array, False))
            footprints.append(_copy_of(array.backend.semantics.footprint(array.array)))
        except NotNativeError:
            probes.append((array.change, None, ()))
    footprints += (_copy_of(footprint) for *_, footprint in probes)
    asked = (each[:2] for each in probes)
    functions = chain(*guards.functions)
    parts = (empty, dicts, entries, iterables, instances, functions, cells, arrays, asked)
    return extension.Guards(*map(tuple, parts), b"".join(footprints), MISSING)


def array_guards(extension: Any, backend: Backend, arrays: Sequence[Any]) -> Any:
    """Return a test that holds these arrays, and fails if one may have been moved or reshaped.

    It is None if they cannot be described.
    """
    try:
        pairs = [(each, describe(extension, backend, each, False)) for each in arrays]
    except NotNativeError:
        return None
    footprints = b"".join(_copy_of(backend.semantics.footprint(each)) for each in arrays)
    return extension.Guards(*[()] * 7, tuple(chain(*pairs)), (), footprints, MISSING)


def _copy_of(footprint: Sequence[Extent]) -> bytes:
    """The number of words that follow; then each range's address, its length, and its words."""
    ranges = b"".join(
        struct.pack("2Q", start, (stop - start) // _WORD) + ctypes.string_at(start, stop - start)
        for start, stop in footprint
    )
    return struct.pack("Q", len(ranges) // _WORD) + ranges
