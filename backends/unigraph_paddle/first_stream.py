"""Keeps Paddle's operators on the stream that its libraries work on.

Paddle gives cuBLAS, cuDNN, cuSOLVER and Eigen a stream once, when it first uses each. Setting
another current stream moves only Paddle's own kernels. A matrix product would then race with the
kernels around it, and a capture of the other stream would leave it out. So while another stream is
current, each operator runs on the first one, ordered with the current one on both sides.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle

from unigraph.backend import Device
from unigraph.errors import UnsupportedError
from unigraph_paddle import private, stand_ins


class FirstStream:
    """The stream that was current on a device when unigraph first worked there."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream = private.current_stream(device.index)
        self._has_handles = False

    def create_handles(self) -> None:
        """Bind the libraries to this stream, before a capture on another binds them to that."""
        if not self._has_handles:
            with self._made_current():
                private.create_library_handles(self._device.index)
                if not self._has_cublas():
                    raise UnsupportedError(
                        "Paddle's cuBLAS works on a stream that was current before unigraph was "
                        "first used, so a capture would leave matrix products out. Call "
                        "ug.current_stream() once before you first switch Paddle's stream."
                    )
            self._has_handles = True

    def _has_cublas(self) -> bool:
        """Return whether a capture of this stream, which is current, records a matrix product."""
        device, stream = self._device, self._stream.cuda_stream
        with stand_ins.bypassed(), paddle.amp.auto_cast(False), private.on_device(device.index):
            matrix = paddle.empty([2, 2], "float32")
            paddle.matmul(matrix, matrix)  # cuBLAS loads its kernel, and the result's block is kept
            device.begin_capture(stream, "relaxed")
            try:
                paddle.matmul(matrix, matrix)
                return device.captured_nodes(stream) > 0
            finally:
                device.end_capture(stream).close()

    def keeping_operators(self, for_capture: bool = False) -> AbstractContextManager[object]:
        """Run the block's operators on this stream, if another is current as the block starts."""
        if self._is_current() or stand_ins.is_intercepting():
            return nullcontext()
        if not stand_ins.pass_self_test():
            raise UnsupportedError(
                "This release of Paddle hides its operators, so unigraph cannot keep cuBLAS and "
                "cuDNN in order with another stream. Work on Paddle's default stream."
            )
        return stand_ins.intercepted(self._run, for_capture)

    def _is_current(self) -> bool:
        current = private.current_stream(self._device.index)
        return bool(current.cuda_stream == self._stream.cuda_stream)

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        current = private.current_stream(self._device.index)
        private.set_stream(self._stream)
        try:
            yield
        finally:
            private.set_stream(current)

    def _run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        current, first = private.current_stream(self._device.index), self._stream
        self._device.order(current.cuda_stream, first.cuda_stream)
        try:
            with self._made_current():
                return operator(*args, **kwargs)
        finally:
            self._device.order(first.cuda_stream, current.cuda_stream)
