"""The pass that plans a kernel for each group of elementwise operators."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unigraph.backend import Backend, Device, Extent, Layout
from unigraph.capture.ops import Buffer, Kind, Op, Value
from unigraph.errors import UnigraphError
from unigraph.fusion.dataflow import Dataflow, origin_of
from unigraph.fusion.grouping import groups_of
from unigraph.fusion.kernel import Check, FusedKernel, compile_side_by_side, placed
from unigraph.fusion.proof import gives_same_bits
from unigraph.fusion.prover import assume_rules, prove_rules
from unigraph.runner.stats import log
from unigraph.runner.trace.trace import Trace


def fuse(
    trace: Trace, backend: Backend, device: Device, check: Check = lambda: None
) -> Trace | None:
    """None if there is nothing to fuse. A kernel that fails leaves its operators as they are."""
    if not (flow := trace.fusion.flow):
        return None
    flags = backend.semantics.compiler_options
    proven = assume_rules(flow) if device.is_host else _proven(flow, backend, device, check)
    kernels = [FusedKernel(group, proven, backend, device, flags) for group in groups_of(proven)]
    distinct: dict[Hashable, FusedKernel] = {each.group.members: each for each in kernels}
    compile_side_by_side((each.code for each in distinct.values()), device, check)
    good = set[Hashable]()
    for members, kernel in distinct.items():
        check()
        good.update([members] if _is_good(kernel) else ())
    by_step = {
        at: each for each in kernels if each.group.members in good for at in each.group.steps
    }
    if not by_step:
        return None
    ops = tuple(_fused_ops(trace.ops, flow, by_step)) if trace.is_closed else trace.ops
    return replace(trace, ops=ops, fusion=trace.fusion._replace(kernels=by_step))


def _fused_ops(
    ops: Sequence[Op], flow: Dataflow, kernels: Mapping[int, FusedKernel]
) -> Iterator[Op]:
    """Yield a closed trace's ops, with each kernel in place of the last op of its group."""
    buffers: dict[int, Buffer] = {}  # by their numbers in the flow
    steps = enumerate(flow.steps)
    for op in ops:
        if op.kind is Kind.HOST_CALL:
            yield op
            continue
        at, step = next(steps)
        values = (*op.reads, *dict.fromkeys((*op.writes, *op.results)))
        used = (each.buffer for each in values if each.layout.nbytes)
        buffers.update(
            zip((each.buffer for each in (*step.given, *step.writes)), used, strict=True)
        )
        if not (kernel := kernels.get(at)):
            yield op._replace(nodes=range(0))
        elif kernel.ends_at(at) and kernel.stored:
            addresses = kernel.addresses(lambda number: origin_of(buffers[number].extent.start))
            reads, writes = (
                tuple(
                    Value(buffers[kernel.group.origins[view.buffer][0]], placed(view, addresses))
                    for view in views
                )
                for views in (kernel.loaded, kernel.stored)
            )
            target = partial(_launch, kernel)
            yield Op(
                Kind.OPERATOR, kernel.title, op.where, reads, writes, step=op.step, target=target
            )


def _launch(kernel: FusedKernel, values: Sequence[tuple[Extent, Layout]]) -> list[Any]:
    pairs = zip((*kernel.loaded, *kernel.stored), values, strict=True)
    addresses = {view.buffer: layout.address - view.layout.address for view, (_, layout) in pairs}
    kernel.launch(addresses, kernel.backend.stream_handle(kernel.device.index))
    return []


def _proven(flow: Dataflow, backend: Backend, device: Device, check: Check) -> Dataflow:
    proven = prove_rules(flow, backend, device, backend.semantics.compiler_options, check)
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
