"""All the guards of a call: to check before a replay, to compare after a call, and to put back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import is_
from types import CodeType
from typing import Any

from unigraph.backend import Cell, Needs
from unigraph.backend.memory import Ranges
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.guard import (
    MISSING,
    ArrayGuard,
    Change,
    ContainerGuard,
    EmptyGuard,
    FunctionGuard,
    Guard,
    HostArrayGuard,
    InstanceGuard,
    NamespaceGuard,
    ValueGuard,
    namespace_of,
)


@dataclass
class Usage:
    """What a call was seen to use. The same usage, on the same state, gives the same guards."""

    code: dict[int, CodeType] = field(default_factory=dict)
    """All that ran, by id."""
    scopes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    """Code that ran though no function was reached that has it, and its globals."""
    hidden: list[Any] = field(default_factory=list)
    """Closures, and objects of bound methods, that only C code holds."""
    names: set[str] = field(default_factory=set)
    opened: set[int] = field(default_factory=set)
    """Objects all of whose attributes count, by id."""
    guests: set[str] = field(default_factory=set)
    settings: dict[Hashable, Cell] = field(default_factory=dict)
    """What decides whether one of its calls has effects, such as a logger's level."""
    opens_all: bool = False
    opens_records: bool = False
    assumes_all: bool = False
    """Whether the user's code counts once it is reached, since a compiler may have inlined it."""
    reads_gradients: bool = False
    writes_weights: bool = False
    """Whether it writes in place to state that needs gradients."""
    compares_identity: bool = False
    """Whether the user's code has an `is` or an `id`."""
    compares_variables: bool = False
    """Whether any code, a framework's too, has an `is` such as `query is key`."""
    computes_with_ids: bool = False
    asks_address: bool = False
    address_moduli: set[int] = field(default_factory=set)
    """The moduli that the code takes of addresses, each a power of two, or 0 for any other use."""
    questions: set[str] = field(default_factory=set)
    """The names among the backends' `array_questions` that the code may ask."""
    tells_tracers: bool = False
    """Whether the user's own code may, by `type` or `is`. A second capture checks a library's."""

    @property
    def needs_casts(self) -> bool:
        """Whether a capture has to use autocast's cache. See `Observer.needs_casts`."""
        return self.assumes_all or self.writes_weights

    def copy(self) -> Usage:
        copies = {name: type(value)(value) for name, value in vars(self).items()}
        return Usage(**copies)

    def joined(self, other: Usage | None) -> Usage:
        if other is None:
            return self
        theirs = vars(other) | {"hidden": self.hidden + other.hidden}
        parts = {name: own | theirs[name] for name, own in vars(self).items() if name != "hidden"}
        return Usage(hidden=theirs["hidden"], **parts)

    def signature(self) -> Hashable:
        parts: tuple[Any, ...] = (
            self.code,
            self.scopes,
            map(id, self.hidden),
            self.names,
            self.opened,
            self.guests,
            self.settings,
        )
        return *map(frozenset, parts), self.opens_all, self.assumes_all, self.reads_gradients


