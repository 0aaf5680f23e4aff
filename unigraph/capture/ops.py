"""The one record of what a capture did: a list of ops, and the values that pass between them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from unigraph.backend import Extent, Layout
from unigraph.fusion.expression import Target
from unigraph.location import Location


class Buffer(NamedTuple):
    """One allocation. A pool reuses its memory, so two buffers may have the same extent."""

    extent: Extent
    birth: int | None = None
    """How many the capture had allocated before it. None if it was not seen to allocate this."""


class Value(NamedTuple):
    """An array as an op saw it."""

    buffer: Buffer
    layout: Layout


class Kind(enum.Enum):
    OPERATOR = "operator"
    """One of the framework's own, which touches only its values, and runs on any stream."""
    KERNEL = "kernel"
    """Work that unigraph has launched itself, such as a `ug.Kernel` or a copy."""
    OPAQUE = "opaque"
    """A custom operator, which may touch more than its values."""
    HOST_CALL = "host call"
    """An operator that each replay runs between two segments, such as `item()`."""
    EAGER_CALL = "eager call"
    """A function that each replay calls between two segments."""
    CHECK = "check"
    """A test of a host value. A replay that fails it is undone, and takes another path."""


class Op(NamedTuple):
    kind: Kind
    name: str | None
    where: Location | None
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    """The arguments that it may write."""
    results: tuple[Value, ...] = ()
    step: int = 0
    nodes: range = range(0)
    """The graph nodes that it added to its segment. Those of an inner op count as the outer's."""
    allocations: Sequence[Extent] = ()
    """The blocks that were allocated since the last op that had nodes."""
    stream: int | None = None
    """The branch that a pass has put it on."""
    target: Target | None = None
    """Runs the op again on other memory. It is set only in a closed trace."""

    @property
    def new_buffers(self) -> set[Buffer]:
        return buffers_of(self.results) - buffers_of(self.reads)


def buffers_of(values: Iterable[Value]) -> set[Buffer]:
    return {each.buffer for each in values if each.layout.nbytes}


def written_by(ops: Iterable[Op]) -> Iterator[Extent]:
    """Yield the memory of the arguments that the ops may write."""
    return (value.layout.extent for op in ops for value in op.writes)


def operators_in(ops: Iterable[Op]) -> list[tuple[Op, bool]]:
    """Return the framework's own operators, each with whether other work comes just before it."""
    found, end = [], (0, 0)
    for op in ops:
        if op.kind is Kind.OPERATOR:
            found.append((op, (op.step, op.nodes.start) != end))
            end = op.step, op.nodes.stop
    return found


@functools.lru_cache(maxsize=1 << 14, typed=True)
def shared(value: Any) -> Any:
    """Return one object for equal ones. The graphs of one model list the same weights and lines."""
    return value
