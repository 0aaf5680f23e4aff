"""The part of a walk that goes through code: closures, defaults, globals and imports."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from unigraph.backend.diversion import undiverted
from unigraph.location import is_framework, is_library, is_standard
from unigraph.runner.guards import cells, origin
from unigraph.runner.guards.bytecode import Import, reads_of, with_nested
from unigraph.runner.guards.guard import MISSING, FunctionGuard, NamespaceGuard, namespace_of
from unigraph.runner.hooks.rewrite import original_of

if TYPE_CHECKING:
    from unigraph.runner.guards.walk import Walk

_SET_BY_WRAPS = {"__wrapped__", "__signature__"}
# The frameworks never compute with these. To reach one would count as a call of it, and so would
# make their models run eagerly in any process that has imported it.
_PROBED = frozenset(("jax",))


class Scopes:
    def __init__(self, walk: Walk) -> None:
        self.functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        """Those that were reached, by the id of their code."""
        self.globals: dict[int, NamespaceGuard] = {}
        """By the id of a module's dict."""
        self._walk, self._usage, self._guards = walk, walk.usage, walk.guards
        self._machinery = walk.semantics.machinery
        self._entered: set[int] = set()
        self._nested: set[int] | None = None  # the ids of code that other code makes functions of

    def close(self) -> None:
        del self._walk

    def enter(self, frame: FrameType) -> bool:
        """Add the code of a frame that starts. Return whether only C holds its function."""
        code, namespace = frame.f_code, frame.f_globals
        if self._nested is None:
            self._nested = {
                id(each) for c in self._usage.code.values() for each in reads_of(c).nested
            }
        self._nested.update(map(id, reads_of(code).nested))
        self.add_code(code)
        reached = [
            each for each in self.functions.get(id(code), ()) if each.__globals__ is namespace
        ]
        # Globals that are made for one call, as for eval, hold that call's values and no state.
        module = sys.modules.get(namespace.get("__name__", ""))
        if id(namespace) not in self.globals and namespace is not namespace_of(module):
            return False
        if not reached:
            self.add_scope(code, namespace)
        is_made_here = id(code) in self._nested or id(frame) in self._walk.iterators
        is_users = not is_library(namespace.get("__name__"))
        return not is_made_here and _is_hidden(frame, reached, is_users)

    def add_code(self, code: CodeType) -> None:
        if id(code) in self._usage.code:
            return
        self._usage.code[id(code)] = code
        reads, reached = reads_of(code), self.functions.get(id(code), ())
        # C code calls some methods by name, as autograd does a function's backward.
        self._walk.add_names(reads.names if reached else {*reads.names, code.co_name})
        if reads.opens_unknown:
            self._walk.open_all()
        for function in reached:
            self._enter(function)

    def add_scope(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """For code that runs though no function with it was reached, such as a nested one's."""
        self._usage.scopes[id(code), id(namespace)] = code, namespace
        self.read_globals(code, namespace)

    def assume_all(self) -> None:
        """From here on, the user's code counts once it is reached."""
        if not self._usage.assumes_all:
            self._usage.assumes_all = True
            self._walk.open_all()
            for function in [each for group in self.functions.values() for each in group]:
                self._enter_if_due(function.__name__, function)

    def add_function(self, path: str, function: FunctionType) -> None:
        function, module = undiverted(function), function.__globals__.get("__name__")
        self._walk.meet(origin.package_of(module))
        self._walk.add_settings_of(origin.package_of(module))
        if self._walk.semantics.is_compiled(function):
            self.assume_all()
        if origin.is_machinery(module, self._machinery):
            self._follow_wrapped(path, function)
            return
        self.functions[id(function.__code__)].append(function)
        if origin.is_third_party(module) and vars(function).keys() <= _SET_BY_WRAPS:
            self._walk.follow(path, vars(function).get("__wrapped__"))
        else:
            self._walk.add_namespace(function, f"{function.__name__}.", vars(function))
        self._enter_if_due(path, function)

    def _follow_wrapped(self, path: str, function: FunctionType) -> None:
        """A decorator whose own code does not count: only the way to the user's code matters."""
        for cell in function.__closure__ or ():
            if callable(inner := cells.closure("", cell).get()):
                self._walk.follow(path, inner)
        for name in ("__wrapped__", "registry"):  # the second is singledispatch's
            self._walk.follow(path, vars(function).get(name))

    def _enter_if_due(self, path: str, function: FunctionType) -> None:
        usage = self._usage
        if usage.assumes_all and is_library(function.__globals__.get("__name__")):
            self._follow_wrapped(path, function)
            for code in () if usage.opens_all else with_nested(function.__code__):
                self._walk.add_names(reads_of(code).names)
        elif usage.assumes_all:
            for code in with_nested(function.__code__):
                self.add_code(code)
                self.read_globals(code, function.__globals__)
        if id(function.__code__) in usage.code:
            self._enter(function)

    def _enter(self, function: FunctionType) -> None:
        if id(function) in self._entered:
            return
        self._entered.add(id(function))
        code, name, walk = function.__code__, function.__name__, self._walk
        guard = FunctionGuard(
            function, original_of(code), function.__defaults__, function.__kwdefaults__
        )
        self._guards.functions.append(guard)
        walk.follow(f"{name}.__defaults__", guard.defaults)
        walk.follow(f"{name}.__kwdefaults__", guard.keyword_defaults)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._entered and id(cell) not in walk.rebound:
                self._entered.add(id(cell))
                walk.add_cell(cells.closure(variable, cell))
        self.read_globals(code, function.__globals__)

    def read_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        reads, walk = reads_of(code), self._walk
        self._guard_of(namespace, "")
        for path, *attributes in sorted(reads.globals):
            value = self._read(namespace, "", path)
            if value is MISSING:
                value = self._read_builtin(namespace, path)
            # Of a module that is used in this way alone, nothing else can be read.
            while attributes and type(value) is ModuleType and attributes[0] in vars(value):
                path = f"{path}.{attributes[0]}"
                value = self._read(vars(value), f"{value.__name__}.", attributes.pop(0))
            if value is sys.modules:
                own = str(namespace.get("__name__"))
                # Python's own code only compares a module's name with that of the script.
                names = reads.names - {"__main__"} if is_standard(own) else reads.names
                for name in {own, *names} & sys.modules.keys():
                    self.add_import(Import(name, 0), namespace)
            if not self._is_far_afield(namespace, value):
                walk.follow(path, value)
        for each in reads.imports:
            if not _is_probe(each, namespace):
                self.add_import(each, namespace)

    def _guard_of(self, namespace: dict[str, Any], prefix: str) -> NamespaceGuard:
        if id(namespace) not in self.globals:
            self.globals[id(namespace)] = NamespaceGuard(prefix, namespace)
            self._guards.namespaces.append(self.globals[id(namespace)])
        return self.globals[id(namespace)]

    def _read(self, namespace: dict[str, Any], prefix: str, name: str) -> Any:
        if name in self._walk.rebound.get(id(namespace), ()):
            return None
        value = dict.get(namespace, name, MISSING)
        if origin.is_machinery(namespace.get("__name__"), self._machinery):
            return value if callable(value) or type(value) is ModuleType else MISSING
        return self._guard_of(namespace, prefix).expected.setdefault(name, value)

    def _read_builtin(self, namespace: dict[str, Any], name: str) -> Any:
        if name == "globals" and id(namespace) not in self._entered:
            self._entered.add(id(namespace))
            self._walk.add_namespace(namespace, "", namespace)
            self._walk.open(namespace)
        elif name == "__import__":
            return sys.modules
        value = vars(builtins).get(name, MISSING)
        is_usual = type(value) in (BuiltinFunctionType, type)
        return MISSING if is_usual else self._read(vars(builtins), "", name)

    def _is_far_afield(self, namespace: dict[str, Any], value: Any) -> bool:
        """Code that is only assumed to run does not lead from one installed package to another."""
        if not (self._usage.assumes_all and origin.is_installed(namespace)):
            return False
        kind: type = type(value)
        if issubclass(kind, type):
            module: object = origin.module_of(value)
        elif kind in (FunctionType, ModuleType):
            module = (value.__globals__ if kind is FunctionType else vars(value)).get("__name__")
        else:
            return False
        return origin.package_of(module) != origin.package_of(namespace.get("__name__"))

    def add_import(self, wanted: Import, namespace: dict[str, Any]) -> None:
        name = "." * wanted.level + wanted.module
        try:
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
        except ImportError:
            return
        for each in {name} if wanted.level else {name, origin.package_of(name)}:
            module = sys.modules.get(each)
            self._guards.needs_warm_up |= module is None and not origin.is_installed(namespace)
            if module is not None and not self._is_far_afield(namespace, module):
                self._walk.follow(each, module)


def _is_probe(wanted: Import, namespace: dict[str, Any]) -> bool:
    """Return whether a framework's function imports a library only to recognise its arrays."""
    is_probed = not wanted.level and origin.package_of(wanted.module) in _PROBED
    return is_probed and is_framework(namespace.get("__name__"))


def is_method(code: CodeType) -> bool:
    return code.co_varnames[:1] == ("self",) and code.co_name not in ("__init__", "__setstate__")


def _is_hidden(frame: FrameType, reached: list[FunctionType], is_users: bool) -> bool:
    if set(frame.f_code.co_freevars) - {"__class__"}:
        return not running_in(frame, reached)
    return is_users and is_method(frame.f_code) and not reached


def running_in(frame: FrameType, functions: Iterable[FunctionType]) -> list[FunctionType]:
    variables, names = frame.f_locals, frame.f_code.co_freevars
    return [
        each
        for each in functions
        if all(
            cells.closure(name, cell).get() is variables.get(name, MISSING)
            for name, cell in zip(names, each.__closure__ or (), strict=True)
        )
    ]
