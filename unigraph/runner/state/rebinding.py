"""Slots that calls keep changing, as `self.h = cell(x, self.h)` and `self.calls += 1` do.

Such a slot is not guarded. What it holds is one more argument of the call, and one more result.
A list that only grows is no argument, and the result is what the call adds to it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from unigraph.backend import Backend
from unigraph.backend.guests import is_guest
from unigraph.backend.registry import find_owner
from unigraph.runner.guards import cells
from unigraph.runner.guards.guard import MISSING, CacheGuard
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.journal import Journal
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.walk import Walk
from unigraph.values import Traced, is_number, is_plain_type, same

_TABLES = (dict, defaultdict, Counter)
Left = tuple[list[Any], list[tuple[int, tuple[Any, ...]]]]
"""What the slots hold after a call, and what it has added to each list."""


ListLender = Callable[[Slot], tuple[Any, Callable[[], list[Any]]]]
"""Gives the stand-in for a list, and a way to get what has been added to that."""


def read(slots: Sequence[Slot]) -> dict[str, Any]:
    """By path. For a list that grows, it tells only the first slot that holds it."""
    lists: dict[int, int] = {}
    values = {}
    for at, slot in enumerate(slots):
        value = slot.get()
        is_list = slot.grows and type(value) is list
        values[slot.path] = _mark(lists.setdefault(id(value), at)) if is_list else value
    return values


def _mark(at: int) -> tuple[Any, str]:
    return ..., str(at)  # as text, since a number would be traced


def list_at(value: Any) -> int | None:
    """For what `read` gives: the position of the first slot that holds the list, if it is one."""
    is_mark = type(value) is tuple and len(value) == 2 and value[0] is ...
    return int(value[1]) if is_mark else None


def write(
    slots: Sequence[Slot],
    values: Sequence[Any],
    appended: Sequence[Any],
    given: Mapping[str, Any] | None = None,
) -> list[int]:
    """Store what a call leaves. `given` is what `read` gave before that call.

    A slot that another thread or a signal handler has set since then is left alone. Return the
    positions of those.
    """
    before = [each.get() for each in slots]
    for at, items in appended:
        before[at].extend(items)
    contested = []
    for position, (slot, old, value) in enumerate(zip(slots, before, values, strict=True)):
        if (at := list_at(value)) is not None:
            value = before[at]
        if given and not slot.grows:
            old = given[slot.path]
        if old is not value and not slot.replace(old, value):
            now = slot.get()
            if not (same(old, now) and slot.replace(now, value)):
                contested.append(position)
    return contested


def lengths(slots: Sequence[Slot]) -> dict[int, tuple[list[Any], int]]:
    """The lists that grow, by position, for `left_since`."""
    firsts = [at for at, value in enumerate(read(slots).values()) if list_at(value) == at]
    return {at: (slots[at].get(), len(slots[at].get())) for at in firsts}


def left_since(slots: Sequence[Slot], lists: dict[int, tuple[list[Any], int]]) -> Left:
    """As `Lent.left`, for a call that has run on the real lists."""
    return _left(slots, {at: (each, each[length:]) for at, (each, length) in lists.items()})


def _left(slots: Sequence[Slot], lists: dict[int, tuple[Any, list[Any]]]) -> Left:
    marks = {id(each): _mark(at) for at, (each, _) in lists.items()}
    values = [marks.get(id(value), value) for value in map(Slot.get, slots)]
    return values, [(at, tuple(added)) for at, (_, added) in lists.items()]


class Lent:
    """Puts stand-ins in the slots, until it is closed."""

    def __init__(
        self,
        slots: Sequence[Slot],
        values: Iterable[Any],
        lend: ListLender,
        walk: Walk,
    ) -> None:
        self._slots, self._real, self._walk = slots, [e.get() for e in slots], walk
        if self._journal:
            self._journal.reach.add_slots(slots)
        self.set_by_others: list[Slot] = []
        """Once it is closed, the slots that keep a value which another thread gave them."""
        self._lists: dict[int, tuple[Any, Callable[[], list[Any]]]] = {}
        self.stored: Counter[int] = Counter()
        """How many items a replay adds to each list ahead of its end, by the list's first slot."""
        self.start: list[Any] = []
        for slot, real, value in zip(slots, self._real, values, strict=True):
            if (at := list_at(value)) is not None:
                value = (self._lists.get(at) or self._lists.setdefault(at, lend(slot)))[0]
            is_traced = self._journal and issubclass(type(value), Traced) and is_number(real)
            if (is_traced and not same(real, value.example)) or not slot.replace(real, value):
                self.set_by_others.append(slot)  # since the call began
            self.start.append(value)

    @property
    def _journal(self) -> Journal | None:
        return self._walk.journal  # which a capture may get only as it gives way to a thread

    def store(self, at: int, value: Any) -> None:
        """Set a slot for the capture, as an eager call will in a replay."""
        slot = self._slots[at]
        self._journal.set_slot(slot, value) if self._journal else slot.set(value)

    def added_to(self, value: Any) -> list[Any] | None:
        """What is yet to be stored. None unless the value stands in for a list that grows."""
        lists = (at for at, (each, _) in self._lists.items() if each is value)
        return next((self._lists[at][1]()[self.stored[at] :] for at in lists), None)

    def snapshot(self) -> list[tuple[str, Any, int]]:
        """Each slot's path, its value, and how many items have been added to that."""
        values = ((each.path, each.get()) for each in self._slots)
        return [(path, value, len(self.added_to(value) or ())) for path, value in values]

    def note_stored(self, value: Any, count: int) -> None:
        self.stored.update({at: count for at, (each, _) in self._lists.items() if each is value})

    def left(self) -> Left:
        return _left(
            self._slots, {at: (e, self.added_to(e) or []) for at, (e, _) in self._lists.items()}
        )

    def close(self) -> None:
        """Put the real values back, except where another thread has set a slot."""
        for slot, start, real in zip(self._slots, self.start, self._real, strict=True):
            if not self._journal:
                slot.replace(slot.get(), real)
                continue
            left = self._journal.undo_slot(slot)
            is_own = left is start or self._journal.is_of_capture(left)
            if not (is_own and slot.replace(left, real)):
                self.set_by_others.append(slot)


