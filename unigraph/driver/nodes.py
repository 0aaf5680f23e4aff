"""Reads a driver graph's nodes and edges into plain data."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from unigraph.driver import driver_dot
from unigraph.driver.api import bindings, call
from unigraph.driver.driver_dot import Conditional
from unigraph.driver.kernels import parameter_spans
from unigraph.driver.protocol import Dim3, Node, Topology

_HOST_MEMORY = 1
_UNIFIED_MEMORY = 4
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_USUAL_ROOM = 2  # a node in a chain waits for one other; a full list may have been cut


def handles(graph: int) -> list[Any]:
    count = call("cuGraphGetNodes", graph)[-1]
    return list(call("cuGraphGetNodes", graph, count)[0]) if count else []


def kind_of(node: Any) -> str:
    return _kind_name(call("cuGraphNodeGetType", node))


@functools.cache
def _kind_name(node_type: Any) -> str:
    return str(node_type.name.removeprefix("CU_GRAPH_NODE_TYPE_").lower())


def uses_host(node: Any) -> bool:
    if (kind := kind_of(node)) == "memcpy":
        return "host" in copy_direction(call("cuGraphMemcpyNodeGetParams", node))
    return kind == "host"


def _newest(function: str) -> str:
    """In CUDA 12 only the second versions know programmatic edges; CUDA 13 renamed them."""
    return f"{function}_v2" if hasattr(bindings(), f"{function}_v2") else function


def edges(nodes: list[Any]) -> list[tuple[int, int]]:
    """Node by node, since the time of cuGraphGetEdges grows with the square of the graph."""
    position = {int(node): index for index, node in enumerate(nodes)}
    function, found = _newest("cuGraphNodeGetDependencies"), []
    for later, node in enumerate(nodes):
        earlier, _, count = call(function, node, _USUAL_ROOM)
        if count >= _USUAL_ROOM:
            earlier, _, count = call(function, node, call(function, node)[-1])
        found += [(position[int(each)], later) for each in earlier[:count]]
    return sorted(found)


def add_edges(graph: int, earlier: list[Any], later: list[Any]) -> None:
    call(_newest("cuGraphAddDependencies"), graph, earlier, later, None, len(later))


def add_node(graph: int, after: list[Any], parameters: Any) -> Any:
    return call(_newest("cuGraphAddNode"), graph, after, None, len(after), parameters)


def remove_edges(graph: int) -> None:
    if count := call(_newest("cuGraphGetEdges"), graph)[-1]:
        earlier, later, data, _ = call(_newest("cuGraphGetEdges"), graph, count)
        call(_newest("cuGraphRemoveDependencies"), graph, earlier, later, data, len(later))


def topology(graph: int, bodies: bool = False) -> Topology:
    nodes = handles(graph)
    found = [_read(node) for node in nodes]
    if bodies:
        conditionals = functools.cache(functools.partial(driver_dot.conditionals, graph))
        found = [_opened(*pair, conditionals) for pair in zip(found, nodes, strict=True)]
    return Topology(found, edges(nodes))


def _opened(node: Node, handle: Any, conditionals: Callable[[], dict[int, Conditional]]) -> Node:
    if node.kind == "graph":
        return replace(
            node, bodies=(topology(call("cuGraphChildGraphNodeGetGraph", handle), True),)
        )
    if node.kind != "conditional" or not (conditional := conditionals().get(int(handle))):
        return node
    bodies = tuple(
        Topology([_opened(_read(each), each, conditionals) for each in body.nodes], body.edges)
        for body in conditional.bodies
    )
    return replace(node, name=conditional.kind, bodies=bodies)


def launches(graph: int) -> Iterator[Any]:
    """Each kernel node's parameters."""
    return (each for each in map(_launch_of, handles(graph)) if each is not None)


def _launch_of(node: Any) -> Any:
    """Return a kernel node's parameters, or None for a node of another kind."""
    has_failed, parameters = bindings().cuGraphKernelNodeGetParams(node)  # most nodes are kernels
    if not has_failed:
        return parameters
    return call("cuGraphKernelNodeGetParams", node) if kind_of(node) == "kernel" else None  # raises


