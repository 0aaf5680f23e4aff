"""Reports the Python functions that start on this thread, and some calls and instructions."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Container
from contextlib import AbstractContextManager
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from unigraph.runner.guards.event_tool import key_of, tool

OnExit = Callable[[Any], None] | None

UNREPORTED = -1
"""In place of a site's offset: the frame is about to run instructions that are not reported."""

_PAUSED: Any = object()
_MOST_REPEATS = 20_000  # of traced instructions in one function, beyond which tracing is too slow


class Stop(BaseException):
    """Raised by a listener, to end the call before the event that it was told of."""


class Listener(Protocol):
    settled: set[int]
    """The ids of code objects that need not be reported again."""

    def started(self, frame: FrameType) -> None:
        """Before the frame's first instruction, or as a generator resumes."""

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        """Before a call in code that was given to `report_calls`. `first` is its first argument."""

    def stepping(self, frame: FrameType, offset: int) -> None:
        """Before the first run of an instruction, in code given to `report_instructions`."""

    def at_site(self, frame: FrameType, offset: int) -> None:
        """Before each run of an instruction that was given to `report_sites`."""

    def is_unwanted(self, frame: FrameType) -> bool:
        """Whether no listener will ever want the frame's code, so that its events can stay off."""


class Monitor:
    """Surrounds a call. This base class reports nothing, and says that it was displaced."""

    writes_back = True
    """Whether a change to `frame.f_locals`, during an event, changes the frame's variables."""

    def __init__(self, listener: Listener) -> None:
        self.was_displaced = False
        """Whether another tool took the hook, so that some code went unreported."""
        self._listener = listener
        self._muted_by: FrameType | None = None
        self._on_exit: OnExit = None
        self._with_calls: set[int] = set()
        self._passed: dict[int, set[int]] = {}
        self._sites: dict[int, Container[int]] = {}

    def mute_until_exit(self, frame: FrameType, on_exit: OnExit = None) -> None:
        """`on_exit` gets what the frame returns; if that raises, anything else."""
        self._muted_by, self._on_exit = frame, on_exit

    def _unmute(self, result: Any) -> None:
        on_exit, self._on_exit, self._muted_by = self._on_exit, None, None
        if on_exit:
            on_exit(result)

    def report_calls(self, code: CodeType) -> None:
        self._with_calls.add(key_of(code))

    def report_instructions(self, code: CodeType, but: Collection[int]) -> None:
        self._passed[key_of(code)] = set(but)

    def report_sites(self, code: CodeType, offsets: Container[int]) -> None:
        self._sites[key_of(code)] = offsets

    def paused(self) -> AbstractContextManager[object]:
        return _Pause(self)

    def __enter__(self) -> None:
        self.was_displaced = True

    def __exit__(self, *_: object) -> None:
        pass


class _Pause:
    """Not from contextlib, whose own frames would be reported."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def __enter__(self) -> None:
        self._previous, self._monitor._muted_by = self._monitor._muted_by, _PAUSED

    def __exit__(self, *_: object) -> None:
        self._monitor._muted_by = self._previous


def monitor_for(listener: Listener) -> Monitor:
    if tool.claim():
        return _EventMonitor(listener)
    # A profiler written in C can neither be called from a hook nor be put back afterwards. A
    # debugger or a coverage tool has the only hook that reports instructions.
    is_profiled = not (sys.getprofile() is None or callable(sys.getprofile()))
    return Monitor(listener) if is_profiled or sys.gettrace() else _ProfileHook(listener)


class _Canary:
    def __init__(self) -> None:
        self.settled: set[int] = set()
        self.was_seen = False

    def sing(self) -> None:
        pass

    def started(self, frame: FrameType) -> None:
        self.was_seen = True

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        pass

    def stepping(self, frame: FrameType, offset: int) -> None:
        pass

    def at_site(self, frame: FrameType, offset: int) -> None:
        pass

    def is_unwanted(self, frame: FrameType) -> bool:
        return False


def can_monitor() -> bool:
    """Return whether a call could be watched now.

    Python reports nothing from inside a tool's own callback, as at a debugger's prompt. Before
    3.12, another tool may also hold a hook that is needed.
    """
    canary = _Canary()
    with monitor_for(canary):
        canary.sing()
    return canary.was_seen


class _ProfileHook(Monitor):
    """For Python 3.11. It passes each event on to the hook that was set before.

    Instructions are reported by a trace function. Python removes either hook when it raises, so
    after a `Stop` the other one puts it back.
    """

    def __enter__(self) -> None:
        listener, with_calls, previous = self._listener, self._with_calls, sys.getprofile()
        settled, passed, sites = listener.settled, self._passed, self._sites
        self._has_stopped = False
        self._removed: Any = None  # this hook, or one that passes its events on to it
        self._repeats: Counter[int] = Counter()
        self._caller: FrameType | None = sys._getframe(1)

        def hook(frame: FrameType, event: Any, argument: Any) -> None:
            if previous:
                previous(frame, event, argument)
            if self._has_stopped and sys.gettrace() is None and self._caller:
                self._trace_stack(frame)
            try:
                if self._muted_by is not None:
                    if frame is self._muted_by and event == "return":
                        self._unmute(argument)
                elif event == "call":
                    if id(frame.f_code) not in settled:
                        listener.started(frame)
                    if key_of(frame.f_code) in passed or (sites and key_of(frame.f_code) in sites):
                        self._trace(frame)
                elif event == "c_call" and key_of(frame.f_code) in with_calls:
                    listener.calling(frame, frame.f_lasti, argument, None)
            except Stop:
                self._has_stopped, self._removed = True, sys.getprofile()
                self._trace_stack(frame)
                raise

        self._hooks = previous, hook
        sys.settrace(_ignore)
        sys.setprofile(hook)

    def _trace(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_lines = self._on_trace, False
        frame.f_trace_opcodes = (key := key_of(frame.f_code)) in self._passed or key in self._sites

    def _trace_stack(self, frame: FrameType | None) -> None:
        sys.settrace(_ignore)
        while frame and frame is not self._caller:
            self._trace(frame)
            frame = frame.f_back

    def _on_trace(self, frame: FrameType, event: str, _: Any) -> None:
        if not self._caller:  # a generator has outlived the call
            frame.f_trace = None
            return
        if self._removed and sys.getprofile() is None:
            sys.setprofile(self._removed)
        if event != "opcode" or self._muted_by is not None:
            return
        key, offset = key_of(frame.f_code), frame.f_lasti
        passed, sites = self._passed.get(key), self._sites.get(key)
        if passed is not None and offset not in passed:
            try:
                self._listener.stepping(frame, offset)
            except Stop:
                self._has_stopped = True
                self._listener.at_site(frame, UNREPORTED)  # until the other hook is next called
                raise
            passed.add(offset)
        elif not sites:
            self._repeats[key] += 1
            if self._repeats[key] > _MOST_REPEATS:
                frame.f_trace = None
        if sites and offset in sites:
            try:
                self._listener.at_site(frame, offset)
            except Stop:
                self._has_stopped = True
                self._listener.at_site(frame, UNREPORTED)
                raise

    def __exit__(self, *_: object) -> None:
        self._caller = self._removed = None
        self.was_displaced = sys.getprofile() is not self._hooks[1] and not self._has_stopped
        if not self.was_displaced:
            sys.setprofile(self._hooks[0])
        if self._has_stopped or sys.gettrace() is _ignore:
            sys.settrace(None)
        del self._hooks


def _ignore(*_: object) -> None:
    """A global trace function, without which Python calls no frame's own."""


