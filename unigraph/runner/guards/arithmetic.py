"""Finds where code computes with an address or an id, whose value a capture's copy would change.

`x.data_ptr() + 4 * row` is only another address, and a kernel may have it. `x.data_ptr() % 128`
depends on the last seven bits, and `id(x) // 16` on all of them.
"""

from __future__ import annotations

import dis
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

from unigraph.runner.guards.bytecode import Variable, evaluate
from unigraph.runner.guards.stack_scan import NO_EFFECT, StackScan, local_moves

ADDRESS = "address"
_NAMING = ("id", "hash")
_SOURCES = frozenset((*_NAMING, "data_ptr", "ptr"))
_UNKNOWN = Variable("", False)
# A negated address is still one, as in `-address % 128`, the distance to a boundary.
_KEEPING_STACK = ("UNARY_NEGATIVE", "DELETE_FAST")


class Use(NamedTuple):
    """A computation with an address, an id or a hash."""

    source: str
    """Where the number comes from: `ADDRESS`, "id" or "hash"."""
    operand: Variable | None = None
    """What `id` or `hash` is given, if that shows."""
    modulus: Variable | int | None = None
    """The divisor, if only a remainder is used."""

    def power_of_two(self, frame: FrameType) -> int:
        """Return the modulus as a starting frame has it, or 0 unless that is a power of two."""
        value = evaluate(self.modulus, frame) if type(self.modulus) is Variable else self.modulus
        return value if type(value) is int and value > 0 and value.bit_count() == 1 else 0


_known: weakref.WeakKeyDictionary[CodeType, list[Use]] = weakref.WeakKeyDictionary()


def uses_in(code: CodeType) -> list[Use]:
    """Return the code's arithmetic on such numbers. Local variables are followed, and calls not."""
    if _SOURCES.isdisjoint(code.co_names):
        return []
    if code not in _known:
        scan = _Scan()
        for step in dis.get_instructions(code):
            if step.opname not in NO_EFFECT:
                scan.run(step)
        _known[code] = scan.uses
    return _known[code]


class _Scan(StackScan):
    """A scan for `Use`s. Its stack has variables, integers, `Use`s to be, and None."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: list[Use] = []
        self._locals: dict[str, Use | Variable] = {}

    def run(self, step: dis.Instruction) -> None:
        operation, stack = step.opname, self._stack
        effect = dis.stack_effect(step.opcode, step.arg)
        if operation.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")):
            self._move_locals(step)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(step.argval if type(step.argval) in (int, str) else None)
        elif operation == "LOAD_GLOBAL":
            stack += [Variable(step.argval, True)] * effect
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [_attribute(self._pop(1)[0], step.argval)] * (effect + 1)
        elif operation == "CALL":
            one, other, *arguments = self._pop(2 + (step.arg or 0))
            stack.append(_result(other or one, arguments))
        elif operation in ("BINARY_OP", "COMPARE_OP"):
            left, right = self._pop(2)
            symbol = step.argval if operation == "COMPARE_OP" else step.argrepr.rstrip("=")
            stack.append(self._compute(left, symbol, right))
        elif operation == "PUSH_NULL":
            stack.append(None)
        elif operation not in _KEEPING_STACK:
            self._run_other(step, effect)

    def _move_locals(self, step: dis.Instruction) -> None:
        for verb, name in local_moves(step):
            if verb == "LOAD":
                self._stack.append(self._locals.get(name) or Variable(name, False))
            elif type(value := self._pop(1)[0]) is Use:
                self._locals[name] = value
            else:  # it no longer has the value that the frame starts with
                self._locals.setdefault(name, _UNKNOWN)

    def _compute(self, left: Any, symbol: str, right: Any) -> Use | None:
        """Note an operator's uses, and return the address that it gives, if it gives one."""
        given = [each for each in (left, right) if type(each) is Use]
        if not given or symbol in ("==", "!=", "[]") or type(left) is str:
            return None
        if symbol in ("+", "-") and len(given) == 1:
            return given[0]
        if symbol[0] in "<>" and 0 in (left, right):  # whether it is null
            return None
        modulus = right if symbol == "%" and type(right) in (int, Variable) else None
        if symbol == "&" and type(right) is int and right > 0:
            modulus = 1 << right.bit_length()
        self.uses += (each._replace(modulus=modulus) for each in given)
        return None


def _attribute(owner: Any, name: str) -> Variable | Use:
    """Describe an attribute of a value on the stack, which may be an address.

    Only `data.ptr` is taken for an address. Many a ring buffer has a `ptr`, and wraps it.
    """
    base = owner if type(owner) is Variable else _UNKNOWN
    if name == "ptr" and base.attributes[-1:] == ("data",):
        return Use(ADDRESS)
    return base._replace(attributes=(*base.attributes, name))


def _result(callee: Any, arguments: list[Any]) -> Use | None:
    if type(callee) is not Variable:
        return None
    if callee.attributes[-1:] == ("data_ptr",):
        return Use(ADDRESS)
    if not (callee.is_global and len(arguments) == 1 and not callee.attributes):
        return None
    (given,) = arguments
    if callee.name in _NAMING:
        return Use(callee.name, given if type(given) is Variable else None)
    return given if callee.name in ("int", "abs") and type(given) is Use else None
