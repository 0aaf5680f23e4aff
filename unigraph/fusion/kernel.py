"""A group's kernel, and the operators that it stands in for, on the same memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import numpy as np

from unigraph.driver import nvrtc
from unigraph.driver.gpu import GpuDevice
from unigraph.driver.layout import Extent, Layout
from unigraph.driver.protocol import Device, KernelSource, Launch
from unigraph.fusion.dataflow import Dataflow, Step, View
from unigraph.fusion.expression import Reference
from unigraph.fusion.grouping import Group
from unigraph.fusion.lowering import Lowered
from unigraph.fusion.source import Source, source_of
from unigraph.location import Location

_NO_CONTRACTION = ("--fmad=false",)
_COMPILING_THREADS = 8


class Backend(Protocol):
    """As much of one as it takes to run operators in memory of their own."""

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Any: ...

    def layout(self, array: Any) -> Layout: ...

    def stream_handle(self, device: int) -> int: ...


class FusedKernel:
    def __init__(
        self, group: Group, flow: Dataflow, backend: Backend, device: Device, flags: tuple[str, ...]
    ) -> None:
        steps = [flow.steps[at] for at in group.steps]
        self.title = _title(steps)
        self.group, self.backend, self.device = group, backend, device
        self.loaded = group.lowered.loaded
        self.stored = [each.target for each in group.members if each.is_stored]
        self.buffers = {group.origins[each.buffer][0] for each in group.lowered.pointers}
        """Those of the capture's that it loads or stores."""
        self._source = source = source_of(group.lowered, group.members)
        references = [each.formula.reference for each in steps if each.formula]
        self.operators = partial(_run_operators, group, references, backend, device)
        """Takes the kernel's arguments, and has its effect. The `cpu` backend launches this."""
        self.code = code_of(source, self.operators, flags)

    def ends_at(self, step: int) -> bool:
        return step == self.group.steps[-1]

    def addresses(self, origin: Callable[[int], int]) -> dict[int, int]:
        """Of the group's buffers, given the origin of each of the capture's."""
        origins = enumerate(self.group.origins)
        return {at: origin(buffer) + offset for at, (buffer, offset) in origins}

    def arguments(self, addresses: Mapping[int, int]) -> list[Any]:
        return arguments_of(self.group.lowered, addresses)

    def launch_at(self, addresses: Mapping[int, int]) -> Launch:
        grid, block = (self._source.blocks, 1, 1), (self._source.threads, 1, 1)
        return Launch(grid, block, 0, self.arguments(addresses))

    def launch(self, addresses: Mapping[int, int], stream: int) -> None:
        self.device.launch(self.code, self.launch_at(addresses), stream)


def code_of(
    source: Source, reference: Callable[..., object] | None, flags: tuple[str, ...]
) -> KernelSource:
    options = (*_NO_CONTRACTION, *flags)
    return KernelSource(source.text, source.name, reference, options, source.starts_early)


def arguments_of(lowered: Lowered, addresses: Mapping[int, int]) -> list[Any]:
    pointers = [np.uint64(addresses[each.buffer]) for each in lowered.pointers]
    return [*pointers, *(np.void(each.data) for each in lowered.scalars)]


Check = Callable[[], None]
"""Called between pieces of long work, which it may end by raising."""


def compile_side_by_side(codes: Iterable[KernelSource], device: Device, check: Check) -> None:
    """Compiles kernels ahead of their launches. Any error comes again as its kernel is loaded."""
    if not isinstance(device, GpuDevice):
        return
    nvrtc.version()  # raises if there is no NVRTC, which no kernel should be blamed for

    def compile_one(source: str, name: str, options: tuple[str, ...]) -> None:
        check()
        nvrtc.compile_kernel(source, name, device.compute_capability, options)

    with ThreadPoolExecutor(_COMPILING_THREADS) as threads:
        for code in {(each.source, each.name, each.options) for each in codes}:
            threads.submit(compile_one, *code)


def _title(steps: Sequence[Step]) -> str:
    """Each line's operators, once."""
    by_line: dict[Location | None, dict[str, None]] = {}
    for step in steps:
        by_line.setdefault(step.where, {})[step.name] = None
    return "; ".join(
        ", ".join(names) + (f" ({os.path.basename(where.file)}:{where.line})" if where else "")
        for where, names in by_line.items()
    )


def buffer_sizes(group: Group) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for buffer, layout in (view for each in group.members for view in (*each.given, each.target)):
        sizes[buffer] = max(sizes.get(buffer, 0), layout.extent.stop)
    return sizes


def placed(view: View, addresses: Mapping[int, int]) -> Layout:
    return view.layout._replace(address=addresses[view.buffer] + view.layout.address)


def _run_operators(
    group: Group, references: Sequence[Reference], backend: Backend, device: Device, *arguments: Any
) -> None:
    """In memory of their own, so that only the kernel's loads come in, and its stores go out."""
    real = {
        each.buffer: int(at) for each, at in zip(group.lowered.pointers, arguments, strict=False)
    }
    sizes, stream = buffer_sizes(group), backend.stream_handle(device.index)
    arrays: dict[int, Any] = {}
    own: dict[int, int] = {}

    def in_own_memory(view: View) -> Layout:
        if view.buffer not in arrays:
            arrays[view.buffer] = backend.empty((sizes[view.buffer],), "uint8", device.index)
            own[view.buffer] = backend.layout(arrays[view.buffer]).address
            if not view.layout.shape:  # an unused result's number is not loaded, and must not raise
                device.zero(placed(view, own).extent, stream)
        return placed(view, own)

    def bytes_of(extent: Extent) -> Layout:
        return Layout.of_bytes(extent, device.index)

    for view in group.lowered.loaded:
        copy, original = in_own_memory(view).extent, placed(view, real).extent
        device.copy(bytes_of(copy), bytes_of(original), stream)
    members = group.members
    last_use = {v.buffer: at for at, each in enumerate(members) for v in (*each.given, each.target)}
    for at, (member, reference) in enumerate(zip(members, references, strict=True)):
        reference(in_own_memory(member.target), list(map(in_own_memory, member.given)))
        if member.is_stored:
            device.copy(placed(member.target, real), placed(member.target, own), stream)
        for view in (*member.given, member.target):
            if last_use[view.buffer] == at:
                arrays.pop(view.buffer, None)
