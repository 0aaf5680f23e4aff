"""Has arguments used in place once the address or id of one leaves the function that took it.

In `shard_of(x.data_ptr())` the callee gets a plain integer, and might compute anything from it. A
capture would give it a copy's. Two receivers are harmless: a kernel launch, which should have the
copy's address, and a table in which the number is only looked up, which `recognition.py` covers.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Set
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from unigraph.backend import Extent
from unigraph.backend.memory import Ranges
from unigraph.backend.registry import find_owner
from unigraph.location import is_library
from unigraph.runner.guards import origin
from unigraph.runner.guards.arithmetic import ADDRESS, Escape, arithmetic_in
from unigraph.runner.guards.bytecode import Variable, evaluate
from unigraph.runner.guards.effects import frames_of_call
from unigraph.runner.guards.guard import MISSING
from unigraph.runner.guards.walk import Walk
from unigraph.runner.signature.arguments import CARRIED, Arguments

SOURCES = frozenset(("data_ptr", "id", "hash"))
"""The names of the functions in C that give such a number."""
_LAUNCHERS = (
    "ctypes.",
    "cuda.",
    "cupy.",
    "cupy_backends.",
    "numba.",
    "triton.",
    "unigraph.portable.",
)
_ANY_USE = 0  # among the moduli


class Escapes:
    """Judges the numbers that one watched call takes, outside the frameworks' own code."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._given: tuple[set[int], Ranges] | None = None
        self._makes_pointer = self._reads_pointer = False  # of ctypes, whose `value` is the address

    def started(self, frame: FrameType) -> None:
        """Judge the numbers that a function may take with no event, as attributes or through C."""
        self._reads_pointer |= "value" in frame.f_code.co_names
        for each in arithmetic_in(frame.f_code).escapes.get(None, []):
            source, operand = each.number[:2]
            if source == ADDRESS:
                self._judge_address([each], frame)
            elif not operand or id(evaluate(operand, frame)) in self._arguments(frame)[0]:
                self._walk.usage.computes_with_ids |= _any_escapes([each], frame)
        self._judge_address([], frame)

    def _judge_address(self, escapes: list[Escape] | None, frame: FrameType) -> None:
        callees = (evaluate(each.callee, frame) for each in escapes or () if each.callee)
        self._makes_pointer |= any(map(_is_ctypes_class, callees))
        if _any_escapes(escapes, frame) or (self._makes_pointer and self._reads_pointer):
            self._walk.usage.address_moduli.add(_ANY_USE)

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        """Judge a call of one of the `SOURCES`. Before Python 3.12, `first` is None."""
        usage, escapes = self._walk.usage, arithmetic_in(frame.f_code).escapes.get(offset)
        if escapes == []:
            return
        with self._walk.semantics.unwatched():
            if function.__name__ == "data_ptr":
                is_unbound = type(function) is MethodDescriptorType
                if not is_unbound and issubclass(type(function.__self__), ModuleType):
                    return  # an extension's own function of that name
                address = function(first) if is_unbound else function()
                if self._arguments(frame)[1].overlaps(Extent(address, address + 1)):
                    self._judge_address(escapes, frame)
            elif function in (id, hash):
                operand = escapes[0].number.operand if escapes else None
                if self._names_argument(frame, function, first, operand):
                    usage.computes_with_ids |= _any_escapes(escapes, frame)

    def _names_argument(
        self, frame: FrameType, function: Any, value: Any, operand: Variable | None
    ) -> bool:
        """Return whether `id` or `hash` may be about to tell an argument from its copy."""
        state = self._walk.guards.ids
        if sys.version_info < (3, 12):
            value = evaluate(operand, frame) if operand else MISSING
        if value is MISSING:  # most hashes are those of text and of tuples
            root = evaluate(operand._replace(attributes=()), frame) if operand else MISSING
            return function is id and (root is MISSING or id(root) not in state)
        kind: Any = type(value)
        is_by_identity = function is id or kind.__hash__ is object.__hash__
        return id(value) in self._arguments(frame)[0] and bool(is_by_identity or find_owner(value))

    def _arguments(self, frame: FrameType) -> tuple[set[int], Ranges]:
        """Return the ids of the arguments that a capture may copy, and their memory."""
        if self._given is None:
            entry, state = frames_of_call(frame)[-1].f_back, self._walk.guards.ids
            assert entry
            arguments: Arguments = entry.f_locals["self"]
            ids, extents = set(map(id, arguments.passed())), []
            for leaf, owner in zip(arguments.leaves, arguments.owners, strict=True):
                if owner not in CARRIED and id(leaf) not in state and (backend := find_owner(leaf)):
                    ids.add(id(leaf))
                    extents.append(backend.storage(leaf).extent)
            self._given = ids, Ranges(extents)
        return self._given


def _any_escapes(escapes: list[Escape] | None, frame: FrameType) -> bool:
    """Return whether a number may reach arithmetic. None is one that the scan has not seen."""
    return escapes is None or not all(_is_harmless(each, frame) for each in escapes)


def _is_harmless(escape: Escape, frame: FrameType) -> bool:
    if not (callee := escape.callee):
        return False
    owner = evaluate(callee._replace(attributes=callee.attributes[:-1]), frame)
    if escape.is_key:
        kind = type(owner)
        is_table = issubclass(kind, Mapping | Set) and not hasattr(kind, "__missing__")
        return owner is MISSING or is_table
    value = evaluate(callee, frame)
    return _may_launch(owner if value is MISSING else value)


def _is_ctypes_class(callee: Any) -> bool:
    return issubclass(type(callee), type) and origin.module_of(callee) == "ctypes"


def _may_launch(callee: Any) -> bool:
    """Return whether a callable, or a method of an object, may hand a pointer to a kernel."""
    kind: type = callee if issubclass(type(callee), type) else type(callee)
    module, natives = origin.module_of(kind), origin.native_packages_of(kind)
    if kind in (FunctionType, BuiltinFunctionType) or module.startswith(("_cython_", "nanobind")):
        module = getattr(callee, "__module__", None) or ""
        natives = frozenset(() if kind is FunctionType else [origin.native_package(module)])
    is_extension = any(each and not is_library(each) for each in natives)
    return is_extension or f"{module}.".startswith(_LAUNCHERS)