def _slots_of(guards: GuardSet, edited: Container[int] = ()) -> list[tuple[Slot, Any]]:
    """Return the slots that may have changed, each with the value that is expected there.

    `edited` has the ids of the lists that have been changed in place.
    """
    slots = [
        (Slot(each.namespace, key, each.path_to(key)), old)
        for each in guards.namespaces
        for key, old in (() if each.owner or type(each) is CacheGuard else each.expected.items())
        if dict.get(each.namespace, key, MISSING) is not old or id(old) in edited
    ]
    for each in guards.containers:
        if type(table := each.container) in _TABLES and each.keys == list(table):
            slots += (
                (Slot(table, key, each.path_to(at)), old)
                for at, (key, old) in enumerate(zip(each.keys, each.items, strict=True))
                if dict.get(table, key, MISSING) is not old or id(old) in edited
            )
    for cell, old in guards.values:
        if (closure := cells.closure_cell_of(cell)) is not None:
            slots.append((Slot(closure, None, cell.name), old))
    return slots


def replaced(guards: GuardSet) -> list[tuple[Slot, Any]]:
    return [(slot, old) for slot, old in _slots_of(guards) if not same(old, slot.get())]


def changed_slots(guards: GuardSet, backend: Backend, may_resize: bool = False) -> dict[str, Slot]:
    """After a call: the slots to carry, by the path of each change that this would account for."""
    grown, edited = set(), {}
    for each in (e for e in guards.containers if type(e.container) is list and e.change()):
        old, new = each.items, each.container
        if len(new) > len(old) and all(map(same, new, old)):
            grown.add(id(new))
        elif _are_alike(backend, old, new, may_resize):
            edited[id(new)] = [change.path for change in each.changes()]
    found: dict[str, Slot] = {}
    for slot, old in _slots_of(guards, grown | edited.keys()):
        new = slot.get()
        if new is old:
            found |= dict.fromkeys(edited.get(id(old), ()), slot)
            found |= {slot.path: slot._replace(grows=True)} if id(old) in grown else {}
        elif not same(old, new) and _are_alike(backend, old, new, may_resize):
            found[slot.path] = slot
    return found


def slots_for_all_changes(
    guards: GuardSet, backend: Backend, may_resize: bool = False
) -> tuple[Slot, ...]:
    """Return the changed slots, if they account for every change that the guards show."""
    slots = changed_slots(guards, backend, may_resize)
    return tuple(slots.values()) if all(each.path in slots for each in guards.changes()) else ()


def is_within(slot: Slot, reach: GuardSet) -> bool:
    if isinstance(slot.holder, dict):
        is_named = (
            each.namespace is slot.holder and slot.key in each.expected for each in reach.namespaces
        )
        is_held = id(slot.holder) in reach.ids or any(is_named)
    else:
        is_held = any(cells.closure_cell_of(each.cell) is slot.holder for each in reach.values)
    return is_held or (slot.grows and id(slot.get()) in reach.ids)


def _are_alike(backend: Backend, old: Any, new: Any, may_resize: bool) -> bool:
    if type(old) is dict and type(new) is dict and list(old) == list(new):
        old, new = tuple(old.values()), tuple(new.values())
    if type(old) is type(new) and type(old) in (tuple, list) and len(old) == len(new):
        pairs = zip(old, new, strict=True)
        return all(same(a, b) or _are_alike(backend, a, b, may_resize) for a, b in pairs)
    if all(is_plain_type(type(each)) and each is not MISSING for each in (old, new)):
        return True
    owner = backend if backend.owns(old) else find_owner(old)
    if not (owner and all(owner.owns(e) and owner.semantics.can_copy(e) for e in (old, new))):
        return False
    try:
        then, now = owner.layout(old), owner.layout(new)
    except (TypeError, RuntimeError):
        return False
    if not (owner is backend or is_guest(owner, backend, then.device)):
        return False
    is_sized_alike = len(then.shape) == len(now.shape) if may_resize else then.shape == now.shape
    return is_sized_alike and (then.dtype, then.device) == (now.dtype, now.device)
