"""What the core asks of a device. GPUs implement it here, and the `cpu` backend imitates it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from unigraph.driver.layout import Extent, Layout

Dim3 = tuple[int, int, int]
KernelArgument = Layout | np.generic
"""An array, or a scalar of the parameter's exact type. A raw pointer is a `uint64`."""


class CaptureStatus(enum.IntEnum):
    NONE = 0
    ACTIVE = 1
    INVALIDATED = 2


@dataclass(frozen=True, slots=True)
class Node:
    """One node of a graph. A kernel's `name` is its symbol, still mangled."""

    kind: str
    name: str = ""
    grid: Dim3 | None = None
    block: Dim3 | None = None
    shared_bytes: int = 0
    nbytes: int | None = None
    bodies: tuple[Topology, ...] = ()


class Topology(NamedTuple):
    nodes: list[Node]
    edges: list[tuple[int, int]]  # indices into `nodes`: (earlier, later)


@dataclass(frozen=True, slots=True)
class KernelSource:
    source: str
    name: str
    reference: Callable[..., object] | None
    options: tuple[str, ...] = ()
    """NVRTC's."""
    starts_early: bool = False
    """Whether it waits by itself for the kernel before it: a programmatic dependent launch."""


class Launch(NamedTuple):
    grid: Dim3
    block: Dim3
    shared_bytes: int
    arguments: Sequence[KernelArgument]


class KernelCall(NamedTuple):
    """What a graph's kernel node launches."""

    name: str
    function: int
    """The driver's handle."""
    arguments: Sequence[bytes]
    grid: Dim3
    block: Dim3
    shared_bytes: int


class Move(NamedTuple):
    """Uses of the address `old.start` become uses of `new`."""

    old: Extent
    new: int


class Executable(Protocol):
    @property
    def handle(self) -> int: ...

    def launch(self, stream: int) -> None: ...

    def update(self, graph: Any) -> bool:
        """Have later launches do the work of a graph with the same `update_key`, and return True.

        Return False if the driver refuses. Then launch nothing until an update has worked.
        """

    def close(self) -> None: ...


class Timer(Protocol):
    """Launches a graph's work as its executable would, and times each node."""

    def launch(self, stream: int) -> None: ...

    def times(self) -> list[float]:
        """Microseconds, in the order of the topology, once the launch has finished."""

    def close(self) -> None: ...


class Graph(Protocol):
    @property
    def handle(self) -> int: ...

    def __len__(self) -> int: ...

    def topology(self, bodies: bool = False) -> Topology:
        """`bodies` also reads the graphs inside child-graph and conditional nodes."""

    def uses_host(self) -> bool:
        """Return whether a node copies to or from the host, or calls back into it."""

    def instantiate(self) -> Executable: ...

    def update_key(self) -> Hashable:
        """Return what another graph must have too, if its executable is to be updated to this."""

    def moved(self, moves: Sequence[Move]) -> Graph:
        """A copy with other addresses; `UnsupportedError` if a use could have been missed."""

    def close(self) -> None: ...


class Event(Protocol):
    def record(self, stream: int) -> None: ...

    def hold_back(self, stream: int) -> None:
        """Make the stream's later work wait for the work that was recorded."""

    def synchronize(self) -> None: ...


class Device(Protocol):
    """Streams are handles; 0 is the default stream."""

    index: int
    name: str
    is_host: bool

    def create_stream(self) -> int:
        """A stream that does not wait for the default one, and lives as long as the device."""

    def create_event(self) -> Event: ...

    def order(self, earlier: int, later: int) -> None:
        """Make the `later` stream wait for what the `earlier` one holds now."""

    def synchronize(self, stream: int | None = None) -> None: ...

    def begin_capture(self, stream: int, mode: str) -> None: ...

    def end_capture(self, stream: int) -> Graph:
        """The recorded graph, or `CaptureError`. Either way the stream stops capturing."""

    def capture_status(self, stream: int) -> CaptureStatus: ...

    def capture_id(self, stream: int) -> int | None:
        """The same number for all streams of one healthy capture."""

    def captured_nodes(self, stream: int) -> int:
        """How many the stream's capture has so far; 0 if it has no healthy one."""

    def timer(self, graph: Any) -> Timer: ...

    def first_error(self, stream: int) -> BaseException | None:
        """What invalidated the stream's capture, if the device knows."""

    def relaxed(self) -> AbstractContextManager[object]:
        """Let this thread allocate and free without harming any capture."""

    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None: ...

    def used_memory(self) -> int:
        """The bytes that are allocated on the device."""

    def allocation_at(self, address: int) -> Extent | None: ...

    def copy(self, destination: Layout, source: Layout, stream: int) -> None:
        """Copy between arrays of one shape and dtype that do not overlap."""

    def zero(self, extent: Extent, stream: int) -> None: ...

    def upload(self, address: int, source: np.ndarray[Any, Any], stream: int) -> None:
        """Copy contiguous host bytes. The source may be changed as soon as this returns."""

    def download(self, extent: Extent, stream: int) -> np.ndarray[Any, Any]:
        """Wait for the stream, and return the bytes."""

    def launch(self, kernel: KernelSource, launch: Launch, stream: int) -> None: ...
