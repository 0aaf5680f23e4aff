"""Why a call runs eagerly."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from unigraph.location import Location, calling_line

EFFECT_REMEDY = "Move that out of the function, or into a ug.eager function"


class Code(enum.Enum):
    """What a fallback is about."""

    ARGUMENT = enum.auto()
    RESULT = enum.auto()
    STATE = enum.auto()
    EFFECT = enum.auto()
    PLACEMENT = enum.auto()
    GRADIENTS = enum.auto()
    BREAK = enum.auto()
    HOST = enum.auto()
    PADDING = enum.auto()
    CAPTURE = enum.auto()
    UNFORESEEN = enum.auto()
    STRAY_WORK = enum.auto()
    MISMATCH = enum.auto()
    LIMIT = enum.auto()


@dataclass(frozen=True)
class Fallback:
    code: Code
    reason: str
    remedy: str = ""
    where: Location | None = None
    may_pass: bool = False
    """Another try, after an eager call, may succeed."""
    stops_parts: bool = False
    """Whether the function's modules would meet the same obstacle."""

    def __post_init__(self) -> None:
        if self.remedy and not self.where:
            object.__setattr__(self, "where", calling_line())

    @property
    def summary(self) -> str:
        return f"{self.reason} ({self.where})" if self.where else self.reason

    def __str__(self) -> str:
        return " ".join(f"{part.rstrip('.')}." for part in (self.summary, self.remedy) if part)


class Refusal(Exception):
    """Carries a fallback up from deep in a check, before the call has had any effect.

    Warm-up, capture and dispatch turn it back into a value. The user never sees it.
    """

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(fallback.reason)
        self.fallback = fallback


def refusal(code: Code, reason: str, remedy: str = "", where: Location | None = None) -> Refusal:
    return Refusal(Fallback(code, reason, remedy, where))


BUSY = Fallback(Code.LIMIT, "another thread is using its state", may_pass=True)
