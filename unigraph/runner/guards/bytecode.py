"""What a piece of code can read: its globals, its attributes, and where it computes a name."""

from __future__ import annotations

import copy
import dis
import itertools
import queue
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from unigraph.runner.guards.guard import MISSING, namespace_of
from unigraph.runner.hooks.rewrite import original_of

LOOKUPS = frozenset(("getattr", "hasattr", "setattr", "delattr", "vars", "dir"))
"""The builtins that take an object, and perhaps a name."""

ENTROPY = frozenset(("urandom", "_urandom", "getrandom", "seed"))
"""C functions that draw from the system, or may."""

QUEUE_INSIDES = "a queue's insides"
"""Stands among the names of code that may look into a `queue.Queue`, past its methods."""

# Code that names one of these hands objects to C, which reads attributes that nothing names.
_OPAQUE_READERS = frozenset(("attrgetter", "methodcaller", "__reduce_ex__", "__getstate__"))
_COPIERS = [vars(copy)[name].__code__ for name in ("copy", "deepcopy", "_reconstruct")]
_OWN_LOOKUPS = ("__getattribute__", "__setattr__", "__delattr__")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")  # 3.14 tests `all` and `tuple` so
_CALLS = ("PRECALL", "CALL", "CALL_KW")
_NO_EFFECT = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "KW_NAMES", "NOT_TAKEN")
_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "IS_OP", "UNARY_NOT")
_DOTTED = re.compile(r"[\w.]+")
_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")


class Variable(NamedTuple):
    """An expression such as `self.config`, which a frame can evaluate with no effect."""

    name: str
    is_global: bool
    attributes: tuple[str, ...] = ()


class Lookup(NamedTuple):
    """The arguments of a call such as `getattr(subject, name)`. None is one that is not known."""

    subject: Variable | None
    name: Variable | str | None


class Import(NamedTuple):
    module: str
    level: int


class Reads(NamedTuple):
    globals: frozenset[tuple[str, ...]]
    """Each with the attributes that are taken of it at once, as in `torch.nn.functional`."""
    names: frozenset[str]
    """Attributes, and strings that may be used as such."""
    imports: tuple[Import, ...]
    lookups: dict[int, Lookup]
    """By the offset of the call."""
    opened: tuple[Variable, ...]
    """Objects whose `__dict__` it uses as a whole."""
    opens_unknown: bool
    """Whether it does so with an object that cannot be told beforehand."""
    compares_identity: bool
    identity_operands: tuple[Variable | None, ...]
    """What stands on the right of each `is`, other than a constant."""
    compares_variables: bool
    """Whether an `is` may have arguments on both sides, or an argument and an attribute."""
    tests_type: bool
    """Whether it may go by what `type` gives, which is another class for a tracer."""
    converts: bool
    """Whether it may compare objects, or turn them into text."""
    formats_unknown: bool
    """Whether it has a format string in a variable, whose fields may name attributes."""
    nested: tuple[CodeType, ...]
    loads: dict[Variable, list[int]]
    """The offsets at which it loads each expression, other than to test it or use it as a key."""
    rebound: frozenset[str]
    """The parameters that it assigns to or deletes."""


_known: dict[int, Reads] = {}


def reads_of(code: CodeType) -> Reads:
    if (reads := _known.get(id(code))) is None:
        reads = _analyse(code)
        if (original := original_of(code)) is not code:  # hooks pass on what it only formats
            reads = reads._replace(tests_type=reads_of(original).tests_type)
        _known[id(code)] = reads
        weakref.finalize(code, _known.pop, id(code), None).atexit = False
    return reads


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in reads_of(code).nested:
        yield from with_nested(inner)


def evaluate(variable: Variable, frame: FrameType) -> Any:
    """Return a variable's value in a frame, or MISSING unless plain dicts hold the answer."""
    return evaluate_in(variable, frame.f_globals if variable.is_global else frame.f_locals)


def evaluate_in(variable: Variable, scope: Mapping[str, Any]) -> Any:
    """Do what `evaluate` does, given the frame's globals or locals, whichever hold the name."""
    value = scope.get(variable.name, MISSING)
    for name in variable.attributes:
        if name == "__class__":
            value = value if value is MISSING else type(value)
        else:
            namespace = namespace_of(value) or {}
            # A module keeps its parts in a dict of their own.
            parts = namespace.get("_modules")
            value = namespace.get(
                name, parts.get(name, MISSING) if type(parts) is dict else MISSING
            )
    return value


