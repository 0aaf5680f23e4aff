"""Lays a snapshot out for the extension's `Guards`."""

from __future__ import annotations

import gc
import threading
from collections import OrderedDict
from itertools import chain
from types import MappingProxyType
from typing import Any

from unigraph.runner.native.arrays import NotNativeError, describe
from unigraph.runner.state import Snapshot


def build_guards(extension: Any, state: Snapshot) -> Any:
    """The state must be as the snapshot has it."""
    empty: list[Any] = []
    dicts: list[Any] = []
    iterables: list[Any] = []
    for each in state.contents:
        container = each.container
        if isinstance(container, MappingProxyType):
            (container,) = gc.get_referents(container)
        # An OrderedDict keeps its order outside the dict that it is built on.
        is_reorderable = isinstance(container, OrderedDict) and len(each.items) > 1
        if not isinstance(container, dict) or is_reorderable:
            for view, items in zip(each.views, (each.items, each.keys or ()), strict=False):
                iterables += (view, tuple(items))
        elif each.items:
            dicts += (container, tuple(chain(*zip(each.keys or (), each.items, strict=True))))
        else:
            empty.append(container)
    probes = [(each.cell.peek or each.cell.get, each.value) for each in state.cells]
    probes += ((each.change, None) for each in state.host_arrays)
    instances: list[Any] = []
    for instance in state.instances:
        if isinstance(instance.value, threading.local):
            probes.append((instance.change, None))
        else:
            instances += instance[1:]
    arrays: list[Any] = []
    for array in state.arrays:
        try:
            arrays += (array.array, describe(extension, array.backend, array.array, False))
        except NotNativeError:
            probes.append((array.change, None))
    return extension.Guards(*map(tuple, (empty, dicts, iterables, instances, arrays, probes)))
