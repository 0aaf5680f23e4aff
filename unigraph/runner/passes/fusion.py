"""The pass that plans a kernel for each group of elementwise operators."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from unigraph.backend import Backend, Device, GpuDevice
from unigraph.driver import nvrtc
from unigraph.errors import UnigraphError
from unigraph.fusion.grouping import groups_of
from unigraph.fusion.kernel import FusedKernel
from unigraph.fusion.proof import gives_same_bits
from unigraph.runner.stats import log
from unigraph.runner.trace.fusing import FusionPlan
from unigraph.runner.trace.trace import Trace

_COMPILING_THREADS = 8


def fuse(trace: Trace, backend: Backend, device: Device) -> Trace | None:
    """None if there is nothing to fuse. A kernel that fails leaves its operators as they are."""
    if not (flow := trace.flow):
        return None
    flags = backend.semantics.compiler_options
    kernels = [FusedKernel(group, flow, backend, device, flags) for group in groups_of(flow)]
    distinct: dict[Hashable, FusedKernel] = {each.group.members: each for each in kernels}
    if isinstance(device, GpuDevice) and distinct:
        nvrtc.version()  # it raises if there is none
        with ThreadPoolExecutor(_COMPILING_THREADS) as threads:
            for code in {(e.code.source, e.code.name, e.code.options) for e in distinct.values()}:
                source, name, options = code
                compiling = partial(nvrtc.compile_kernel, source, name, device.compute_capability)
                threads.submit(compiling, options)  # any error comes again as it is loaded
    good = {members for members, kernel in distinct.items() if _is_good(kernel)}
    by_step = {
        at: each for each in kernels if each.group.members in good for at in each.group.steps
    }
    return replace(trace, fusion=FusionPlan(flow, by_step)) if by_step else None


def _is_good(kernel: FusedKernel) -> bool:
    try:
        if not kernel.stored or gives_same_bits(kernel):
            return True
        cause = "its kernel gives other bits"
    except (UnigraphError, RuntimeError, MemoryError) as error:
        cause = str(error)
    log.warning("%s is not fused: %s.", kernel.title, cause)
    return False
