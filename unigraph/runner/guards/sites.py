"""Finds in a piece of code's bytecode where it may write, and how it calls methods.

`self.cache[step] = y` gives a `Write` to `self.cache` with the method `__setitem__`, at the offset
of its store. Writes to containers that the code has made are left out.
"""

from __future__ import annotations

import dis
import enum
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from unigraph.runner.guards.operands import Constant, Item, Local, Named
from unigraph.runner.guards.stack_scan import NO_EFFECT, StackScan, local_moves


class _Marker(enum.Enum):
    ANY = enum.auto()
    FRESH = enum.auto()  # a container that the code has just made
    SUM = enum.auto()  # what `+=` gives
    DIFFERENCE = enum.auto()  # what `-=` gives


ANY: Any = _Marker.ANY
"""As a key or a method: it may be any."""
SET_ATTRIBUTE, READ_ITEM = "__setattr__", "__missing__"
"""The methods of a named store, and of a subscript, which may fill a `defaultdict`."""

METHODS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem"),
    *("remove", "clear", "sort", "reverse", "rotate", "update", "setdefault", "move_to_end"),
    *("add", "discard", "difference_update", "intersection_update", "symmetric_difference_update"),
    *("__setitem__", "__delitem__", "__iadd__", "__ior__", "fill", "resize"),
    *("partition", "byteswap", "setfield", "setflags", "itemset", "set_value"),
}
"""The methods by which containers and host arrays change."""
_KEYED = ("pop", "setdefault", "__setitem__", "__delitem__")
FUNCTIONS = {
    *("heappush", "heappop", "heapify", "heapreplace", "heappushpop", "shuffle", "methodcaller"),
    *("insort", "insort_left", "insort_right", "setitem", "delitem", "iadd", "iconcat", "ior"),
    *("copyto", "put", "place", "putmask", "fill_diagonal", "at", "pack_into", "readinto"),
    *("_count_elements", "swap_tensors"),
}
"""The functions in C that write to an argument."""
# Each with the number of arguments that follow the attribute's name.
_SETTERS = {"setattr": 1, "__setattr__": 1, "delattr": 0, "__delattr__": 0}
_IN_PLACE = {"+=": "add", "-=": "sub", "*=": "mul", "|=": "or", "&=": "and", "^=": "xor"}
_INTO_ARRAY = "fill"  # stands for any write that only an array takes
_NAMED_STORES = ("ATTR", "GLOBAL", "NAME", "DEREF")
_BUILDERS = ("BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_CONST_KEY_MAP")
_FILLERS = ("LIST_EXTEND", "LIST_APPEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "MAP_ADD")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


class Write(NamedTuple):
    target: Any
    """The object written, as `operands` describes it. None if the bytecode does not show it."""
    method: Any
    key: Any = ANY
    sign: int = 0
    """1 if it stores the result of `+=`, and -1 for `-=`."""


class Sites(NamedTuple):
    stored: frozenset[str]
    """The attributes, globals and enclosed variables that it sets or deletes by name."""
    writes: dict[int, Write]
    """The writes that it may make, by the offset of the instruction."""
    ends: dict[int, int]
    """The offset of the instruction after each write, by the write's offset."""
    operands: dict[str, float]
    """For each attribute that it takes of anything but `self`: the most operands that a call of
    that has, its object included. Infinite where that does not show."""


_known: dict[int, Sites] = {}


def sites_of(code: CodeType) -> Sites:
    if (sites := _known.get(id(code))) is None:
        sites = _known[id(code)] = _Scan(code).sites()
        weakref.finalize(code, _known.pop, id(code), None).atexit = False
    return sites


def actors_at(code: CodeType, offset: int) -> list[Any]:
    """Describe whose code a running instruction is in: its callee's, or a binary operator's."""
    return _Scan(code).actors_at(offset)


def is_in_place_name(name: str) -> bool:
    """Return whether a name is like those of arrays' in-place methods, such as `add_`."""
    return name.endswith("_") and not name.endswith("__")


class _Scan(StackScan):
    """Runs the code once from top to bottom, on a stack of descriptions. A jump empties that."""

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = code
        self._stored: set[str] = set()
        self._writes: dict[int, Write] = {}
        self._loaded: dict[int, Write] = {}  # methods that are yet to be called
        self._operands: dict[int, tuple[str, float]] = {}
        self._locals: defaultdict[str, list[Any]] = defaultdict(list)
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
        for name in code.co_varnames[:count]:
            self._locals[name].append(None)
        if code.co_flags & CO_VARKEYWORDS:
            self._locals[code.co_varnames[count]].append(_Marker.FRESH)

    def sites(self) -> Sites:
        steps = list(dis.get_instructions(self._code))
        for step in self._effective(steps):
            self._run(step)
        found = {at: each for at, each in self._writes.items() if not self._is_own(each.target)}
        if unseen := self._unseen_write():
            for at in (each.offset for each in steps if each.opname in _CALLS):
                is_alike = found.get(at, unseen).method == unseen.method
                found[at] = unseen if is_alike else Write(None, ANY)
        writes, ends, start = {}, {}, 0
        for step, following in itertools.pairwise(steps):
            if step.offset in found:  # it is reported at its first prefix, if it has any
                writes[start], ends[start] = found[step.offset], following.offset
            start = start if step.opname == "EXTENDED_ARG" else following.offset
        operands: dict[str, float] = {}
        for name, count in self._operands.values():
            operands[name] = max(count, operands.get(name, 0))
        return Sites(frozenset(self._stored), writes, ends, operands)

    def actors_at(self, offset: int) -> list[Any]:
        steps = self._effective(dis.get_instructions(self._code))
        while (step := next(steps, None)) and step.offset < offset:
            self._run(step)
        if not step or step.opname not in _CALLS:
            return self._pop(2) if step and step.opname == "BINARY_OP" else []
        # On 3.11 a call's stack effect leaves out its arguments.
        is_plain, effect = step.opname == "CALL", dis.stack_effect(step.opcode, step.arg)
        one, other, *_ = self._pop(2 + (step.arg or 0) if is_plain else 1 - effect)
        is_filler = one is _Marker.FRESH or (type(one) is Named and one.is_global)  # for a NULL
        return [other if is_filler and other is not _Marker.FRESH else one]

    def _effective(self, steps: Iterable[dis.Instruction]) -> Iterator[dis.Instruction]:
        for step in steps:
            if step.is_jump_target:
                self._stack.clear()
            if step.opname not in NO_EFFECT:
                yield step

    def _unseen_write(self) -> Write | None:
        """Return what any call may do, since a method has gone out of sight or `out=` is given."""
        methods = {each.method for each in self._loaded.values() if not self._is_own(each.target)}
        if any(type(each) is tuple and "out" in each for each in self._code.co_consts):
            methods.add(_INTO_ARRAY)
        return Write(None, ANY if len(methods) > 1 else methods.pop()) if methods else None

    def _is_own(self, value: Any, met: tuple[str, ...] = ()) -> bool:
        """Return whether a target is sure to be no state."""
        if type(value) is Local and value.name not in met:
            values = self._locals.get(value.name, [None])
            return all(self._is_own(each, (*met, value.name)) for each in values)
        return value is _Marker.FRESH or type(value) is Constant

    def _run(self, step: dis.Instruction) -> None:
        operation, stack, offset = step.opname, self._stack, step.offset
        verb, _, place = operation.partition("_")
        effect = dis.stack_effect(step.opcode, step.arg)
        if operation.startswith(("LOAD_FAST", "STORE_FAST")):
            self._move_locals(step)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            is_key = type(step.argval) in (str, int)
            if is_key and step.argval in METHODS:  # `getattr` may be given it
                self._loaded[offset] = Write(None, step.argval)
            stack.append(Constant(step.argval if is_key else ANY))
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            stack += [self._callee(step, None, is_global=True)] * effect
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._callee(step, *self._pop(1))] * (effect + 1)
        elif operation == "LOAD_SUPER_ATTR":
            self._pop(3)
            stack += [self._callee(step, Local("self"))] * (effect + 3)
        elif verb in ("STORE", "DELETE") and place in _NAMED_STORES:
            operands = self._pop(-effect)
            target, sign = operands[-1] if place == "ATTR" else None, _sign_of(operands)
            self._stored.add(step.argval)
            if not (place == "DEREF" and step.argval in self._code.co_cellvars):
                self._writes[offset] = Write(target, SET_ATTRIBUTE, step.argval, sign)
        elif verb in ("STORE", "DELETE") and place in ("SUBSCR", "SLICE"):
            *value, target, key = self._pop(-effect)[: 3 if verb == "STORE" else 2]
            key = _key_of(key if place == "SUBSCR" else None)
            self._writes[offset] = Write(target, "__setitem__", key, _sign_of(value))
        elif operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and step.argrepr == "[]"):
            target, key = self._pop(2)
            self._writes[offset] = Write(target, READ_ITEM, _key_of(key))
            stack.append(Item(target, key))
        elif operation == "BINARY_OP" and step.argrepr.endswith("="):
            method = f"__i{_IN_PLACE.get(step.argrepr, 'pow')}__"  # only arrays have the others
            self._writes[offset] = Write(self._pop(2)[0], method)
            stack.append({"+=": _Marker.SUM, "-=": _Marker.DIFFERENCE}.get(step.argrepr))
        elif operation in ("CALL", "CALL_KW"):
            one, other, *arguments = self._pop(2 + (step.arg or 0) + (operation == "CALL_KW"))
            callee = other if type(other) is Named else one
            stack.append(self._call(offset, callee, arguments[: step.arg]))
        elif operation == "CALL_FUNCTION_EX":
            one, other, *_ = self._pop(1 - effect)
            callee = other if type(other) is Named else one
            if type(callee) is Named and (write := self._loaded.pop(callee.offset, None)):
                self._writes[offset] = write
            stack.append(None)
        elif operation in _BUILDERS or operation == "PUSH_NULL":
            self._pop(1 - effect)
            stack.append(_Marker.FRESH)
        elif operation in _FILLERS:
            self._pop(-effect)
        elif step.opcode in dis.hasjrel or verb in ("RETURN", "RAISE", "RERAISE"):
            stack.clear()
        else:
            self._run_other(step, effect)

    def _move_locals(self, step: dis.Instruction) -> None:
        for verb, name in local_moves(step):
            if verb == "LOAD":
                self._stack.append(Local(name))
            else:
                self._locals[name] += self._pop(1)

    def _callee(self, step: dis.Instruction, owner: Any, is_global: bool = False) -> Named:
        """Describe a loaded name, and note what a call of it may write."""
        name, offset = step.argval, step.offset
        is_in_place = is_in_place_name(name)
        if name in _SETTERS:
            self._loaded[offset] = Write(None, SET_ATTRIBUTE)
        elif name in FUNCTIONS:
            self._loaded[offset] = Write(None, ANY)
        elif not is_global and (name in METHODS or is_in_place):
            self._loaded[offset] = Write(owner, _INTO_ARRAY if is_in_place else name)
        if not is_global and not (type(owner) is Local and owner.name == "self"):
            self._operands[offset] = name, math.inf
        return Named(name, owner, is_global, offset)

    def _call(self, offset: int, callee: Any, arguments: list[Any]) -> Any:
        """Return what the call gives."""
        if type(callee) is not Named:
            return None
        name, owner, is_global, loaded_at = callee
        is_function = is_global or (type(owner) is Named and owner.is_global)
        if loaded_at in self._operands:
            self._operands[loaded_at] = name, len(arguments) + (not is_function)
        write = self._loaded.pop(loaded_at, None)
        ufunc = vars(np).get(name) if is_function else None
        if type(ufunc) is np.ufunc and len(arguments) > ufunc.nin:  # `out` may go by position
            write = Write(None, _INTO_ARRAY)
        elif write and name in _SETTERS and len(arguments) > _SETTERS[name]:
            *_, target, key = (owner, *arguments[: len(arguments) - _SETTERS[name]])
            write = Write(target, SET_ATTRIBUTE, _key_of(key))
            self._stored.update([write.key] * (type(write.key) is str))
        elif write and name in _KEYED and not is_function and arguments:
            write = write._replace(key=_key_of(arguments[0]))
        if write:
            self._writes[offset] = write
        return Local("self") if is_global and name == "super" else None


def _key_of(value: Any) -> Any:
    return value.value if type(value) is Constant else ANY


def _sign_of(values: list[Any]) -> int:
    return sum((each is _Marker.SUM) - (each is _Marker.DIFFERENCE) for each in values)
