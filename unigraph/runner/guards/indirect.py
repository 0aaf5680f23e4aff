"""Finds the uses of an extension that Python does not report, and that no variable shows ahead.

No call is reported for a property or an operator in C. `loads` catches `counter.value` as
`counter` is loaded, but cannot tell what `counters[at]` or `get()` will give. The walk has reached
that object all the same. So any `.value` in the program may be the extension's, and any name of a
list that holds an object with operators may lead to one of those. The same goes for files, and for
the frameworks' classes that have effects.
"""

from __future__ import annotations

import dis
import enum
import gc
import io
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from unigraph.location import Location
from unigraph.runner.fallback import EFFECT_REMEDY, Code, Fallback
from unigraph.runner.guards import extensions, purity
from unigraph.runner.guards.guard import namespace_of, readable
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.stack_scan import NO_EFFECT
from unigraph.runner.guards.walk import Walk

_ANYWHERE = "<any>"  # the name of what the function is given: no code has to name that
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_FILE_METHODS = ("read", "readline", "write", "writelines")
_OTHER_USES = ("LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")


class _Use(enum.Flag):
    """What an instruction's name is used for."""

    CALLEE = enum.auto()
    """The name begins an expression that is called, as in `name(x)` and `name[0](x)`."""
    KEY = enum.auto()
    """The name is a subscript, as a hooked site's callee is, which that site then judges."""
    OWNER = enum.auto()
    """An attribute is taken of the name."""
    IDENTITY = enum.auto()
    OWN = enum.auto()
    """The name is an attribute of `self`, which `loads` has looked up."""
    VARIABLE = enum.auto()


def indirect_use(
    walk: Walk, frameworks: frozenset[str], caught: Iterable[tuple[CodeType, Container[int]]]
) -> Fallback | None:
    """Return a fallback if a call that has ended may have had an effect unseen.

    `caught` has the program's code, and the offsets of its loads that count as effects.
    """
    if walk.guards.foreign <= walk.guests.keys() and not walk.guards.needs_warm_up:
        return None
    uses = IndirectUses(walk.guards, walk.roots.objects, frameworks, walk.semantics.effectful)
    name, where = uses.in_arguments(), None
    for code, offsets in caught:
        if found := uses.in_code(code, offsets):
            name, where = found[0], Location(code.co_filename, found[1] or code.co_firstlineno)
            break
    reason = f"it may use {name}, whose effect a replay cannot repeat"
    return Fallback(Code.EFFECT, reason, EFFECT_REMEDY, where) if name else None


def indirect_print(guards: GuardSet) -> Fallback | None:
    """Return a fallback if a table of callbacks has `print`, which may be called unseen."""
    for table in guards.containers if id(print) in guards.ids else ():
        if any((each.func if type(each) is partial else each) is print for each in table.items):
            path = readable(table.path)
            reason = f"it may call print, which {path} holds, and a replay would skip that"
            return Fallback(Code.EFFECT, reason, "Wrap print in a function of your own")
    return None


class IndirectUses:
    """The names by which the code of a call that has ended may have run an extension unseen."""

    def __init__(
        self,
        guards: GuardSet,
        roots: list[tuple[str, Any]],
        frameworks: frozenset[str],
        effectful: Container[str],
    ) -> None:
        self._frameworks = frameworks
        # For each name: the effects that it leads to, and the uses of it that do not.
        self._suspects: defaultdict[str, dict[str, _Use]] = defaultdict(dict)
        self._classes: dict[str, str] = {}
        kinds = {}
        for name, value, is_inside in _in_reach(guards, roots):
            if issubclass(type(value), type):
                kinds[id(value)] = value
                self._add_class(name, value)
            elif purity.is_file(type(value)):
                self._add_file(name, value, is_inside)
            elif listed := purity.listed_class(type(value), effectful):
                self._add_methods(listed)
            else:
                self._add_object(name, value, is_inside)
        for kind in kinds.values():
            self._add_members(kind)

    def _add(self, name: str, effect: str, harmless: _Use) -> None:
        self._suspects[name][effect] = self._suspects[name].get(effect, harmless) & harmless

    def _add_members(self, kind: type) -> None:
        for name, member, effect in extensions.host_members((kind, self._frameworks)):
            harmless = _Use.OWN | _Use.VARIABLE
            if not extensions.is_property(member):
                harmless |= _Use.KEY | _Use.IDENTITY | _if_reported(member)
            self._add(name, effect, harmless)

    def _add_class(self, name: str, kind: type) -> None:
        """Suspect the calls of a class, unless they are reported or give harmless objects."""
        constructor = extensions.host_code(kind, None, self._frameworks)
        effect = constructor or extensions.host_operator(kind, self._frameworks)
        if effect and not (constructor and _if_reported(kind)):
            self._classes[name] = effect

    def _add_methods(self, kind: type) -> None:
        for name in vars(kind):
            if not name.startswith("__"):
                self._add(name, f"a method of {kind.__name__}", _Use.KEY | _Use.OWN | _Use.VARIABLE)

    def _add_file(self, name: str, file: Any, is_inside: bool) -> None:
        """Suspect the calls of a file's methods that C code makes, as `map` and a loop do."""
        effect = f"a method of {type(file).__name__}"
        for method in _FILE_METHODS:
            self._add(method, effect, _Use.CALLEE | _Use.KEY | _Use.OWN | _Use.VARIABLE)
        if is_inside and purity.is_source(file) and not _is_log(file):
            self._add(name, effect, _Use.CALLEE | _Use.IDENTITY)

    def _add_object(self, name: str, value: Any, is_inside: bool) -> None:
        if extensions.is_property(value):
            return
        harmless = _Use.IDENTITY | (_Use.KEY if callable(value) else _Use(0))
        if not (effect := extensions.host_code(value, None, self._frameworks)):
            return
        if not extensions.host_operator(type(value), self._frameworks, but="__call__"):
            harmless |= _if_reported(value)
        self._add(name, effect, harmless if is_inside else harmless | _Use.OWNER)

    def in_arguments(self) -> str | None:
        """Return an effect that lies inside what the function is given, if any does."""
        return next(iter(self._suspects.get(_ANYWHERE, ())), None)

    def in_code(self, code: CodeType, caught: Container[int]) -> tuple[str, int | None] | None:
        """Return an effect that some code may have, and its line.

        `caught` has the offsets of the loads that count as effects already.
        """
        for step, name, use in _uses(code, caught) if self._suspects or self._classes else ():
            suspects = self._suspects.get(name, {}).items()
            effect = next((each for each, harmless in suspects if not use & harmless), None)
            if _Use.CALLEE in use and not use & (_Use.KEY | _Use.OWNER):
                effect = effect or self._classes.get(name)
            if effect:
                return effect, step.positions.lineno if step.positions else None
        return None


