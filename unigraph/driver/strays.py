"""Notices work that a capturing thread sends to a stream outside its capture, and stops it.

Such work would run at once, on data that has not been computed, and be missing from every replay.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any, NamedTuple, Protocol

from unigraph.driver.cupti import LAST_CALL, MOST_CALLS, Cupti
from unigraph.driver.gpu import GpuDevice
from unigraph.driver.layout import Extent
from unigraph.driver.protocol import CaptureStatus
from unigraph.errors import UnigraphError

_IGNORED, _KERNEL, _KERNEL_EX, _COPY, _FILL, _UPLOAD, _DOWNLOAD, _DETACH = range(8)
_WORDS = {_COPY: "a copy or a fill", _FILL: "a fill", _UPLOAD: "an upload", _DOWNLOAD: "a download"}


class Stray(NamedTuple):
    what: str
    stream: str
    may_be_set_up: bool = False


class Detector(Protocol):
    def armed(self, stream: int, state: Sequence[Extent]) -> AbstractContextManager[object]:
        """Surrounds the code to check. `state` is the memory that must not be written."""

    def paused(self) -> AbstractContextManager[object]: ...

    def found(self) -> Stray | None: ...


@contextmanager
def detector(device: GpuDevice) -> Iterator[Detector | str]:
    """Surrounds one capture, which has the capture lock. Gives a reason if there can be none."""
    tracer = _Tracer.load()
    reason = tracer if isinstance(tracer, str) else tracer.begin()
    if isinstance(tracer, str) or reason:
        yield Sentinel(device) if threading.active_count() == 1 else str(reason)
        return
    try:
        yield tracer
    finally:
        tracer.end()


def why_no_tracer() -> str | None:
    tracer = _Tracer.load()
    return tracer if isinstance(tracer, str) else None


class Sentinel:
    """While a blocking stream is captured, the driver refuses all work on the default stream.

    That includes other threads' work, and leaves out other streams.
    """

    def __init__(self, device: GpuDevice) -> None:
        self._device, self._was_hit = device, False

    @contextmanager
    def armed(self, stream: int = 0, state: Sequence[Extent] = ()) -> Iterator[None]:
        device, sentinel = self._device, _blocking_stream(self._device)
        device.begin_capture(sentinel, "relaxed")
        try:
            yield
        finally:
            self._was_hit = device.capture_status(sentinel) is not CaptureStatus.ACTIVE
            with suppress(UnigraphError):
                device.end_capture(sentinel).close()

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def found(self) -> Stray | None:
        return Stray("work", "the default stream") if self._was_hit else None


@functools.cache
def _blocking_stream(device: GpuDevice) -> int:
    return device.create_stream(blocking=True)


def _rules() -> dict[str, tuple[int, int, int]]:
    """For each driver call: its kind, and the offsets that `Rule` in strays.c describes."""
    rules = {
        "cuLaunchKernel": (_KERNEL, 40, 0),
        "cuLaunchCooperativeKernel": (_KERNEL, 40, 0),
        "cuLaunchKernelEx": (_KERNEL_EX, -1, 0),
        "cuGraphLaunch": (_KERNEL, 8, 0),
        "cuLaunchHostFunc": (_KERNEL, 0, 0),
        "cuMemcpy2DUnaligned": (_COPY, -1, 0),
        LAST_CALL: (_DETACH, -1, 0),
    }
    transfers = {  # the kind, the offset of the size, and that of the asynchronous form's stream
        **dict.fromkeys(("cuMemcpy", "cuMemcpyDtoD"), (_COPY, 16, 24)),
        "cuMemcpyHtoD": (_UPLOAD, 16, 24),
        "cuMemcpyDtoH": (_DOWNLOAD, 16, 24),
        "cuMemcpyPeer": (_COPY, 32, 40),
        **dict.fromkeys(("cuMemcpy2D", "cuMemcpy3D", "cuMemcpy3DPeer"), (_COPY, 0, 8)),
        **{f"cuMemsetD{bits}": (_FILL, 16, 24) for bits in (8, 16, 32)},
        **{f"cuMemsetD2D{bits}": (_FILL, 32, 40) for bits in (8, 16, 32)},
    }
    for name, (kind, size_at, stream_at) in transfers.items():
        rules |= {name: (kind, -1, size_at), f"{name}Async": (kind, stream_at, 0)}
    return rules


class Watch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rules", "is_capturing", "finalize", "state")),
        *((name, ctypes.c_uint64) for name in ("state_count", "stream", "thread")),
        *((name, ctypes.c_int32) for name in ("is_armed", "kind", "is_default", "downloads")),
    )


def load_callback() -> Any:
    """None if it was not built."""
    found = importlib.util.find_spec("unigraph.driver._strays")
    return ctypes.CDLL(found.origin).unigraph_on_driver_call if found else None


class _Tracer:
    """CUPTI shows each driver call before it is made, with its thread, and lets it be changed."""

    @staticmethod
    @functools.cache
    def load() -> _Tracer | str:
        if not (callback := load_callback()):
            return "unigraph was installed without a C compiler"
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            return _Tracer(ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path), callback)
        except (ImportError, OSError, RuntimeError, ValueError):
            return "CUPTI was not found. Install unigraph-cuda[cu13], or [cu12]"

    def __init__(self, library: Any, callback: Any) -> None:
        driver = ctypes.CDLL("libcuda.so.1")
        self._table = (ctypes.c_int32 * 3 * MOST_CALLS)()
        self._ids: list[int] = []
        self._watch = Watch(
            ctypes.addressof(self._table),
            ctypes.cast(driver.cuStreamIsCapturing, ctypes.c_void_p),
            ctypes.cast(library.cuptiFinalize, ctypes.c_void_p),
        )
        self._cupti = Cupti(library, driver, callback, self._watch)

    def _find_ids(self) -> None:
        rules = _rules()
        for number, name in self._cupti.calls():
            if name in rules:
                self._table[number][:] = list(rules[name])
                self._ids += [number] * (name != LAST_CALL)

    def begin(self) -> str | None:
        if reason := self._cupti.subscribe():
            return reason
        if not self._ids:
            self._find_ids()
        self._watch.kind, self._watch.downloads = _IGNORED, 0
        self._cupti.enable(self._ids)
        return None

    def end(self) -> None:
        self._cupti.unsubscribe()

    @contextmanager
    def armed(self, stream: int, state: Sequence[Extent]) -> Iterator[None]:
        watch, ranges = self._watch, (ctypes.c_uint64 * (2 * len(state)))(*chain(*state))
        watch.stream, watch.state, watch.state_count = stream, ctypes.addressof(ranges), len(state)
        watch.is_armed = True
        try:
            yield
        finally:
            watch.is_armed = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_armed, self._watch.is_armed = self._watch.is_armed, False
        try:
            yield
        finally:
            self._watch.is_armed = was_armed

    def found(self) -> Stray | None:
        if (kind := self._watch.kind) == _IGNORED:
            return None
        stream = "the default stream" if self._watch.is_default else "a stream of its own"
        return Stray(_WORDS.get(kind, "a kernel"), stream, kind in (_FILL, _UPLOAD))