def _analyse(code: CodeType) -> Reads:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    chains: set[tuple[str, ...]] = set()
    names = set(_strings(code.co_consts))
    imports: list[Import] = []
    lookups: dict[int, Lookup] = {}
    opened: list[Variable | None] = []
    identity_operands: list[Variable | None] = []
    names_id = compares_variables = False
    for at, step in enumerate(steps):
        operation, name = step.opname, step.argval
        if operation in _GLOBAL_LOADS:
            chains.add((name, *_attributes_after(steps, at)))
            names_id |= name == "id"
            if name in LOOKUPS:
                found = _lookup(steps, at)
                lookups |= found
                opened += [None] * (not found)  # passed on, as to reduce
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            chains.add((name,))
        elif operation == "IMPORT_NAME":
            imports.append(Import(name, steps[at - 2].argval))
            names.update(name.split("."))
        elif operation == "IS_OP" and steps[at - 1].opname not in _CONSTANTS:
            identity_operands.append(_variable_before(steps, at))
            compares_variables |= _compares_variables(steps, at)
        elif operation == "MATCH_CLASS":
            opened += [None] * bool(step.arg)  # by position, through __match_args__
        elif step.opcode in dis.hasname:
            names.add(name)
            if _looks_into_queue(steps, at):
                names.add(QUEUE_INSIDES)
            if name == "__dict__" and not _has_constant_key(steps, at):
                opened.append(_variable_before(steps, at))
            elif name in _OWN_LOOKUPS and steps[at + 1].opname != "IS_OP":  # or it is not called
                opened.append(_subject_of_lookup(code, steps, at))
    is_opaque = not _OPAQUE_READERS.isdisjoint(code.co_names)
    if code in _COPIERS:  # they read all of their first argument, and fill a new object
        opened, is_opaque = [Variable("x", False)], False
    settled = {each for each in opened if each and _is_set_at_entry(code, steps, each)}
    return Reads(
        frozenset(chains),
        frozenset(names),
        tuple(imports),
        lookups,
        tuple(settled),
        is_opaque or not settled.issuperset(opened),
        names_id or bool(identity_operands),
        tuple(identity_operands),
        compares_variables,
        any(_tests_type(steps, at) for at, each in enumerate(steps) if each.argval == "type"),
        *_conversions(steps),
        tuple(each for each in code.co_consts if isinstance(each, CodeType)),
        _loads(steps),
        frozenset(_parameters(code)) & _stored(steps),
    )


