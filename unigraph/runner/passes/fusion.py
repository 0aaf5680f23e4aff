"""The pass that plans a kernel for each group of elementwise operators."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from unigraph.backend import Backend, Device
from unigraph.errors import UnigraphError
from unigraph.fusion.dataflow import Dataflow
from unigraph.fusion.grouping import groups_of
from unigraph.fusion.kernel import FusedKernel, compile_side_by_side
from unigraph.fusion.proof import gives_same_bits
from unigraph.fusion.prover import assume_rules, prove_rules
from unigraph.runner.stats import log
from unigraph.runner.trace.trace import FusionPlan, Trace


def fuse(trace: Trace, backend: Backend, device: Device) -> Trace | None:
    """None if there is nothing to fuse. A kernel that fails leaves its operators as they are."""
    if not (flow := trace.flow):
        return None
    flags = backend.semantics.compiler_options
    proven = assume_rules(flow) if device.is_host else _proven(flow, backend, device)
    kernels = [FusedKernel(group, proven, backend, device, flags) for group in groups_of(proven)]
    distinct: dict[Hashable, FusedKernel] = {each.group.members: each for each in kernels}
    compile_side_by_side((each.code for each in distinct.values()), device)
    good = {members for members, kernel in distinct.items() if _is_good(kernel)}
    by_step = {
        at: each for each in kernels if each.group.members in good for at in each.group.steps
    }
    return replace(trace, fusion=FusionPlan(flow, by_step)) if by_step else None


def _proven(flow: Dataflow, backend: Backend, device: Device) -> Dataflow:
    proven = prove_rules(flow, backend, device, backend.semantics.compiler_options)
    for rule, evidence in dict.fromkeys((each.rule, each.evidence) for each in proven.off):
        log.warning("The fusion rule for %s is off: %s.", rule, evidence)
    return proven.flow


def _is_good(kernel: FusedKernel) -> bool:
    try:
        if not kernel.stored or gives_same_bits(kernel):
            return True
        cause = "its kernel gives other bits"
    except (UnigraphError, RuntimeError, MemoryError) as error:
        cause = str(error)
    log.warning("%s is not fused: %s.", kernel.title, cause)
    return False
