"""Recorded host work, with the shape of a CUDA graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from unigraph.backend import Graph, Move, Node, Topology
from unigraph.errors import UnsupportedError

if TYPE_CHECKING:
    from unigraph_cpu.device import HostDevice

Work = Callable[[], object]


class HostGraph:
    handle = 0

    def __init__(self, device: HostDevice) -> None:
        self._device = device
        self._work: list[Work] = []
        self._nodes: list[Node] = []
        self.edges: list[tuple[int, int]] = []
        self.held: list[object] = []

    def add(self, node: Node, work: Work, after: frozenset[int]) -> int:
        index = len(self._nodes)
        self._nodes.append(node)
        self._work.append(work)
        self.edges += ((earlier, index) for earlier in sorted(after))
        return index

    def leaves(self) -> set[int]:
        return set(range(len(self))) - {earlier for earlier, _ in self.edges}

    def __len__(self) -> int:
        return len(self._nodes)

    def topology(self, bodies: bool = False) -> Topology:
        return Topology(list(self._nodes), sorted(self.edges))

    def uses_host(self) -> bool:
        return False  # its copies are all from the device to the device

    def part(self, nodes: Sequence[int]) -> HostGraph:
        part, places = HostGraph(self._device), {at: place for place, at in enumerate(nodes)}
        part._nodes, part._work = [self._nodes[n] for n in nodes], [self._work[n] for n in nodes]
        part.edges = [(places[a], places[b]) for a, b in self.edges if a in places and b in places]
        return part

    def instantiate(self) -> HostExecutable:
        return HostExecutable(self._device, tuple(self._work))

    def update_key(self) -> Hashable:
        return tuple((each.kind, each.name) for each in self._nodes)

    def timer(self) -> HostTimer:
        return HostTimer(tuple(self._work))

    def moved(self, moves: Sequence[Move]) -> Graph:
        raise UnsupportedError("A rehearsed graph has no pointers to replace. Use a GPU backend.")

    def close(self) -> None:
        self._work.clear()
        self.held.clear()


class HostExecutable:
    handle = 0

    def __init__(self, device: HostDevice, work: tuple[Work, ...]) -> None:
        self._device = device
        self._work = work

    def launch(self, stream: int) -> None:
        self._device.refuse_in_capture(stream, "a graph was launched")
        for work in self._work:
            work()

    def update(self, graph: HostGraph) -> bool:
        self._work = graph.instantiate()._work
        return True

    def close(self) -> None:
        self._work = ()


class HostTimer:
    def __init__(self, work: tuple[Work, ...]) -> None:
        self._work = work
        self._times: list[float] = []

    def launch(self, stream: int) -> None:
        self._times = []
        for work in self._work:
            start = time.perf_counter()
            work()
            self._times.append((time.perf_counter() - start) * 1e6)

    def times(self) -> list[float]:
        return self._times

    def close(self) -> None:
        self._work = ()
