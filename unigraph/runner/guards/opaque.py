"""Guards for the objects that keep their state somewhere other than in attributes and items."""

from __future__ import annotations

import abc
import builtins
import contextvars
import ctypes
import dataclasses
import decimal
import functools
import gc
import inspect
import io
import itertools
import mmap
import operator
import random
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from unigraph.backend import Backend, Cell
from unigraph.backend.registry import find_owner
from unigraph.backend.wrappers import is_wrapper
from unigraph.class_cache import per_class
from unigraph.driver import events
from unigraph.location import is_library
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards import cells, contexts, extensions, origin, purity
from unigraph.runner.guards.bytecode import LOOKUPS
from unigraph.runner.guards.guard import (
    ArrayGuard,
    CacheGuard,
    EvictionGuard,
    HostArrayGuard,
    IteratorGuard,
    RegistryGuard,
    ValueGuard,
    namespace_of,
    readable,
    table_of,
)
from unigraph.trees import contents, may_wrap
from unigraph.values import C_FUNCTIONS

if TYPE_CHECKING:
    from unigraph.runner.guards.walk import Walk

_MOST_HOST_BYTES = 16 << 20
_MOST_CONSTANT_BYTES = 4096  # so few are compared even in a mapped file, which others may write
_PICKLER = "_pickle"  # its C code reads all attributes, and names none
_HEADER = object.__basicsize__
_CACHE = type(functools.cache(id))
_RANDOM = random.Random | np.random.RandomState | np.random.Generator
_HOLDERS: tuple[
    type, ...
] = (  # they never change, and what they hold is shown to the garbage collector
    *(staticmethod, classmethod, property, slice, types.MappingProxyType, types.MethodWrapperType),
    *(type({}.keys()), type({}.values()), type({}.items()), operator.itemgetter),
)
_ADAPTERS = (  # they move only by advancing the iterators that they hold
    *(map, filter, zip, enumerate, itertools.islice, itertools.starmap, itertools.accumulate),
    *(itertools.zip_longest, itertools.takewhile, itertools.dropwhile, itertools.chain),
)


