"""Finds where code computes with an address or an id, whose value a capture's copy would change.

`x.data_ptr() + 4 * row` is only another address, and a kernel may have it. `x.data_ptr() % 128`
depends on the last seven bits, and `id(x) // 16` on all of them. A number that is returned, stored
or passed on has escaped: the scan cannot tell what becomes of it, and `escapes.py` judges that.
"""

from __future__ import annotations

import dis
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

from unigraph.runner.guards.bytecode import Variable, evaluate
from unigraph.runner.guards.stack_scan import NO_EFFECT, StackScan, local_moves
from unigraph.runner.hooks.site import Site

ADDRESS = "address"
_NAMING = ("id", "hash")
_INTERFACE = "__cuda_array_interface__"
_SOURCES = frozenset((*_NAMING, "__hash__", "data_ptr", "ptr", _INTERFACE))
_UNKNOWN = Variable("", False)
# A negated address is still one, as in `-address % 128`, the distance to a boundary.
_KEEPING_STACK = ("UNARY_NEGATIVE", "DELETE_FAST")
_TESTING = ("CONTAINS_OP", "IS_OP", "TO_BOOL", "UNARY_NOT")
_DROPPING = ("POP_TOP", "POP_JUMP")
_STORING = ("STORE_SUBSCR", "SET_ADD", "MAP_ADD")
_POINTER_TYPES = ("int64", "uint64", "intp", "uintp")  # NumPy's
_LOOKING_UP = frozenset(("get", "pop", "discard", "remove"))


class Use(NamedTuple):
    """A computation with an address, an id or a hash."""

    source: str
    """Where the number comes from: `ADDRESS`, "id" or "hash"."""
    operand: Variable | None = None
    """What `id` or `hash` is given, if that shows."""
    modulus: Variable | int | None = None
    """The divisor, if only a remainder is used."""
    offset: int | None = None
    """The offset of the call which gives the number, if Python reports that call."""

    def power_of_two(self, frame: FrameType) -> int:
        """Return the modulus as a starting frame has it, or 0 unless that is a power of two."""
        value = evaluate(self.modulus, frame) if type(self.modulus) is Variable else self.modulus
        return value if type(value) is int and value > 0 and value.bit_count() == 1 else 0


class Escape(NamedTuple):
    """A way by which an address, an id or a hash leaves the function that took it."""

    number: Use
    callee: Variable | None = None
    """What it is passed to, if it is passed and that shows."""
    is_key: bool = False
    """Whether the callee is a method such as `get`, which looks the number up in a table."""


class Arithmetic(NamedTuple):
    """What one function's code does with addresses, ids and hashes."""

    uses: list[Use]
    escapes: dict[int | None, list[Escape]]
    """Each number's escapes, by its `offset`. Each call seen to give a number has an entry."""


_NONE = Arithmetic([], {})
_known: weakref.WeakKeyDictionary[CodeType, Arithmetic] = weakref.WeakKeyDictionary()


def arithmetic_in(code: CodeType) -> Arithmetic:
    """Scan code for addresses, ids and hashes, through locals and tuples but not through calls."""
    if _SOURCES.isdisjoint(code.co_names):
        return _NONE
    if code not in _known:
        scan, steps = _Scan(), list(dis.get_instructions(code))
        # A loop may use a variable above the line that sets it.
        for _ in range(1 + any("BACKWARD" in each.opname for each in steps)):
            scan.run_all(steps)
        _known[code] = Arithmetic(list(scan.uses), scan.escapes)
    return _known[code]


def _numbers(*values: Any) -> frozenset[Use]:
    """Return the numbers that some of a scan's values may hold."""
    return frozenset().union(*(each for each in values if type(each) is frozenset))


