"""Which attributes count: those that some code names, and all of an object that is opened."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Set
from functools import partial
from types import ModuleType
from typing import Any

from unigraph.runner.guards import origin
from unigraph.runner.guards.guard import NamespaceGuard, ThreadLocalGuard
from unigraph.runner.guards.guard_set import Usage

_STATELESS = (bool, str, float, type(None))


class Attributes:
    """Keeps the others as they were when their object was reached, in case they come to count."""

    def __init__(self, usage: Usage, follow: Callable[[str, Any], None]) -> None:
        self._usage, self._follow = usage, follow
        self._unnamed: dict[int, tuple[NamespaceGuard, dict[Any, Any]]] = {}  # by the object's id
        self._owners: defaultdict[Any, list[int]] = defaultdict(list)  # by the name
        self._actions: defaultdict[int, dict[str, list[Callable[[], None]]]] = defaultdict(dict)

    def add(
        self, owner: Any, prefix: str, namespace: dict[Any, Any], scratch: Collection[str]
    ) -> NamespaceGuard:
        key, is_class = id(owner), issubclass(type(owner), type)
        # Opening all objects leaves out libraries' modules and classes, which lead anywhere.
        is_vast = (is_class or issubclass(type(owner), ModuleType)) and origin.is_third_party(
            namespace.get("__module__" if is_class else "__name__")
        )
        counts = partial(_counts, self._usage, key, scratch, is_vast)
        guard = NamespaceGuard(prefix, namespace, counts, owner if is_class else None)
        self._unnamed[key] = guard, dict.copy(namespace)
        self.recount(key)
        for name in self._unnamed[key][1].keys() - scratch:
            self._owners[name].append(key)
        return guard

    def add_thread_local(self, path: str, local: threading.local) -> ThreadLocalGuard:
        guard = ThreadLocalGuard(path, local, partial(_counts, self._usage, id(local), (), False))
        for name, value in guard.before.items():
            self.when_named(local, name, partial(self._follow, f"{path}.{name}", value))
        return guard

    def when_named(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        """With an `owner`, opening that will do as well."""
        usage, key = self._usage, 0 if owner is None else id(owner)
        if name in usage.names or (key and (usage.opens_all or key in usage.opened)):
            action()
        else:
            self._actions[key].setdefault(name, []).append(action)
            self._owners[name].append(key)

    def count_names(self, names: Set[str]) -> None:
        for name in sorted(names & self._owners.keys()):
            for key in self._owners.pop(name):
                self._count(key, [name])

    def recount(self, key: int) -> None:
        guard, unnamed = self._unnamed.get(key, (None, {}))
        names = [name for name, item in unnamed.items() if guard.counts(name, item)]  # type: ignore[union-attr,misc]
        if key in self._actions and (self._usage.opens_all or key in self._usage.opened):
            names += self._actions[key]
        self._count(key, names)

    def recount_all(self) -> None:
        for key in {**self._unnamed, **self._actions}.keys() - {0}:
            self.recount(key)

    def _count(self, key: int, names: Iterable[Any]) -> None:
        guard, unnamed = self._unnamed.get(key, (None, {}))
        for name in names:
            if guard and name in unnamed:
                guard.expected[name] = item = unnamed.pop(name)
                if type(item) not in _STATELESS:
                    self._follow(guard.path_to(name), item)
            if key in self._actions:
                for action in self._actions[key].pop(name, ()):
                    action()

    def close(self) -> None:
        """Let go of the values that never came to count, and of the walk."""
        self._unnamed.clear()
        self._actions.clear()
        del self._follow


def _counts(
    usage: Usage, owner: int, scratch: Collection[str], is_vast: bool, name: Any, value: Any
) -> bool:
    if name in usage.names:
        return name not in scratch
    if type(name) is str and name[:2] == "__" == name[-2:]:
        # Python looks special methods up without naming them.
        return callable(value) or any("__get__" in vars(base) for base in type(value).__mro__)
    return (owner in usage.opened or (usage.opens_all and not is_vast)) and name not in scratch
