"""Makes a short graph do its own copying in and out, since launches are most of what it costs."""

from __future__ import annotations

from unigraph.backend import GpuDevice
from unigraph.backend.capture_lock import capture_lock
from unigraph.capture.segment import Segment
from unigraph.driver.entry_points import LARGE_COPY, MOST_TRANSFERS, CopyingGraph
from unigraph.driver.graph import GpuGraph
from unigraph.errors import UnigraphError
from unigraph.runner.replay.executable import Executable

_SHORT_GRAPH = 64  # nodes; a longer one hides the launch of its copies


def copying_graphs(
    executable: Executable, handle: int, output_sizes: list[int]
) -> dict[Segment, CopyingGraph]:
    """For the one segment, or the first and the last. Empty if copies are launched apart."""
    program, playback = executable.program, executable.playback
    ins = [each.buffer.nbytes for each in executable.inputs]
    outs = output_sizes + [each.buffer.nbytes for each in executable.inputs if each.may_be_written]
    is_scripted = playback and playback.is_plain and program.launched and not executable.backward
    if not (handle or is_scripted):
        return {}
    first, last = program.launched[0], program.launched[-1]
    ends = [
        (each, len(ins) * (each is first), len(outs) * (each is last))
        for each in dict.fromkeys((first, last))
    ]
    is_small = 0 < max(ins + outs, default=0) < LARGE_COPY
    device, graphs = program.device, {}
    if not (is_small and max(len(ins), len(outs)) <= MOST_TRANSFERS):
        return {}
    for segment, gathers, scatters in ends:
        if not (type(segment) is Segment and len(graph := segment.graph) <= _SHORT_GRAPH):
            return {}
        if not (isinstance(device, GpuDevice) and isinstance(graph, GpuGraph)):
            return {}
        try:
            graphs[segment] = CopyingGraph(device, graph, gathers, scatters)
        except UnigraphError:  # some kinds of node cannot be cloned
            return {}
        capture_lock.after_death(executable, graphs[segment].close)
    return graphs
