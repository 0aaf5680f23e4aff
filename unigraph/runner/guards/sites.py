"""Finds in a piece of code's bytecode where it writes, and which methods it calls on what.

`self.cache[step] = y` gives `Write(Held("cache"), "__setitem__")`: some item of whatever goes by
the name `cache`. Where the bytecode does not show an operand, that is None, and may be anything.
"""

from __future__ import annotations

import dis
import enum
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, NamedTuple


class _Marker(enum.Enum):
    ANY = enum.auto()
    FRESH = enum.auto()  # a container that the code has just made


ANY: Any = _Marker.ANY
"""As a key or a method: it may be any."""

_METHODS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem"),
    *("remove", "clear", "sort", "reverse", "rotate", "update", "setdefault", "move_to_end"),
    *("add", "discard", "difference_update", "intersection_update", "symmetric_difference_update"),
    *("__setitem__", "__delitem__", "__iadd__", "__ior__", "__init__", "fill", "resize"),
    *("partition", "byteswap", "setfield", "setflags", "itemset", "set_value"),
}
_KEYED = ("pop", "setdefault", "__setitem__", "__delitem__")
# Functions in C that write to an argument.
_FUNCTIONS = {
    *("heappush", "heappop", "heapify", "heapreplace", "heappushpop", "shuffle", "methodcaller"),
    *("insort", "insort_left", "insort_right", "setitem", "delitem", "iadd", "iconcat", "ior"),
    *("copyto", "put", "place", "putmask", "fill_diagonal", "at", "pack_into", "readinto"),
    *("_count_elements", "swap_tensors"),
}
# Each with the number of arguments that follow the attribute's name.
_SETTERS = {"setattr": 1, "__setattr__": 1, "delattr": 0, "__delattr__": 0}
_IN_PLACE = {"+=": "add", "-=": "sub", "*=": "mul", "|=": "or", "&=": "and", "^=": "xor"}
_NAMED_STORES = ("ATTR", "GLOBAL", "NAME", "DEREF")
_BUILDERS = ("BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_CONST_KEY_MAP")
_FILLERS = ("LIST_EXTEND", "LIST_APPEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "MAP_ADD")
_NO_EFFECT = ("EXTENDED_ARG", "NOP", "KW_NAMES", "NOT_TAKEN", "PRECALL", "RESUME")


class Held(NamedTuple):
    """An attribute, a global or an enclosed variable, followed by `depth` subscripts."""

    name: str
    depth: int = 0


class Instance(NamedTuple):
    """The `self` of a method of the class with this qualified name."""

    kind: str


class Write(NamedTuple):
    target: Held | Instance | None
    method: Any
    key: Any = ANY


class Sites(NamedTuple):
    stored: frozenset[str]
    """The attributes, globals and enclosed variables that it sets or deletes by name."""
    writes: frozenset[Write]
    """All its other writes, except those to containers that it has made itself."""
    operands: dict[str, float]
    """For each attribute that it takes of anything but `self`: the most operands that a call of
    that has, its object included. Infinite where that does not show."""


class _Local(NamedTuple):
    name: str
    depth: int = 0


class _Constant(NamedTuple):
    value: Any


class _Callee(NamedTuple):
    """An attribute or a global on the stack, where a call may yet find it."""

    name: str
    owner: Any
    is_global: bool
    offset: int


_known: dict[int, Sites] = {}


def sites_of(code: CodeType) -> Sites:
    if (sites := _known.get(id(code))) is None:
        sites = _known[id(code)] = _Scan(code).sites()
        weakref.finalize(code, _known.pop, id(code), None).atexit = False
    return sites


class _Scan:
    """Runs the code once from top to bottom, on a stack of descriptions. A jump empties that."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._stack: list[Any] = []
        self._stored: set[str] = set()
        self._writes: dict[int, tuple[Any, Any, Any]] = {}  # by offset, for a call to refine
        self._operands: dict[int, tuple[str, float]] = {}
        self._locals: defaultdict[str, list[Any]] = defaultdict(list)
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
        for name in code.co_varnames[:count]:
            self._locals[name].append(None)
        if code.co_flags & CO_VARKEYWORDS:
            self._locals[code.co_varnames[count]].append(_Marker.FRESH)
        kind = code.co_qualname.rpartition(".")[0]
        self._self = None
        if code.co_varnames[:1] == ("self",) and code.co_argcount and kind[-1:] not in ">":
            self._self = Instance(kind)
            self._locals["self"] = [self._self]

    def sites(self) -> Sites:
        for step in dis.get_instructions(self._code):
            if step.is_jump_target:
                self._stack.clear()
            if step.opname not in _NO_EFFECT:
                self._run(step)
        writes = (
            Write(each, method, key.value if type(key) is _Constant else ANY)
            for target, method, key in self._writes.values()
            for each in self._targets(target, ())
            if not self._is_relayed(key)
        )
        operands: dict[str, float] = {}
        for name, count in self._operands.values():
            operands[name] = max(count, operands.get(name, 0))
        return Sites(frozenset(self._stored), frozenset(writes), operands)

    def _is_relayed(self, key: Any) -> bool:
        """Whether it is the name that `__setattr__` was given, which its caller's code shows."""
        code = self._code
        is_setter = code.co_name in _SETTERS and code.co_argcount > 1 and type(key) is _Local
        return is_setter and key == (code.co_varnames[1], 0) and self._locals[key.name] == [None]

    def _targets(self, value: Any, met: tuple[str, ...]) -> Iterator[Held | Instance | None]:
        if type(value) is _Local and value.name not in met:
            for each in self._locals.get(value.name, [None]):
                for _ in range(value.depth):
                    each = _item_of(each)
                yield from self._targets(each, (*met, value.name))
        elif type(value) is _Callee:
            yield Held(value.name)
        elif type(value) in (Held, Instance):
            yield value
        elif value is not _Marker.FRESH and type(value) is not _Constant:
            yield None

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _run(self, step: dis.Instruction) -> None:
        operation, stack = step.opname, self._stack
        verb, _, place = operation.partition("_")
        effect = dis.stack_effect(step.opcode, step.arg)
        if operation.startswith(("LOAD_FAST", "STORE_FAST")):
            self._move_locals(step)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            is_key = type(step.argval) in (str, int)
            if is_key and step.argval in _METHODS:  # `getattr` may be given it
                self._writes[step.offset] = None, step.argval, None
            stack.append(_Constant(step.argval if is_key else ANY))
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            stack += [self._callee(step, None, is_global=True)] * effect
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._callee(step, *self._pop(1))] * (effect + 1)
        elif operation == "LOAD_SUPER_ATTR":
            self._pop(3)
            stack += [self._callee(step, self._self)] * (effect + 3)
        elif verb in ("STORE", "DELETE") and place in _NAMED_STORES:
            self._pop(-effect)
            self._stored.add(step.argval)
        elif verb in ("STORE", "DELETE") and place in ("SUBSCR", "SLICE"):
            *_, target, key = self._pop(-effect)[: 3 if verb == "STORE" else 2]
            self._writes[step.offset] = target, "__setitem__", key if place == "SUBSCR" else None
        elif operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and step.argrepr == "[]"):
            stack.append(_item_of(self._pop(2)[0]))
        elif operation == "BINARY_OP" and step.argrepr.endswith("="):
            method = f"__i{_IN_PLACE.get(step.argrepr, 'pow')}__"  # only arrays have the others
            self._writes[step.offset] = self._pop(2)[0], method, None
            stack.append(None)
        elif operation in ("CALL", "CALL_KW"):
            one, other, *arguments = self._pop(2 + (step.arg or 0) + (operation == "CALL_KW"))
            callee = other if type(other) is _Callee else one
            stack.append(self._call(callee, arguments[: step.arg]))
        elif operation in ("COPY", "SWAP"):
            top = self._pop(step.arg or 0)
            stack += [*top, top[0]] if operation == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif operation in _BUILDERS or operation == "PUSH_NULL":
            self._pop(1 - effect)
            stack.append(_Marker.FRESH)
        elif operation in _FILLERS:
            self._pop(-effect)
        elif step.opcode in dis.hasjrel or verb in ("RETURN", "RAISE", "RERAISE"):
            stack.clear()
        else:
            self._pop(1 - min(effect, 0))
            stack += [None] * (1 + max(effect, 0))

    def _move_locals(self, step: dis.Instruction) -> None:
        """Load or store. From 3.13 on, one instruction may do two of those."""
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        verbs = [each for each in step.opname.split("_") if each in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=True):
            if verb == "LOAD":
                self._stack.append(_Local(name))
            else:
                self._locals[name] += self._pop(1)

    def _callee(self, step: dis.Instruction, owner: Any, is_global: bool = False) -> _Callee:
        """Note what it may do if it is called out of sight. A call in sight says more."""
        name, offset = step.argval, step.offset
        is_in_place = name.endswith("_") and not name.endswith("__")  # as arrays' methods are named
        if name in _SETTERS:
            self._writes[offset] = None, "__setattr__", None
        elif name in _FUNCTIONS:
            self._writes[offset] = None, ANY, None
        elif not is_global and (name in _METHODS or is_in_place):
            self._writes[offset] = owner, name, None
        if not is_global and not (type(owner) is _Local and owner.name == "self"):
            self._operands[offset] = name, math.inf
        return _Callee(name, owner, is_global, offset)

    def _call(self, callee: Any, arguments: list[Any]) -> Any:
        """Return what the call gives."""
        if type(callee) is not _Callee:
            return None
        name, owner, is_global, offset = callee
        is_function = is_global or (type(owner) is _Callee and owner.is_global)
        if offset in self._operands:
            self._operands[offset] = name, len(arguments) + (not is_function)
        if name in _SETTERS and len(arguments) > _SETTERS[name]:
            *_, target, key = (owner, *arguments[: len(arguments) - _SETTERS[name]])
            self._writes[offset] = target, "__setattr__", key
            if type(key) is _Constant and type(key.value) is str:
                self._stored.add(key.value)
                del self._writes[offset]
        elif name in _KEYED and not is_function and arguments:
            self._writes[offset] = owner, name, arguments[0]
        return self._self if is_global and name == "super" else None


def _item_of(value: Any) -> Any:
    if type(value) is _Callee:
        return Held(value.name, 1)
    return value._replace(depth=value.depth + 1) if type(value) in (Held, _Local) else None
