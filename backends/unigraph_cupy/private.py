"""Every private CuPy API that unigraph uses, each with its reason."""

from __future__ import annotations

from typing import Any

import cupy


def default_random_state(device: int) -> Any:
    """The state behind `cupy.random`'s functions, if any. The public getter would create it."""
    return cupy.random._generator._random_states.get(device)


def host_seed(state: Any) -> Any:
    """Where a RandomState's own kernels have got to, which nothing public shows."""
    return getattr(state, "_rk_seed", None)


def set_host_seed(state: Any, seed: Any) -> None:
    state._rk_seed = seed


def is_borrowed(stream: Any) -> bool:
    """Whether `Stream.from_external` made it, so that its real owner may destroy it."""
    return getattr(stream, "_foreign_stream_ref", None) is not None
