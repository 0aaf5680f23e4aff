"""Replaces device addresses in a graph's nodes, or refuses when a use could be hidden."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NoReturn

from unigraph.driver import nodes
from unigraph.driver.api import call
from unigraph.driver.kernels import Parameters
from unigraph.driver.layout import Extent
from unigraph.driver.protocol import Move
from unigraph.errors import UnsupportedError

_PLAIN_KINDS = frozenset(("kernel", "memcpy", "memset", "empty", "wait_event", "event_record"))
_TENSOR_MAP_SIZE, _TENSOR_MAP_ALIGNMENT = 128, 64
# Libraries choose a kernel by the alignment of its operands, and pass those in structures.
_LIBRARY_ALIGNMENT, _VECTOR_ALIGNMENT = 128, 16


def refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        f"The pointers were not replaced, because {cause}. The graph is unchanged. "
        "Copy the new data into the old array, or capture again."
    )


def require_plain_nodes(graph: int) -> None:
    for node in nodes.handles(graph):
        if (kind := nodes.kind_of(node)) not in _PLAIN_KINDS:
            refuse(f"a {kind} node may use them where that cannot be seen")


def move(graph: int, moves: Sequence[Move]) -> None:
    mover = _Mover(moves)
    edits = {"kernel": mover.kernel, "memcpy": mover.memcpy, "memset": mover.memset}
    for node in nodes.handles(graph):
        if edit := edits.get(nodes.kind_of(node)):
            edit(node)
    for old, _ in moves:
        if old.start not in mover.found:
            refuse(f"no node is given the address {old.start:#x}")


class _Mover:
    def __init__(self, moves: Sequence[Move]) -> None:
        self._moves = moves
        self.found: set[int] = set()

    def kernel(self, node: Any) -> None:
        launch = call("cuGraphKernelNodeGetParams", node)
        user = f"kernel {nodes.kernel_name(launch)}"
        arguments = nodes.kernel_arguments(launch)
        if arguments is None:
            refuse(f"{user} has its arguments packed in one buffer")
        moved = [self._argument(argument, user) for argument in arguments]
        if moved != arguments:
            parameters = Parameters(moved)
            launch.kernelParams = parameters.address
            launch.extra = 0
            call("cuGraphKernelNodeSetParams", node, launch)

    def memcpy(self, node: Any) -> None:
        copy = call("cuGraphMemcpyNodeGetParams", node)
        if nodes.copy_direction(copy).startswith("host"):
            refuse("a copy from the host may bring a table of pointers")
        if copy.Height * copy.Depth > 1 or copy.srcXInBytes or copy.dstXInBytes:
            refuse("a pitched copy may reach them")
        before = (int(copy.srcDevice), int(copy.dstDevice))
        after = tuple(self._range(at, copy.WidthInBytes, "a copy") for at in before)
        if after != before:
            copy.srcDevice, copy.dstDevice = after
            call("cuGraphMemcpyNodeSetParams", node, copy)

    def memset(self, node: Any) -> None:
        fill = call("cuGraphMemsetNodeGetParams", node)
        nbytes = (fill.height - 1) * fill.pitch + fill.width * fill.elementSize
        after = self._range(int(fill.dst), nbytes, "a fill")
        if after != int(fill.dst):
            fill.dst = after
            call("cuGraphMemsetNodeSetParams", node, fill)

    def _argument(self, argument: bytes, user: str) -> bytes:
        size = len(argument)
        if size >= _TENSOR_MAP_SIZE and size % _TENSOR_MAP_ALIGNMENT == 0:
            refuse(f"{user} has an argument that may hold a tensor map")
        alignment = _VECTOR_ALIGNMENT if size == 8 else _LIBRARY_ALIGNMENT
        moved = bytearray(argument)
        for offset in range(size - 7):
            (value,) = struct.unpack_from("Q", argument, offset)
            new = self._range(value, 1, user, alignment)
            if new != value:
                if offset % 8 or size % 8:
                    refuse(f"{user} holds one in a packed structure")
                struct.pack_into("Q", moved, offset, new)
        return bytes(moved)

    def _range(self, address: int, nbytes: int, user: str, alignment: int = 1) -> int:
        for old, new in self._moves:
            if not old.overlaps(Extent(address, address + nbytes)):
                continue
            if address != old.start or address + nbytes > old.stop:
                refuse(f"{user} uses another view of the memory at {old.start:#x}")
            if new % min(address & -address, alignment):
                refuse(f"{user} may rely on an alignment that {new:#x} lacks")
            self.found.add(address)
            return new
        return address
