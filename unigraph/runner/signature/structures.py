"""Which classes of argument are keyed by structure, as a dict is, and not by identity."""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

from unigraph import trees
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.call import Call


class Structures:
    """A class is opened once calls have kept bringing new objects of it, and an old one has died.

    Such an object's arrays are copied like any argument's. If that proves useless or dear, its
    class is closed for good.
    """

    def __init__(self) -> None:
        self.opened: frozenset[type] = frozenset()
        self._has_served = False
        self._closed: set[type] = set()
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._fresh_calls: Counter[type] = Counter()
        self._parts: dict[type, set[type]] = {}  # the classes of what was new within the latest
        self._made: Counter[type] = Counter()

    def note_new_key(self, call: Call) -> bool:
        """Gives whether more classes are opened from now on."""
        arguments = call.arguments
        given = [arguments.leaves[number] for number in call.objects]
        given = [each for each in given if id(each) not in arguments.closed]
        fresh = [each for each in given if self._is_new(each)]
        self._fresh_calls.update({type(each) for each in fresh})
        kinds = set()
        for each in fresh:
            kind, flattener = type(each), trees.Flattener(objects=True)
            flattener.add(each)
            self._parts[kind] = {type(part) for part in flattener.containers if self._is_new(part)}
            alive = sum(type(old) is kind for old in self._seen.values())
            if self._fresh_calls[kind] >= thresholds.FRESH_CALLS and alive < self._made[kind]:
                kinds |= {kind, *self._parts[kind]}
        kinds -= self.opened
        self.opened |= kinds
        return bool(kinds)

    def note_changes(self, call: Call) -> None:
        """For objects that a call changes, and whose state cannot be carried beside another's."""
        for kind in {type(call.arguments.leaves[number]) for number in call.objects} - self._closed:
            if self._fresh_calls[kind] > 1:
                self.opened |= {kind, *self._parts[kind]}

    def _is_new(self, value: Any) -> bool:
        kind = type(value)
        if id(value) in self._seen or kind in self._closed or not trees.is_record(kind):
            return False
        with suppress(TypeError):  # it has no weak references
            self._seen[id(value)] = value
            self._made[kind] += 1
            return True
        return False

    def note_replay(self, call: Call, bytes_copied_back: int) -> None:
        if call.arguments.records():
            self._has_served = True
            if bytes_copied_back > thresholds.MOST_COPIED_BACK:
                self.close(call)

    def close_unless_used(self, call: Call) -> None:
        """For a call that runs eagerly, and might not if it were keyed by identity."""
        if self.opened and not self._has_served:
            self.close(call)

    def close(self, call: Call) -> None:
        kinds = self.opened.intersection(trees.kinds_in(call.arguments.spec))
        self._closed |= kinds
        self.opened -= kinds