def _bound_to_raise(steps: list[dis.Instruction]) -> set[int]:
    """Return the offsets of the instructions from which every path leads to a `raise`."""
    found: set[int] = set()
    following = None
    for step in reversed(steps):
        targets = [step.argval] if step.opcode in dis.hasjrel else []
        targets += [following] * (step.opname != "JUMP_FORWARD")
        is_end = step.opname.startswith(("RETURN_", "YIELD_", "RERAISE"))
        if step.opname == "RAISE_VARARGS" or (found.issuperset(targets) and not is_end):
            found.add(step.offset)
        following = step.offset
    return found


class _Scan(StackScan):
    """A scan for `Arithmetic`. Its stack has variables, constants, sets of `Use`s, and None."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: dict[Use, None] = {}
        self.escapes: dict[int | None, list[Escape]] = {}
        self._locals: dict[str, frozenset[Use]] = {}
        self._rebound: set[str] = set()
        self._is_raising = False  # if so, a number that escapes only words an error

    def run_all(self, steps: list[dis.Instruction]) -> None:
        arms: dict[int, frozenset[Use]] = {}  # the value of `a` in `a if c else b`, by its end
        raising = _bound_to_raise(steps)
        self._stack.clear()
        self._rebound.clear()
        for step in steps:
            self._is_raising = step.offset in raising
            if arm := arms.get(step.offset):
                self._stack.append(_numbers(arm, *self._pop(1)))
            if step.opname == "JUMP_FORWARD":
                arms[step.argval] = _numbers(arms.get(step.argval), *self._pop(1))
            elif step.opname not in NO_EFFECT:
                self._run(step)

    def _run(self, step: dis.Instruction) -> None:
        operation, stack = step.opname, self._stack
        effect = dis.stack_effect(step.opcode, step.arg)
        if operation.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
            self._move_locals(step)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(step.argval if type(step.argval) in (int, str, Site) else None)
        elif operation == "LOAD_GLOBAL":
            stack += [Variable(step.argval, True)] * effect
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            self._escape(_numbers(owner := self._pop(1)[0]))
            stack += [_attribute(owner, step.argval)] * (effect + 1)
        elif operation in ("CALL", "CALL_KW"):
            self._pop(operation == "CALL_KW")
            one, other, *arguments = self._pop(2 + (step.arg or 0))
            stack.append(self._call(other or one, arguments, step.offset))
        elif operation in ("BINARY_OP", "COMPARE_OP", "BINARY_SUBSCR"):
            left, right = self._pop(2)
            symbol = step.argval if operation == "COMPARE_OP" else step.argrepr.rstrip("=")
            stack.append(self._compute(left, symbol or "[]", right))
        elif operation in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(_numbers(*self._pop(step.arg or 0)) or None)
        elif operation not in _KEEPING_STACK:
            self._run_other(step, effect)

    def _run_other(self, step: dis.Instruction, effect: int) -> None:
        """Let a number escape by any instruction that neither tests it nor drops it."""
        operation = step.opname
        if operation in ("COPY", "SWAP"):
            super()._run_other(step, effect)
        elif operation.startswith(_DROPPING):
            self._pop(1)
        elif operation == "DELETE_SUBSCR":
            self._pop(2)
        elif operation in _STORING:  # even as a key, it can be read back
            self._escape(*self._pop(-effect))
        elif effect > 0 and operation.startswith(("LOAD_", "BUILD_", "PUSH_")):
            self._stack += [None] * effect
        else:
            operands = self._pop(1 - min(effect, 0))
            if operation not in _TESTING:
                self._escape(*operands)
            self._stack += [None] * (1 + max(effect, 0))

    def _escape(self, *values: Any, callee: Variable | None = None, is_key: bool = False) -> None:
        for number in () if self._is_raising else _numbers(*values, *map(_given_by, values)):
            self.escapes.setdefault(number.offset, []).append(Escape(number, callee, is_key))

    def _move_locals(self, step: dis.Instruction) -> None:
        for verb, name in local_moves(step):
            if verb == "LOAD":
                variable = _Rebound(name, False) if name in self._rebound else Variable(name, False)
                self._stack.append(self._locals.get(name) or variable)
            elif numbers := _numbers(*self._pop(1)):
                self._locals[name] = _numbers(numbers, self._locals.get(name))
                if step.opname == "STORE_DEREF":  # other functions share it
                    self._escape(numbers)
            else:
                self._rebound.add(name)

    def _call(self, callee: Any, arguments: list[Any], offset: int) -> frozenset[Use] | None:
        """Note a call's escapes, and return the number that it gives, if it gives one."""
        if not isinstance(callee, Variable):
            self._escape(callee, *arguments)
            return None
        method = callee.attributes[-1] if callee.attributes else None
        name = callee.name if callee.is_global and len(arguments) == 1 and not method else None
        if name in ("int", "abs") or (method in _POINTER_TYPES and len(arguments) == 1):
            return _numbers(*arguments) or None
        if method == "__hash__":  # a framework's may be written in Python, and so is not reported
            return frozenset([Use("hash", callee._replace(attributes=callee.attributes[:-1]))])
        if method == "data_ptr" or (name in _NAMING and not _numbers(*arguments)):
            operand = arguments[0] if name and isinstance(arguments[0], Variable) else None
            self.escapes.setdefault(offset, [])
            return frozenset([Use(name or ADDRESS, operand, offset=offset)])
        is_key = bool(callee.name) and method in _LOOKING_UP
        self._escape(*arguments[:1], callee=callee, is_key=is_key)
        self._escape(*arguments[1:], callee=callee)
        return None

    def _compute(self, left: Any, symbol: str, right: Any) -> Any:
        """Note an operator's uses, and return what it gives, if that is known."""
        given = _numbers(left, right)
        if symbol == "[]":
            return self._subscript(left, right)
        if not given or symbol in ("==", "!="):
            return None
        # Only a difference of two such numbers is a new one. A sum may also join two tuples.
        if symbol == "+" or (symbol == "-" and not (_numbers(left) and _numbers(right))):
            return given
        if symbol[0] in "<>" and 0 in (left, right):  # whether it is null
            return None
        if type(left) is str:
            self._escape(right)
            return None
        modulus = right if symbol == "%" and type(right) in (int, Variable) else None
        if symbol == "&" and type(right) is int and right > 0:
            modulus = 1 << right.bit_length()
        for each in given:
            operand = each.operand if type(each.operand) is Variable else None
            self.uses[each._replace(operand=operand, modulus=modulus)] = None
        return None

    def _subscript(self, owner: Any, key: Any) -> Any:
        if type(owner) is Site:  # in hooked code, `site[f]` gives `f`
            return key
        if isinstance(owner, Variable) and (owner.attributes[-1:], key) == ((_INTERFACE,), "data"):
            return frozenset([Use(ADDRESS)])
        method = _attribute(owner, "__getitem__")  # also for a launch by `kernel[grid](...)`
        assert isinstance(method, Variable)
        self._escape(key, callee=method, is_key=True)
        return _numbers(owner) or method


def _given_by(value: Any) -> frozenset[Use]:
    """Return the number that a function gives, if a value is one, as in `map(id, arrays)`."""
    if not isinstance(value, Variable):
        return frozenset()
    if value.attributes:
        return frozenset([Use(ADDRESS)] if value.attributes[-1] == "data_ptr" else [])
    return frozenset([Use(value.name)] if value.is_global and value.name in _NAMING else [])


class _Rebound(Variable):
    """A variable that no longer has the value that the frame starts with."""


def _attribute(owner: Any, name: str) -> Variable | frozenset[Use]:
    """Describe an attribute of a value on the stack, which may be an address.

    Only `data.ptr` is taken for an address. Many a ring buffer has a `ptr`, and wraps it.
    """
    base = owner if isinstance(owner, Variable) else _UNKNOWN
    if name == "ptr" and base.attributes[-1:] == ("data",):
        return frozenset([Use(ADDRESS)])
    return base._replace(attributes=(*base.attributes, name))
