"""A cache entry, and the states that it can be in."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.recognition import known_containers
from unigraph.runner.host.script import SideExit
from unigraph.runner.record.findings import Findings
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.arguments import Arguments


@dataclass(frozen=True)
class Warming:
    """Calls run eagerly and are watched, until enough of them have changed no state."""

    findings: Findings | None = None
    calls: int = 0
    threads: frozenset[int] = frozenset()
    side_exit: SideExit | None = None
    """Where its calls leave the paths that other entries have graphs for."""
    earlier: tuple[Findings, ...] = ()
    """Of the warm-ups before, which a traced number may have led down other paths."""
    is_shared: bool = False
    """Whether the findings are those of another size."""


@dataclass(eq=False)
class Ready:
    """Calls replay."""

    executable: Executable
    warming: Warming
    """The state to go back to, if the graph is dropped."""
    last_used: int = 0
    launchers: dict[object, Any] = field(default_factory=dict)
    """The native one, or None if it cannot have one, by the guards that it checks."""
    is_due: bool = False
    """Whether its next call should capture it again, in another pool."""
    spare: Executable | None = None
    """The same graph, in the pool that its neighbours are to move to."""
    is_timed: bool = False
    next_optimization: int = 0
    """How many replays the function has to have made before this graph is optimized unasked."""
    stream_choices: tuple[bool, ...] = ()
    """Whether each unasked optimization of this graph has chosen parallel branches."""

    @functools.cached_property
    def nodes(self) -> int:
        return sum(len(each.graph) for each in self.executable.program.segments)

    @functools.cached_property
    def kinds_of_operators(self) -> int:
        return len({each.name for each in self.executable.program.ops if each.nodes})

    def recency(self) -> int:
        return max([self.last_used, *(each.last_used for each in self.launchers.values() if each)])


@dataclass(frozen=True)
class AwaitingBackward:
    """A replay has saved values that a backward may still read. Calls need another graph."""

    ready: Ready


@dataclass(frozen=True)
class Eager:
    """Calls with this key run eagerly, whatever the state."""

    fallback: Fallback


State = Warming | Ready | AwaitingBackward | Eager


@dataclass(eq=False)
class CacheEntry:
    """One key, with one state of the function. Only `Cache.transition` changes it."""

    guards: GuardSet
    settled: Warming | Ready | Eager

    def state_among(self, arguments: Arguments) -> set[int]:
        """The containers that the function also reaches as state, so that no copy will do."""
        state = self.settled
        edits = isinstance(state, Ready) and state.executable.edits_arguments
        given, guards = arguments.containers if edits else arguments.records(), self.guards
        shared = {key for key in map(id, given) if key in guards.ids or key in guards.identities}
        return shared | known_containers(arguments, guards)

    @property
    def state(self) -> State:
        """Autograd ends the wait for a backward, by dropping a lease, so each call asks."""
        state = self.settled
        is_awaited = type(state) is Ready and state.executable.awaits_backward
        return AwaitingBackward(state) if is_awaited else state  # type: ignore[arg-type]


@dataclass(eq=False)
class CacheLine:
    """The entries of one key, the most recently used first, and what is known of that key."""

    held: list[Any]
    """The objects whose ids are in the key; weakly where they allow."""
    family: Hashable
    """The key without its sizes."""
    sizes: tuple[int, ...]
    entries: tuple[CacheEntry, ...] = ()
    trusted: CacheEntry | None = None
    """After `freeze`, the entry that needs no more checking."""
    moving_calls: int = 0
    rebound: set[tuple[int, Any]] = field(default_factory=set)
    """The slots that the latest such call rebound. It may do so only on some of its paths."""
    failures: int = 0
    last_stop: int | None = None
    """How many replays there had been when one last stopped at an eager call."""
    rewarms: int = 0
    """How often it has warmed up anew because its replays kept stopping midway."""
    seed: Usage | None = None
    """What the next warm-up should guard from its start."""
    failed_paths: dict[SideExit, Fallback] = field(default_factory=dict)
    """The side exits that lead where no capture can follow."""
    changes: Counter[str] = field(default_factory=Counter)
    """The changes of state that its entries have missed."""
