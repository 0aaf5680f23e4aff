"""A captured call as a list of ops, which each pass takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from unigraph.capture.ops import Op, Value
from unigraph.fusion.dataflow import Dataflow
from unigraph.fusion.kernel import FusedKernel


class Fusion(NamedTuple):
    """What the fusion pass needs to know of a trace, and what it has planned."""

    flow: Dataflow | None = None
    """Each operator's formula. None if the operators could not all be followed."""
    kernels: Mapping[int, FusedKernel] | None = None
    """By each step of the flow that one stands in for."""
    feeds: int = 0
    """How many calls take changing numbers, and might be fused."""
    fused_feeds: frozenset[int] = frozenset()
    """Those that the kernels are to do. A capture that has no kernels for them is a dry one."""


@dataclass(frozen=True)
class Trace:
    inputs: Mapping[int, Value] = field(default_factory=dict)
    """The buffers that a replay copies arguments into, by the argument's leaf."""
    ops: tuple[Op, ...] = ()
    outputs: Mapping[int, Value] = field(default_factory=dict)
    """The new arrays that a replay copies out, by their position in the result."""
    is_closed: bool = False
    """Whether running its ops again would make the whole graph, so that no Python is needed."""
    is_movable: bool = False
    """Whether its operators may be put on other streams."""
    is_undoable: bool = False
    """Whether all that it writes is known, so that a trial leaves no effect."""
    fusion: Fusion = Fusion()  # noqa: RUF009

    @property
    def is_scheduled(self) -> bool:
        return any(each.stream is not None for each in self.ops)

    @property
    def is_rewritten(self) -> bool:
        return self.is_scheduled or bool(self.fusion.kernels or self.fusion.fused_feeds)
