"""Finds the state that some code can read, and guards it.

A walk knows a growing set of code and of names. It follows an attribute once some code names it,
and a function's globals and closure once that function's code runs. Code is added just before it
runs, so each guard has the value from before the call.
"""

from __future__ import annotations

import copyreg
import enum
import gc
import queue
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import partial
from types import CodeType, FrameType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from unigraph.backend import Backend, Cell, Extent, Needs, Semantics
from unigraph.backend.guests import guests_of
from unigraph.backend.memory import Ranges
from unigraph.backend.registry import find_owner
from unigraph.backend.wrappers import is_wrapper
from unigraph.capture.eager_calls import is_eager
from unigraph.class_cache import per_class
from unigraph.collector import collector_paused
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards import arithmetic, cells, contexts, origin
from unigraph.runner.guards.attributes import Attributes
from unigraph.runner.guards.bytecode import QUEUE_INSIDES, evaluate, reads_of
from unigraph.runner.guards.guard import (
    MISSING,
    Change,
    ContainerGuard,
    InstanceGuard,
    IteratorGuard,
    NamespaceGuard,
    ValueGuard,
    namespace_of,
    readable,
)
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.hold import Hold, has_other_threads
from unigraph.runner.guards.journal import Journal
from unigraph.runner.guards.opaque import OpaqueState, referent_of
from unigraph.runner.guards.scopes import Scopes
from unigraph.runner.guards.sites import sites_of
from unigraph.runner.guards.with_guests import WithGuests
from unigraph.trees import slot_names
from unigraph.values import is_plain_type

_MOST_ITEMS = 1_000_000
_IMMUTABLE_TYPE = 1 << 8
_LEAST_ADDRESS, _ADDRESS_LIMIT = 1 << 22, 1 << 62
GRADIENT_NAMES = frozenset(("grad", "_grad", "backward"))
_HOOKING_NAMES = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_PLAIN_CONTAINERS = (dict, OrderedDict, set)
_QUEUE_ATTRIBUTES = frozenset(vars(queue.Queue())) - {"maxsize"}
_READ_BY_C = ("__array_interface__", "__cuda_array_interface__")


class Roots(NamedTuple):
    """Where a call's state starts."""

    objects: list[tuple[str, Any]]
    classes: Collection[type] = ()
    """Of the containers among its arguments, and of numbers whose arithmetic has settings."""
    weak: Collection[Any] = ()
    """Objects that the guards must not keep alive."""
    split_ops: Collection[Any] | None = ()
    """None to go on into eager functions."""
    rebound: Mapping[int, Collection[Any]] = MappingProxyType({})
    """The slots that are not guarded: their keys, by the id of a dict or a closure's cell."""
    diverts: int = 0
    """From 1, methods that cannot be captured become eager calls; from 2, the spare ones too."""

    def ids(self) -> tuple[int, ...]:
        return tuple(id(each) for each in (*(value for _, value in self.objects), *self.classes))


