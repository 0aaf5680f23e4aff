"""The steps of a capture that are graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from unigraph.backend import Device, GpuDevice, GpuGraph, Graph, Move, Recorded, Stream
from unigraph.backend.capture_lock import capture_lock
from unigraph.driver import conditionals, flow
from unigraph.driver.host_flow import DivisibleGraph, HostFlow
from unigraph.driver.protocol import Executable
from unigraph.errors import UnsupportedError


class Segment:
    """A step that is one graph."""

    def __init__(self, recorded: Recorded) -> None:
        self.graph = recorded.graph
        self.replayer = recorded.replayer
        self.caveat, self.hazard = recorded.caveat, recorded.hazard
        self.is_empty = not len(self.graph)
        self.executable: Executable | None = None
        self._release = recorded.release

    @property
    def is_editable(self) -> bool:
        return not (self.replayer and self.replayer.launches_itself)

    @property
    def launched_graph(self) -> Graph:
        return self.graph

    def instantiate(self) -> None:
        if self.is_editable:
            self._swap(self.graph.instantiate())

    def note_edit(self, positions: Sequence[int]) -> None:
        """`graph` has been edited, and each node's work has a new position."""

    def launch(self, stream: Stream, instead: Callable[[int], None] | None = None) -> None:
        """`instead` launches another executable of the same work."""
        if self.replayer and not (instead and self.replayer.launches_itself):
            # A capture takes over the framework's random generators.
            capture_lock.run_briefly(self.replayer.replay, stream, instead or self._launch)
        elif not self.is_empty:
            (instead or self._launch)(stream.handle)

    def _launch(self, stream: int) -> None:
        assert self.executable
        self.executable.launch(stream)

    def move(self, moves: Sequence[Move]) -> None:
        if not self.is_editable:
            raise UnsupportedError(
                "The framework replays this graph itself, since it draws random numbers or "
                "allocates memory, so its pointers cannot be replaced. Copy the new data into the "
                "old array."
            )
        graph = self.graph.moved(moves)
        try:
            self._swap(graph.instantiate())
            self.graph, graph = graph, self.graph
        finally:
            graph.close()

    def _swap(self, executable: Executable | None) -> None:
        self.executable, old = executable, self.executable
        if old:
            old.close()  # the driver lets launches in flight finish

    def close(self) -> None:
        self._swap(None)
        self.graph.close()
        self._release()


class FlowSegment(Segment):
    """One with loops or branches. Its `graph` is the flat one, which must never be launched."""

    def __init__(self, recorded: Recorded, device: Device, block: flow.Block) -> None:
        super().__init__(recorded)
        self.block, self._device = block, device
        self._assembled: Graph | None = None

    @property
    def launched_graph(self) -> Graph:
        return self.graph if self._assembled is None else self._assembled

    def instantiate(self) -> None:
        if not self.is_editable:
            raise UnsupportedError(
                "The framework would replay this graph itself, since it draws random numbers or "
                "allocates memory, and it cannot replay loops and branches. Move that work out of "
                "the capture."
            )
        self._swap(None)  # the driver allows one executable of such a graph at a time
        device, flat = self._device, self.graph
        if isinstance(device, GpuDevice) and isinstance(flat, GpuGraph):
            if self._assembled is None:
                self._assembled = conditionals.assemble(device, flat, self.block)
            self._swap(self._assembled.instantiate())
        else:
            self._swap(HostFlow(cast(DivisibleGraph, flat), self.block))

    def note_edit(self, positions: Sequence[int]) -> None:
        self.block = flow.renumbered(self.block, positions)
        self._disassemble()

    def move(self, moves: Sequence[Move]) -> None:
        raise UnsupportedError(
            "The pointers of a graph with loops or branches cannot be replaced. Copy the new data "
            "into the old array."
        )

    def _disassemble(self) -> None:
        self._swap(None)
        graph, self._assembled = self._assembled, None
        if graph is not None:
            graph.close()

    def close(self) -> None:
        self._disassemble()
        super().close()
