"""Finds the state that some code can read, and guards it.

A walk knows a growing set of code and of names. It follows an attribute once some code names it,
and a function's globals and closure once that function's code runs. Code is added just before it
runs, so each guard has the value from before the call.
"""

from __future__ import annotations

import enum
import gc
import importlib.util
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from unigraph.backend import Backend, Cell, Semantics
from unigraph.capture.eager_calls import is_eager
from unigraph.location import is_library
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards import cells, origin
from unigraph.runner.guards.attributes import Attributes
from unigraph.runner.guards.bytecode import Import, reads_of, with_nested
from unigraph.runner.guards.guard import (
    MISSING,
    ContainerGuard,
    EmptyGuard,
    FunctionGuard,
    InstanceGuard,
    IteratorGuard,
    NamespaceGuard,
    ValueGuard,
    namespace_of,
    readable,
)
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.opaque import OpaqueState
from unigraph.trees import slot_names
from unigraph.values import is_plain_type

_MOST_ITEMS = 1_000_000
_IMMUTABLE_TYPE = 1 << 8
_GRADIENT_NAMES = frozenset(("grad", "_grad", "backward"))
_SET_BY_WRAPS = {"__wrapped__", "__signature__"}
_PLAIN_CONTAINERS = (dict, OrderedDict, set)
_READ_BY_C = ("__array_interface__", "__cuda_array_interface__")


class Roots(NamedTuple):
    """Where a call's state starts."""

    objects: list[tuple[str, Any]]
    classes: Collection[type]
    """Of the containers among its arguments."""
    weak: Collection[Any]
    """Objects that the guards must not keep alive."""
    split_ops: Collection[Any]


