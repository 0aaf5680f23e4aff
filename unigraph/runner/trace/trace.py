"""What one call did. A capture follows a trace and gives a fuller one, which passes rewrite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from unigraph.backend import Extent
from unigraph.capture.outcome import Outcome
from unigraph.fusion.dataflow import Dataflow
from unigraph.fusion.kernel import FusedKernel
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import Site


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


class FusionPlan(NamedTuple):
    """The kernels that a capture is to launch in place of runs of operators."""

    flow: Dataflow
    kernels: Mapping[int, FusedKernel]
    """By each step that one stands in for."""


class EagerResult(NamedTuple):
    """What an eager function returned. A capture makes no such call, and goes by this."""

    name: str
    outcome: Outcome
    held: list[int]
    """The result's new arrays that something else holds too, by position."""
    moved: frozenset[int] = frozenset()
    """The carried slots that the function has changed, or says it may, by position."""
    reached: frozenset[int] = frozenset()
    """Those that it could reach. For an eager method, that is all that it is taken to read."""
    is_method: bool = False


class HostTrace(NamedTuple):
    """A call's traffic with the host. A capture has no real values, and goes by these."""

    outcomes: Mapping[Site, Sequence[Outcome]] = MappingProxyType({})
    uploads: frozenset[int] = frozenset()
    """A digest of each."""
    reads_numbers: bool = False
    may_be_traced: bool = True


@dataclass(frozen=True)
class Trace:
    operators: tuple[Operator, ...] = ()
    """Only a capture lists them, and only if they may be rearranged."""
    flow: Dataflow | None = None
    """Likewise, and only if they are to be fused."""
    fusion: FusionPlan | None = None
    feeds: int = 0
    """How many of its calls take changing numbers, and might be fused."""
    fused_feeds: frozenset[int] = frozenset()
    """Those that fused kernels are to do. A capture that has no plan for them is a dry one."""
    is_undoable: bool = False
    """Whether its nodes were read back, and showed that a dry run would leave no effect."""
    breaks: tuple[EagerResult, ...] = ()
    host: HostTrace = HostTrace()  # noqa: RUF009
    mutations: tuple[Change, ...] = ()
    """What it did to Python's state."""
    rebound: tuple[Slot, ...] = ()
    """The slots that it rebound or added to, if that is all that it did to Python's state."""
    moved_by_methods: tuple[Slot, ...] = ()
    """Those that its eager methods may change at any call, and that are not carried."""
    may_edit: bool = False
    """Whether a replay can repeat changes to the containers among its arguments."""
    is_differentiable: bool = False
    tracks_gradients: bool = False
    uses_extensions: bool = False
    """Whether it ran operators whose kernels may be anyone's."""
    reveals_capture: bool = False
    """Whether libraries that ask are told of the capture, since their eager path failed in one."""

    @property
    def is_scheduled(self) -> bool:
        return any(each.stream is not None for each in self.operators)

    @property
    def is_rewritten(self) -> bool:
        return self.is_scheduled or self.fusion is not None or bool(self.fused_feeds)
