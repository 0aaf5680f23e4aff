"""Walks everything that a function can reach, into a snapshot."""

from __future__ import annotations

import contextvars
import gc
import queue
import random
import sys
import weakref
from array import array as host_vector
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from unigraph.backend import Backend, Cell
from unigraph.backend.registry import find_owner
from unigraph.capture.eager_calls import is_eager
from unigraph.location import is_library
from unigraph.runner import cells
from unigraph.runner.code import is_machinery, names_in
from unigraph.runner.exempt import eager_names, exempt_attributes
from unigraph.runner.records import Contents, DeviceArray, HostArray, Instance, Seen, readable
from unigraph.runner.report import Blocker
from unigraph.runner.state import Snapshot
from unigraph.trees import slot_names
from unigraph.values import is_plain_type

_MOST_ITEMS = 1_000_000
_MOST_HOST_BYTES = 16 << 20
_ENTRY_POINTS = ("forward", "backward", "__call__")
_ADVANCING = {"next", "__next__", "islice", "zip", "send"}
_FRESH_RANDOMNESS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom"}
_FRESH_RANDOMNESS |= {"fork_rng", "set_rng_state"}
_GRADIENT_SWITCHES = {"no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled"}
_GRADIENT_SWITCHES |= {"requires_grad", "requires_grad_", "stop_gradient", "autograd"}
_GRADIENT_SWITCHES |= {"needs_input_grad", "grad_fn"}


def walk(
    roots: Collection[tuple[str, Any]],
    classes: Collection[type],
    weak: Collection[Any],
    backend: Backend | None,
    device: int = 0,
    split_ops: Collection[Any] = (),
    reads_gradients: bool = False,
) -> Snapshot:
    """The snapshot holds no object in `weak`. With no backend, it only serves to find arrays."""

    def once(exempt: frozenset[str]) -> tuple[Snapshot, set[type]]:
        walker = _Walk(backend, weak, split_ops, exempt)
        walker.snapshot.reads_gradients = reads_gradients
        for kind in classes:
            walker.add_class(kind, is_called=False)
        return walker.run(roots, device), walker.classes

    snapshot, reached = once(frozenset())
    names = eager_names(snapshot.eager_functions.values(), reached)
    if exempt := exempt_attributes(names, snapshot.names, reached):
        snapshot, _ = once(exempt)
    snapshot.eager_names = names
    return snapshot


