"""Keeps threads from queueing behind a replay that is waiting in a host call.

One replay runs at a time in a pool. If it waits at a barrier, or for a server's answer, the other
threads would wait too, where in eager they go on. So they give up, and run eagerly.
"""

from __future__ import annotations

import math
import time
from typing import Any

from unigraph.runner.policy.thresholds import STALL_SECONDS

waiting_since: dict[int, float] = {}
"""When each thread that is in a host call began it, by the thread's id."""


def acquire(lock: Any, seconds: float = math.inf) -> bool:
    """Take a lock that replays hold, and return whether that succeeded.

    It gives up after `seconds`, or once any thread's host call has lasted `STALL_SECONDS`.
    """
    if lock.acquire(False):
        return True
    start = time.perf_counter()
    while not lock.acquire(timeout=STALL_SECONDS):
        now = time.perf_counter()
        since = min(waiting_since.copy().values(), default=now)
        if now - since > STALL_SECONDS or now - start > seconds:
            return False
    return True