class Walk:
    """With no backend, it only serves to find arrays."""

    def __init__(self, roots: Roots, backend: Backend | None, device: int, seed: Usage) -> None:
        self.had_other_threads = has_other_threads()
        self.journal: Journal | None = None
        """A capture's own writes, if it runs beside other threads."""
        self.hold = Hold()
        """What keeps other threads from the state that a capture has changed."""
        self.usage = seed.copy()
        self.guards = GuardSet(self.usage)
        self.backend = backend
        self.semantics = backend.semantics if backend else Semantics(backend)  # type: ignore[arg-type]
        self.guests = guests_of(backend, backend.device(device)) if backend else {}
        self._with_guests = (
            WithGuests(backend, self.guests, device) if backend and self.guests else None
        )
        self.semantics = self._with_guests or self.semantics
        self._met: set[str] = set()
        self.rebound = roots.rebound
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
        self.skipped: set[int] = set()
        """The ids of what was reached and not guarded, as `guards.fallbacks` explain."""
        self.is_outgrown = False
        """Whether the call needs more guards than a walk that cannot add any has."""
        self.on_eager_methods: Callable[[Any, Needs], None] | None = None
        self.roots, self._machinery = roots, self.semantics.machinery
        self._queue: deque[tuple[str, Any]] = deque()
        self._attributes = Attributes(self.usage, self.follow)
        self._for_backward: list[ValueGuard] = []
        self._classes: set[int] = set()
        self._unfollowed: set[int] = set()  # namespaces, which may yet be met as dicts
        self._records: list[Any] = []
        self._items, self._is_compiled = 0, False
        self._addresses: set[int] = set()  # integers in the state that are large enough to be one
        self._opaque = OpaqueState(self)
        self.scopes = Scopes(self)
        self._start(device)

    def _start(self, device: int) -> None:
        roots, usage = self.roots, self.usage
        usage.names.update(_READ_BY_C)
        self.guards.roots = roots.ids()
        for name, source in cells.GLOBAL_RANDOM.items():
            self.guards.ids[id(source)] = source
            self.add_cell(cells.random_state(name, source))
        for cell in self.semantics.global_cells(device):
            self.add_cell(cell)
        for kind in self.semantics.patchable:
            self._add_methods(kind)
        for cell in usage.settings.values():
            self.add_cell(cell)
        for name in sorted(usage.guests):
            self.meet(name)
        for path, value in (
            *roots.objects,
            *((type(each).__name__, each) for each in usage.hidden),
        ):
            self.follow(path, value)
        for kind in roots.classes:
            self.add_settings_of(contexts.package_with_settings(kind))
            self._add_class(kind)
        for code, namespace in usage.scopes.values():
            self.scopes.read_globals(code, namespace)
        self.drain()

    # What makes the walk grow

    def enter(self, frame: FrameType) -> bool:
        """Guard what a starting frame's code names. Return whether only C holds its function."""
        is_hidden = self.scopes.enter(frame)
        self.guards.entered[id(frame.f_code), id(frame.f_globals)] = is_hidden
        return is_hidden

    def refuse(self, fallback: Fallback) -> None:
        """Note something that cannot be guarded."""
        self.guards.fallbacks.append(fallback)

    def note_number_test(self) -> None:
        """Note that the user's code may tell a tracer from a number, by `type` or `is`."""
        self.usage.tells_tracers = True

    def meet(self, package: str) -> bool:
        """Whether the package is a guest's, which the call then counts as using."""
        with_guests = self._with_guests
        if not (with_guests and (name := with_guests.packages.get(package))):
            return False
        if name not in self._met:
            self._met.add(name)
            self.usage.guests.add(name)
            self.guards.foreign.add(name)  # it may yet launch on another stream
            for cell in with_guests.guest_cells(name):
                self.add_cell(cell)
        return True

    def add_names(self, names: Iterable[str]) -> None:
        new = set(names) - self.usage.names
        self.usage.names |= new
        self._attributes.count_names(new)
        if new & GRADIENT_NAMES:
            self.read_gradients()
        self._guard_backward_state()
        for package in new & contexts.SETTINGS.keys():  # as in an import, or `x.numpy()`
            self.add_settings_of(package)

    def add_questions(self, code: CodeType) -> None:
        """Note what code may ask of an array that a copy could answer otherwise."""
        reads, questions = reads_of(code), self.semantics.array_questions
        self.usage.asks_address |= not reads.names.isdisjoint(self.semantics.address_names)
        self.usage.compares_variables |= reads.compares_variables
        for name in reads.names & questions.keys():
            is_looked_up = any(each.name == name for each in reads.lookups.values())
            if is_looked_up or sites_of(code).operands.get(name, 0) >= questions[name].operands:
                self.usage.questions.add(name)

    def add_arithmetic(self, frame: FrameType) -> None:
        """Note what a starting frame may compute from an argument's address or id."""
        for use in arithmetic.arithmetic_in(frame.f_code).uses:
            if use.source == arithmetic.ADDRESS:
                self.usage.address_moduli.add(use.power_of_two(frame))
                continue
            value = evaluate(use.operand, frame) if use.operand else MISSING
            is_new = id(value) not in self.guards.ids and has_state(type(value))
            # Most hashes are those of text and of tuples, which a copy has too.
            if find_owner(value) or (use.source == "id" and (value is MISSING or is_new)):
                self.usage.computes_with_ids = True

    def add_setting(self, key: Hashable, cell: Cell, before: Any = MISSING) -> None:
        """Guard a setting. `before` is its value from before the call, if that may have changed."""
        if key not in self.usage.settings:
            self.usage.settings[key] = cell
            self._add_value(ValueGuard(cell, cell.get() if before is MISSING else before))

    def add_settings_of(self, package: str) -> None:
        """Guard what a package's arithmetic reads unnamed, if there is anything."""
        if cell := contexts.SETTINGS.get(package):
            self.add_setting(package, cell)

    def open(self, value: Any) -> None:
        """Count all of an object's attributes, and those of its class."""
        value = referent_of(value)
        bases = value.__mro__ if issubclass(type(value), type) else ()
        for each in (value, *bases, *type(value).__mro__[:-1]):
            if id(each) not in self.usage.opened:
                self.usage.opened.add(id(each))
                self._attributes.recount(id(each))

    def open_all(self) -> None:
        if not self.usage.opens_all:
            self.usage.opens_all = True
            self._attributes.recount_all()

    def open_records(self) -> None:
        """C code compares and prints a `SimpleNamespace` by all of its attributes."""
        self.usage.opens_records = True
        while self._records:
            self.open(self._records.pop())

    def read_gradients(self) -> None:
        self.usage.reads_gradients = True
        self._guard_backward_state()

    def _guard_backward_state(self) -> None:
        """Guard what only a backward reads, such as hooks, if the code may read or change that."""
        counts = self.usage.reads_gradients or not self.usage.names.isdisjoint(_HOOKING_NAMES)
        while counts and self._for_backward:
            self._add_value(self._for_backward.pop())

    def drain(self) -> None:
        # Most guards live only as long as one call. Collections among so many new objects would
        # count them as long-lived, and soon set off a full one, which takes longer than a walk.
        if self._queue:
            with collector_paused():
                self._visit_queued()

    def _visit_queued(self) -> None:
        while self._queue:
            path, value = self._queue.popleft()
            try:
                self._visit(path, value)
            except Refusal as refused:
                self.skipped.add(id(value))
                self.guards.fallbacks.append(refused.fallback)
            except Exception as error:
                self.skipped.add(id(value))
                reason = f"{readable(path)} cannot be read, and so not guarded: {error!r}"
                remedy = "Pass the function only the values that it needs"
                self.guards.fallbacks.append(Fallback(Code.STATE, reason, remedy))

    def change(self) -> Change | None:
        """Return one thing that the call has changed so far, if there is any."""
        return None if self._is_compiled and self.guards.check() else self.guards.change()

    def note_complete(self) -> None:
        """Note that the guards cover a call that changed nothing, so captures may reuse them."""
        if not self.iterators:  # whose places are not among the guards
            self.guards.caches = self.caches

    def finish(self) -> GuardSet:
        guards = self.guards
        self._opaque.add_late_arrays()
        self.usage.opened &= guards.ids.keys() | self._classes
        guards.needs_warm_up |= bool(self.iterators)
        if self.usage.compares_identity or self.usage.compares_variables:
            guards.identities.update(id(each.array) for each in guards.arrays)
        if self.usage.asks_address:
            named = (Extent(each, each + 1) for each in self._addresses)
            guards.addresses = Ranges([*named, *(each.storage.extent for each in guards.arrays)])
        guards.namespaces = [each for each in guards.namespaces if each.counts or each.expected]
        guards.compile()
        self._is_compiled = True
        self._close()
        return guards

    def _close(self) -> None:
        self._attributes.close()
        self._opaque.close()
        self.scopes.close()

    # The walk itself

    def follow(self, path: str, value: Any) -> None:
        kind: type = type(value)
        guards = self.guards
        if kind is int:
            if value >> 32:  # it may be an array's id
                guards.identities.add(value)
            if _LEAST_ADDRESS <= value < _ADDRESS_LIMIT:
                self._addresses.add(value)
        elif (key := id(value)) in self._unfollowed:
            self._unfollowed.remove(key)
            self._queue.append((path, value))
        elif key not in guards.ids and value is not MISSING and has_state(kind):
            guards.ids[key] = None if key in self.weak else value
            if kind in _PLAIN_CONTAINERS and not value and not _has_attributes(value):
                guards.empties.append(value)
                guards.empty_paths[key] = path
            else:
                self._queue.append((path, value))
        elif package := contexts.package_with_settings(kind):
            self.add_settings_of(package)

    def add_cell(self, cell: Cell, owner: Any = None) -> None:
        guard = ValueGuard(cell, cell.get())
        if cell.kind == "gradient" and cell.set:
            self.guards.gradient_owners.append(owner)
            self.gradients[id(owner)] = guard
        if cell.kind == "device_random" and owner is not None:
            self.guards.generators.append(owner)
        if cell.kind == "value":
            self._add_value(guard)
        elif cell.kind == "backward" or (cell.kind == "gradient" and not cell.set):
            # A gradient that can be set travels with each call instead.
            self._for_backward.append(guard._replace(cell=cell._replace(kind="value")))
            self._guard_backward_state()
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
        guards, split_ops = self.guards, self.roots.split_ops
        if kind is dict:
            self._add_container(path, value)
        elif kind is FunctionType and is_eager(value) and split_ops is not None:
            guards.eager_functions[id(value.__wrapped__)] = value.__wrapped__
        elif (
            callable(value) and split_ops is not None and self.semantics.is_split(value, split_ops)
        ):
            guards.eager_functions[id(value)] = value
        elif kind is FunctionType:
            self.scopes.add_function(path, value)
        elif issubclass(kind, type):
            self._opaque.note_class(value)
            self._opaque.add_registry(value)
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
            self._opaque.add_fields(path, value)
            is_bare = type(value) is OrderedDict and not _has_attributes(value)
            if not is_bare and not origin.is_machine(kind, self._machinery):
                self._add_instance(path, value)

    def _add_items(self, path: str, value: Any) -> None:
        is_set = issubclass(type(value), frozenset)
        for position, item in enumerate((frozenset if is_set else tuple).__iter__(value)):
            self.follow(f"{path}[{position}]", item)
        if is_set:
            self._add_keys(path, value)

    def _add_container(self, path: str, value: Any) -> None:
        # Imports add to these. A module that is named, or a reducer that runs, is followed apart.
        if value is sys.modules or value is copyreg.dispatch_table:
            return
        if id(value) in self.rebound:
            self.usage.opened.add(id(value))
            self.add_namespace(value, f"{path}.", value)
            self._add_keys(path, list(value))
            self.add_cell(cells.key_order(path, value))
            return
        guard = ContainerGuard(path, value)
        self.guards.containers.append(guard)
        if self._items + len(guard.items) > _MOST_ITEMS:
            if len(guard.items) <= _MOST_ITEMS:  # or the rest may fit without it
                self.skipped.update(id(each) for _, each in self._queue)
                self._queue.clear()
            raise refusal(
                Code.STATE,
                f"it reaches over {_MOST_ITEMS} items to guard, up to {readable(path)}",
                "Graph a function that reaches only what it needs",
            )
        self._items += len(guard.items)
        for position, item in enumerate(guard.items):
            if type(item) not in (str, float, bool):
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
        if issubclass(kind, threading.local):
            self.guards.others.append(self._attributes.add_thread_local(path, value))
            return
        if (namespace := namespace_of(value)) is None:
            return
        if issubclass(kind, SimpleNamespace):
            self._records.append(value)
            if self.usage.opens_records:
                self.open_records()
        if origin.is_machinery(origin.module_of(kind), self._machinery):
            self.usage.opened.add(id(value))  # its methods are not watched
        needs = self.semantics.needs_of(value)
        if needs and needs.names:
            needs = needs._replace(names=(*needs.names, f"{readable(path)}."))
        self.guards.needs += [needs] if needs else []
        scratch = needs.scratch if needs else frozenset()
        if issubclass(kind, queue.Queue):  # `put` is a host call, and may change these
            scratch |= _QUEUE_ATTRIBUTES
            insides = partial(Cell, f"what {path} holds", partial(_insides_of, value))
            self.add_when_named(None, QUEUE_INSIDES, insides)
        if needs and self.roots.diverts > 1:
            needs = needs._replace(eager_methods=needs.eager_methods + needs.spare_methods)
        if needs and needs.eager_methods and self.roots.diverts:
            scratch |= set(needs.eager_methods)  # each replay looks them up
            self.guards.eager_methods.append((holder, needs))
            if self.on_eager_methods:
                self.on_eager_methods(holder, needs)
        self.add_namespace(value, f"{path}.", namespace, scratch)
        if is_weak:
            self.guards.values += (
                ValueGuard(cells.attribute(f"{path}.{name}", holder, name), now)
                for name, now in (("__class__", kind), ("__dict__", namespace))
            )
        elif not (self.backend and self.backend.owns(value)) or is_wrapper(value):
            self.guards.instances.append(InstanceGuard(path, value, kind, namespace))

    def _add_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if not base.__flags__ & _IMMUTABLE_TYPE and id(base) not in self._classes:
                self._classes.add(id(base))
                self.guards.ids.setdefault(id(base), base)
                for cell in self.semantics.class_cells(base):
                    self.add_cell(cell)
                if not origin.is_machinery(origin.module_of(base), self._machinery):
                    self.add_namespace(base, f"{base.__name__}.", _members_of(base))
                    subclasses = partial(cells.subclasses, base)
                    self.add_when_named(None, "__subclasses__", subclasses)

    def _add_methods(self, kind: type) -> None:
        """Guard which methods a class has, but not what they lead to."""
        members = _members_of(kind)
        guard = NamespaceGuard(f"{kind.__name__}.", members, _is_method, kind)
        guard.expected = {name: each for name, each in members.items() if _is_method(name, each)}
        self.guards.namespaces.append(guard)

    def _add_module(self, module: ModuleType) -> None:
        namespace = namespace_of(module) or {}
        name = namespace.get("__name__")
        self._add_class(type(module))
        self.add_settings_of(origin.package_of(name))
        if not origin.is_machinery(name, self._machinery):
            self.add_namespace(module, f"{name}.", namespace)

    def add_namespace(
        self, value: Any, prefix: str, namespace: dict[Any, Any], scratch: Collection[str] = ()
    ) -> None:
        if id(namespace) not in self.guards.ids:
            self.guards.ids[id(namespace)] = namespace
            self._unfollowed.add(id(namespace))
        exempt = {*scratch, *self.rebound.get(id(namespace), ())}
        self.guards.namespaces.append(self._attributes.add(value, prefix, namespace, exempt))


def _members_of(kind: type) -> dict[str, Any]:
    """Return a class's dict itself, which only the collector is shown."""
    members: dict[str, Any] = gc.get_referents(type.__getattribute__(kind, "__dict__"))[0]
    return members


def _insides_of(items: queue.Queue[Any]) -> tuple[Any, ...]:
    return items.unfinished_tasks, *items.queue


def _is_method(name: Any, value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


@per_class
def has_state(kind: type) -> bool:
    return not is_plain_type(kind) or issubclass(kind, enum.Enum)


def _has_attributes(container: Any) -> bool:
    return type(container) is OrderedDict and bool(vars(container))
