"""The part of the cpu backend that owns Paddle's CPU tensors.

It is a backend object of its own, on the same device and streams, so that a call on Paddle's
tensors gets the semantics and the limits that it has on a GPU, whatever else is imported.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import paddle

from unigraph.backend import (
    ArenaPool,
    ArenaRecording,
    Array,
    BareBackend,
    Capabilities,
    Cell,
    Device,
    Graph,
    Layout,
    Recorded,
    Storage,
    Stream,
    get_backend,
)
from unigraph_cpu.backend import CpuBackend
from unigraph_cpu.device import HostDevice
from unigraph_cpu.paddle_recorder import Recorder
from unigraph_paddle import private, stand_ins
from unigraph_paddle.generators import Generators
from unigraph_paddle.semantics import PaddleSemantics
from unigraph_paddle.tensors import layout_of, place_of, require_dtype, storage_of


@functools.cache
def rehearsal() -> PaddleRehearsal | None:
    """Return the one instance; None if this Paddle cannot be rehearsed, as before 3.0."""
    cpu = get_backend("cpu")
    assert isinstance(cpu, CpuBackend)
    can_record = (
        hasattr(paddle, "from_dlpack") and stand_ins.pass_self_test() and _sees_unseen_operators()
    )
    return PaddleRehearsal(cpu) if can_record else None


def _sees_unseen_operators() -> bool:
    unseen: list[str] = []
    with private.on_host(), stand_ins.listening_for_unseen(unseen):
        paddle.ones([1])
    return bool(unseen)


class _Unseen(threading.local):
    def __init__(self) -> None:
        self.operators: list[str] = []


class _HostSemantics(PaddleSemantics):
    """Paddle's semantics, and a check that a warm-up runs no operator that a capture would miss.

    A capture could tell only afterwards, when such an operator has had its effect.
    """

    def __init__(self, backend: PaddleRehearsal) -> None:
        super().__init__(backend)
        self._unseen = _Unseen()

    def generators(self, device: int) -> Generators:
        return Generators.of(private.host_generator())

    def global_cells(self, device: int) -> list[Cell]:
        name = "the list of operators that bypass the rehearsal, as through a stored reference,"
        unseen = Cell(name, functools.partial(", ".join, self._unseen.operators))
        return [*super().global_cells(device), unseen]

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        unseen = self._unseen.operators
        try:
            with (
                nullcontext() if stand_ins.is_intercepting() else stand_ins.intercepted(_forward),
                stand_ins.listening_for_unseen(unseen),
            ):
                yield
        finally:
            self._unseen.operators = []  # so that no later call fails this one's guards


def _forward(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


class _Pool(ArenaPool):
    def begin(self, stream: Stream, mode: str) -> ArenaRecording:
        return _Recording(self, stream.handle, mode)

    def join(self, stream: Stream) -> ArenaRecording:
        return _Recording(self, stream.handle, None)


class _Recording(ArenaRecording):
    """Gives its graph a caveat if an operator ran during it that was not recorded."""

    def __init__(self, pool: ArenaPool, stream: int, mode: str | None) -> None:
        super().__init__(pool, stream, mode)
        self._unseen: list[str] = []
        self._listening = ExitStack()
        self._listening.enter_context(stand_ins.listening_for_unseen(self._unseen))

    def leave(self, graph: Graph) -> Recorded:
        recorded = super().leave(graph)
        if not self._unseen:
            return recorded
        return replace(
            recorded,
            caveat=f"Paddle's {self._unseen[0]} bypassed the rehearsal: it ran at once, and every "
            "replay would lack it. Call it by its name in paddle, and not through a stored "
            "reference.",
        )

    def discard(self) -> None:
        self._listening.close()
        super().discard()


class PaddleRehearsal(BareBackend):
    name = "cpu"
    capabilities = Capabilities(raw_graphs=False, thread_streams=False)

    def __init__(self, cpu: CpuBackend) -> None:
        super().__init__()
        self._cpu = cpu
        self._recorder: Recorder | None = None
        self.semantics = _HostSemantics(self)

    def device(self, index: int) -> HostDevice:
        return self._cpu.device(index)

    def current_stream(self, device: int) -> Stream:
        return self._cpu.current_stream(device)

    def stream_handle(self, device: int) -> int:
        return self._cpu.stream_handle(device)

    def use_stream(self, stream: Stream, device: int) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._cpu.use_stream(stream, device)

    def create_pool(self, device: Device) -> ArenaPool:
        return _Pool(device, self.route)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        outer, self._recorder = self._recorder, Recorder(self)
        try:
            with stand_ins.intercepted(self._recorder.handle, for_capture=True):
                yield
        finally:
            self._recorder = outer

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), paddle.Tensor) and bool(place_of(value).is_cpu_place())

    def layout(self, array: Any) -> Layout:
        return layout_of(array)

    def storage(self, array: Any) -> Storage:
        return storage_of(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        require_dtype(dtype)
        with stand_ins.bypassed():
            if self._recorder and self._recorder.is_recording() and 0 not in shape:
                return self._recorder.allocate(Layout.row_major(0, shape, dtype, device))
            with private.on_host():
                return paddle.empty(list(shape), dtype)

    def adopt(self, view: Array) -> Any:
        with stand_ins.bypassed():
            return paddle.from_dlpack(view.__dlpack__())
