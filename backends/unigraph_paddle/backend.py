"""Paddle's devices, streams and tensors. It runs no Paddle operator."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle

from unigraph.backend import (
    Array,
    Capabilities,
    Device,
    GpuBackend,
    Layout,
    Storage,
    Stream,
    require_gpu,
)
from unigraph.errors import BackendUnavailableError, UnsupportedError
from unigraph_paddle import private, stand_ins
from unigraph_paddle.first_stream import FirstStream
from unigraph_paddle.pool import PaddlePool, without_dropout
from unigraph_paddle.semantics import PaddleSemantics
from unigraph_paddle.tensors import layout_of, place_of, require_dtype, storage_of

_HOPPER = (9, 0)


class _GpuSemantics(PaddleSemantics):
    backend: PaddleBackend

    def intercepting(self) -> AbstractContextManager[object]:
        return self.backend._first_stream(self.backend.current_device()).keeping_operators()

    def drawing_from(self, generators: Sequence[Any]) -> AbstractContextManager[object]:
        return without_dropout()  # under `graphed`, each draw is a step between two segments


class PaddleBackend(GpuBackend):
    name = "paddle"
    capabilities = Capabilities(
        foreign_memory=hasattr(paddle, "from_dlpack"),  # the older one copies
        foreign_streams=hasattr(paddle.device, "get_stream_from_external"),
        thread_streams=False,
    )

    def __init__(self) -> None:
        if not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
            raise BackendUnavailableError(
                f"Paddle {paddle.__version__} is not built for NVIDIA GPUs",
                "Install paddlepaddle-gpu as https://www.paddlepaddle.org.cn/en/install shows",
            )
        require_gpu()
        self._begin = private.begin_function()
        self._first_streams: dict[int, FirstStream] = {}
        self.semantics = _GpuSemantics(self)

    def caveats(self) -> list[str]:
        device, found = self.device(self.current_device()), []
        is_pypi_wheel = (paddle.__version__, paddle.version.cuda()) == ("2.6.2", "11.8")
        if is_pypi_wheel and device.compute_capability >= _HOPPER:
            found.append(
                f"PyPI's paddlepaddle-gpu 2.6.2 has no code for the {device.name}: its operators "
                "return garbage and raise nothing. Install a build from Paddle's own index."
            )
        if not private.shares_pools():
            found.append(
                "This Paddle takes no pool id, so each graph in a pool holds memory of its own. "
                "Upgrade to 3.3 or later."
            )
        return found

    def current_device(self) -> int:
        if (index := private.current_gpu()) is not None:
            return index
        if (place := paddle.device.get_device()) != "cpu":
            raise UnsupportedError(f"Paddle's device is {place}. Call paddle.set_device('gpu').")
        return int(os.environ.get("FLAGS_selected_gpus", "").split(",")[0] or 0)

    def current_stream(self, device: int) -> Stream:
        self._first_stream(device)  # noted before the caller can switch to another
        stream = private.current_stream(device)
        return Stream(stream.cuda_stream, stream, lasting=stream.cuda_stream not in _borrowed)

    def stream_handle(self, device: int) -> int:
        return private.current_stream(device).cuda_stream  # type: ignore[no-any-return]

    @contextmanager
    def use_stream(self, stream: Stream, device: int) -> Iterator[None]:
        previous, first = private.current_stream(device), self._first_stream(device)
        with private.on_device(device):
            if previous.cuda_stream == stream.handle:
                yield
                return
            native = self._native(stream, device)
            private.set_stream(native)
            try:
                with first.keeping_operators():
                    yield
            finally:
                private.set_stream(previous)

    def _first_stream(self, device: int) -> FirstStream:
        if device not in self._first_streams:
            self._first_streams[device] = FirstStream(self.device(device))
        return self._first_streams[device]

    def capturing(self) -> AbstractContextManager[object]:
        return self._first_stream(self.current_device()).keeping_operators(for_capture=True)

    def _native(self, stream: Stream, device: int) -> Any:
        native = getattr(stream.owner, "stream_base", stream.owner)
        if private.is_stream(native):
            return native
        if not (self.capabilities.foreign_streams and stream.handle):
            raise UnsupportedError(
                f"Paddle {paddle.__version__} cannot work on this stream, which it did not make. "
                "Use paddle.device.Stream()."
            )
        _borrowed.add(stream.handle)
        return paddle.device.get_stream_from_external(stream.handle, f"gpu:{device}").stream_base

    def create_stream(self, device: int) -> Stream:
        stream = paddle.device.Stream(paddle.CUDAPlace(device)).stream_base
        _created.append(stream)
        return Stream(stream.cuda_stream, stream, lasting=True)

    def create_pool(self, device: Device) -> PaddlePool:
        return PaddlePool(self.device(device.index), self._begin, self._first_stream(device.index))

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), paddle.Tensor) and bool(place_of(value).is_gpu_place())

    def layout(self, array: Any) -> Layout:
        return layout_of(array)

    def storage(self, array: Any) -> Storage:
        return storage_of(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, like: Any = None) -> Any:
        require_dtype(dtype)
        with private.on_device(device), stand_ins.bypassed():
            return paddle.empty(list(shape), dtype)

    def adopt(self, view: Array) -> Any:
        return paddle.from_dlpack(view.__dlpack__(stream=-1))


_borrowed: set[int] = set()  # streams that their makers may destroy
_created: list[Any] = []  # never destroyed, since that would be fatal during a capture
