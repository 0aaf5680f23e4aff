"""The device protocol on the host. Work runs at once, unless its stream is being captured."""

from __future__ import annotations

import ctypes
import itertools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from unigraph.backend import CaptureStatus, Extent, KernelSource, Launch, Layout, Node, calling_line
from unigraph.errors import CaptureError, UnsupportedError
from unigraph_cpu.graph import HostGraph, HostTimer, Work

_ALIGNMENT = 512


@dataclass(eq=False)
class _Capture:
    graph: HostGraph
    identifier: int
    tips: dict[int, frozenset[int]] = field(default_factory=dict)  # each stream's last nodes
    error: CaptureError | None = None


class HostEvent:
    def __init__(self, device: HostDevice) -> None:
        self._device = device
        self._point: tuple[_Capture, frozenset[int]] | None = None

    def record(self, stream: int) -> None:
        capture = self._device.captures.get(stream)
        self._point = (capture, capture.tips[stream]) if capture else None

    def hold_back(self, stream: int) -> None:
        if self._point is None:
            self._device.refuse_in_capture(stream, "it waited for work from outside the capture")
        elif self._point[0].tips:
            capture, tips = self._point
            self._device.captures[stream] = capture
            capture.tips[stream] = capture.tips.get(stream, frozenset()) | tips

    def synchronize(self) -> None:
        pass


class HostDevice:
    index = 0
    name = "host"
    is_host = True

    def __init__(self) -> None:
        self.captures: dict[int, _Capture] = {}
        self._memory: dict[int, np.ndarray[Any, Any]] = {}
        self._numbers = itertools.count(16)  # clear of CUDA's special handles

    def __repr__(self) -> str:
        return "the host"

    def create_stream(self) -> int:
        return next(self._numbers)

    def create_event(self) -> HostEvent:
        return HostEvent(self)

    def order(self, earlier: int, later: int) -> None:
        if earlier != later:
            event = HostEvent(self)
            event.record(earlier)
            event.hold_back(later)

    def synchronize(self, stream: int | None = None) -> None:
        for each in list(self.captures) if stream is None else [stream]:
            self.refuse_in_capture(each, "the host waited for the device")

    def refuse_in_capture(self, stream: int, cause: str) -> None:
        """Fail the stream's capture, if it has one, as the driver would."""
        if capture := self.captures.get(stream):
            error = CaptureError(
                f"The capture failed at {calling_line()}: {cause}. A capture records work without "
                "running it, so move this out of it."
            )
            capture.error = capture.error or error
            raise error

    def begin_capture(self, stream: int, mode: str) -> None:
        self.captures[stream] = _Capture(
            HostGraph(self), next(self._numbers), {stream: frozenset()}
        )

    def end_capture(self, stream: int) -> HostGraph:
        capture = self.captures[stream]
        joined = capture.graph.leaves() <= capture.tips[stream]
        while capture.tips:
            del self.captures[capture.tips.popitem()[0]]
        error, capture.error = capture.error, None
        if error:
            raise CaptureError(*error.args) from error
        if not joined:
            raise CaptureError(
                "A stream was forked from the capture and never joined. "
                "Make the captured stream wait for it before the end."
            )
        return capture.graph

    def capture_status(self, stream: int) -> CaptureStatus:
        capture = self.captures.get(stream)
        if capture is None:
            return CaptureStatus.NONE
        return CaptureStatus.INVALIDATED if capture.error else CaptureStatus.ACTIVE

    def capture_id(self, stream: int) -> int | None:
        capture = self.captures.get(stream)
        return capture.identifier if capture and not capture.error else None

    def captured_nodes(self, stream: int) -> int:
        capture = self.captures.get(stream)
        return len(capture.graph) if capture and not capture.error else 0

    def timer(self, graph: HostGraph) -> HostTimer:
        return graph.timer()

    def first_error(self, stream: int) -> CaptureError | None:
        return self.captures[stream].error

    def relaxed(self) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, nbytes: int) -> int:
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        address = int(memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT)
        self._memory[address] = memory
        return address

    def free(self, address: int) -> None:
        del self._memory[address]

    def used_memory(self) -> int:
        return sum(memory.size for memory in tuple(self._memory.values()))

    def allocation_at(self, address: int) -> Extent | None:
        return None

    def submit(self, stream: int, node: Node, work: Work) -> None:
        if capture := self.captures.get(stream):
            capture.tips[stream] = frozenset([capture.graph.add(node, work, capture.tips[stream])])
        else:
            work()

    def hold(self, stream: int, owner: object) -> None:
        """Keep an object alive for as long as the graph that the stream is capturing."""
        self.captures[stream].graph.held.append(owner)

    def copy(self, destination: Layout, source: Layout, stream: int) -> None:
        if source.nbytes:
            node = Node("memcpy", "device to device", nbytes=source.nbytes)
            self.submit(
                stream, node, partial(np.copyto, destination.host_view(), source.host_view())
            )

    def zero(self, extent: Extent, stream: int) -> None:
        if nbytes := extent.stop - extent.start:
            work = partial(ctypes.memset, extent.start, 0, nbytes)
            self.submit(stream, Node("memset", nbytes=nbytes), work)

    def upload(self, address: int, source: np.ndarray[Any, Any], stream: int) -> None:
        self.refuse_in_capture(stream, "host data was uploaded")
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, extent: Extent, stream: int) -> np.ndarray[Any, Any]:
        self.refuse_in_capture(stream, "an array was read on the host")
        return (
            Layout.row_major(extent.start, (extent.stop - extent.start,), "uint8", 0)
            .host_view()
            .copy()
        )

    def launch(self, kernel: KernelSource, launch: Launch, stream: int) -> None:
        reference = kernel.reference
        if reference is None:
            raise UnsupportedError(
                f"The cpu backend cannot run CUDA C. Give Kernel {kernel.name!r} a reference= "
                "function that does the same with NumPy."
            )
        values = [
            each.host_view() if isinstance(each, Layout) else each for each in launch.arguments
        ]
        node = Node("kernel", kernel.name, launch.grid, launch.block, launch.shared_bytes)
        self.submit(stream, node, partial(reference, *values))
