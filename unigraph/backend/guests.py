"""Libraries that join a capture which another backend leads."""

from __future__ import annotations

import functools
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Protocol

from unigraph.backend import registry
from unigraph.backend.arena import ArenaPool
from unigraph.backend.contract import Backend, Recorded
from unigraph.backend.stream import Stream
from unigraph.driver.protocol import Device, Graph
from unigraph.location import warn


class Visit(Protocol):
    """A guest's part in one recording."""

    @property
    def is_used(self) -> bool:
        """Once it has left: whether the graph is known to hold work of the guest's."""

    def allocated(self, storage: int) -> bool:
        """Whether it allocated the live block at an address. False if unsure."""

    def leave(self, graph: Graph) -> Recorded:
        """Stop routing allocations, and say what the finished graph needs."""

    def discard(self) -> None:
        """The same, for a recording that never began."""


class GuestPool(Protocol):
    def join(self, stream: Stream) -> Visit:
        """Route this thread's allocations here. The leader is about to capture `stream`."""

    def reserved_bytes(self) -> int: ...

    def close(self) -> None: ...


class Guest(ABC):
    """Register a subclass in the group `unigraph.guests`, under the name of the library's module.

    Once that module has been imported, the guest joins each capture that it does not lead.
    """

    backend: Backend | None = None
    """The one that owns its arrays, if those may be arguments, results and state in `graphed`."""
    machinery: tuple[str, ...] = ()
    """Prefixes of its modules, such as "numba.cuda.", whose state and callees change no result."""

    def can_join(self, device: Device) -> bool:
        return not device.is_host

    @abstractmethod
    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[object]:
        """Make the stream the library's current one, on this thread."""

    def stream_handle(self, device: int) -> int | None:
        """Of its current stream, with which replays are ordered. None to order nothing."""
        return self.backend.stream_handle(device) if self.backend else None

    def create_pool(self, device: Device) -> GuestPool:
        """The default suits a library that allocates nothing."""
        return ArenaPool(device, lambda _: nullcontext())


class BackendGuest(Guest):
    """For a library that can also lead."""

    def __init__(self, name: str) -> None:
        self._name = name

    def can_join(self, device: Device) -> bool:
        self.backend = self.backend or registry.try_load(self._name)
        # In a context of the caller's own, the library's memory would not be valid.
        return bool(self.backend and self.backend.device(device.index) is device)

    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[object]:
        assert self.backend
        return self.backend.use_stream(stream, device)


_streams_aside: dict[Device, Stream] = {}
_BUILT_IN = {
    "torch": "unigraph_torch.guest:TorchGuest",
    "cupy": "unigraph_cupy.guest:CupyGuest",
    "numba.cuda": "unigraph_cuda.numba_guest:NumbaGuest",
}
_BUILT_IN_ON_HOST = {
    "torch": "unigraph_cpu.guests:TorchGuest",
    "paddle": "unigraph_cpu.guests:PaddleGuest",
}


@functools.cache
def _plugged() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow, so not at import

    return {point.name: point.value for point in entry_points(group="unigraph.guests")}


@functools.cache
def _load(module: str, target: str) -> Guest | None:
    try:
        guest: Guest = pkgutil.resolve_name(target)()
    except Exception as error:  # a broken library may raise anything
        warn(f"{module} cannot join captures: loading {target} raised {error!r}. Repair it.")
        return None
    return guest


def guests_of(leader: Backend, device: Device) -> dict[str, Guest]:
    """Those that would join now, by the name of their module."""
    targets = _plugged() | (_BUILT_IN_ON_HOST if device.is_host else _BUILT_IN)
    found = (
        (module, _load(module, target))
        for module, target in targets.items()
        if module != leader.name and sys.modules.get(module)
    )
    return {
        module: guest
        for module, guest in found
        if guest and guest.can_join(device) and guest.backend is not leader
    }


def is_guest(backend: Backend, leader: Backend, device: int) -> bool:
    guests = guests_of(leader, leader.device(device)).values()
    return any(each.backend is backend for each in guests)


def stream_aside(device: Device) -> Stream:
    """For a moment's work outside the capture. The default stream might wait for the captured."""
    if device not in _streams_aside:
        with device.relaxed():
            _streams_aside[device] = Stream(device.create_stream(), lasting=True)
    return _streams_aside[device]


def other_streams(guests: Sequence[Guest], device: int, stream: int) -> set[int]:
    """The guests' current streams, but for that one."""
    return {each for guest in guests if (each := guest.stream_handle(device)) is not None} - {
        stream
    }


@contextmanager
def ordered_with(
    guests: Sequence[Guest], device: Device, stream: Stream, also: Iterable[int] = ()
) -> Iterator[None]:
    """Put the block's work on `stream` after the guests' earlier work, and before their later.

    The streams in `also` are ordered in the same way.
    """
    others = other_streams(guests, device.index, stream.handle).union(also)
    for other in others:
        device.order(other, stream.handle)
    try:
        yield
    finally:
        for other in others:
            device.order(stream.handle, other)


@contextmanager
def all_on(guests: Sequence[Guest], device: Device, stream: Stream) -> Iterator[None]:
    with ordered_with(guests, device, stream), ExitStack() as stack:
        for guest in guests:
            stack.enter_context(guest.use_stream(stream, device.index))
        yield
