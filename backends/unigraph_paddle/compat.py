"""Paddle's newest graph API over unigraph. docs/migration.md lists each difference."""

from __future__ import annotations

import itertools
import os
import warnings
import weakref
from pathlib import Path
from typing import Any

import unigraph as ug
from unigraph.backend import Backend, named_backend

__all__ = ["CUDAGraph", "is_cuda_graph_supported"]

_ALL_DETAIL = 2047  # Paddle's default for the driver's dump
_pools: weakref.WeakValueDictionary[tuple[int, int], ug.Pool] = weakref.WeakValueDictionary()
_new_ids = itertools.count(1 << 32)  # clear of Paddle's own, and of any that a user picks


def _backend() -> Backend:
    named = named_backend()
    return named if named and named.name == "cpu" else ug.get_backend("paddle")


def is_cuda_graph_supported() -> bool:
    try:
        return _backend() is not None
    except ug.BackendUnavailableError:
        return False


def _checked(pool_id: int | None) -> int | None:
    if pool_id is not None and type(pool_id) is not int:
        raise TypeError(f"{pool_id!r} is not a pool id. Give an int, such as a graph's pool().")
    return pool_id


class CUDAGraph:
    """`unigraph` is the graph underneath, for `describe` and `profile`."""

    def __init__(
        self,
        place: Any = None,
        mode: str = "thread_local",
        pool_id: int | None = None,
        enable_replace: bool = False,
        *,
        keep_graph: bool = False,
    ) -> None:
        """A bool in place of `place` is `keep_graph`. Both switches are always on in effect."""
        if isinstance(place, bool):
            if keep_graph is not False:
                raise TypeError("keep_graph is given both by position and by name. Give it once.")
            place = None
        self._backend, self._mode, self._pool_id = _backend(), mode, _checked(pool_id)
        self._device = self._backend.device_index(place)
        self.unigraph = ug.CUDAGraph(backend=self._backend, device=self._device, mode=mode)

    def capture_begin(self, pool: int | None = None, capture_error_mode: str | None = None) -> None:
        if capture_error_mode in {"global", "thread_local", "relaxed"} - {self._mode}:
            warnings.warn(
                f"capture_error_mode={capture_error_mode!r} differs from the constructor's mode="
                f"{self._mode!r}, and takes precedence for this capture. Give only one of them.",
                ug.UnigraphWarning,
                stacklevel=2,
            )
        pool_id = self.pool() if _checked(pool) is None else pool
        assert pool_id is not None
        key = (pool_id, self._device)
        shared = _pools.get(key) or ug.Pool(backend=self._backend, device=self._device)
        self.unigraph.capture_begin(shared, capture_error_mode)
        _pools[key], self._pool_id = shared, pool_id

    def capture_end(self) -> None:
        self.unigraph.capture_end()

    def instantiate(self) -> ug.CUDAGraph:
        self.unigraph.instantiate()
        return self.unigraph

    def replay(self) -> None:
        self.unigraph.replay()

    def reset(self) -> None:
        self.unigraph.reset()

    def pool(self) -> int:
        if self._pool_id is None:
            self._pool_id = next(_new_ids)
        return self._pool_id

    def enable_debug_mode(self) -> None:
        self.unigraph.enable_debug_mode()

    def debug_dump(self, debug_path: str | bytes | os.PathLike[str]) -> None:
        """As in Paddle, the path is a folder."""
        self.print_to_dot_files(debug_path)

    def print_to_dot_files(self, dirname: Any, flags: int | None = None) -> None:
        """Writes segment_0.dot. `flags` are the driver's; `dirname` may be a temporary folder."""
        is_path = isinstance(dirname, str | bytes | os.PathLike)
        folder = Path(os.fsdecode(dirname if is_path else dirname.name))
        detail = _ALL_DETAIL if flags is None else flags
        if type(detail) is not int or detail < 1:
            raise ValueError(f"flags is {flags!r}. Give a positive int, or None for every detail.")
        is_drivers = self._backend.capabilities.raw_graphs
        self.unigraph.debug_dump(folder / "segment_0.dot", verbose=is_drivers and detail)

    def raw_cuda_graph(self) -> int:
        return self.unigraph.raw_cuda_graph()

    def raw_cuda_graph_exec(self) -> int:
        return self.unigraph.raw_cuda_graph_exec()

    def replace_input_ptrs(self, old_ptrs: Any, new_ptrs: Any) -> None:
        self.unigraph.replace_input_ptrs(old_ptrs, new_ptrs)
