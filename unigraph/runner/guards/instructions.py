"""Where an instruction lies in its function's flow, which decides if a capture may stop there."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Collection
from types import CodeType, FrameType

# These only move between blocks. Some lie outside the `try` or `with` that they belong to.
_PLUMBING = frozenset(
    dis.opmap.get(name)
    for name in (
        *("NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "COPY", "SWAP", "POP_ITER", "END_FOR"),
        *("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE", "CLEANUP_THROW", "CALL_INTRINSIC_1"),
    )
)


def is_new_step(code: CodeType, offset: int, known: Collection[int]) -> bool:
    """Return whether an instruction does something that none of the known ones does.

    The compiler copies a `finally` block, and the call of `__exit__`, for each way out. The copies
    share a place in the source, and count as one.
    """
    if code.co_code[offset] in _PLUMBING:
        return False
    places = list(code.co_positions())
    place = places[offset // 2]
    return place[0] is not None and all(places[each // 2] != place for each in known)


def is_in_finally(code: CodeType, offset: int) -> bool:
    """Return whether an instruction is one of the copies of a `finally` block."""
    if not code.co_exceptiontable:
        return False
    places, operations = list(code.co_positions()), code.co_code[::2]
    at = offset // 2
    while at and operations[at] == dis.opmap["CACHE"]:  # a calling frame may point into one
        at -= 1
    return list(zip(places, operations, strict=True)).count((places[at], operations[at])) > 1


def starts_handler(code: CodeType, offset: int) -> bool:
    """Return whether an instruction is the first of an `except` clause whose class has matched."""
    earlier = itertools.takewhile(lambda each: each.offset < offset, dis.get_instructions(code))
    names = [each.opname for each in earlier if each.opcode not in _PLUMBING]
    return names[-2:-1] == ["CHECK_EXC_MATCH"]


def is_in_try(code: CodeType, offset: int) -> bool:
    """Return whether an exception at an instruction would reach an `except` or a `finally`."""
    if not code.co_exceptiontable:
        return False
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in handlers:  # a handler's own code lies within the next one out
        if not (inner := next((e for e in handlers if e.start <= offset < e.end), None)):
            break
        offset = inner.target
        first, *rest = (dis.opname[each] for each in code.co_code[offset : offset + 4 : 2])
        if first == "PUSH_EXC_INFO" and rest != ["WITH_EXCEPT_START"]:
            return True
    return False


def may_swallow(code: CodeType, offset: int) -> bool:
    """Return whether an exception at an instruction may reach a handler that raises none in turn.

    Such a handler has a way out through `POP_EXCEPT`. A `with` counts as raising.
    """
    if not code.co_exceptiontable:
        return False
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    steps = {e.offset: (e, then) for e, then in itertools.pairwise(dis.get_instructions(code))}

    def handler_of(at: int) -> list[int]:
        return [each.target for each in handlers if each.start <= at < each.end]

    reached = handler_of(offset)
    for at in filter(steps.__contains__, reached):  # which grows meanwhile
        step, then = steps[at]
        if step.opname == "POP_EXCEPT" and then.opname != "RERAISE":
            return True
        if step.opname in ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START"):
            following = handler_of(at)
        else:
            following = [step.argval] * (step.opcode in dis.hasjrel)
            following += [then.offset] * (
                not step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
            )
        reached += (each for each in following if each not in reached)
    return False


def is_guarded(frame: FrameType) -> bool:
    """Return whether a frame is inside a `try` or a `with`, which an exception would run."""
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(each.start <= frame.f_lasti < each.end for each in handlers)
