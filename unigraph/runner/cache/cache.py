"""The entries of one function, by key and by state."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from unigraph.runner.cache.entry import CacheEntry, CacheLine, Eager, Ready, Warming
from unigraph.runner.cache.paths import TakenPath
from unigraph.runner.guards.cycles import when_only_guarded
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.call import Call, CallKey


class Cache:
    def __init__(self, max_graphs: int | None, launchers: list[Any]) -> None:
        self.launchers = launchers
        """The fast path's."""
        self.lines: dict[CallKey, CacheLine] = {}
        self._max_graphs = max_graphs

    def transition(
        self,
        line: CacheLine,
        entry: CacheEntry,
        state: Warming | Ready | Eager | None,
        guards: GuardSet | None = None,
    ) -> CacheEntry:
        """Every change of state. It adds an entry that is new, and None removes one.

        `Eager` holds for the whole line, unless it is given guards.
        """
        others = [each for each in line.entries if each is not entry]
        graphs = [each for each in line.entries if isinstance(each.settled, Ready)]
        if isinstance(state, Eager) and not guards:
            others, guards = [], GuardSet.empty()
        others.sort(key=lambda each: not isinstance(each.settled, Ready))
        entry.guards, entry.settled = guards or entry.guards, state or Warming()
        paths = min(sum(map(_is_a_path, others)), 2 * thresholds.MOST_PATHS)
        room = thresholds.MOST_STATES + paths
        line.entries = (*[entry] * bool(state), *others[: room - 1])
        line.trusted = line.trusted if line.trusted in line.entries else None
        # Launchers stay valid unless a graph is dropped or replaced, or an entry turns eager.
        if isinstance(state, Eager) or any(e is entry or e not in line.entries for e in graphs):
            self.launchers.clear()
        return entry

    def add_line(self, key: CallKey, call: Call) -> CacheLine:
        """The key holds ids, so its line lasts no longer than their objects."""
        forget = partial(_forget, weakref.ref(self), key)
        held = []
        for value in call.by_identity:
            try:
                held.append(weakref.ref(value, forget))
            except TypeError:
                held.append(value)
        if len(self.lines) >= max(4 * (self._max_graphs or 0), thresholds.MOST_LINES):
            for old, line in list(self.lines.items()):
                if not any(isinstance(each.settled, Ready) for each in line.entries):
                    self.lines.pop(old, None)
                    break
        line = self.lines[key] = CacheLine(held, call.family(key), call.sizes())
        return line

    def match(self, line: CacheLine, taken: TakenPath) -> CacheEntry | None:
        """An entry whose guards hold, and whose path the call follows as far as is known."""
        taken.side_exit = None
        if line.trusted:
            return line.trusted
        entries, warming = line.entries, []
        checked: dict[int, bool] = {}  # paths mostly share their guards
        for entry in entries:
            if id(entry.guards) not in checked:
                checked[id(entry.guards)] = entry.guards.check()
            if not checked[id(entry.guards)]:
                continue
            state = entry.settled
            if isinstance(state, Warming):
                warming.append((entry, state.side_exit))
            elif isinstance(state, Eager) or taken.follows(state.executable.playback):
                break
        else:
            entry = next(
                (each for each, side_exit in warming if side_exit == taken.side_exit), None
            )  # type: ignore[assignment]
        if entry and entry is not entries[0] and line.entries is entries:
            line.entries = (entry, *(each for each in entries if each is not entry))
        return entry

    def adopt(self, key: CallKey, line: CacheLine, guards: GuardSet) -> GuardSet:
        """An equal guard set that is here already; or this one, which drops any it outdates."""
        known = {id(entry.guards): entry.guards for _, entry in self.entries()}
        twin = known.get(id(guards)) or next(filter(guards.is_twin_of, known.values()), None)
        if twin:
            twin.learn_from(guards)
        stale = [each for each in known.values() if not twin and each.pins_more_than(guards)]
        for other, entry in list(self.entries()) if stale else ():
            if entry.guards in stale:
                self.transition(other, entry, None)
        when_only_guarded(twin or guards, line.held, partial(_forget, weakref.ref(self), key))
        return twin or guards

    def entries(self) -> Iterator[tuple[CacheLine, CacheEntry]]:
        return ((line, entry) for line in list(self.lines.values()) for entry in line.entries)

    def graphs(self) -> Iterator[tuple[CacheLine, CacheEntry, Ready]]:
        for line, entry in self.entries():
            if isinstance(ready := entry.settled, Ready):
                yield line, entry, ready

    def is_current(self, key: CallKey, entry: CacheEntry, ready: Ready) -> bool:
        line = self.lines.get(key)
        return bool(line and entry in line.entries and entry.settled is ready)

    def make_room(self) -> None:
        """Drop the graphs that have gone longest unused, until another would not be too many."""
        graphs = sorted(self.graphs(), key=lambda each: each[2].recency(), reverse=True)
        while self._is_full([ready for *_, ready in graphs]):
            line, entry, ready = graphs.pop()
            self.transition(line, entry, ready.warming)

    def _is_full(self, graphs: list[Ready]) -> bool:
        if self._max_graphs:
            return len(graphs) >= self._max_graphs
        nodes = sum(max(each.nodes, thresholds.LEAST_NODES) for each in graphs)
        return len(graphs) > 1 and nodes >= thresholds.MOST_NODES


def _is_a_path(entry: CacheEntry) -> bool:
    state = entry.settled.warming if isinstance(entry.settled, Ready) else entry.settled
    return isinstance(state, Warming) and state.side_exit is not None


def _forget(cache: weakref.ref[Cache], key: CallKey, _: object = None) -> None:
    if alive := cache():
        alive.lines.pop(key, None)
        alive.launchers.clear()
