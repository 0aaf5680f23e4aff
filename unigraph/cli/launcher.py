"""Which launcher replays really take, found by making some."""

from __future__ import annotations

import unigraph as ug
from unigraph import config
from unigraph.backend import GpuDevice, registry
from unigraph.driver import entry_points
from unigraph.runner.replay import native

_CALLS = 4  # a warm-up, the capture, and two replays


def why_not_native(backend_name: str) -> str | None:
    extension, reason = native.load()
    if not extension:
        return reason
    if config.switch("UNIGRAPH_DISABLE", default=False):
        return "UNIGRAPH_DISABLE makes every call eager"
    backend = registry.load(backend_name)
    if not backend.capabilities.thread_streams:
        return f"the native one needs a current stream for each thread, which {backend.name} lacks"
    try:
        if isinstance(device := backend.device(backend.current_device()), GpuDevice):
            entry_points.table(device)  # `graphed` goes on in silence if this fails
        fast = ug.graphed(lambda x: ug.zeros(like=x), backend=backend, fallback="raise")
        x = ug.zeros(4, backend=backend)
        for _ in range(_CALLS):
            fast(x)
    except (ug.UnigraphError, OSError) as error:
        return f"a trial of the native one failed: {error}"
    return None if fast.stats().native_replays else "the native one did not take a trial replay"
