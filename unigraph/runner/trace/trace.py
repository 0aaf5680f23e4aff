"""What one call did. A capture follows a trace and gives a fuller one, which passes rewrite."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from unigraph.backend import Extent
from unigraph.capture.outcome import Outcome
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.rebinding import Place


class Operator(NamedTuple):
    """One whose memory is all known. That goes by whole blocks, which never overlap."""

    name: str
    reads: frozenset[Extent]
    writes: frozenset[Extent]
    allocations: frozenset[Extent]
    follows_barrier: bool
    """Whether work that cannot be seen into comes just before it."""
    stream: int | None = None
    """The branch that a pass has put it on."""


class EagerResult(NamedTuple):
    """What an eager function returned. A capture makes no such call, and goes by this."""

    name: str
    outcome: Outcome
    held: list[int]
    """The result's new arrays that something else holds too, by position."""


@dataclass(frozen=True)
class Trace:
    operators: tuple[Operator, ...] = ()
    """Only a capture lists them, and only if they may be rearranged."""
    breaks: tuple[EagerResult, ...] = ()
    mutations: tuple[Change, ...] = ()
    """What it did to Python's state."""
    rebound: tuple[Place, ...] = ()
    """Where it put new arrays, if that is all that it did to Python's state."""
    is_differentiable: bool = False
    tracks_gradients: bool = False
    uses_extensions: bool = False
    """Whether it ran operators whose kernels may be anyone's."""

    @property
    def is_scheduled(self) -> bool:
        return any(each.stream is not None for each in self.operators)