def _is_log(file: Any) -> bool:
    """Return whether a file can be written, and has nothing left to read."""
    is_in_memory = issubclass(type(file), io.StringIO | io.BytesIO)
    try:
        position = file.tell() if file.writable() else -1
        size = len(file.getvalue()) if is_in_memory else os.stat(file.name).st_size
    except (OSError, AttributeError, TypeError):  # `tell` raises once a loop has begun to read
        return False
    return bool(position >= size)


def _if_reported(function: Any) -> _Use:
    """Return `CALLEE` if a monitor is told of a callable's calls."""
    is_plain = type(function) in (BuiltinFunctionType, MethodDescriptorType)
    is_reported = (
        is_plain or type(function).__name__ == "instancemethod" or sys.version_info >= (3, 12)
    )
    return _Use.CALLEE if is_reported else _Use(0)


def _uses(code: CodeType, caught: Container[int]) -> Iterator[tuple[dis.Instruction, str, _Use]]:
    steps = [e for e in dis.get_instructions(code) if e.opname not in (*NO_EFFECT, "PUSH_NULL")]
    calls = {_start_of(each) for each in steps if each.opname.startswith("CALL")}
    is_caught = False
    names: tuple[str, ...] = ("",)
    for at, (step, after) in enumerate(itertools.pairwise(steps)):
        is_own, is_variable = names[-1] == "self", step.opname.startswith(_VARIABLES)
        is_caught = step.offset in caught or (is_caught and step.opname in _ATTRIBUTES)
        if not (is_variable or step.opname in (*_ATTRIBUTES, *_OTHER_USES)):
            names = ("",)
            continue
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        is_tested = after.opname.endswith("_NONE") or any(
            each.opname == "IS_OP" for each in steps[at + 1 : at + 2 + (after.argval is None)]
        )
        tests = {
            _Use.CALLEE: _start_of(step) in calls,
            _Use.KEY: after.opname == "BINARY_SUBSCR" or after.argrepr == "[]",
            _Use.OWNER: after.opname in _ATTRIBUTES,
            _Use.IDENTITY: is_tested,
            _Use.OWN: is_own and step.opname in _ATTRIBUTES,
            _Use.VARIABLE: is_variable,
        }
        use = _Use(sum(each.value for each, holds in tests.items() if holds))
        if not is_caught:
            yield from ((step, name, use & _Use.VARIABLE) for name in names[:-1])
            yield step, names[-1], use


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _in_reach(guards: GuardSet, roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, bool]]:
    """Yield what the code can get at, the last name on the way, and whether that is a holder's.

    The walk has also reached attributes that only C code could read, and those are left out.
    """
    usage = guards.usage
    spaces = {
        id(e.namespace if e.owner is None else e.owner): e.expected for e in guards.namespaces
    }
    waiting = [(path if path.isidentifier() else _ANYWHERE, each, False) for path, each in roots]
    given = {id(each) for _, each in roots}
    waiting += (("self", each, False) for each in usage.hidden)
    waiting += ((each.cell.name.rpartition(".")[2], each.value, False) for each in guards.values)
    for guard in guards.namespaces:
        if not guard.counts:  # a module's globals
            waiting += ((str(key), each, False) for key, each in guard.expected.items())
    met: set[object] = set()
    for name, value, is_inside in waiting:
        key, kind = id(value), type(value)
        is_state = key in guards.ids or issubclass(kind, type)
        if not is_state or (name, key, is_inside) in met:
            continue
        met.add((name, key, is_inside))
        yield name, value, is_inside
        is_class = issubclass(kind, type)
        namespace = value if is_class else namespace_of(value)
        if key not in met:
            met.add(key)
            waiting += (("", each, False) for each in (value.__mro__ if is_class else [kind]))
            for attribute, each in spaces.get(id(namespace), {}).items():
                if attribute in usage.names or key in usage.opened:
                    waiting.append((_ANYWHERE if key in usage.opened else attribute, each, False))
        if kind is FunctionType:
            waiting += ((_ANYWHERE, e, True) for e in (value.__defaults__, value.__kwdefaults__))
        elif kind is MethodType:
            waiting += ("self", value.__self__, False), (name, value.__func__, is_inside)
        elif kind is BuiltinFunctionType:
            waiting.append(("", value.__self__, False))
        elif not (is_class or issubclass(kind, ModuleType)):
            apart = {id(kind), id(namespace), *map(id, dict.values(namespace or {}))}
            held = (each for each in gc.get_referents(value) if id(each) not in apart)
            waiting += ((_ANYWHERE if key in given else name, each, True) for each in held)
