"""Times each node, in a copy of the graph that runs them one by one, with an event after each."""

from __future__ import annotations

import functools
import graphlib
import itertools
import statistics
from contextlib import ExitStack, closing
from typing import Any

from unigraph.driver import nodes
from unigraph.driver.api import DriverError, call
from unigraph.driver.context import Context
from unigraph.driver.graph import GpuGraph
from unigraph.driver.protocol import Device, KernelSource, Launch
from unigraph.errors import UnsupportedError

_NOTHING = KernelSource(
    'extern "C" __global__ void unigraph_nothing() {}', "unigraph_nothing", None
)
_PROBES, _ROUNDS = 256, 7


class GpuTimer:
    """`overhead` is what an event adds to a node's time, in microseconds."""

    def __init__(self, context: Context, graph: GpuGraph, overhead: float) -> None:
        self._context, self._overhead = context, overhead
        with ExitStack() as cleanup, context.entered():
            try:
                copy = cleanup.enter_context(closing(graph.clone()))
            except DriverError as error:
                raise UnsupportedError(
                    "A graph with conditional or memory nodes cannot be copied, and so not "
                    "profiled. Profile its parts, or use Nsight Systems."
                ) from error
            self._events = [_event(cleanup) for _ in range(len(copy) + 1)]
            self._order = self._chain(copy.handle)
            self._executable = cleanup.enter_context(closing(copy.instantiate()))
            self._cleanup = cleanup.pop_all()

    def _chain(self, graph: int) -> list[int]:
        handles = nodes.handles(graph)
        sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(handles)), ()))
        for earlier, later in nodes.edges(handles):
            sorter.add(later, earlier)
        order = list(sorter.static_order())
        nodes.remove_edges(graph)
        marks = [call("cuGraphAddEventRecordNode", graph, None, 0, each) for each in self._events]
        work = [handles[at] for at in order]
        nodes.add_edges(graph, marks[:-1] + work, work + marks[1:])
        return order

    def launch(self, stream: int) -> None:
        self._executable.launch(stream)

    def times(self) -> list[float]:
        times = [0.0] * len(self._order)
        with self._context.entered():
            for at, ends in zip(self._order, itertools.pairwise(self._events), strict=True):
                times[at] = max(_microseconds(*ends) - self._overhead, 0)
        return times

    def close(self) -> None:
        with self._context.entered():
            self._cleanup.close()


def _event(cleanup: ExitStack) -> Any:
    event = call("cuEventCreate", 0)
    cleanup.callback(call, "cuEventDestroy", event)
    return event


def _microseconds(start: Any, stop: Any) -> float:
    return float(call("cuEventElapsedTime", start, stop)) * 1000


@functools.cache
def event_overhead(device: Device, context: Context) -> float:
    """Measured on a chain of empty kernels, with events and without."""
    stream = device.create_stream()
    nothing = functools.partial(
        device.launch, _NOTHING, Launch((1, 1, 1), (1, 1, 1), 0, ()), stream
    )
    nothing()
    with ExitStack() as cleanup, context.entered():
        device.begin_capture(stream, "relaxed")
        for _ in range(_PROBES):
            nothing()
        graph: Any = cleanup.enter_context(closing(device.end_capture(stream)))
        plain = cleanup.enter_context(closing(graph.instantiate()))
        timer = cleanup.enter_context(closing(GpuTimer(context, graph, 0)))
        start, stop, differences = _event(cleanup), _event(cleanup), []
        for _ in range(_ROUNDS):
            timer.launch(stream)  # the host gets ahead meanwhile
            call("cuEventRecord", start, stream)
            plain.launch(stream)
            call("cuEventRecord", stop, stream)
            device.synchronize(stream)
            differences.append(
                statistics.median(timer.times()) - _microseconds(start, stop) / _PROBES
            )
    return max(statistics.median(differences), 0)