class Walk:
    """With no backend, it only serves to find arrays."""

    def __init__(self, roots: Roots, backend: Backend | None, device: int, seed: Usage) -> None:
        self.usage = seed.copy()
        self.guards = GuardSet(self.usage)
        self.backend = backend
        self.semantics = backend.semantics if backend else Semantics(backend)  # type: ignore[arg-type]
        self.weak = set(map(id, roots.weak))
        self.mark: list[ValueGuard] = []
        """The volatile state, from before the call."""
        self.gradients: dict[int, ValueGuard] = {}
        """The part of that which can be carried, by its owner's id."""
        self.versions: list[tuple[Any, int]] = []
        """The backend's arrays, and their counts of writes from before the call."""
        self.iterators: dict[int, IteratorGuard] = {}
        """By the id of a generator's frame, or of any other iterator."""
        self.caches: list[ValueGuard] = []
        """The misses of functools caches. A warm-up may fill one, and a capture may not."""
        self.functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        """Those that were reached, by the id of their code."""
        self.globals: dict[int, NamespaceGuard] = {}
        """By the id of a module's dict."""
        self._roots, self._machinery = roots, self.semantics.machinery
        self._queue: deque[tuple[str, Any]] = deque()
        self._attributes = Attributes(self.usage, self.follow)
        self._for_backward: list[ValueGuard] = []
        self._classes: set[int] = set()
        self._entered: set[int] = set()
        self._items = 0
        self._opaque = OpaqueState(self)
        self._start(device)

    def _start(self, device: int) -> None:
        roots, usage = self._roots, self.usage
        usage.names.update(_READ_BY_C)
        self.guards.roots = tuple(
            id(each) for each in (*dict(roots.objects).values(), *roots.classes)
        )
        for name, source in cells.GLOBAL_RANDOM.items():
            self.guards.ids[id(source)] = source
            self.add_cell(cells.random_state(name, source))
        for cell in self.semantics.global_cells(device):
            self.add_cell(cell)
        for path, value in (*roots.objects, *((each.__name__, each) for each in usage.hidden)):
            self.follow(path, value)
        for kind in roots.classes:
            self._add_class(kind)
        for code, namespace in usage.scopes.values():
            self._read_globals(code, namespace)
        self.drain()

    # What makes the walk grow

    def add_code(self, code: CodeType) -> None:
        if id(code) not in self.usage.code:
            self.usage.code[id(code)] = code
            self.add_names(reads_of(code).names)
            if reads_of(code).opens_unknown:
                self.open_all()
            for function in self.functions.get(id(code), ()):
                self._enter(function)

    def add_scope(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """For code that runs though no function with it was reached, such as a nested one's."""
        self.usage.scopes[id(code), id(namespace)] = code, namespace
        self._read_globals(code, namespace)

    def add_names(self, names: Iterable[str]) -> None:
        new = set(names) - self.usage.names
        self.usage.names |= new
        self._attributes.count_names(new)
        if new & _GRADIENT_NAMES:
            self.read_gradients()

    def open(self, value: Any) -> None:
        """Count all of an object's attributes, and those of its class."""
        for each in (value, *type(value).__mro__[:-1]):
            if id(each) not in self.usage.opened:
                self.usage.opened.add(id(each))
                self._attributes.recount(id(each))

    def open_all(self) -> None:
        if not self.usage.opens_all:
            self.usage.opens_all = True
            self._attributes.recount_all()

    def assume_all(self) -> None:
        if not self.usage.assumes_all:
            self.usage.assumes_all = True
            self.open_all()
            for function in [each for group in self.functions.values() for each in group]:
                self._enter_if_due(function)

    def read_gradients(self) -> None:
        self.usage.reads_gradients = True
        while self._for_backward:
            self._add_value(self._for_backward.pop())

    def drain(self) -> None:
        while self._queue:
            path, value = self._queue.popleft()
            try:
                self._visit(path, value)
            except Refusal as refused:
                self.guards.fallbacks.append(refused.fallback)
            except Exception as error:
                reason = f"{readable(path)} cannot be read, and so not guarded: {error!r}"
                remedy = "Pass the function only the values that it needs"
                self.guards.fallbacks.append(Fallback(Code.STATE, reason, remedy))

    def names_in_use(self) -> set[str]:
        """Of the attributes, globals and closure variables that are guarded so far."""
        variables = (each.code.co_freevars for each in self.guards.functions)
        return self.usage.names.union(*variables, *(e.expected for e in self.globals.values()))

    def finish(self) -> GuardSet:
        guards = self.guards
        self.usage.opened &= guards.ids.keys() | self._classes
        guards.has_iterators = bool(self.iterators)
        if self.usage.compares_identity:
            guards.identities.update(id(each.array) for each in guards.arrays)
        guards.namespaces = [each for each in guards.namespaces if each.counts or each.expected]
        guards.compile()
        self._attributes.close()
        self._opaque.close()
        return guards

    # The walk itself

    def follow(self, path: str, value: Any) -> None:
        kind: type = type(value)
        if kind is int and value >> 32:  # it may be an array's id
            self.guards.identities.add(value)
        elif id(value) not in self.guards.ids and value is not MISSING and _has_state(kind):
            self.guards.ids[id(value)] = None if id(value) in self.weak else value
            if kind in _PLAIN_CONTAINERS and not value:
                self.guards.empties.append(EmptyGuard(path, value))
            else:
                self._queue.append((path, value))

    def add_cell(self, cell: Cell, owner: Any = None) -> None:
        guard = ValueGuard(cell, cell.get())
        if cell.kind == "gradient" and cell.set:
            self.guards.gradient_owners.append(owner)
            self.gradients[id(owner)] = guard
        if cell.kind == "value":
            self._add_value(guard)
        elif cell.kind == "backward" or (cell.kind == "gradient" and not cell.set):
            # A gradient that can be set travels with each call instead.
            self._for_backward.append(guard._replace(cell=cell._replace(kind="value")))
            if self.usage.reads_gradients:
                self.read_gradients()
        if cell.kind not in ("value", "backward"):
            self.guards.volatile.append(ValueGuard(cell, None))
            self.mark.append(guard)

    def _add_value(self, guard: ValueGuard) -> None:
        self.guards.values.append(guard)
        self.follow(guard.cell.name, guard.value)

    def add_when_named(self, owner: Any, name: str, make_cell: Callable[[], Cell]) -> None:
        """For an attribute that is in no `__dict__`."""
        self._attributes.when_named(owner, name, lambda: self.add_cell(make_cell()))

    def _visit(self, path: str, value: Any) -> None:
        kind: type = type(value)  # not isinstance, which a proxy can fool
        guards = self.guards
        if kind is dict:
            self._add_container(path, value)
        elif kind is FunctionType and is_eager(value):
            guards.eager_functions[id(value.__wrapped__)] = value.__wrapped__
        elif callable(value) and self.semantics.is_split(value, self._roots.split_ops):
            guards.eager_functions[id(value)] = value
        elif kind is FunctionType:
            self._add_function(path, value)
        elif issubclass(kind, type):
            self._opaque.note_native(origin.native_packages_of(value))
            self._add_class(value)
        elif issubclass(kind, ModuleType):
            self._add_module(value)
        else:
            if issubclass(kind, tuple | frozenset):
                self._add_items(path, value)
            elif issubclass(kind, dict | list | set | deque):
                self._add_container(path, value)
            else:
                self._opaque.add(path, value)
            # A module has a dozen OrderedDicts, and only their items matter.
            if type(value) is not OrderedDict and not origin.is_machine(kind, self._machinery):
                self._add_instance(path, value)

    def _add_items(self, path: str, value: Any) -> None:
        is_set = issubclass(type(value), frozenset)
        for position, item in enumerate((frozenset if is_set else tuple).__iter__(value)):
            self.follow(f"{path}[{position}]", item)
        if is_set:
            self._add_keys(path, value)

    def _add_container(self, path: str, value: Any) -> None:
        if value is sys.modules:  # any import changes it
            for name in [name for name in list(sys.modules) if "." not in name]:
                self._attributes.when_named(None, name, partial(self._import, Import(name, 0), {}))
            return
        guard = ContainerGuard(path, value)
        self.guards.containers.append(guard)
        self._items += len(guard.items)
        if self._items > _MOST_ITEMS:
            self._queue.clear()
            raise refusal(
                Code.STATE,
                f"it reaches over {_MOST_ITEMS} items to guard, up to {readable(path)}",
                "Graph a function that reaches only what it needs",
            )
        for position, item in enumerate(guard.items):
            if type(item) not in (str, float, bool) and id(item) not in self.guards.ids:
                self.follow(guard.path_to(position), item)
        self._add_keys(path, guard.items if isinstance(value, set) else guard.keys or ())

    def _add_keys(self, path: str, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(key) is tuple:
                self._add_keys(path, key)
            elif type(key) is not str:
                kind: type = type(key)
                self.guards.identities.update(() if is_plain_type(kind) else [id(key)])
                self.follow(f"a key of {path}", key)

    def _add_instance(self, path: str, value: Any) -> None:
        kind: type = type(value)
        self._add_class(kind)
        is_weak = id(value) in self.weak
        holder = cells.weakly(value) if is_weak else value
        for name in slot_names(kind):
            self.add_when_named(
                value, name, partial(cells.attribute, f"{path}.{name}", holder, name)
            )
        namespace = None if self._opaque.is_thread_local(value) else namespace_of(value)
        if namespace is None:
            return
        if origin.is_machinery(origin.module_of(kind), self._machinery):
            self.usage.opened.add(id(value))  # its methods are not watched
        needs = self.semantics.needs_of(value)
        self.guards.needs += [needs] if needs else []
        self._add_namespace(value, f"{path}.", namespace, needs.scratch if needs else ())
        if is_weak:
            self.guards.values += (
                ValueGuard(cells.attribute(f"{path}.{name}", holder, name), now)
                for name, now in (("__class__", kind), ("__dict__", namespace))
            )
        elif not (self.backend and self.backend.owns(value)):
            self.guards.instances.append(InstanceGuard(path, value, kind, namespace))

    def _add_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if id(base) not in self._classes and not base.__flags__ & _IMMUTABLE_TYPE:
                self._classes.add(id(base))
                self.guards.ids.setdefault(id(base), base)
                if not origin.is_machinery(origin.module_of(base), self._machinery):
                    # The dict itself, which only the collector is shown.
                    (members,) = gc.get_referents(type.__getattribute__(base, "__dict__"))
                    self._add_namespace(base, f"{base.__name__}.", members)

    def _add_module(self, module: ModuleType) -> None:
        namespace = namespace_of(module) or {}
        name = namespace.get("__name__")
        self._add_class(type(module))
        if not origin.is_machinery(name, self._machinery):
            self._add_namespace(module, f"{name}.", namespace)

    def _add_namespace(
        self, value: Any, prefix: str, namespace: dict[Any, Any], scratch: Collection[str] = ()
    ) -> None:
        self.guards.ids.setdefault(id(namespace), namespace)
        self.guards.namespaces.append(self._attributes.add(value, prefix, namespace, scratch))

    def _add_function(self, path: str, function: FunctionType) -> None:
        if self.semantics.is_compiled(function):
            self.assume_all()
        if origin.is_machinery(function.__globals__.get("__name__"), self._machinery):
            self._follow_wrapped(path, function)
            return
        self.functions[id(function.__code__)].append(function)
        is_users = not origin.is_third_party(function.__globals__.get("__name__"))
        if is_users or not vars(function).keys() <= _SET_BY_WRAPS:
            self._add_namespace(function, f"{function.__name__}.", vars(function))
        else:
            self.follow(path, vars(function).get("__wrapped__"))
        self._enter_if_due(function)
        if self.usage.assumes_all and is_library(function.__globals__.get("__name__")):
            self._follow_wrapped(path, function)

    def _follow_wrapped(self, path: str, function: FunctionType) -> None:
        """A decorator whose own code does not count: only the way to the user's code matters."""
        for cell in function.__closure__ or ():
            if callable(inner := cells.closure("", cell).get()):
                self.follow(path, inner)
        for name in ("__wrapped__", "registry"):  # the second is singledispatch's
            self.follow(path, vars(function).get(name))

    def _enter_if_due(self, function: FunctionType) -> None:
        if self.usage.assumes_all and not is_library(function.__globals__.get("__name__")):
            for code in with_nested(function.__code__):
                self.add_code(code)
                self._read_globals(code, function.__globals__)
        if id(function.__code__) in self.usage.code:
            self._enter(function)

    def _enter(self, function: FunctionType) -> None:
        if id(function) in self._entered:
            return
        self._entered.add(id(function))
        code, name = function.__code__, function.__name__
        guard = FunctionGuard(function, code, function.__defaults__, function.__kwdefaults__)
        self.guards.functions.append(guard)
        self.follow(f"{name}.__defaults__", guard.defaults)
        self.follow(f"{name}.__kwdefaults__", guard.keyword_defaults)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._entered:
                self._entered.add(id(cell))
                self.add_cell(cells.closure(variable, cell))
        self._read_globals(code, function.__globals__)

    def _read_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        reads = reads_of(code)
        for first, *attributes in sorted(reads.globals):
            value = self._read_global(namespace, "", first)
            path = first
            if value is MISSING and first == "globals":
                for name in [name for name in list(namespace) if not name.startswith("__")]:
                    self.follow(name, self._read_global(namespace, "", name))
            # Of a module that is used in this way alone, nothing else can be read.
            while attributes and type(value) is ModuleType and attributes[0] in vars(value):
                path = f"{path}.{attributes[0]}"
                value = self._read_global(vars(value), f"{value.__name__}.", attributes.pop(0))
            if not self._is_far_afield(namespace, value):
                self.follow(path, value)
        for each in reads.imports:
            self._import(each, namespace)

    def _read_global(self, namespace: dict[str, Any], prefix: str, name: str) -> Any:
        if id(namespace) not in self.globals:
            self.globals[id(namespace)] = NamespaceGuard(prefix, namespace)
            self.guards.namespaces.append(self.globals[id(namespace)])
        value = dict.get(namespace, name, MISSING)
        if origin.is_machinery(namespace.get("__name__"), self._machinery):
            return value if callable(value) or type(value) is ModuleType else MISSING
        return self.globals[id(namespace)].expected.setdefault(name, value)

    def _is_far_afield(self, namespace: dict[str, Any], value: Any) -> bool:
        """Code that is only assumed to run does not lead from one installed package to another."""
        if not (self.usage.assumes_all and origin.is_installed(namespace)):
            return False
        kind: type = type(value)
        if issubclass(kind, type):
            module = origin.module_of(value)
        elif kind in (FunctionType, ModuleType):
            module = (value.__globals__ if kind is FunctionType else vars(value)).get("__name__")
        else:
            return False
        return origin.package_of(module) != origin.package_of(namespace.get("__name__"))

    def _import(self, wanted: Import, namespace: dict[str, Any]) -> None:
        name = "." * wanted.level + wanted.module
        try:
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
        except ImportError:
            return
        for each in {name, origin.package_of(name)} if not wanted.level else {name}:
            module = sys.modules.get(each)
            if module is not None and not self._is_far_afield(namespace, module):
                self.follow(each, module)


def _has_state(kind: type) -> bool:
    return not is_plain_type(kind) or issubclass(kind, enum.Enum)
