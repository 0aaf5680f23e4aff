"""The graph hooks of PyTorch 2.14, for the drop-in module's graphs."""

from __future__ import annotations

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
        handle = RemovableHandle(self._own[event])
        self._own[event][handle.id] = hook
        return handle

    def run(self, event: str, graph: object) -> None:
        if shared := self._global[event]:
            for hook in tuple(shared.values()):
                with suppress(Exception):  # as PyTorch: an observer may not break others' graphs
                    hook(graph)
        if own := self._own[event]:
            for hook in tuple(own.values()):
                hook(graph)
