"""Makes idle graphs give way when CuPy's memory pool runs out.

CuPy has no hook for that. But before its pool gives up, it collects garbage and tries once more,
and a collector's callback can see the error that is being handled. So the allocation succeeds.
"""

from __future__ import annotations

import functools
import gc
import sys

import cupy

from unigraph.backend import give_way

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_FULL_COLLECTION = 2


@functools.cache
def observe_allocator() -> None:
    """Add the callback, once."""
    gc.callbacks.append(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == _FULL_COLLECTION:
        error = sys.exception()
        is_full = isinstance(error, cupy.cuda.runtime.CUDARuntimeError) and (
            error.status == _OUT_OF_MEMORY
        )
        if is_full or isinstance(error, cupy.cuda.memory.OutOfMemoryError):
            give_way(cupy.cuda.runtime.getDevice())
