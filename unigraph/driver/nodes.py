"""Reads a driver graph's nodes and edges into plain data."""

from __future__ import annotations

import ctypes
from typing import Any

from unigraph.driver.api import bindings, call
from unigraph.driver.kernels import parameter_spans
from unigraph.driver.protocol import Node, Topology

_HOST_MEMORY = 1
_UNIFIED_MEMORY = 4


def handles(graph: int) -> list[Any]:
    count = call("cuGraphGetNodes", graph)[-1]
    return list(call("cuGraphGetNodes", graph, count)[0]) if count else []


def kind_of(node: Any) -> str:
    return str(call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_").lower())


def topology(graph: int) -> Topology:
    nodes = handles(graph)
    position = {int(node): index for index, node in enumerate(nodes)}
    # In CUDA 12 only the second version reports programmatic edges; CUDA 13 renamed it.
    get_edges = "cuGraphGetEdges" + ("_v2" if hasattr(bindings(), "cuGraphGetEdges_v2") else "")
    count = call(get_edges, graph)[-1]
    pairs = zip(*call(get_edges, graph, count)[:2], strict=True) if count else ()
    edges = sorted((position[int(earlier)], position[int(later)]) for earlier, later in pairs)
    return Topology([_read(node) for node in nodes], edges)


def function_of(parameters: Any) -> Any:
    return parameters.func if int(parameters.func) else call("cuKernelGetFunction", parameters.kern)


def kernel_name(parameters: Any) -> str:
    return str(call("cuFuncGetName", function_of(parameters)).decode(errors="replace"))


def kernel_arguments(parameters: Any) -> list[bytes] | None:
    """Each argument's bytes, or None if they were launched as one packed buffer."""
    spans = parameter_spans(function_of(parameters))
    table = int(parameters.kernelParams or 0)
    if not table:
        return None if spans else []
    addresses = (ctypes.c_size_t * len(spans)).from_address(table)
    return [ctypes.string_at(at, size) for at, (_, size) in zip(addresses, spans, strict=True)]


def copy_direction(copy: Any) -> str:
    sides = ((copy.srcMemoryType, copy.srcDevice), (copy.dstMemoryType, copy.dstDevice))
    return " to ".join("host" if _is_host(int(kind), int(at)) else "device" for kind, at in sides)


def _is_host(memory_type: int, address: int) -> bool:
    if memory_type == _UNIFIED_MEMORY:
        attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, found = bindings().cuPointerGetAttribute(attribute, address)
        memory_type = _HOST_MEMORY if status else int(found)
    return memory_type == _HOST_MEMORY


def _read(node: Any) -> Node:
    kind = kind_of(node)
    if kind == "kernel":
        launch = call("cuGraphKernelNodeGetParams", node)
        grid = (launch.gridDimX, launch.gridDimY, launch.gridDimZ)
        block = (launch.blockDimX, launch.blockDimY, launch.blockDimZ)
        return Node(kind, kernel_name(launch), grid, block, launch.sharedMemBytes)
    if kind == "memcpy":
        copy = call("cuGraphMemcpyNodeGetParams", node)
        return Node(kind, copy_direction(copy), nbytes=copy.WidthInBytes * copy.Height * copy.Depth)
    if kind == "memset":
        fill = call("cuGraphMemsetNodeGetParams", node)
        return Node(kind, nbytes=fill.width * fill.height * fill.elementSize)
    return Node(kind)
