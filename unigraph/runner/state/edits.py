"""What a call does to the lists, dicts and records among its arguments.

A capture gets copies of those. Each replay makes the same changes to the caller's own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unigraph import trees
from unigraph.runner.guards.edits import are_same
from unigraph.values import same

Edit = tuple[Any, Any, dict[str, Any]]
"""A container, and its items and attributes after the call."""
Store = tuple[Any, str, Any]
"""A record, the name of an attribute, and its new value."""


class EditWatch:
    def __init__(self, containers: Sequence[Any], tuples: Sequence[Any] = ()) -> None:
        self._before = [(each, *trees.contents(each)) for each in containers]
        self._attributes = [(vars(e), _flat(vars(e))) for e in tuples if type(e).__dictoffset__]

    def has_edited_tuple(self) -> bool:
        """Return whether one of the tuples has had an attribute set or deleted."""
        return not all(are_same(_flat(now), old) for now, old in self._attributes)

    def release_containers(self) -> None:
        """Stop watching the containers, so that the values which they had can be freed."""
        self._before = []

    def edits(self) -> list[Edit]:
        return [new for _, new in self.changes()]

    def changes(self) -> list[tuple[Edit, Edit]]:
        """Return the containers that have changed, each as it was and as it is."""
        pairs = ((old, (old[0], *trees.contents(old[0]))) for old in self._before)
        return [(old, new) for old, new in pairs if _differ(old, new)]

    def split(self) -> tuple[list[Store], list[Edit]]:
        """Return the edits in two kinds: stores to attributes that a record had, and all others."""
        stores: list[Store] = []
        others = []
        for (_, _, old), edit in self.changes():
            record, _, new = edit
            is_plain = trees.is_record(type(record)) and not trees.slot_names(type(record))
            if is_plain and list(old) == list(new):
                stores += ((record, name, e) for name, e in new.items() if e is not old[name])
            else:
                others.append(edit)
        return stores, others

    def replacements(self) -> list[tuple[Any, Any]]:
        """The values that were replaced under their key or name, each with the new one."""
        pairs = []
        for container, *before in self._before:
            for old, new in zip(before, trees.contents(container), strict=True):
                keys = old.keys() & new.keys() if isinstance(old, dict) else ()
                pairs += [(old[key], new[key]) for key in keys if old[key] is not new[key]]
        return pairs


def apply(edits: Sequence[Edit]) -> None:
    for container, items, attributes in edits:
        trees.set_contents(container, items, attributes)


def _differ(old: Edit, new: Edit) -> bool:
    was, now = (_flat(old[1]), _flat(old[2])), (_flat(new[1]), _flat(new[2]))
    return not all(are_same(a, b) or same(a, b) for a, b in zip(was, now, strict=True))


def _flat(part: Any) -> tuple[Any, ...]:
    return (*part, *part.values()) if isinstance(part, dict) else tuple(part)