def identity_of(node: Any) -> str | tuple[int, ...]:
    """Return a kernel node's function and the dimensions of its cluster, or another's kind."""
    driver = bindings()
    if (parameters := _launch_of(node)) is None:
        return kind_of(node)
    attribute = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    has_none, value = driver.cuGraphKernelNodeGetAttribute(node, attribute)
    cluster = () if has_none else ((size := value.clusterDim).x, size.y, size.z)
    return int(function_of(parameters)), *cluster


def function_of(parameters: Any) -> Any:
    return parameters.func if int(parameters.func) else call("cuKernelGetFunction", parameters.kern)


def kernel_name(parameters: Any) -> str:
    return str(call("cuFuncGetName", function_of(parameters)).decode(errors="replace"))


def module_of(parameters: Any) -> int:
    """0 if the driver does not tell."""
    status, module = bindings().cuFuncGetModule(function_of(parameters))
    return 0 if status else int(module)


def kernel_arguments(
    parameters: Any, spans: list[tuple[int, int]] | None = None
) -> list[bytes] | None:
    """Each argument's bytes, or None if they were launched as one packed buffer."""
    spans = spans or parameter_spans(function_of(parameters))
    table = int(parameters.kernelParams or 0)
    if not table:
        return None if spans else []
    addresses = (ctypes.c_size_t * len(spans)).from_address(table)
    return [ctypes.string_at(at, size) for at, (_, size) in zip(addresses, spans, strict=True)]


def packed_arguments(parameters: Any) -> list[bytes]:
    """The one buffer, if the kernel was launched with that in place of arguments."""
    if not (address := int(parameters.extra or 0)):
        return []
    table = ctypes.cast(address, ctypes.POINTER(ctypes.c_size_t))
    options: dict[int, int] = {}
    while key := table[2 * len(options)]:  # pairs, up to a key of 0
        options[key] = table[2 * len(options) + 1]
    size = ctypes.c_size_t.from_address(options[_BUFFER_SIZE]).value
    return [ctypes.string_at(options[_BUFFER_POINTER], size)]


def copy_direction(copy: Any) -> str:
    sides = ((copy.srcMemoryType, copy.srcDevice), (copy.dstMemoryType, copy.dstDevice))
    return " to ".join("host" if _is_host(int(kind), int(at)) else "device" for kind, at in sides)


def _is_host(memory_type: int, address: int) -> bool:
    if memory_type == _UNIFIED_MEMORY:
        attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, found = bindings().cuPointerGetAttribute(attribute, address)
        memory_type = _HOST_MEMORY if status else int(found)
    return memory_type == _HOST_MEMORY


@functools.lru_cache(maxsize=4096)  # models repeat their launches, and shared nodes spare the GC
def _kernel(name: str, grid: Dim3, block: Dim3, shared_bytes: int) -> Node:
    return Node("kernel", name, grid, block, shared_bytes)


def _read(node: Any) -> Node:
    kind = kind_of(node)
    if kind == "kernel":
        launch = call("cuGraphKernelNodeGetParams", node)
        grid = (launch.gridDimX, launch.gridDimY, launch.gridDimZ)
        block = (launch.blockDimX, launch.blockDimY, launch.blockDimZ)
        return _kernel(kernel_name(launch), grid, block, launch.sharedMemBytes)
    if kind == "memcpy":
        copy = call("cuGraphMemcpyNodeGetParams", node)
        return Node(kind, copy_direction(copy), nbytes=copy.WidthInBytes * copy.Height * copy.Depth)
    if kind == "memset":
        fill = call("cuGraphMemsetNodeGetParams", node)
        return Node(kind, nbytes=fill.width * fill.height * fill.elementSize)
    if kind == "mem_alloc":
        return Node(kind, nbytes=call("cuGraphMemAllocNodeGetParams", node).bytesize)
    return Node(kind)