class OpaqueState:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._guards, self._semantics = walk, walk.guards, walk.semantics
        self._host_bytes = 0
        self._vacant_storages: set[int] = set()
        self._late: list[tuple[str, Any, Backend]] = []
        self._frameworks = frozenset((*self._semantics.native_packages, *walk.guests))

    def close(self) -> None:
        del self._walk

    def note_class(self, kind: type) -> None:
        self._walk.add_settings_of(contexts.package_with_settings(kind))
        if (module := origin.module_of(kind)) == _PICKLER:
            self._walk.open_all()
        elif module == "builtins":  # an extension's may claim that, and is then not `foreign`
            self._guards.needs_warm_up |= bool(extensions.host_members((kind, self._frameworks)))
        is_guests = self._walk.meet(origin.package_of(module))
        if not (is_guests and origin.is_machine(kind, self._semantics.machinery)):
            self.note_native(origin.native_packages_of(kind))

    def add_registry(self, kind: type) -> None:
        """Guard the classes that are registered with an abstract class of the user's own."""
        if not issubclass(type(kind), abc.ABCMeta) or kind is abc.ABC:
            return
        module = origin.module_of(kind)  # "abc" for a class that a call of `ABCMeta` has made
        if module == "abc" or not origin.is_third_party(module):
            self._guards.others.append(RegistryGuard(kind))

    def note_native(self, packages: Iterable[str]) -> None:
        others = set(packages).difference(self._semantics.native_packages, [""])
        if foreign := {each for each in others if not self._walk.meet(each)}:
            self._guards.foreign |= foreign
            self._walk.open_all()  # C code reads attributes without naming them

    def add(self, path: str, value: Any) -> None:
        walk = self._walk
        kind: type = type(value)
        self.note_class(kind)
        if purity.is_file(kind) or purity.listed_class(kind, self._semantics.effectful):
            self._guards.needs_warm_up = True  # which looks for their indirect uses
        if kind is types.MethodType:
            walk.follow("self" if "." not in path else f"{path}.__self__", value.__self__)
            walk.follow(path, value.__func__)
        elif kind in C_FUNCTIONS or kind.__name__.startswith(("cython_f", "nb_")):
            if any(value is vars(builtins)[name] for name in LOOKUPS):
                walk.open_all()  # it is called under another name, with unknown arguments
            if (module := getattr(value, "__module__", None)) == _PICKLER:
                walk.open_all()
            walk.add_settings_of(origin.package_of(module))
            self.note_native([origin.native_package(module)])
            if not issubclass(type(owner := getattr(value, "__self__", None)), types.ModuleType):
                walk.follow(path, owner)
        elif issubclass(kind, _HOLDERS):
            self._follow_held(path, value)
        elif issubclass(kind, partial):
            for part in (value.func, value.args, value.keywords):
                walk.follow(path, part)
        elif kind in (operator.attrgetter, operator.methodcaller):
            walk.add_names(repr(value).replace("'", ".").split("."))
            self._follow_held(path, value)
        elif kind in weakref.ProxyTypes:
            self._follow_weakly(path, referent_of(value))
        elif issubclass(kind, weakref.ref):
            self._follow_weakly(f"{path}()", weakref.ref.__call__(value))
        elif events.is_event(value):
            self._guards.events.append((path, value))
            # A wait for one that was never recorded does nothing, and so is in no graph.
            walk.add_cell(Cell(f"{path}'s handle", partial(events.handle_of, value)))
        elif kind is _CACHE:
            self._add_cache(path, value)
        elif cell := _cell_of(path, value):
            if not origin.is_machine(kind, self._semantics.machinery):
                walk.add_cell(cell)
        elif _is_native_iterator(kind):
            self._add_iterator(path, value)
        elif may_wrap(kind) and is_wrapper(value):
            self._add_wrapper(path, value)
        elif not self._add_array(path, value):
            self._add_framework_cells(path, value)
            if origin.is_machine(kind, self._semantics.machinery):
                # Graphed functions, Triton kernels and custom operators each hold a function.
                for name, member in list((namespace_of(value) or {}).items()):
                    if name == "__wrapped__" or type(member) is types.FunctionType:
                        walk.follow(path, member)

    def add_fields(self, path: str, value: Any) -> None:
        """Guard the attributes that a class in C keeps in its own struct, once code names them."""
        for name in _fields_of(type(value)):
            holder = cells.weakly(value) if id(value) in self._walk.weak else value
            make_cell = partial(cells.attribute, f"{path}.{name}", holder, name)
            self._walk.add_when_named(None, name, make_cell)

    def _follow_weakly(self, path: str, value: Any) -> None:
        if value is not None and id(value) not in self._guards.ids and not find_owner(value):
            self._walk.weak.add(id(value))
            alive = weakref.ref(value)
            self._walk.add_cell(Cell(f"whether {path} lives", lambda: alive() is not None))
        self._walk.follow(path, value)

    def _follow_held(self, path: str, value: Any) -> None:
        for held in gc.get_referents(value):
            if held is not type(value) and held is not namespace_of(value):
                self._walk.follow(path, held)

    def _add_cache(self, path: str, cache: Any) -> None:
        """Its results so far must stay. Others may join them, as for another shape."""
        if origin.is_machinery(cache.__module__, self._semantics.machinery):
            return
        walk = self._walk
        held = [each for each in gc.get_referents(cache) if each is not vars(cache)]
        table = table_of(cache)
        self._guards.namespaces.append(guard := CacheGuard(f"{path}'s cache.", table, cache))
        misses = Cell(f"{path}'s cache", lambda: cache.cache_info()[1], lambda _: guard.restore())
        walk.caches.append(ValueGuard(misses, misses.get()))
        if cache.cache_info().maxsize:
            # A framework's function would compute the same again, whichever result has gone.
            is_order_seen = not is_library(cache.__module__) and _takes_arguments(cache.__wrapped__)
            self._guards.others.append(EvictionGuard(path, cache, is_order_seen))
            self._guards.needs_warm_up |= is_order_seen
        for each in (*held, *table.values()):
            if each is not table and each is not _CACHE:
                walk.follow(f"{path}(...)", each)

    def _add_iterator(self, path: str, value: Any) -> None:
        kind, walk = type(value), self._walk
        if kind is types.GeneratorType:
            if value.gi_frame:  # it is seen to resume
                walk.iterators[id(value.gi_frame)] = IteratorGuard(path, partial(id, value))
        elif kind is itertools.cycle:  # nothing but its own memory tells its place
            place = partial(ctypes.string_at, id(value) + _HEADER, kind.__basicsize__ - _HEADER)
            walk.iterators[id(value)] = IteratorGuard(path, place)
            walk.add_cell(Cell(f"the place of the iterator {path}", place))
            self._follow_held(path, value)
        elif kind in _ADAPTERS:
            for held in gc.get_referents(value):
                for inner in held if type(held) is tuple else [held]:
                    if "__next__" in dir(type(inner)):
                        walk.follow(path, inner)
        else:
            position: Callable[[], object] | None = None
            if kind in (itertools.count, itertools.repeat):
                position = partial(_progress_of, value)
            elif "__length_hint__" in vars(kind):
                position = value.__length_hint__
            walk.iterators[id(value)] = IteratorGuard(path, position)

    def _add_wrapper(self, path: str, value: Any) -> None:
        """Guard all of a wrapper's attributes, since its operators may read them in C++.

        The walk goes on to its inner arrays, as to those of any other object.
        """
        walk = self._walk
        walk.open(value)
        for each in contents(value)[1].values():
            if dataclasses.is_dataclass(type(each)):
                walk.add_names(field.name for field in dataclasses.fields(each))
            elif find_owner(each):  # as a ragged size goes by the identity of its offsets
                self._guards.identities.add(id(each))
        self._guards.wrappers.append(value)
        walk.versions.append((value, self._semantics.version(value)))
        self._add_framework_cells(path, value)
        self._add_properties(path, value)

    def _add_properties(self, path: str, array: Any) -> None:
        for name, get in self._semantics.array_properties.items():
            make_cell = partial(Cell, f"{path}.{name}", partial(get, array))
            self._walk.add_when_named(None, property_name(name), make_cell)

    def _add_array(self, path: str, value: Any) -> bool:
        walk, semantics = self._walk, self._semantics
        try:
            owner = find_owner(value)
            if owner is not None and (owner is walk.backend or self._host_view(value) is None):
                walk.meet(owner.name)
                if id(value) not in walk.weak:  # an argument's layout is in the call's key
                    self._guard_array(path, value, owner)
                    walk.versions.append((value, semantics.version(value)))
                self._add_framework_cells(path, value)
                self._add_properties(path, value)
                return True
            view = self._host_view(value)
        except ValueError:  # a lazy module's, which changes class when it is first used
            walk.add_cell(Cell(path, partial(type, value)))
            return True
        except (TypeError, RuntimeError):
            reason = f"{readable(path)} is an array with no plain layout, so it cannot be guarded"
            fallback = Fallback(
                Code.STATE, reason, "Make it dense, or give its class a way to flatten"
            )
            if not (walk.backend and walk.backend.capabilities.watches_operators):
                raise Refusal(fallback) from None
            self._guards.if_used = fallback
            walk.add_cell(Cell(f"{path}'s contents", partial(semantics.version, value)))
            return True
        if view is not None and view.dtype.hasobject:
            walk.add_cell(Cell(path, lambda: tuple(np.asarray(value).flat)))
        elif view is not None and (view.nbytes <= _MOST_CONSTANT_BYTES or not _is_constant(view)):
            if self._host_bytes + view.nbytes > _MOST_HOST_BYTES:
                raise refusal(
                    Code.STATE,
                    f"{readable(path)} is a host array too large to check at each call",
                    "Make it immutable with np.frombuffer(array.tobytes(), array.dtype), or keep "
                    "it out of reach",
                )
            self._host_bytes += view.nbytes
            reader = partial(_host_view, semantics.host_view, value)
            self._guards.host_arrays.append(HostArrayGuard.of(path, reader))
        return view is not None

    def _guard_array(self, path: str, array: Any, owner: Backend) -> None:
        read, storage = owner.semantics.fingerprint, owner.storage(array)
        if storage.extent.start and id(storage.owner) in self._vacant_storages:
            self._late.append((path, array, owner))
            return
        self._guards.arrays.append(ArrayGuard(path, array, owner, storage, read, read(array)))
        if not storage.extent.start and owner.layout(array).nbytes:
            self._guards.vacant.append(self._guards.arrays[-1])
            self._vacant_storages.add(id(storage.owner))

    def add_late_arrays(self) -> None:
        """Guard the vacant arrays that had memory when they were reached, now the call is over."""
        self._vacant_storages.clear()
        while self._late:
            self._guard_array(*self._late.pop())

    def _host_view(self, value: Any) -> Any:
        return _host_view(self._semantics.host_view, value)

    def _add_framework_cells(self, path: str, value: Any) -> None:
        if self._semantics.uses_gradients(value):
            self._walk.read_gradients()
        for cell in self._semantics.cells_of(value):
            if cell.needs_name:
                named = partial(cell._replace, name=path + cell.name)
                self._walk.add_when_named(None, cell.needs_name, named)
            else:
                self._walk.add_cell(cell._replace(name=path + cell.name), value)


