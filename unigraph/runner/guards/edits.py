"""Single writes to Python's state, each of which can be taken back without undoing later ones."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unigraph.runner.guards.guard import MISSING
from unigraph.values import Traced, is_number, same


class Rebinding(NamedTuple):
    """A new value for an attribute, an item of a dict, or a closure's variable."""

    place: tuple[int, Any]
    """The id of what holds the value, and the key there."""
    get: Callable[[], Any]
    set: Callable[[Any], object]
    before: Any
    after: Any
    sign: int = 0
    """The direction of a count: 1 for `+=`, -1 for `-=`, and 0 for any other write."""


def take_back(rebindings: Sequence[Rebinding]) -> None:
    """Undo the rebindings of one place, as far back as nothing else has written it since.

    A counter that others have counted on loses only what these have added.
    """
    get, put = rebindings[0].get, rebindings[0].set
    start = value = get()
    left = list(rebindings)
    while left and same(value, left[-1].after):
        value = left.pop().before
    ends = [start, *(end for each in rebindings for end in (each.before, each.after))]
    now, *numbers = plain = [e.example if issubclass(type(e), Traced) else e for e in ends]
    if left and all(each.sign for each in rebindings) and all(map(is_number, plain)):
        added = sum(numbers[1::2]) - sum(numbers[::2])
        is_reset = (now - numbers[-1]) * rebindings[-1].sign < 0
        value = now if is_reset else now - added
    if value is not start and get() is start:
        put(value)


def _base_of(table: dict[Any, Any]) -> Any:
    """Return the class whose methods change a dict without running a subclass's code."""
    return OrderedDict if issubclass(type(table), OrderedDict) else dict


def set_item(table: dict[Any, Any], owner: type | None, key: Any, value: Any) -> None:
    """Set or remove an entry. `owner` is the class, if these are its members."""
    base = _base_of(table)
    if owner:
        type.__delattr__(owner, key) if value is MISSING else type.__setattr__(owner, key, value)
    else:
        base.__delitem__(table, key) if value is MISSING else base.__setitem__(table, key, value)


class Reordering(NamedTuple):
    """Keys that were removed from a dict, or moved in it."""

    table: dict[Any, Any]
    keys: list[Any]

    def take_back(self) -> None:
        """Sort the dict as it was, once its items are back. Newer keys come last."""
        table, base = self.table, _base_of(self.table)
        places, now = {key: at for at, key in enumerate(self.keys)}, list(base.keys(table))
        wanted = sorted(now, key=lambda key: places.get(key, len(places)))
        for key in () if are_same(wanted, now) else wanted:
            base.__setitem__(table, key, base.pop(table, key))


class Refill(NamedTuple):
    """New contents of a list, a deque or a set."""

    container: Any
    before: list[Any]
    after: list[Any]

    def take_back(self) -> None:
        container, before, after = self
        if isinstance(container, set):
            container.difference_update(set(after) - set(before))
            container.update(set(before) - set(after))
            return
        now = list(container)
        if are_same(now[: len(after)], after):  # others have at most added to it
            items = before + now[len(after) :]
        elif len(now) == len(before) == len(after):
            items = [old if e is new else e for e, old, new in zip(now, before, after, strict=True)]
        else:
            items = now
            for added in after[len(before) :] if are_same(after[: len(before)], before) else ():
                if found := [at for at, each in enumerate(items) if each is added]:
                    del items[found[-1]]
        if isinstance(container, list):
            list.__setitem__(container, slice(None), items)
        else:
            container.clear()
            container.extend(items)


class Overwrite(NamedTuple):
    """New elements of a host array."""

    view: Callable[[], np.ndarray[Any, Any]]
    before: np.ndarray[Any, Any]
    after: np.ndarray[Any, Any]

    def take_back(self) -> None:
        if (now := self.view()).shape == self.before.shape == self.after.shape:
            as_bytes = f"V{now.itemsize}"
            is_left = now.copy().view(as_bytes) == self.after.view(as_bytes)
            np.copyto(now, self.before, where=is_left)


def are_same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
