"""The host's share of a replay: straight-line arithmetic, and the checks that keep it on its path.

Values lie in the numbered registers of a frame. Stage 0 needs only the arguments, and runs before
any launch. Stage n runs after the nth step between two segments.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unigraph.location import Location
from unigraph.values import same, token

Frame = list[Any]
UNCHECKED: Any = object()


class Site(NamedTuple):
    """Tells one read from others. A library may skip some of a warm-up's reads in a capture."""

    name: str
    where: Location | None
    operands: tuple[tuple[tuple[int, ...], str], ...]
    """The shape and dtype of each array that it reads."""


Reads = Sequence[tuple[Site, Any]]


class Instruction(NamedTuple):
    target: int
    function: Callable[..., Any]
    operands: tuple[int, ...]
    expected: Any
    where: Location | None
    is_rare: bool = False
    """Whether it checks only what hardly ever changes, such as the type of a result."""


class SideExit(NamedTuple):
    """The point at which a call leaves a captured path, and which way it goes."""

    register: int
    where: Location | None
    outcome: Hashable
    is_continuous: bool = False
    """Whether the outcome is a float or an array's contents, which seldom come twice."""
    integer: int | None = None
    """The outcome itself, if the path goes by the very value of an integer."""


class GuardFailure(Exception):
    """A replay met an outcome that it was not captured for. Its work has been undone."""

    def __init__(self, script: Script, side_exit: SideExit, reads: Reads) -> None:
        self.script, self.side_exit, self.reads = script, side_exit, reads


class Script:
    def __init__(self) -> None:
        self.constants: Frame = []
        self.arguments: list[tuple[int, int]] = []
        """Each traced argument's register and leaf."""
        self.entered: int | None = None
        """The register for the locks and files that the replay has entered, and not yet left."""
        self.stages: list[list[Instruction]] = [[]]
        self.reads: dict[int, tuple[Site, int]] = {}
        """By stage, with the register that takes the value."""

    @property
    def last_check(self) -> int:
        """The last stage in which the call may take another path; -1 if it cannot."""
        checked = (at for at, stage in enumerate(self.stages) if any(map(_is_checked, stage)))
        return max(checked, default=-1)

    def last_branch(self, before: int) -> int:
        """Return the last stage ahead of another that has a check which is not rare, or else 0."""
        stages = enumerate(self.stages[:before])
        return max((at for at, each in stages if any(map(_is_branch, each))), default=0)

    def check_at(self, stage: int) -> Location | None:
        return next(each.where for each in self.stages[stage] if _is_checked(each))

    def start(self, leaves: Sequence[Any]) -> Frame | None:
        """None if the arguments lead down another path."""
        frame = self._frame(leaves) if self.arguments else self.constants.copy()
        return None if self.stages[0] and run(self.stages[0], frame, True) else frame

    def side_exit(self, leaves: Sequence[Any], reads: Reads) -> SideExit | None:
        """Where a call would leave this path, as far as the values read so far tell."""
        frame = self._frame(leaves)
        side_exit = run(self.stages[0], frame, True)
        for (stage, (site, register)), (seen, value) in zip(
            self.reads.items(), reads, strict=False
        ):
            if side_exit or site != seen:
                break
            frame[register] = value
            side_exit = run(self.stages[stage], frame, True)
        return side_exit

    def read_so_far(self, frame: Frame, stage: int) -> Reads:
        return [
            (site, frame[register]) for at, (site, register) in self.reads.items() if at <= stage
        ]

    def _frame(self, leaves: Sequence[Any]) -> Frame:
        frame = self.constants.copy()
        for register, leaf in self.arguments:
            frame[register] = leaves[leaf]
        return frame


def run(stage: list[Instruction], frame: Frame, may_exit: bool) -> SideExit | None:
    for target, function, operands, expected, where, _ in stage:
        try:
            frame[target] = value = function(*map(frame.__getitem__, operands))
        except Exception as error:
            if not may_exit:
                raise
            return SideExit(target, where, type(error).__name__)
        if expected is not UNCHECKED and value is not expected and not same(value, expected):
            is_continuous = isinstance(value, float | bytes)
            integer = value if type(value) is int else None
            return SideExit(target, where, hash(token(value)), is_continuous, integer)
    return None


def _is_checked(instruction: Instruction) -> bool:
    return instruction.expected is not UNCHECKED


def _is_branch(instruction: Instruction) -> bool:
    return _is_checked(instruction) and not instruction.is_rare


def types_in(value: Any) -> object:
    """Return all that the stand-ins for a value rely on: its types, lengths and shapes."""
    if type(value) is dict:
        return dict, *((key, types_in(each)) for key, each in value.items())
    if type(value) is np.ndarray:
        return np.ndarray, value.shape, value.strides, value.dtype
    return (type(value), *map(types_in, value)) if type(value) in (list, tuple) else type(value)
