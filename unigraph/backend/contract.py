"""What a backend supplies: only what its framework alone can. Policy is the core's."""

from __future__ import annotations

import functools
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from unigraph.backend.semantics import Semantics
from unigraph.backend.stream import Stream
from unigraph.driver.gpu import GpuDevice, primary_gpu
from unigraph.driver.layout import Extent, Layout
from unigraph.driver.protocol import Device, Graph
from unigraph.errors import UnsupportedError

if TYPE_CHECKING:
    from unigraph.backend.array import Array


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can do. Asking for anything else raises `UnsupportedError`."""

    raw_graphs: bool = True
    """Graphs are the driver's: they have raw handles, and their pointers can be replaced."""
    foreign_memory: bool = True
    """Its arrays can view memory that it did not allocate."""
    foreign_streams: bool = True
    """A stream that it did not make can become its current stream."""
    thread_streams: bool = True
    """Each thread has its own current stream, so others may work during a capture."""
    watches_operators: bool = False
    """`graphed` sees its operators. If not, they count as writing all that the call can reach."""


class Storage(NamedTuple):
    """The block that an array is a view of, and what to hold so that it stays allocated."""

    extent: Extent
    owner: object


class Replayer(Protocol):
    """The framework's part in each replay of a graph that draws random numbers."""

    launches_itself: bool
    """It ignores `launch` and runs an executable graph of its own, which the core can't edit."""

    def replay(self, stream: Stream, launch: Callable[[int], None]) -> None: ...


@dataclass(frozen=True)
class Recorded:
    """A finished recording. The core owns `graph`, and calls `release` after closing it."""

    graph: Graph
    release: Callable[[], None] = lambda: None
    replayer: Replayer | None = None
    caveat: str | None = None
    """How replays would differ from eager runs, and the remedy. It makes the capture fail."""
    hazard: Callable[[], str | None] | None = None
    """Asked before each replay: what has made the graph unsafe to launch, if anything has."""


class Recording(Protocol):
    def allocated(self, storage: int) -> bool:
        """Whether this recording allocated the live block at an address. False if unsure."""

    def end(self) -> Recorded:
        """Stop capturing and routing allocations.

        This is never asked to end a dead capture: the core first swaps in an empty one. If it
        raises, the core does that and calls it once more.
        """


class MemoryPool(Protocol):
    """Memory for captures.

    It may also have `extents()`, which lists all that memory, or gives None. Without a list, eager
    breaks cannot be combined with borrowed results or a shared pool.
    """

    def begin(self, stream: Stream, mode: str) -> Recording:
        """Start capturing `stream`, which is current, with its allocations routed here."""

    def reserved_bytes(self) -> int: ...

    def close(self) -> None:
        """Give back the memory. Arrays that are still alive must stay valid."""


class Backend(ABC):
    """A framework. The constructor raises `BackendUnavailableError` if it cannot run here."""

    name: ClassVar[str]
    capabilities = Capabilities()

    def __repr__(self) -> str:
        return f"<unigraph backend {self.name!r}>"

    @functools.cached_property
    def semantics(self) -> Semantics:
        """Assign a subclass if the framework has modes, gradients or random state."""
        return Semantics(self)

    def caveats(self) -> list[str]:
        """Faults of this installation that `doctor` should show."""
        return []

    # Devices and streams

    @abstractmethod
    def device(self, index: int) -> Device: ...

    @abstractmethod
    def current_device(self) -> int: ...

    def device_index(self, device: Any) -> int:
        """The index that an int, a name such as "cuda:1" or a framework's device means."""
        if device is None:
            return self.current_device()
        if type(device) is int:
            return self.device(device).index
        for attribute in ("id", "device_id"):
            device = getattr(device, attribute, device)
        if hasattr(device, "__index__") and not isinstance(device, bool):
            return self.device(operator.index(device)).index
        match = re.fullmatch(r"(?:place\()?([a-z_]+)(?::(\d+))?\)?", str(device).strip().lower())
        if not match:
            raise ValueError(f"{device!r} is not a device. Give an index, or a name like 'cuda:0'.")
        index = self.current_device() if match[2] is None else int(match[2])
        if match[1] not in ("cuda", "gpu") and not (
            match[1] == "cpu" and self.device(index).is_host
        ):
            raise UnsupportedError(
                f"The {self.name} backend cannot use {device}. Choose an NVIDIA GPU."
            )
        return self.device(index).index

    @abstractmethod
    def current_stream(self, device: int) -> Stream: ...

    def stream_handle(self, device: int) -> int:
        """The current stream's handle. Every replay asks, so make it quick."""
        return self.current_stream(device).handle

    @abstractmethod
    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[object]:
        """Make the device and the stream current, and restore both."""

    def create_stream(self, device: int) -> Stream:
        return Stream(self.device(device).create_stream(), lasting=True)

    @abstractmethod
    def create_pool(self, device: Device) -> MemoryPool: ...

    def release_cache(self, device: int, only_if_short: bool) -> None:  # noqa: B027
        """Give the allocator's unused memory back to the driver, so that a pool can have it.

        Each capture begins by calling this with `only_if_short`, so be quick if there is room.
        """

    def capturing(self) -> AbstractContextManager[object]:
        """Surrounds a whole capture, which eager breaks may cut into several recordings."""
        return nullcontext()

    # Arrays

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether the value is one of this backend's device arrays.

        Guards ask this of any object, so test `type(value)`: `isinstance` may run its code.
        """

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        """A row-major array for the current stream; of the type of `like` if there is a choice."""

    @abstractmethod
    def adopt(self, view: Array) -> Any:
        """The backend's own array over the same memory, keeping `view` alive."""

    @abstractmethod
    def storage(self, array: Any) -> Storage: ...

    def allocation_at(self, address: int, device: int) -> Extent | None:
        """The smallest known range that holds all of the array at an address."""
        return self.device(device).allocation_at(address)


class GpuBackend(Backend):
    """A framework built on the CUDA runtime, and so on each device's primary context."""

    def device(self, index: int) -> GpuDevice:
        return primary_gpu(index)
