"""Captures through Paddle's core graph, for its memory pools and its dropout."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import paddle

from unigraph.backend import GpuDevice, Recorded, Stream
from unigraph.errors import GraphStateError, UnsupportedError
from unigraph_paddle import private
from unigraph_paddle.first_stream import FirstStream

_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}
_POOL_FLAGS = {
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_use_system_allocator": False,
    "FLAGS_use_cuda_malloc_async_allocator": False,
}
# A generator other than the default one leaves no trace but Paddle's kernels that draw from it.
_RANDOM_KERNEL = re.compile(r"(3phi|phi::).*(Random|Dropout|GeneratorMask|Distribution|[Pp]hilox)")
_PLAIN_DROPOUT_KERNEL = re.compile(r"VectorizedRandomGenerator|DropoutGradFunctor")
_FROZEN_RANDOM = (
    "The capture draws random numbers that every replay would repeat. Paddle gives fresh ones "
    "only to plain dropout. dropout with an axis, dropout1d, dropout2d, dropout3d, alpha_dropout, "
    "feature_alpha_dropout, rand, normal and the like repeat theirs. Draw those outside the "
    "capture, into a tensor that it reads."
)


class _Thread(threading.local):
    allows_dropout = True


_thread = _Thread()


@contextmanager
def without_dropout() -> Iterator[None]:
    """Let no draw into this thread's graphs, not even the plain dropout that Paddle reseeds.

    That also leaves `_C_ops.dropout` as it is, whose wrapper guards would take for a change.
    """
    allowed, _thread.allows_dropout = _thread.allows_dropout, False
    try:
        yield
    finally:
        _thread.allows_dropout = allowed


def _require_pool_flags() -> None:
    flags = private.flags()
    for flag, needed in _POOL_FLAGS.items():
        if flag in flags and flags[flag] != needed:
            raise UnsupportedError(
                f"Paddle has no graph pools with {flag}={flags[flag]}. Set it to {needed}."
            )


@contextmanager
def _small_tensors_in_own_chunks() -> Iterator[None]:
    """A new pool reads this flag. At 0, a small result splits the room of a large temporary."""
    flags, flag = private.flags(), "FLAGS_auto_growth_chunk_size_in_mb"
    usual = flags[flag]
    flags[flag] = usual or 2
    try:
        yield
    finally:
        flags[flag] = usual


class PaddlePool:
    def __init__(self, device: GpuDevice, begin: private.Begin, first: FirstStream) -> None:
        self.device = device
        self.reserved = 0
        self._begin, self._first = begin, first
        self._id = private.new_pool_id()
        self._anchor: Any = None

    def begin(self, stream: Stream, mode: str) -> _Recording:
        _require_pool_flags()
        if private.is_capturing():
            raise GraphStateError("Paddle allows one capture at a time. End its own one first.")
        self._first.create_handles()
        recording = _Recording(self, stream)
        with nullcontext() if self._anchor else _small_tensors_in_own_chunks():
            self._begin(self.device.index, _MODES[mode], self._id)
        if _thread.allows_dropout:
            recording.watch_draws()
        return recording

    def adopt(self, native: Any) -> Callable[[], None]:
        """Gives the graph's release. Paddle forgets a pool with its last graph, so one stays."""
        self._anchor = self._anchor or native
        return (lambda: None) if native is self._anchor else native.reset

    def reserved_bytes(self) -> int:
        return self.reserved

    def close(self) -> None:
        if self._anchor is not None:
            self._anchor.reset()


class _Recording:
    def __init__(self, pool: PaddlePool, stream: Stream) -> None:
        self._pool = pool
        self._stream = stream
        self._reserved = paddle.device.cuda.memory_reserved(pool.device.index)
        self._draws = Draws(partial(private.generator_position, pool.device.index))
        self._watching = ExitStack()

    def watch_draws(self) -> None:
        self._watching.enter_context(private.around_dropout(self._draws.dropout))

    def allocated(self, storage: int) -> bool:
        return False  # Paddle does not say which pool a tensor is in

    def end(self) -> Recorded:
        self._watching.close()
        device = self._pool.device
        # Paddle hides its graph. One in which cuBLAS allocates a workspace cannot be cloned, nor
        # instantiated twice, so that is only borrowed, and Paddle launches it.
        own = device.graph_so_far(self._stream.handle)
        allocates = own.has_memory_nodes()
        graph = own if allocates else own.clone()
        try:
            native = private.end_capture()
        except BaseException:
            graph.close()
            raise
        # Setting a stream in a capture binds the graph's allocator. This restores the usual one.
        private.set_stream(private.current_stream(device.index))
        grown = paddle.device.cuda.memory_reserved(device.index) - self._reserved
        self._pool.reserved += max(grown, 0)
        release = self._pool.adopt(native)
        kernels = list(filter(_RANDOM_KERNEL.search, graph.kernel_names()))
        if self._draws.would_repeat() or not all(map(_PLAIN_DROPOUT_KERNEL.search, kernels)):
            return Recorded(graph, release, caveat=_FROZEN_RANDOM)
        if allocates or kernels or self._draws.has_dropout:
            return Recorded(graph, release, _Replayer(native, device, self._stream))
        return Recorded(graph, release)


class Draws:
    """Tells plain dropout's draws from the default generator from those of other operators."""

    def __init__(self, position: Callable[[], object]) -> None:
        self.has_dropout = False
        self._position = position
        self._expected, self._has_others = position(), False

    def dropout(self, run: Callable[[], Any]) -> Any:
        self._has_others, before = self.would_repeat(), self._position()
        try:
            return run()
        finally:
            self._expected = self._position()
            self.has_dropout |= self._expected != before

    def would_repeat(self) -> bool:
        return self._has_others or self._position() != self._expected


class _Replayer:
    """Launches Paddle's own executable graph, where it reseeds dropout, on the captured stream."""

    launches_itself = True

    def __init__(self, native: Any, device: GpuDevice, captured: Stream) -> None:
        self._native = native
        self._device = device
        self._captured = captured

    def replay(self, stream: Stream, launch: Callable[[int], None]) -> None:
        self._device.order(stream.handle, self._captured.handle)
        self._native.replay()
        self._device.order(self._captured.handle, stream.handle)