class _Walk:
    def __init__(
        self,
        backend: Backend | None,
        weak: Iterable[Any],
        split_ops: Collection[Any],
        exempt: frozenset[str],
    ) -> None:
        self._split_ops, self._exempt = split_ops, exempt
        self.snapshot = Snapshot()
        self._semantics = backend.semantics if backend else None
        self._backend = backend
        self._weak = set(map(id, weak))
        self._queue: deque[tuple[str, Any]] = deque()
        self.classes: set[type] = set()
        self._items = self._host_bytes = 0
        self._names = self.snapshot.names
        self._library_functions: set[str] = set()
        self._if_named: list[tuple[str, Callable[[], None]]] = []
        self._gradients: list[Cell] = []
        self._for_backward: list[Cell] = []
        self._iterator: str | None = None

    def run(self, roots: Iterable[tuple[str, Any]], device: int) -> Snapshot:
        snapshot = self.snapshot
        for path, root in roots:
            self._follow(path, root)
        for cell in cells.global_random() + (
            self._semantics.global_cells(device) if self._semantics else []
        ):
            self._cell(cell)
        while self._queue:
            while self._queue:
                try:
                    self._visit(*self._queue.popleft())
                except Blocker as blocker:
                    snapshot.blockers.append(blocker.bare())
            self._follow_named()
        if self._iterator and self._names & _ADVANCING:
            cause = f"it may advance the iterator {self._iterator}, which a replay would not"
            remedy = "Take the next item outside the function, and pass it in"
            snapshot.blockers.append(Blocker(cause, remedy))
        for name in self._names & _FRESH_RANDOMNESS:
            cause = f"it may make or reset a random state, with {name}"
            snapshot.blockers.append(Blocker(cause, "Do that outside it"))
        snapshot.unguarded += (Seen(cell, None) for cell in self._gradients)
        snapshot.compile()
        return snapshot

    def _follow_named(self) -> None:
        """A module's attributes and a class's methods count once some code names them."""
        waiting, self._if_named = self._if_named, []
        for name, action in waiting:
            if name in self._names:
                action()
            else:
                self._if_named.append((name, action))
        names = (self._names | self._library_functions) - _GRADIENT_SWITCHES
        if any(name in ("backward", "grads") or "grad" in name.split("_") for name in names):
            self.snapshot.reads_gradients = True
        while self.snapshot.reads_gradients and self._for_backward:
            self._cell(self._for_backward.pop()._replace(kind="value"))
        # Those that can be set travel with each call instead.
        while self.snapshot.reads_gradients and self._gradients and not self._gradients[-1].set:
            self._cell(self._gradients.pop()._replace(kind="value"))

    def _follow(self, path: str, value: Any) -> None:
        kind: type = type(value)
        if id(value) not in self.snapshot.ids and not is_plain_type(kind):
            self.snapshot.ids[id(value)] = None if id(value) in self._weak else value
            self._queue.append((path, value))

    def _cell(self, cell: Cell) -> None:
        if cell.kind == "gradient":
            self._gradients.append(cell)
        elif cell.kind == "backward":
            self._for_backward.append(cell)
        elif cell.kind == "value":
            value = cell.get()
            self.snapshot.cells.append(Seen(cell, value))
            self._follow(cell.name, value)
        else:
            self.snapshot.unguarded.append(Seen(cell, None))

    def _contents(self, contents: Contents, follow: bool = True) -> None:
        self.snapshot.contents.append(contents)
        self._items += len(contents.items)
        if self._items > _MOST_ITEMS:
            self._queue.clear()
            raise Blocker(
                f"it reaches over {_MOST_ITEMS} items to guard, up to {readable(contents.path)}",
                "Graph a function that reaches only what it needs",
            )
        for position, item in enumerate(contents.items if follow else ()):
            kind: type = type(item)
            if not is_plain_type(kind):
                self._follow(contents.path_to(position), item)
        for key in contents.keys or ():
            if type(key) is not str:
                self._follow(f"a key of {contents.path}", key)

    def _visit(self, path: str, value: Any) -> None:
        kind: type = type(value)  # not isinstance, which a proxy can fool
        if kind is FunctionType and is_eager(value):
            self.snapshot.eager_functions[id(value.__wrapped__)] = value.__wrapped__
        elif self._semantics and self._semantics.is_split(value, self._split_ops):
            self.snapshot.eager_functions[id(value)] = value
        elif kind is FunctionType:
            self._function(path, value)
        elif kind in (MethodType, BuiltinMethodType):
            self._follow("self" if "." not in path else f"{path}.__self__", value.__self__)
            self._follow(path, getattr(value, "__func__", None))
        elif issubclass(kind, type):
            self.add_class(value, is_called=True)
        elif issubclass(kind, ModuleType):
            self._module(value)
        elif issubclass(kind, tuple | frozenset):
            for position, item in enumerate(value):
                self._follow(f"{path}[{position}]", item)
        elif issubclass(kind, dict | list | set | deque | MappingProxyType):
            self._contents(Contents(path, value))
        elif not self._array(path, value):
            self._special(path, value)
        if not is_machinery(kind) and not issubclass(kind, type | ModuleType):
            self._instance(path, value)

    def _function(self, path: str, function: FunctionType) -> None:
        closure = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if is_library(function.__globals__.get("__name__")):
            # A library's decorator: only the way to the user's code matters.
            for inner in (cells.closure(*each).get() for each in closure):
                if callable(inner):
                    self._follow(path, inner)
            for name in ("__wrapped__", "registry"):  # the second is singledispatch's
                self._follow(path, vars(function).get(name))
            self._library_functions.add(function.__name__)
            return
        names = names_in(function.__code__)
        self._names |= names.others
        for name in sorted(names.globals):
            self._cell(cells.item(name, function.__globals__, name))
        for name in names.others.intersection(sys.modules):  # imported inside the function
            self._follow(name, sys.modules[name])
        for each in closure:
            self._cell(cells.closure(*each))
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._cell(cells.attribute(f"{function.__name__}.{name}", function, name))
        self._contents(Contents(function.__name__, vars(function), ".{}"))

    def _module(self, module: ModuleType) -> None:
        namespace = vars(module)
        title = namespace.get("__name__")
        if not is_library(title):
            for name in list(namespace):
                cell = cells.item(f"{title}.{name}", namespace, name)
                self._if_named.append((name, partial(self._cell, cell)))

    def add_class(self, kind: type, is_called: bool) -> None:
        for base in kind.__mro__[:-1]:
            namespace: Any = vars(base)
            if is_called and not is_library(base.__module__):
                self._follow(base.__name__, namespace.get("__init__"))
            if base in self.classes:
                continue
            self.classes.add(base)
            if is_library(base.__module__):
                for name in filter(namespace.__contains__, ("forward", "__call__")):
                    self._cell(cells.item(f"{base.__name__}.{name}", namespace, name))
                continue
            self._contents(Contents(base.__name__, namespace, ".{}", base), follow=False)
            inherited = [each for each in base.__mro__[1:-1] if is_library(each.__module__)]
            for name, member in list(namespace.items()):
                follow = partial(self._follow, f"{base.__name__}.{name}", member)
                is_code = hasattr(type(member), "__get__")
                if name.startswith("__"):
                    is_used = is_code and name not in ("__init__", "__del__", "__repr__", "__str__")
                else:  # libraries call the methods that they define, and these by name
                    is_used = not is_code or name in _ENTRY_POINTS
                    is_used = is_used or any(name in vars(each) for each in inherited)
                if is_used:
                    follow()
                else:
                    self._if_named.append((name, follow))
                    if not name.startswith("__"):  # its name may be computed
                        self._if_named.append(("getattr", follow))

    def _instance(self, path: str, value: Any) -> None:
        kind: type = type(value)
        self.add_class(kind, is_called=False)
        holder = cells.weakly(value) if id(value) in self._weak else value
        for name in slot_names(kind):
            self._cell(cells.attribute(f"{path}.{name}", holder, name))
        try:
            namespace = vars(value)
        except TypeError:
            return
        self.snapshot.ids[id(namespace)] = namespace
        needs = self._semantics and self._semantics.needs_of(value)
        self.snapshot.needs += [needs] if needs else []
        is_users = kind is SimpleNamespace or not is_library(kind.__module__)
        exempt = {*(self._exempt if is_users else ()), *(needs.scratch if needs else ())}
        if not exempt.isdisjoint(namespace):
            self._cell(cells.size(f"the number of attributes of {path}", namespace))
            for name in [name for name in namespace if name not in exempt]:
                self._cell(cells.item(f"{path}.{name}", namespace, name))
        else:
            self._contents(Contents(path, namespace, ".{}"))
        if holder is not value:
            self.snapshot.cells += (
                Seen(cells.attribute(f"{path}.{name}", holder, name), now)
                for name, now in (("__class__", kind), ("__dict__", namespace))
            )
        elif find_owner(value) is None:
            self.snapshot.instances.append(Instance(path, value, kind, namespace))

    def _array(self, path: str, value: Any) -> bool:
        try:
            owner = find_owner(value)
            if owner is not None and (
                owner is self._backend or _host_view(self._semantics, value) is None
            ):
                if id(value) not in self._weak:  # an argument's layout is in the call's key
                    read = owner.semantics.fingerprint
                    storage = owner.storage(value)
                    array = DeviceArray(path, value, owner, storage, read, read(value))
                    self.snapshot.arrays.append(array)
                self._framework_cells(path, value)
                return True
            view = _host_view(self._semantics, value)
        except ValueError:  # a lazy module's, which changes class when it is first used
            self._cell(Cell(path, partial(type, value)))
            return True
        except (TypeError, RuntimeError):
            raise Blocker(
                f"{readable(path)} is an array with no plain layout, so it cannot be guarded",
                "Make it dense, or keep it out of the function's reach",
            ) from None
        if view is not None and view.dtype.hasobject:
            self._cell(Cell(path, lambda: tuple(value.flat)))
        elif view is not None and not _is_constant(view):
            self._host_bytes += view.nbytes
            if self._host_bytes > _MOST_HOST_BYTES:
                raise Blocker(
                    f"{readable(path)} is a host array too large to check at each call",
                    "Make it read-only with setflags(write=False), or keep it out of reach",
                )
            reader = partial(_host_view, self._semantics, value)
            self.snapshot.host_arrays.append(HostArray(path, reader, view.copy()))
        return view is not None

    def _framework_cells(self, path: str, value: Any) -> None:
        if self._semantics:
            self.snapshot.reads_gradients |= self._semantics.uses_gradients(value)
            for cell in self._semantics.cells_of(value):
                if cell.kind == "gradient" and cell.set:
                    self.snapshot.gradient_owners.append(value)
                self._cell(cell._replace(name=path + cell.name))

    def _special(self, path: str, value: Any) -> None:
        """Objects that keep their state somewhere other than in attributes."""
        kind: Any = type(value)
        if issubclass(kind, partial):
            for part in (value.func, value.args, value.keywords):
                self._follow(path, part)
        elif issubclass(kind, staticmethod | classmethod):
            self._follow(path, value.__func__)
        elif issubclass(kind, property):
            self._follow(path, value.fget)
            self._follow(path, value.fset)
        elif issubclass(kind, weakref.ref):
            self._follow(f"{path}()", value())
        elif kind in weakref.ProxyTypes:
            self._follow(path, getattr(getattr(value, "__repr__", None), "__self__", None))
        elif issubclass(kind, MappingView) and hasattr(value, "mapping"):
            self._follow(path, value.mapping)
        elif issubclass(kind, queue.SimpleQueue):
            self._cell(Cell(f"{path}'s length", value.qsize))
        elif kind is type(is_machinery) and not is_library(value.__module__):
            self._cell(Cell(f"{path}'s cache", lambda: value.cache_info()[1:]))
            # A functools cache shows its results only to the garbage collector.
            for held in gc.get_referents(value):
                for result in held.values() if type(held) is dict else [held]:
                    self._follow(f"{path}(...)", result)
        elif issubclass(kind, contextvars.ContextVar):
            self._cell(Cell(path, partial(value.get, None)))
        elif issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
            self._cell(cells.random_state(path, value))
        elif issubclass(kind, Iterator) and is_machinery(kind) and not hasattr(kind, "write"):
            self._iterator = self._iterator or path
        elif is_machinery(kind):
            # Such as graphed functions, Triton kernels and custom operators: each holds a function.
            for name, member in list(getattr(value, "__dict__", {}).items()):
                if name == "__wrapped__" or type(member) is FunctionType:
                    self._follow(path, member)
            self._framework_cells(path, value)
        else:
            self._framework_cells(path, value)


def _host_view(semantics: Any, value: Any) -> Any:
    if issubclass(type(value), np.ndarray | bytearray | host_vector):
        return np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
    return semantics.host_view(value) if semantics else None


def _is_constant(view: Any) -> bool:
    while isinstance(view, np.ndarray):
        if view.flags.writeable:
            return False
        view = view.base
    return True