def _looks_into_queue(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Return whether an instruction may name one of a queue's own attributes.

    Not so in `self.queue.put(...)`, where `queue` cannot be a queue's own attribute.
    """
    if steps[at].argval == "queue":
        return next(_attributes_after(steps, at), None) not in vars(queue.Queue)
    return bool(steps[at].argval == "unfinished_tasks")


def _loads(steps: Sequence[dis.Instruction]) -> dict[Variable, list[int]]:
    found: dict[Variable, list[int]] = {}
    for at, step in enumerate(steps):
        if loaded := _loaded(step):
            attributes = tuple(_attributes_after(steps, at))
            end = at + 1 + len(attributes)
            after = [each.opname for each in steps[end : end + 2]]
            is_key = after[0] == "BINARY_SUBSCR" or steps[end].argrepr == "[]"  # as to a site
            if not (after[0].startswith(_TESTS) or "IS_OP" in after or is_key):
                variable = loaded[-1]._replace(attributes=attributes)
                found.setdefault(variable, []).append(step.offset)
    return found


def _compares_variables(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Return whether an `is` may compare an argument with another variable.

    Not so if it has a global on its right, as a sentinel or an enum's member is.

    Likewise for one that compares classes.
    """
    if (right := _variable_before(steps, at)) and right.is_global:
        return False
    operands = itertools.takewhile(
        lambda each: not each.opname.startswith((*_TESTS, "STORE", "POP_TOP", "COMPARE_OP")),
        reversed(steps[max(at - 6, 0) : at]),
    )
    return not any(
        each.argval == ("type" if each.opname in _GLOBAL_LOADS else "__class__")
        for each in operands
    )


def _tests_type(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Not if it asks about `self`, or only puts the answer into text."""
    if steps[at].opname not in _GLOBAL_LOADS:
        return False
    if not (loaded := _loaded(steps[at + 1])) or len(loaded) > 1:
        return True
    at += 2 + (count := len(list(_attributes_after(steps, at + 1))))
    if steps[at].opname not in _CALLS:
        return True
    after = next(e for e in steps[at:] if e.opname not in _CALLS and e.argval != "__name__")
    is_self = loaded[0].name == "self" and not count
    return not (is_self or after.opname.startswith(("FORMAT_", "CONVERT_VALUE")))


def _subject_of_lookup(
    code: CodeType, steps: Sequence[dis.Instruction], at: int
) -> Variable | None:
    """Of `x.__setattr__(...)`, `object.__setattr__(x, ...)` or `super().__setattr__(...)`."""
    is_super = any(each.argval == "super" for each in steps[max(at - 3, 0) : at])
    if is_super and code.co_argcount:
        return Variable(code.co_varnames[0], False)
    owner = _variable_before(steps, at)
    if owner and owner.is_global:  # a class
        loaded = _loaded(steps[at + 1])
        is_whole = len(loaded) > 1 or steps[at + 2].opname not in _ATTRIBUTE_LOADS
        return loaded[0] if loaded and is_whole and owner.name in ("object", "type") else None
    return owner


def _conversions(steps: Sequence[dis.Instruction]) -> tuple[bool, bool]:
    converts = formats_unknown = False
    for before, step in itertools.pairwise(steps):
        is_variable = before.opname != "LOAD_CONST" and before.opname != "LOAD_SMALL_INT"
        if step.opname == "COMPARE_OP":
            converts |= is_variable and step.argval in ("==", "!=")
        elif step.opname in _ATTRIBUTE_LOADS and step.argval in ("format", "format_map"):
            converts, formats_unknown = True, formats_unknown or is_variable
        elif step.opname in _GLOBAL_LOADS:
            converts |= step.argval in ("str", "repr", "format")
        else:
            converts |= step.opname.startswith("FORMAT_")
    return converts, formats_unknown


def _strings(constants: Any) -> Iterator[str]:
    for each in constants:
        if isinstance(each, tuple | frozenset):
            yield from _strings(each)
        elif isinstance(each, str):
            for dotted in [each] if _DOTTED.fullmatch(each) else _FIELD.findall(each):
                yield from dotted.split(".")


def _attributes_after(steps: Sequence[dis.Instruction], at: int) -> Iterator[str]:
    while (at := at + 1) < len(steps) and steps[at].opname in _ATTRIBUTE_LOADS:
        yield steps[at].argval


def _loaded(step: dis.Instruction) -> list[Variable]:
    """From 3.13 on, one instruction may load two variables."""
    if step.opname.startswith("LOAD_FAST") or step.opname == "LOAD_DEREF":
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        return [Variable(name, False) for name in names]
    return [Variable(step.argval, True)] if step.opname == "LOAD_GLOBAL" else []


def _variable_before(steps: Sequence[dis.Instruction], at: int) -> Variable | None:
    start = at - 1
    while steps[start].opname in _ATTRIBUTE_LOADS:
        start -= 1
    loaded = _loaded(steps[start])
    if not loaded or any(each.is_jump_target for each in steps[start + 1 : at + 1]):
        return None
    return loaded[-1]._replace(attributes=tuple(each.argval for each in steps[start + 1 : at]))


def _has_constant_key(steps: Sequence[dis.Instruction], at: int) -> bool:
    """As in `x.__dict__["a"]`, `x.__dict__.get("a")` and `"a" in x.__dict__`."""

    def is_text(position: int) -> bool:
        step = steps[position % len(steps)]
        return step.opname == "LOAD_CONST" and isinstance(step.argval, str)

    first, second = (*steps[at + 1 : at + 3], steps[-1])[:2]
    if first.opname == "CONTAINS_OP":
        return is_text(at - 2)
    if first.opname in _ATTRIBUTE_LOADS and first.argval in ("get", "pop", "setdefault"):
        return is_text(at + 2) and steps[at + 3].opname.startswith(("LOAD_CONST", *_CALLS))
    return is_text(at + 1) and (second.opname.endswith("_SUBSCR") or second.argrepr == "[]")


def _lookup(steps: Sequence[dis.Instruction], at: int) -> dict[int, Lookup]:
    """Follows the stack from the load of a builtin to its call. Empty if it cannot."""
    stack: list[Variable | str | None] = []
    for position in range(at + 1, len(steps)):
        step, top = steps[position], stack[-1] if stack else None
        if step.opname in _CALLS and step.arg == len(stack):
            subject, name = (*stack, None, None)[:2]
            found = Lookup(subject if isinstance(subject, Variable) else None, name)
            calls = steps[position : position + 1 + (step.opname == "PRECALL")]
            return dict.fromkeys((each.offset for each in calls), found)
        if step.opcode in dis.hasjrel or step.opname.startswith(("STORE", "RETURN")):
            break
        if step.opname == "CALL" and steps[position - 1].opname == "PRECALL":
            continue
        if step.opname in _CALLS:  # an argument is itself a call
            used = (step.arg or 0) + 1 + (step.opname == "CALL_KW")
            if used > len(stack):
                break
            stack[-used:] = [None]
        elif loaded := _loaded(step):
            stack += loaded
        elif step.opname == "LOAD_CONST":
            stack.append(step.argval if isinstance(step.argval, str) else None)
        elif step.opname in _ATTRIBUTE_LOADS and isinstance(top, Variable):
            stack[-1] = top._replace(attributes=(*top.attributes, step.argval))
        elif step.opname in _ATTRIBUTE_LOADS and stack:
            stack[-1] = None
        else:
            depth = len(stack) + dis.stack_effect(step.opcode, step.arg)
            kept = min(len(stack), depth - 1)
            if kept < 0 or step.opname in ("SWAP", "COPY"):
                break
            stack[kept:] = [None] * (depth - kept)
    return {}


def _is_set_at_entry(code: CodeType, steps: Sequence[dis.Instruction], variable: Variable) -> bool:
    is_given = variable.is_global or variable.name in (*_parameters(code), *code.co_freevars)
    return is_given and _stored(steps).isdisjoint((variable.name, *variable.attributes))


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _stored(steps: Sequence[dis.Instruction]) -> set[str]:
    stored = (each.argval for each in steps if each.opname.startswith(("STORE", "DELETE_FAST")))
    return {name for each in stored for name in (each if type(each) is tuple else [each])}