class GuardSet:
    """Filled by a `Walk`, which then calls `compile`."""

    def __init__(self, usage: Usage | None = None) -> None:
        self.usage = usage or Usage()
        self.roots: tuple[int, ...] = ()
        self.empties: list[Any] = []
        """Dicts and sets. A model has so many that a guard each would keep the collector busy."""
        self.empty_paths: dict[int, str] = {}
        self.containers: list[ContainerGuard] = []
        self.namespaces: list[NamespaceGuard] = []
        self.instances: list[InstanceGuard] = []
        self.functions: list[FunctionGuard] = []
        self.values: list[ValueGuard] = []
        self.arrays: list[ArrayGuard] = []
        self.vacant: list[ArrayGuard] = []
        """The arrays with no memory between calls. A call may give them some, and free it again."""
        self.wrappers: list[Any] = []
        """The wrapper arrays that were reached. Their inner arrays are among the `arrays`."""
        self.host_arrays: list[HostArrayGuard] = []
        self.others: list[Guard] = []
        self.ids: dict[int, Any] = {}
        """All that was reached. Each is held, or a new result could come to have its id."""
        self.identities: set[int] = set()
        """The ids of arrays that the call may tell from equal ones, as it does a dict's key."""
        self.addresses = Ranges()
        """The addresses that the code could compare with an argument's, if it asks for any."""
        self.volatile: list[ValueGuard] = []
        """Random states and gradients: they move between calls, and that is no change."""
        self.gradient_owners: list[Any] = []
        self.generators: list[Any] = []
        """Of random numbers on the device, other than the framework's default one."""
        self.events: list[tuple[str, Any]] = []
        """The CUDA events that the call can reach, each with its path."""
        self.eager_functions: dict[int, Any] = {}
        self.eager_methods: list[tuple[Any, Needs]] = []
        """Objects that have some."""
        self.needs: list[Needs] = []
        self.foreign: set[str] = set()
        """Packages of native code, other than the framework's, that the call may have run."""
        self.needs_warm_up = False
        """Whether the call may do what a discarded capture could not undo, as an import does."""
        self.if_used: Fallback | None = None
        """For an array with no plain layout, which matters only if an operator is given one."""
        self.fallbacks: list[Fallback] = []
        """What the walk met that cannot be guarded."""
        self.entered: dict[tuple[int, int], bool] = {}
        """The ids of the code that ran and of its globals; true if only C holds its function."""
        self.caches: list[ValueGuard] | None = None
        """The misses of functools caches. None, unless a later capture may reuse these guards."""
        self.times_outgrown = 0
        self.memory = Ranges()
        self.native: Callable[[], bool] | None = None

    @classmethod
    def empty(cls) -> GuardSet:
        guards = cls()
        guards.compile()
        return guards

    def compile(self) -> None:
        """Lay the guards out flat, so that checking them runs no Python code."""
        filled = [each for each in self.containers if each.items]
        keyed = [each for each in self.namespaces if each.keys is not None]
        self._flat = (
            [*(each.views[0] for each in self.containers), *(each.namespace for each in keyed)],
            [*(len(each.items) for each in self.containers), *(len(e.keys or ()) for e in keyed)],
            [*(v for each in filled for v in each.views), *(dict.keys(e.namespace) for e in keyed)],
            [
                *(item for each in filled for item in chain(each.items, each.keys or ())),
                *(key for each in keyed for key in each.keys or ()),
            ],
            [each.namespace for each in self.namespaces for _ in each.expected],
            [key for each in self.namespaces for key in each.expected],
            [value for each in self.namespaces for value in each.expected.values()],
        )
        self._objects = [each.value for each in self.instances]
        self._kinds = [each.kind for each in self.instances]
        self._dicts = [each.namespace for each in self.instances]
        self.memory = Ranges(each.storage.extent for each in self.arrays)

    def check(self) -> bool:
        if self.native and self.native():
            return True
        if any(self.empties):
            return False
        sized, lengths, views, items, namespaces, keys, values = self._flat
        if not (
            list(map(len, sized)) == lengths
            and all(map(is_, chain.from_iterable(views), items))
            and all(map(is_, map(dict.get, namespaces, keys, repeat(MISSING)), values))
            and all(map(is_, map(type, self._objects), self._kinds))
            and all(map(is_, map(namespace_of, self._objects), self._dicts))
        ):
            if first_change(chain(self.containers, self.namespaces, self.instances)):
                return False
            self._refresh()
        rest: Iterable[Guard] = chain(self.values, self.functions, self.arrays, self.host_arrays)
        return not (first_change(rest) or first_change(self.others))

    def _refresh(self) -> None:
        """Values were rebound to equal ones, or attributes that do not count came or went."""
        for container in self.containers:
            container.refresh()
        for namespace in self.namespaces:
            keys = namespace.keys
            namespace.refresh()
            self.native = self.native if keys == namespace.keys else None
        self.compile()

    def __iter__(self) -> Iterator[Guard]:
        """All but those of containers that are still empty."""
        structure: Iterable[Guard] = chain(
            self.containers, self.namespaces, self.instances, self.functions
        )
        filled = (EmptyGuard(self.empty_paths[id(each)], each) for each in self.empties if each)
        return chain(filled, structure, self.values, self.arrays, self.host_arrays, self.others)

    def add_empty(self, path: str, container: Any) -> None:
        self.empties.append(container)
        self.empty_paths[id(container)] = path

    def change(self) -> Change | None:
        return first_change(self)

    def changes(self) -> Iterator[Change]:
        """Every one, and each attribute apart."""
        for guard in self:
            if isinstance(guard, NamespaceGuard | ContainerGuard):
                yield from guard.changes()
            elif change := guard.change():
                yield change

    def reached_functions(self) -> list[Any]:
        return [each.function for each in self.functions]

    def first_path(self) -> str:
        paths = [each.path for each in self.containers] + list(self.empty_paths.values())
        paths += (each.path_to(key) for each in self.namespaces for key in each.expected)
        return next(iter([*paths, *(each.cell.name for each in self.values)]), "its state")

    def mark(self) -> list[ValueGuard]:
        """The volatile state as it is now."""
        return [ValueGuard(each.cell, each.cell.get()) for each in self.volatile]

    def restore(self, mark: Iterable[Guard]) -> Change | None:
        """Put everything back. Gives what could not be, if anything."""
        lost = None
        for guard in reversed([*self, *mark]):  # of two for one thing, the first is older
            if (change := guard.change()) and not put_back(guard):
                lost = lost or change
        return lost

    def is_twin_of(self, other: GuardSet) -> bool:
        """Whether this set, made just now, would guard the same as an older one."""
        is_alike = self.roots == other.roots and len(self.ids) == len(other.ids)
        return is_alike and self.usage.signature() == other.usage.signature() and other.check()

    def learn_from(self, twin: GuardSet) -> None:
        """Take over what a twin's call has shown these guards to cover."""
        self.entered |= twin.entered
        self.caches = self.caches if twin.caches is None else twin.caches
        self.usage.tells_tracers |= twin.usage.tells_tracers
        self.usage.computes_with_ids |= twin.usage.computes_with_ids
        self.usage.address_moduli |= twin.usage.address_moduli

    def pins_more_than(self, newer: GuardSet) -> bool:
        """Whether it keeps device memory alive that the state has let go of."""
        storages = {each.storage.extent for each in newer.arrays}
        if all(each.storage.extent in storages for each in self.arrays):
            return False
        return any(each.frees for each in self.changes())


def put_back(guard: Guard) -> bool:
    """Restore a guard's state, and return whether that could be done."""
    try:
        guard.restore()
    except (LookupError, AttributeError, TypeError, ValueError):
        return False
    return True


def first_change(guards: Iterable[Guard]) -> Change | None:
    for guard in guards:
        if change := guard.change():
            return change
    return None
