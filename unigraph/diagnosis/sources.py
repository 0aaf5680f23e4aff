"""`describe`: finds the graph in whatever it is given."""

from __future__ import annotations

import os
from typing import Any

from unigraph.backend import GpuGraph, callers_gpu, current_device
from unigraph.capture import CUDAGraph, inspecting
from unigraph.errors import GraphStateError
from unigraph.inspection import Description, saved
from unigraph.inspection.builder import Builder
from unigraph.runner.probe import last_graph


def describe(source: Any) -> Description:
    """A graph as data.

    `source` is a `CUDAGraph`; a graphed function, for the graph that it used last; a
    `torch.cuda.CUDAGraph(keep_graph=True)`; a cuda.core builder or definition; a CuPy graph; a live
    `CUgraph` handle; or the path of a JSON dump.
    """
    if isinstance(graph := getattr(source, "unigraph", source), CUDAGraph):  # or a drop-in one
        return graph.describe()
    if isinstance(source, str | os.PathLike):
        return saved.load(source)
    if last := last_graph(source):
        if not last.program:
            reasons = "; ".join(last.reasons)
            raise GraphStateError(
                f"{last.name} has no graph. "
                + (f"Remove the cause: {reasons}." if reasons else "Call it twice first.")
            )
        return inspecting.describe(last.program, last.name)
    handle, builder = _handle_of(source), Builder()
    device = callers_gpu(current_device())
    with device.relaxed():
        builder.add_segment(GpuGraph(device.context, handle).topology(bodies=True), {})
    return builder.finish("CUDA graph")


def _handle_of(source: Any) -> int:
    found = source
    try:
        if hasattr(source, "raw_cuda_graph"):
            found = source.raw_cuda_graph()
        elif hasattr(source, "graphExec"):  # CuPy's
            found = source.graph
        else:
            found = getattr(getattr(source, "graph_definition", source), "handle", source)
    except RuntimeError as error:
        raise GraphStateError(
            f"The {type(source).__name__} has no graph to read: {str(error).rstrip('.')}. Finish "
            "its capture first; PyTorch's must be made with keep_graph=True."
        ) from error
    kind = type(found).__name__
    if kind in ("CUgraphExec", "cudaGraphExec_t"):
        raise TypeError(
            "CUDA cannot list the nodes of an executable graph. Pass what it was made from, such "
            "as cuda.core's GraphBuilder or GraphDefinition."
        )
    if kind not in ("int", "CUgraph", "cudaGraph_t"):
        raise TypeError(
            f"Cannot describe a {type(source).__name__}. Pass a graph, a graphed function, a "
            "CUgraph handle or the path of a JSON dump."
        )
    if int(found) < 1 << 16 or int(found) % 8:
        raise ValueError(f"{int(found):#x} is not a graph's handle. Pass a live CUgraph.")
    return int(found)
