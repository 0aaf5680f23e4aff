"""Pauses the garbage collector, for as long as any thread asks."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses:
    def __init__(self) -> None:
        self.open: set[object] = set()
        self.was_enabled = False
        self.lock = threading.RLock()


_pauses = _Pauses()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep garbage, and so its finalizers, waiting until the end of the block."""
    pauses, token = _pauses, object()
    with pauses.lock:
        pauses.was_enabled = gc.isenabled() or (bool(pauses.open) and pauses.was_enabled)
        pauses.open.add(token)
        gc.disable()
    try:
        yield
    finally:
        with pauses.lock:
            pauses.open.remove(token)
            if pauses.was_enabled and not pauses.open:
                gc.enable()


def _resume_in_child() -> None:
    """End the parent's pauses, whose threads a forked child does not have."""
    global _pauses
    if _pauses.open and _pauses.was_enabled:
        gc.enable()
    _pauses = _Pauses()


os.register_at_fork(after_in_child=_resume_in_child)
