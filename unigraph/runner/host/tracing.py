"""Writes a script from what a capture does with its tracers."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, NoReturn

from unigraph.backend import Backend
from unigraph.location import calling_line, with_inner_line
from unigraph.runner.host.script import UNCHECKED, Frame, Instruction, Script, Site, types_in
from unigraph.runner.host.tracers import HostArrayTracer, NumberTracer, Tracer, is_tracer
from unigraph.runner.host.value_tracers import (
    VALUE_TYPES,
    Handle,
    Sealed,
    Unknown,
    ValueTracer,
    handle_type,
    sealed_type,
)
from unigraph.values import is_number

Feed = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Refuse = Callable[[str, str, frozenset[int]], NoReturn]

_MOST_ITEMS = 4096
_NO_LEAVES: frozenset[int] = frozenset()


class _Origin(NamedTuple):
    stage: int = 0
    leaves: frozenset[int] = _NO_LEAVES
    """The arguments that give it another value whenever they change."""


class Tracing:
    """`refuse` takes a cause, a remedy, and the arguments that cannot be traced."""

    def __init__(self, backend: Backend, feed: Feed, refuse: Refuse) -> None:
        self.script = Script()
        self.before_specializing: Callable[[], None] = lambda: None
        self._thread: int | None = threading.get_ident()
        self._backend, self._feed, self._refuse = backend, feed, refuse
        self._origins: list[_Origin] = []
        self._kinds: dict[type, type[Tracer]] = {}
        self._members: Mapping[str, object] = {}
        self._made: list[weakref.ref[Tracer]] = []

    def add_members(self, members: Mapping[str, object]) -> None:
        """The methods through which a framework hands its operators to a tracer."""
        self._members = members

    @property
    def is_open(self) -> bool:
        """Another thread may come upon a tracer in the function's state, and is not recorded."""
        return self._thread == threading.get_ident()

    @property
    def has_tracers(self) -> bool:
        return bool(self._made)

    def stop(self) -> None:
        """Once the function has ended. From then on its tracers act as their values."""
        self._thread = None

    def close(self) -> None:
        self.stop()
        del self._feed, self._refuse, self.before_specializing
        for kind in self._kinds.values():
            for name in self._members:
                delattr(kind, name)
        self._members = {}

    def has_leaked(self) -> bool:
        """Whether something still holds a tracer, which no replay would bring up to date."""
        if any(each() is not None for each in self._made):
            gc.collect()
        return any(each() is not None for each in self._made)

    # Where values come from

    def _register(self, origin: _Origin, constant: Any = None) -> int:
        self._origins.append(origin)
        self.script.constants.append(constant)
        return len(self._origins) - 1

    def argument(self, leaf: int, value: Any) -> Any:
        return self.stand_in(self.leaf(leaf), value)

    def sealed(self, leaf: int, value: Any) -> Tracer:
        """Return the stand-in for an object among the arguments, which may only be passed on."""
        return self.sealed_in(self.leaf(leaf), value)

    def sealed_in(self, register: int, value: Any) -> Tracer:
        return self._tracer(sealed_type(type(value)), register, Unknown(type(value)))

    def leaf(self, number: int) -> int:
        """Return a register that holds one of the call's arguments."""
        register = self._register(_Origin(0, frozenset([number])))
        self.script.arguments.append((register, number))
        return register

    def entered(self) -> int:
        if self.script.entered is None:
            self.script.entered = self._register(_Origin(), ())
        return self.script.entered

    def begin_stage(self) -> None:
        """For a step between two segments."""
        self.script.stages.append([])

    def result_of_step(self, site: Site | None = None) -> int:
        """A register that the latest step fills."""
        stage = len(self.script.stages) - 1
        register = self._register(_Origin(stage))
        if site:
            self.script.reads[stage] = site, register
        return register

    def stand_in(self, register: int, value: Any, with_text: bool = False) -> Any:
        """Return a tracer, or a container of them. A value that has none is specialized."""
        if type(value) in (list, tuple, dict):
            if len(self._made) + len(value) > _MOST_ITEMS:
                cause = f"it follows over {_MOST_ITEMS} changing numbers"
                self._refuse(cause, "Return an array in place of a list", _NO_LEAVES)
            keys = list(value if type(value) is dict else range(len(value)))
            registers = [self.emit(getitem, (register, self._operand(key))) for key in keys]
            items = map(
                partial(self.stand_in, with_text=with_text), registers, map(value.__getitem__, keys)
            )
            return (
                dict(zip(keys, items, strict=True)) if type(value) is dict else type(value)(items)
            )
        if is_number(value):
            return self._tracer(NumberTracer, register, value)
        if with_text and type(value) in VALUE_TYPES:
            return self._tracer(ValueTracer, register, value)
        if self._backend.semantics.is_host_array(value):
            return self._tracer(HostArrayTracer, register, value)
        self.expect(register, identity, value)
        return value

    def handle(self, register: int, kind: type) -> Tracer:
        """Return the stand-in for an object that a host call gives."""
        return self._tracer(handle_type(kind), register, Unknown(kind))

    def _tracer(self, base: type[Tracer], register: int, value: Any) -> Tracer:
        if base not in self._kinds:
            self._kinds[base] = type(base.__name__, (base,), dict(self._members))
        tracer: Tracer = self._kinds[base](self, register, value)
        self.count(tracer)
        return tracer

    def count(self, tracer: Any) -> None:
        self._made.append(weakref.ref(tracer))

    # What is done with them

    def _operand(self, value: Any) -> int:
        if self.owns(value):
            return int(value.register)
        if type(value) in (list, tuple, dict) and getter(value):
            items = value.values() if type(value) is dict else value
            pack = partial(_packed, type(value), tuple(value) if type(value) is dict else None)
            return self.emit(pack, tuple(map(self._operand, items)))
        return self._register(_Origin(), examples_in(value))  # a copy, which no later edit reaches

    def owns(self, value: Any) -> bool:
        return is_tracer(value) and value.tracing is self and self.is_open

    def is_operand(self, value: Any) -> bool:
        """Whether it is an array whose operators take a tracer."""
        with self._backend.semantics.unwatched():  # or a listing would have this question
            return bool(self._members) and self._backend.owns(value)

    def stage(self, tracer: Tracer) -> int:
        return self._origins[tracer.register].stage

    def is_early(self, tracer: Tracer) -> bool:
        """Whether its value is known before any launch."""
        return not self._origins[tracer.register].stage

    def emit(
        self,
        function: Callable[..., Any],
        operands: tuple[int, ...],
        expected: Any = UNCHECKED,
        is_coarse: bool = False,
        is_rare: bool = False,
    ) -> int:
        origins = [self._origins[each] for each in operands]
        leaves = _NO_LEAVES.union(*(each.leaves for each in origins if not is_coarse))
        origin = _Origin(max(each.stage for each in origins), leaves)
        where = None if expected is UNCHECKED else with_inner_line(calling_line())
        instruction = Instruction(
            self._register(origin), function, operands, expected, where, is_rare
        )
        self.script.stages[origin.stage].append(instruction)
        return instruction.target

    def expect(self, register: int, function: Callable[[Any], Any], value: Any) -> None:
        self.emit(function, (register,), function(value))

    def expect_types(self, register: int, value: Any) -> None:
        self.emit(types_in, (register,), types_in(value), is_rare=True)

    def compute(
        self,
        function: Callable[..., Any],
        *operands: Any,
        may_fail: bool = False,
        is_coarse: bool = False,
    ) -> Any:
        """One that `may_fail` may raise, or give another type, for other values."""
        plain = examples_in(operands)
        if not self.is_open:
            return function(*plain)
        registers = tuple(map(self._operand, operands))
        try:
            value = function(*plain)
        except Exception:  # the function may catch this, and go on
            self.emit(_always, registers, False)
            raise
        is_coarse |= type(value) is int and not all(type(each) is int for each in plain)
        register = self.emit(function, registers, is_coarse=is_coarse)
        if may_fail:
            self.expect_types(register, value)
        return self.stand_in(register, value, with_text=True)

    def check(self, function: Callable[[Any], Any], tracer: Tracer) -> Any:
        if self.is_open:
            self.expect(tracer.register, function, tracer.example)
        return function(tracer.example)

    def specialize(self, tracer: Tracer) -> Any:
        """The value, which then holds for every replay."""
        if self.is_open:
            self.before_specializing()
            leaves = self._origins[tracer.register].leaves
            if issubclass(type(tracer), Sealed):
                cause = f"it looks into a {tracer.example.kind.__name__} among its arguments"
                self._refuse(cause, "Do that outside it", leaves)
            if issubclass(type(tracer), Handle):
                kind = tracer.example.kind.__name__
                self.refuse(f"it looks into a {kind} that a host call gives", "Do that outside it")
            if issubclass(type(tracer), HostArrayTracer):
                cause = "it works on the contents of a host array"
                self._refuse(cause, "Do that on the device, or outside the function", leaves)
            if leaves:
                remedy = "Keep to arithmetic and comparisons with it, or pass it as a device array"
                self._refuse("its plain value is asked for", remedy, leaves)
            self.expect(tracer.register, identity, tracer.example)
        return tracer.example

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        self._refuse(cause, remedy, _NO_LEAVES)

    def specialized(self, value: Any) -> Any:
        """The same for all tracers among some arguments."""
        return replaced(value, lambda tracer: tracer.tracing.specialize(tracer))

    def feed(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.is_open:
            return self._feed(name, function, args, kwargs)
        return function(*examples_in(args), **examples_in(kwargs))


def replaced(value: Any, convert: Callable[[Tracer], Any]) -> Any:
    kind = type(value)
    if issubclass(kind, Tracer):
        return convert(value)
    if kind is list or kind is tuple:
        return kind([replaced(each, convert) for each in value])
    if kind is dict:
        return {key: replaced(each, convert) for key, each in value.items()}
    if kind is slice:
        return slice(*replaced((value.start, value.stop, value.step), convert))
    return value


def example_of(value: Any) -> Any:
    return value.example if is_tracer(value) else value


def examples_in(value: Any) -> Any:
    return replaced(value, example_of)


def getter(value: Any) -> Callable[[Frame], Any] | None:
    """Makes a value again from a frame, with its tracers filled in. None if it has none."""
    kind = type(value)
    if issubclass(kind, Tracer):
        register = value.register
        return lambda frame: frame[register]
    if kind not in (list, tuple, dict):
        return None
    items = value.items() if kind is dict else enumerate(value)
    getters = [(key, get) for key, each in items if (get := getter(each))]
    template = examples_in(value if kind is dict else list(value))

    def fill(frame: Frame) -> Any:
        made = template.copy()
        for key, get in getters:
            made[key] = get(frame)
        return tuple(made) if kind is tuple else made

    return fill if getters else None


def _packed(kind: type, keys: tuple[Any, ...] | None, *items: Any) -> Any:
    return kind(items) if keys is None else dict(zip(keys, items, strict=True))


def identity(value: Any) -> Any:
    return value


def _always(*_: Any) -> bool:
    return True
