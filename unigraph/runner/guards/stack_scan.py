"""The part that scans of bytecode share: a stack of descriptions in place of Python's values."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from typing import Any

NO_EFFECT = ("EXTENDED_ARG", "NOP", "KW_NAMES", "NOT_TAKEN", "PRECALL", "RESUME")
"""The instructions that a scan skips."""


class StackScan:
    """Base class of a scan that runs code once from top to bottom. None is an unknown value."""

    def __init__(self) -> None:
        self._stack: list[Any] = []

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _run_other(self, step: dis.Instruction, effect: int) -> None:
        """Apply an instruction that the scan has no rule for. `effect` is its stack effect."""
        if step.opname in ("COPY", "SWAP"):
            top = self._pop(step.arg or 0)
            is_copy = step.opname == "COPY"
            self._stack += [*top, top[0]] if is_copy else [top[-1], *top[1:-1], top[0]]
        else:
            self._pop(1 - min(effect, 0))
            self._stack += [None] * (1 + max(effect, 0))


def local_moves(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Pair "LOAD" or "STORE" with each variable of an instruction. Since 3.13 it may have two."""
    names = step.argval if type(step.argval) is tuple else (step.argval,)
    verbs = [each for each in step.opname.split("_") if each in ("LOAD", "STORE")]
    return zip(verbs, names, strict=True)
