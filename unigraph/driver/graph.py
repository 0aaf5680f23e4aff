"""The driver's graphs and executable graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from unigraph.driver import driver_dot, nodes, pointers
from unigraph.driver.api import bindings, call, error_for
from unigraph.driver.context import Context
from unigraph.driver.kernels import parameter_spans
from unigraph.driver.protocol import Move, Topology

# As PyTorch instantiates: memory nodes may be relaunched unfreed, and stream priorities hold.
_AUTO_FREE_ON_LAUNCH = 1
_USE_NODE_PRIORITY = 8
LAST_DEFAULT_STREAM = 2


class GpuExecutable:
    def __init__(self, context: Context, graph: int) -> None:
        flags = _AUTO_FREE_ON_LAUNCH | _USE_NODE_PRIORITY
        self._native = context.call("cuGraphInstantiate", graph, flags)
        self.handle = int(self._native)
        self._context = context
        self._launch = bindings().cuGraphLaunch
        # Making a CUstream costs a good share of a launch, so the last one is kept.
        self._stream = (0, bindings().CUstream(0))

    def launch(self, stream: int) -> None:
        handle, native = self._stream
        if handle != stream:
            native = bindings().CUstream(stream)
            self._stream = (stream, native)
        # Only the default streams depend on the thread's context.
        if stream > LAST_DEFAULT_STREAM or self._context.is_current():
            status = self._launch(self._native, native)[0]
            if not status:
                return
            if self._context.is_current():
                raise error_for(status, "cuGraphLaunch")
        self._context.call("cuGraphLaunch", self._native, native)

    def launch_in_context(self, stream: int) -> None:
        """For a caller that has seen to it that the context is current."""
        handle, native = self._stream
        if handle != stream:
            self.launch(stream)
        elif status := self._launch(self._native, native)[0]:
            raise error_for(status, "cuGraphLaunch")

    def update(self, graph: GpuGraph) -> bool:
        with self._context.entered():
            return not bindings().cuGraphExecUpdate(self._native, graph.handle)[0]

    def close(self) -> None:
        self._context.call("cuGraphExecDestroy", self._native)


class GpuGraph:
    def __init__(self, context: Context, handle: int, is_borrowed: bool = False) -> None:
        """A borrowed graph is its owner's to destroy."""
        self._context, self._is_borrowed = context, is_borrowed
        self.handle = handle

    def __len__(self) -> int:
        return int(call("cuGraphGetNodes", self.handle)[-1])

    def topology(self, bodies: bool = False) -> Topology:
        with self._context.entered():
            return nodes.topology(self.handle, bodies)

    def verbose_dot(self, flags: int) -> str:
        with self._context.entered():
            return driver_dot.text(self.handle, flags)

    def has_memory_nodes(self) -> bool:
        """Return whether it allocates or frees memory, in which case it cannot be cloned."""
        with self._context.entered():
            kinds = set(map(nodes.kind_of, nodes.handles(self.handle)))
        return not kinds.isdisjoint(("mem_alloc", "mem_free"))

    def uses_host(self) -> bool:
        with self._context.entered():
            return any(map(nodes.uses_host, nodes.handles(self.handle)))

    def kernel_names(self) -> set[str]:
        return {name for _, name in self._kernels}

    @functools.cached_property
    def _kernels(self) -> set[tuple[int, str]]:
        """As they were at the first question, which a leader and each guest ask of a new graph."""
        with self._context.entered():
            distinct = {int(nodes.function_of(each)): each for each in nodes.launches(self.handle)}
            return {(nodes.module_of(each), nodes.kernel_name(each)) for each in distinct.values()}

    def argument_words(self, is_chosen: Callable[[str], bool]) -> set[int]:
        """Each 8 bytes of the arguments of the kernels chosen by name: all that may be pointers."""
        arguments: set[bytes] = set()
        spans: dict[int, list[tuple[int, int]] | None] = {}  # by function; None if not chosen
        with self._context.entered():
            for launch in nodes.launches(self.handle):
                function = nodes.function_of(launch)
                if (key := int(function)) not in spans:
                    is_wanted = is_chosen(nodes.kernel_name(launch))
                    spans[key] = parameter_spans(function) if is_wanted else None
                if spans[key] is not None:
                    listed = nodes.kernel_arguments(launch, spans[key])
                    arguments.update(listed or nodes.packed_arguments(launch))
        whole = b"".join(each[: len(each) // 8 * 8] for each in arguments)
        return set(memoryview(whole).cast("Q"))

    def modules(self, is_chosen: Callable[[str], bool]) -> set[tuple[int, str]]:
        """The module's handle and the name of each kernel that is chosen by name."""
        return {(module, name) for module, name in self._kernels if is_chosen(name)}

    def instantiate(self) -> GpuExecutable:
        return GpuExecutable(self._context, self.handle)

    def update_key(self) -> Hashable:
        """Return the kind of each node, and each kernel's function and cluster.

        An update to another function or cluster succeeds, but keeps some of the old launch
        attributes, so that cuBLAS's kernels give wrong results or hang.
        """
        with self._context.entered():
            return tuple(map(nodes.identity_of, nodes.handles(self.handle)))

    def clone(self) -> GpuGraph:
        return GpuGraph(self._context, int(self._context.call("cuGraphClone", self.handle)))

    def add_empty_node(self) -> None:
        self._context.call("cuGraphAddEmptyNode", self.handle, None, 0)

    def moved(self, moves: Sequence[Move]) -> GpuGraph:
        with self._context.entered():
            pointers.require_plain_nodes(self.handle)
            copy = self.clone()
            try:
                pointers.move(copy.handle, moves)
            except BaseException:
                copy.close()
                raise
        return copy

    def close(self) -> None:
        if not self._is_borrowed:
            self._context.call("cuGraphDestroy", self.handle)
