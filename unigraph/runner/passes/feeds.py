"""Plans fused kernels that also do the operators which take changing numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from unigraph.backend import Backend, Device
from unigraph.fusion.dataflow import Dataflow
from unigraph.fusion.kernel import Check
from unigraph.runner.passes.fusion import fuse
from unigraph.runner.trace.trace import Trace

_MOST_DRY_CAPTURES = 3


def fuse_with_feeds(
    trace: Trace,
    dry_capture: Callable[[Trace], Dataflow | None],
    backend: Backend,
    device: Device,
    check: Check,
) -> Trace | None:
    """`dry_capture` makes a capture that it discards. A feed that gets no kernel stays a step."""
    chosen = frozenset(range(trace.fusion.feeds if trace.fusion.flow else 0))
    for _ in range(_MOST_DRY_CAPTURES):
        inline = replace(trace, fusion=trace.fusion._replace(fused_feeds=chosen))
        if not (chosen and (flow := dry_capture(inline))):
            break
        if chosen != flow.feeds.keys():  # each that is left out is a barrier, and moves the groups
            chosen = frozenset(flow.feeds)
            continue
        fused = fuse(
            replace(inline, fusion=inline.fusion._replace(flow=flow)), backend, device, check
        )
        kernels = (fused.fusion.kernels if fused else None) or {}
        covered = frozenset(at for at, steps in flow.feeds.items() if kernels.keys() >= set(steps))
        if covered == chosen:
            return fused
        chosen = covered
    return None