def property_name(name: str) -> str:
    """An array's property counts only if the user's code names it, so it has a name apart."""
    return f"an array's {name}"


def referent_of(value: Any) -> Any:
    """What a weak proxy stands for, or None if that has died. Anything else stands for itself."""
    try:
        return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value
    except ReferenceError:
        return None


def _cell_of(path: str, value: Any) -> Cell | None:
    kind: type = type(value)
    if kind is contextvars.ContextVar:
        return cells.context_variable(path, value)
    if issubclass(kind, decimal.Context):
        return contexts.decimal_context(path, value)
    if kind is types.CellType:
        return cells.closure(path, value)
    if issubclass(kind, _RANDOM) and not issubclass(kind, random.SystemRandom):
        return cells.random_state(path, value)
    return None


@per_class
def _fields_of(kind: type) -> tuple[str, ...]:
    """Return the names of the plain fields that a class has in C, and that programs can set."""
    bases = [
        base
        for base in kind.__mro__
        if "__slots__" not in vars(base)
        if issubclass(base, defaultdict | BaseException) or not is_library(origin.module_of(base))
    ]
    members = (pair for base in bases for pair in vars(base).items() if pair[0][:2] != "__")
    fields = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return (*fields, "args") if issubclass(kind, BaseException) else tuple(fields)


