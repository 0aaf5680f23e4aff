"""The graphs of one function, by key and by state, and the bounds on them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend.memory import Ranges
from unigraph.runner.call import Call
from unigraph.runner.lesson import Lesson
from unigraph.runner.plan import Plan
from unigraph.runner.report import Blocker
from unigraph.runner.state import Snapshot

_MOST_VARIANTS = 8
_LEAST_ENTRIES = 256


@dataclass(eq=False)
class Variant:
    """One state of the function, for one key."""

    state: Snapshot
    calm_calls: int = 0
    """Warm-up calls that left the state as it was."""
    threads: set[int] = field(default_factory=set)
    lesson: Lesson | None = None
    plan: Plan | None = None
    last_used: int = 0
    launchers: dict[bool, Any] = field(default_factory=dict)
    """The plan's native launcher, or None, by whether the function is frozen."""

    def drop_plan(self) -> None:
        self.plan = None
        self.launchers.clear()

    def recency(self) -> int:
        return max([self.last_used, *(each.last_used for each in self.launchers.values() if each)])


class Reach(NamedTuple):
    """Which objects and memory are the function's state, which padding has to respect."""

    ids: Container[int] = ()
    memory: Ranges = Ranges()


class Churn:
    """Counts fresh starts that replays have not paid back, and what caused them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._debt = self._hits = 0
        self._causes: Counter[str] = Counter()

    def add(self, causes: list[str], hits: int) -> str | None:
        """The commonest cause, once there are too many. `hits` is the replays reused so far."""
        self._debt = max(self._debt - (hits - self._hits), 0) + 1
        self._hits = hits
        if self._debt == 1:
            self._causes.clear()
        self._causes.update(causes)
        if self._debt <= self._limit:
            return None
        return self._causes.most_common(1)[0][0] if self._causes else "the call"


@dataclass(eq=False)
class Entry:
    """All that is known about one key."""

    held: list[Any]
    variants: tuple[Variant, ...] = ()
    blocker: Blocker | None = None
    trusted: Variant | None = None
    """After `freeze`, the variant that needs no more checking."""
    reach: Reach = field(default_factory=Reach)
    padding_is_checked: bool = False
    moving_calls: int = 0
    failures: int = 0
    churn: Churn = field(default_factory=lambda: Churn(16))
    advice: str = ""

    def block(self, blocker: Blocker) -> Blocker:
        blocker.advice = self.advice
        self.blocker, self.variants, self.trusted = blocker.bare(), (), None
        return blocker

    def match(self) -> Variant | None:
        if self.trusted:
            return self.trusted
        for variant in self.variants:
            if variant.state.holds():
                if variant is not self.variants[0]:
                    self.variants = (variant, *(v for v in self.variants if v is not variant))
                return variant
        return None

    def add(self, state: Snapshot) -> Variant:
        """Older variants stay if the state may come back, and they pin no memory that it left."""
        self.advice = ". ".join(dict.fromkeys(each.advice for each in state.needs if each.advice))
        storages = {each.storage.extent for each in state.arrays}
        others = [
            variant
            for variant in self.variants
            if all(each.storage.extent in storages for each in variant.state.arrays)
        ]
        others.sort(key=lambda variant: variant.plan is None)
        self.variants = (Variant(state), *others[: _MOST_VARIANTS - 1])
        return self.variants[0]


class Cache:
    def __init__(self, max_graphs: int, launchers: list[Any]) -> None:
        self.launchers = launchers
        self.entries: dict[object, Entry] = {}
        self._max_graphs = max_graphs

    def create(self, key: object, call: Call) -> Entry:
        """The key holds ids, so its entry lasts no longer than their objects."""
        forget = partial(_forget, weakref.ref(self), key)
        held = []
        for value in call.by_identity:
            try:
                held.append(weakref.ref(value, forget))
            except TypeError:
                held.append(value)
        if len(self.entries) >= max(4 * self._max_graphs, _LEAST_ENTRIES):
            for old, entry in list(self.entries.items()):
                if not any(variant.plan for variant in entry.variants):
                    self.entries.pop(old, None)
                    break
        entry = self.entries[key] = Entry(held)
        return entry

    def holds(self, entry: Entry, variant: Variant, plan: Plan) -> bool:
        is_current = variant.plan is plan and variant in entry.variants
        return is_current and entry in list(self.entries.values())

    def graphs(self) -> Iterator[tuple[Entry, Variant]]:
        for entry in list(self.entries.values()):
            yield from ((entry, variant) for variant in entry.variants if variant.plan)

    def make_room(self) -> bool:
        """Drop the graph that has gone longest unused, if another would be too many."""
        graphs = list(self.graphs())
        if len(graphs) < self._max_graphs:
            return False
        min(graphs, key=lambda pair: pair[1].recency())[1].drop_plan()
        return True


def _forget(cache: weakref.ref[Cache], key: object, _: object) -> None:
    if alive := cache():
        alive.entries.pop(key, None)
        alive.launchers.clear()
