"""Notices work that a capturing thread sends to a stream outside its capture, and stops it.

Such work would run at once, on data that has not been computed, and be missing from every replay.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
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
_CANNOT_DIVERT = "this driver does not let CUPTI's callback stop stray work"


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
    reason = tracer if isinstance(tracer, str) else tracer.begin(device)
    if isinstance(tracer, str) or reason:
        yield Sentinel(device) if threading.active_count() == 1 else str(reason)
        return
    try:
        yield tracer
    finally:
        tracer.end()


@contextmanager
def default_stream_detector(device: GpuDevice) -> Iterator[Detector | None]:
    """Surround part of a capture by hand. Work on streams of the user's own is left alone.

    The sentinel costs microseconds where CUPTI costs milliseconds, so it comes first here.
    """
    if threading.active_count() == 1:
        sentinel = Sentinel(device)
        with _before_any_thread_runs(sentinel.stand_down):
            yield sentinel
        return
    tracer = _Tracer.load()
    reason = tracer if isinstance(tracer, str) else tracer.begin(device, only_default=True)
    if isinstance(tracer, str) or reason:
        _tell_unchecked(reason)
        yield None
        return
    try:
        yield tracer
    finally:
        tracer.end()


@functools.cache
def _tell_unchecked(reason: str) -> None:
    logging.getLogger("unigraph").warning(
        "Captures by hand are not checked for work on the default stream, since other threads are "
        "running and %s. Launch your own kernels on ug.current_stream().",
        reason,
    )


@contextmanager
def _before_any_thread_runs(action: Callable[[], None]) -> Iterator[None]:
    """Have each thread that starts during the block call `action` first."""
    previous = threading.getprofile()

    def on_first_call(*_: object) -> None:
        sys.setprofile(previous)
        action()

    threading.setprofile(on_first_call)
    try:
        yield
    finally:
        if threading.getprofile() is on_first_call:
            threading.setprofile(previous)


def why_no_tracer() -> str | None:
    tracer = _Tracer.load()
    return tracer if isinstance(tracer, str) else None


class Sentinel:
    """While a blocking stream is captured, the driver refuses all work on the default stream.

    That includes other threads' work, and leaves out other streams.
    """

    def __init__(self, device: GpuDevice) -> None:
        self._device, self._stream = device, _blocking_stream(device)
        self._is_armed = self._was_hit = False
        self._lock = threading.Lock()

    @contextmanager
    def armed(self, stream: int = 0, state: Sequence[Extent] = ()) -> Iterator[None]:
        self._device.begin_capture(self._stream, "relaxed")
        self._is_armed = True
        try:
            yield
        finally:
            self.stand_down()

    def stand_down(self) -> None:
        """Let the default stream work again. Any thread may call this."""
        with self._lock:
            if self._is_armed:
                device, self._is_armed = self._device, False
                self._was_hit = device.capture_status(self._stream) is not CaptureStatus.ACTIVE
                with suppress(UnigraphError):
                    device.end_capture(self._stream).close()

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext()

    def found(self) -> Stray | None:
        return Stray("work", "the default stream") if self._was_hit else None


@functools.cache
def _blocking_stream(device: GpuDevice) -> int:
    return device.create_stream(blocking=True)


@functools.cache
def _rules() -> dict[str, tuple[int, int, int]]:
    """For each driver call: its kind, and the offsets that `Rule` in strays.c describes."""
    rules = {
        "cuLaunchKernel": (_KERNEL, 40, 0),
        "cuLaunchCooperativeKernel": (_KERNEL, 40, 0),
        "cuLaunchKernelEx": (_KERNEL_EX, -1, 0),
        "cuGraphLaunch": (_KERNEL, 8, 0),
        "cuLaunchHostFunc": (_KERNEL, 0, 0),
        "cuStreamAddCallback": (_KERNEL, 0, 0),
        "cuLaunchGridAsync": (_KERNEL, 16, 0),
        "cuMemcpy2DUnaligned": (_COPY, -1, 0),
        "cuMemcpyBatchAsync": (_COPY, 64, 0),
        "cuMemcpyBatchAsync_v2": (_COPY, 56, 0),
        "cuMemcpy3DBatchAsync": (_COPY, 32, 0),
        "cuMemcpy3DBatchAsync_v2": (_COPY, 24, 0),
        "cuMemcpyWithAttributesAsync": (_COPY, 32, 0),
        "cuMemcpy3DWithAttributesAsync": (_COPY, 16, 0),
        "cuMemBatchDecompressAsync": (_COPY, 32, 0),
        "cuStreamBatchMemOp": (_COPY, 0, 0),
        **{
            f"cuStream{action}Value{bits}": (_COPY, 0, 0)
            for action in ("Write", "Wait")
            for bits in (32, 64)
        },
        LAST_CALL: (_DETACH, -1, 0),
    }
    transfers = {  # the kind, the offset of the size, and that of the asynchronous form's stream
        **dict.fromkeys(("cuMemcpy", "cuMemcpyDtoD"), (_COPY, 16, 24)),
        "cuMemcpyHtoD": (_UPLOAD, 16, 24),
        "cuMemcpyDtoH": (_DOWNLOAD, 16, 24),
        **dict.fromkeys(("cuMemcpyPeer", "cuMemcpyAtoA"), (_COPY, 32, 40)),
        **{f"cuMemcpy{ends}": (_COPY, 24, 32) for ends in ("DtoA", "AtoD", "HtoA", "AtoH")},
        **dict.fromkeys(("cuMemcpy2D", "cuMemcpy3D", "cuMemcpy3DPeer"), (_COPY, 0, 8)),
        **{f"cuMemsetD{bits}": (_FILL, 16, 24) for bits in (8, 16, 32)},
        **{f"cuMemsetD2D{bits}": (_FILL, 32, 40) for bits in (8, 16, 32)},
    }
    for name, (kind, size_at, stream_at) in transfers.items():
        rules |= {name: (kind, -1, size_at), f"{name}Async": (kind, stream_at, 0)}
    return rules


def rule_for(call: str) -> tuple[int, int, int] | None:
    """Return the rule for a name such as cuMemcpyAsync_ptsz. Most versions of a call share one."""
    rules, versioned = _rules(), re.sub("_pt(sz|ds)$", "", call)
    return rules.get(versioned) or rules.get(call.partition("_")[0])


class Watch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rules", "is_capturing", "finalize", "state")),
        *((name, ctypes.c_uint64) for name in ("state_count", "stream", "thread")),
        *((name, ctypes.c_int32) for name in ("is_armed", "kind", "is_default", "downloads")),
        ("only_default", ctypes.c_int32),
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
        self._can_divert: bool | None = None
        self._watch = Watch(
            ctypes.addressof(self._table),
            ctypes.cast(driver.cuStreamIsCapturing, ctypes.c_void_p),
            ctypes.cast(library.cuptiFinalize, ctypes.c_void_p),
        )
        self._cupti = Cupti(library, driver, callback, self._watch)

    def _find_ids(self) -> None:
        for number, name in self._cupti.calls.items():
            if rule := rule_for(name):
                self._table[number][:] = list(rule)
                self._ids += [number] * (name != LAST_CALL)

    def begin(self, device: GpuDevice, only_default: bool = False) -> str | None:
        """Subscribe to the driver's calls, or return the reason why that is of no use."""
        if self._can_divert is False:
            return _CANNOT_DIVERT
        if reason := self._cupti.subscribe():
            return reason
        if not self._ids:
            self._find_ids()
        self._cupti.enable(self._ids)
        if self._can_divert is None:
            self._can_divert = self._diverts_a_fill(device)
        if not self._can_divert:
            self.end()
            return _CANNOT_DIVERT
        self._watch.kind, self._watch.downloads, self._watch.only_default = (
            _IGNORED,
            0,
            only_default,
        )
        return None

    def _diverts_a_fill(self, device: GpuDevice) -> bool:
        """Test that the driver heeds the callback's change to a call, which CUPTI does not promise.

        It declares the parameters constant. Where changing them fails, stray work would run twice.
        """
        # None of these is released: the test runs once, and freeing would wait for the device.
        captured, other, address = (
            device.create_stream(),
            device.create_stream(),
            device.allocate(1),
        )
        byte = Extent(address, address + 1)
        device.begin_capture(captured, "relaxed")
        try:
            with self.armed(captured, [byte]):
                device.zero(byte, other)
            return device.captured_nodes(captured) == 1
        finally:
            device.end_capture(captured).close()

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
