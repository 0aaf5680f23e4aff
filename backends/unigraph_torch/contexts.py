"""Gives each call the contexts of a tape's custom Functions as their forwards have left them.

Eager makes a new context for each call, so a backward is free to change it. A tape has one for all
calls. So each run of the tape ends by taking its changes out again. They are put back only for a
further backward of the same call.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from unigraph_torch.history import leaf_at

_MUTABLE = (dict, list, set, deque)


class Contexts:
    """The namespaces of the contexts among some nodes, and the containers that only they hold."""

    def __init__(self, nodes: Iterable[Any] = ()) -> None:
        custom = (e for e in nodes if isinstance(e, BackwardCFunction) and leaf_at(e) is None)
        self._first = [(each, _items(each)) for each in _owned_by(list(map(vars, custom)))]
        self.changes: list[tuple[Any, list[Any]]] = []
        """The containers that the present call's backwards have changed, with their items."""
        self.may_change = False
        """Whether any backward has changed one."""

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that forwards have stored, other than by `save_for_backward`."""
        waiting = [item for _, items in self._first for item in items]
        while waiting:
            if isinstance(item := waiting.pop(), tuple):
                waiting += item
            elif isinstance(item, torch.Tensor):
                yield item

    def take_changes(self) -> None:
        """Put the contexts back as they were at first, and remember a backward's changes."""
        changes = []
        for container, first in self._first:
            items = _items(container)
            if len(items) != len(first) or not all(map(is_, items, first)):
                changes.append((container, items))
                _put(container, first)
        if changes:
            self.changes, self.may_change = changes, True

    def put_changes(self) -> None:
        """Have the next backward go on from where the last one has left off."""
        while self.changes:
            _put(*self.changes.pop())


def _items(holder: Any) -> list[Any]:
    return list(chain.from_iterable(holder.items()) if isinstance(holder, dict) else holder)


def _put(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _owned_by(namespaces: list[dict[str, Any]]) -> list[Any]:
    """Return the namespaces, and each container that nothing else leads to.

    Any other may outlive the call, and then a change to it is meant to last.
    """
    owned: list[Any] = list(namespaces)
    references: Counter[int] = Counter()
    for holder in owned:  # which grows
        references.update(map(id, _items(holder)))
        found = {id(each): each for each in _items(holder)} | {0: object()}
        unheld = sys.getrefcount(found[0])
        for key in [k for k in found if k and sys.getrefcount(found[k]) - unheld == references[k]]:
            if issubclass(type(found[key]), (*_MUTABLE, tuple)):
                owned.append(found[key])
            elif type(found[key]).__dictoffset__ and not callable(found[key]):
                owned.append(vars(found[key]))
    return [each for each in owned if not isinstance(each, tuple)]