@per_class
def _is_native_iterator(kind: type) -> bool:
    """One written in Python keeps its place in attributes. Files are not seen."""
    methods = (vars(base).get("__next__") for base in kind.__mro__)
    method = next(filter(None, methods), None)
    return type(method) is types.WrapperDescriptorType and not issubclass(kind, io.IOBase)


def _progress_of(iterator: Any) -> object:
    return repr(iterator) if type(iterator) is itertools.count else operator.length_hint(iterator)


def _host_view(framework_view: Callable[[Any], Any], value: Any) -> Any:
    kind: type = type(value)
    if issubclass(kind, np.ndarray):
        return np.asarray(value)
    if (view := framework_view(value)) is not None:
        return view
    try:  # bytearrays, rows of structured arrays, ctypes' values and their like
        memory = memoryview(value)
    except (TypeError, BufferError):
        return None
    if issubclass(kind, np.void):  # it calls itself read-only, though it is not
        return np.frombuffer(bytearray(memory), np.uint8)
    return np.frombuffer(memory, np.uint8) if memory.c_contiguous else np.asarray(memory)


def _is_constant(view: Any) -> bool:
    """Return whether an array's memory cannot change. An owner can thaw it, and a file change."""
    while isinstance(view, np.ndarray | memoryview):
        if isinstance(view, np.ndarray) and view.flags.writeable:
            return False
        view = view.base if isinstance(view, np.ndarray) else view.obj
    try:
        return memoryview(view).readonly and not isinstance(view, mmap.mmap)
    except TypeError:  # NumPy thaws no array whose owner does not offer a buffer
        return view is not None


def _takes_arguments(function: Any) -> bool:
    """Return whether a function may have parameters. A cache of one with none never evicts."""
    if type(function) is not types.FunctionType:
        return True
    code = function.__code__
    has_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return bool(code.co_argcount or code.co_kwonlyargcount or has_variadic)