class _EventMonitor(Monitor):
    """With `sys.monitoring`, beside any debugger or profiler."""

    writes_back = False

    def __enter__(self) -> None:
        self._met: set[int] = set()
        self._rearmed = 0
        self._outer, _thread.monitor = _thread.monitor, self
        tool.open()

    def mute_until_exit(self, frame: FrameType, on_exit: OnExit = None) -> None:
        super().mute_until_exit(frame, on_exit)
        tool.add_events(frame.f_code, "PY_RETURN", "PY_YIELD")

    def report_calls(self, code: CodeType) -> None:
        super().report_calls(code)
        tool.add_events(code, "CALL")

    def report_instructions(self, code: CodeType, but: Collection[int]) -> None:
        super().report_instructions(code, but)
        tool.add_events(code, "INSTRUCTION")

    def report_sites(self, code: CodeType, offsets: Container[int]) -> None:
        super().report_sites(code, offsets)
        tool.add_events(code, "INSTRUCTION")
        tool.rearm_code(code)

    def __exit__(self, *_: object) -> None:
        _thread.monitor = self._outer
        tool.close()


class _Thread(threading.local):
    monitor: _EventMonitor | None = None


_thread = _Thread()


def _on_start(code: CodeType, _: int) -> object:
    if (on_trap := tool.on_trap) and threading.get_ident() != tool.trapper:
        on_trap(sys._getframe(1))
    if not (monitor := _thread.monitor):
        return None
    # CPython drops a tool's instruction events from any code that first meets a second tool.
    if sys.getprofile() or sys.gettrace():
        monitor._rearmed = tool.rearm(monitor._rearmed)
    key = key_of(code)
    if key not in monitor._met:
        if monitor._listener.is_unwanted(sys._getframe(1)):
            return tool.api.DISABLE
        monitor._met.add(key)
    if monitor._muted_by is None and id(code) not in monitor._listener.settled:
        monitor._listener.started(sys._getframe(1))
    return None


def _on_exit(code: CodeType, _: int, result: object) -> None:
    if (monitor := _thread.monitor) and monitor._muted_by is sys._getframe(1):
        monitor._unmute(result)


def _on_call(code: CodeType, offset: int, function: Any, first: Any) -> None:
    """Never disabled, since the same place may call something else next."""
    if type(function) is FunctionType or not (monitor := _thread.monitor):
        return
    if monitor._muted_by is None and key_of(code) in monitor._with_calls:
        monitor._listener.calling(sys._getframe(1), offset, function, first)


def _on_instruction(code: CodeType, offset: int) -> object:
    if (on_trap := tool.on_trap) and threading.get_ident() != tool.trapper:
        on_trap(sys._getframe(1))
    monitor = _thread.monitor
    if not monitor or monitor._muted_by is not None:
        return None
    if (passed := monitor._passed.get(key_of(code))) is not None and offset not in passed:
        monitor._listener.stepping(sys._getframe(1), offset)
        passed.add(offset)
    if monitor._sites and offset in monitor._sites.get(key_of(code), ()):
        monitor._listener.at_site(sys._getframe(1), offset)
        return None
    return None if tool.on_trap and tool.traps(code) else tool.if_alone


tool.callbacks = {
    _on_start: ("PY_START", "PY_RESUME"),
    _on_exit: ("PY_RETURN", "PY_YIELD", "PY_UNWIND"),
    _on_call: ("CALL",),
    _on_instruction: ("INSTRUCTION",),
}
