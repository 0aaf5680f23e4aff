"""The graph hooks and destroy callbacks of PyTorch 2.14, for the drop-in module's graphs."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.hooks import RemovableHandle

from unigraph_torch.private import global_graph_hooks

Hook = Callable[[Any], None]
_EVENTS = ("capture_start", "capture_end", "instantiate", "replay_start", "replay_end")


class Hooks:
    """One graph's hooks, and those that PyTorch holds for all graphs."""

    def __init__(self) -> None:
        # A handle refers to its table weakly, which a plain dict does not allow.
        self._own: dict[str, OrderedDict[int, Hook]] = {event: OrderedDict() for event in _EVENTS}
        self._global = {event: global_graph_hooks(event) for event in _EVENTS}

    def add(self, event: str, hook: Hook) -> RemovableHandle:
        if not callable(hook):
            raise TypeError(f"The hook is {hook!r}. Give a function that takes the graph.")
        return _add(self._own[event], hook)

    def run(self, event: str, graph: object) -> None:
        if shared := self._global[event]:
            for hook in tuple(shared.values()):
                with suppress(Exception):  # as PyTorch: an observer may not break others' graphs
                    hook(graph)
        if own := self._own[event]:
            for hook in tuple(own.values()):
                hook(graph)


class Retained:
    """The objects and destroy callbacks of one capture, which are released when this dies."""

    def __init__(self) -> None:
        self._callbacks: OrderedDict[int, Callable[[], None]] = OrderedDict()
        self._objects: OrderedDict[int, object] = OrderedDict()
        weakref.finalize(self, _release, self._callbacks, self._objects)

    def add_callback(self, callback: Callable[[], None]) -> RemovableHandle:
        if not callable(callback):
            raise TypeError(f"The callback is {callback!r}. Give a function with no parameters.")
        return _add(self._callbacks, callback)

    def add_object(self, value: object) -> RemovableHandle:
        return _add(self._objects, value)


def _add(table: OrderedDict[int, Any], value: object) -> RemovableHandle:
    handle = RemovableHandle(table)
    table[handle.id] = value
    return handle


def _release(callbacks: dict[int, Callable[[], None]], objects: dict[int, object]) -> None:
    for callback in tuple(callbacks.values()):
        with suppress(Exception):  # as PyTorch: one that fails does not stop the others
            callback()
    objects.clear()
