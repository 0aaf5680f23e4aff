"""Reports the Python functions that start on this thread, and some calls and instructions."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

OnExit = Callable[[Any], None] | None
OnTrap = Callable[[FrameType], object]

UNREPORTED = -1
"""In place of a site's offset: the frame is about to run instructions that are not reported."""

_key = object.__hash__  # `id` would run any audit hook, and filelock has one
_PAUSED: Any = object()
_SPARE_TOOLS = (3, 4)  # the others belong to debuggers, coverage, profilers and optimizers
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
        self._with_calls.add(_key(code))

    def report_instructions(self, code: CodeType, but: Collection[int]) -> None:
        self._passed[_key(code)] = set(but)

    def report_sites(self, code: CodeType, offsets: Container[int]) -> None:
        self._sites[_key(code)] = offsets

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
    if _tool.claim():
        return _EventMonitor(listener)
    # A profiler written in C can neither be called from a hook nor be put back afterwards. A
    # debugger or a coverage tool has the only hook that reports instructions.
    is_profiled = not (sys.getprofile() is None or callable(sys.getprofile()))
    return Monitor(listener) if is_profiled or sys.gettrace() else _ProfileHook(listener)


def event_tool() -> _Tool | None:
    """Return unigraph's tool in `sys.monitoring`, or None if it cannot have one."""
    return _tool if _tool.claim() else None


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
                    if _key(frame.f_code) in passed or (sites and _key(frame.f_code) in sites):
                        self._trace(frame)
                elif event == "c_call" and _key(frame.f_code) in with_calls:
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
        frame.f_trace_opcodes = (key := _key(frame.f_code)) in self._passed or key in self._sites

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
        key, offset = _key(frame.f_code), frame.f_lasti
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
        _tool.open()

    def mute_until_exit(self, frame: FrameType, on_exit: OnExit = None) -> None:
        super().mute_until_exit(frame, on_exit)
        _tool.add_events(frame.f_code, "PY_RETURN", "PY_YIELD")

    def report_calls(self, code: CodeType) -> None:
        super().report_calls(code)
        _tool.add_events(code, "CALL")

    def report_instructions(self, code: CodeType, but: Collection[int]) -> None:
        super().report_instructions(code, but)
        _tool.add_events(code, "INSTRUCTION")

    def report_sites(self, code: CodeType, offsets: Container[int]) -> None:
        super().report_sites(code, offsets)
        _tool.add_events(code, "INSTRUCTION")
        _tool.rearm_code(code)

    def __exit__(self, *_: object) -> None:
        _thread.monitor = self._outer
        _tool.close()


class _Thread(threading.local):
    monitor: _EventMonitor | None = None


_thread = _Thread()


def _on_start(code: CodeType, _: int) -> object:
    if _tool.trapped_threads and (on_trap := _tool.trapped_threads.get(threading.get_ident())):
        on_trap(sys._getframe(1))
    if not (monitor := _thread.monitor):
        return None
    # CPython drops a tool's instruction events from any code that first meets a second tool.
    if sys.getprofile() or sys.gettrace():
        monitor._rearmed = _tool.rearm(monitor._rearmed)
    key = _key(code)
    if key not in monitor._met:
        if monitor._listener.is_unwanted(sys._getframe(1)):
            return _tool.api.DISABLE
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
    if monitor._muted_by is None and _key(code) in monitor._with_calls:
        monitor._listener.calling(sys._getframe(1), offset, function, first)


def _on_instruction(code: CodeType, offset: int) -> object:
    if _tool.trapped_threads and (on_trap := _tool.trapped_threads.get(threading.get_ident())):
        on_trap(sys._getframe(1))
    monitor = _thread.monitor
    if not monitor or monitor._muted_by is not None:
        return None
    if (passed := monitor._passed.get(_key(code))) is not None and offset not in passed:
        monitor._listener.stepping(sys._getframe(1), offset)
        passed.add(offset)
    if monitor._sites and offset in monitor._sites.get(_key(code), ()):
        monitor._listener.at_site(sys._getframe(1), offset)
        return None
    return None if _tool.trapped_threads and _tool.traps(code) else _tool.if_alone


class _Tool:
    """Events are the whole process's, so they are on only while some thread wants them."""

    def __init__(self) -> None:
        self.api: Any = getattr(sys, "monitoring", None)
        self._number: int | None = None
        self._users = 0
        self.if_alone: object = None
        """`DISABLE`, which holds for all threads, unless another thread is being watched too."""
        self.trapped_threads: dict[int, OnTrap] = {}
        """Each trapped thread's callback, for functions' starts and trapped code's instructions."""
        self._trappers = 0
        self._trapped_code: set[int] = set()
        self._with_events: list[CodeType] = []
        self._lock = threading.RLock()

    def claim(self) -> bool:
        with self._lock:
            api = self.api
            free = [each for each in _SPARE_TOOLS if api and api.get_tool(each) is None]
            if self._number is None and free:
                self._number = free[0]
                api.use_tool_id(self._number, "unigraph")
                callbacks: dict[Any, tuple[str, ...]] = {
                    _on_start: ("PY_START", "PY_RESUME"),
                    _on_exit: ("PY_RETURN", "PY_YIELD", "PY_UNWIND"),
                    _on_call: ("CALL",),
                    _on_instruction: ("INSTRUCTION",),
                }
                for callback, names in callbacks.items():
                    for name in names:
                        api.register_callback(self._number, self._events(name), callback)
            return self._number is not None

    def _events(self, *names: str) -> int:
        return sum(getattr(self.api.events, name) for name in names)

    def open(self) -> None:
        with self._lock:
            self._users += 1
            self.if_alone = self.api.DISABLE if self._users == 1 else None
            self.rearm(0)  # what another thread has disabled
            self._turn_on()

    def _turn_on(self) -> None:
        self.api.set_events(self._number, self._events("PY_START", "PY_RESUME", "PY_UNWIND"))

    @contextmanager
    def trapping(self, threads: Iterable[int], on_trap: OnTrap) -> Iterator[None]:
        with self._lock:
            self._trappers += 1
            self.trapped_threads.update(dict.fromkeys(threads, on_trap))
            self._turn_on()
        try:
            yield
        finally:
            with self._lock:
                self._trappers -= 1
                if not self._trappers:
                    self.trapped_threads.clear()
                    self._trapped_code.clear()
                self._turn_off_if_unused()

    def trap(self, codes: Iterable[CodeType]) -> None:
        with self._lock:
            for code in codes:
                self._trapped_code.add(_key(code))
                self.add_events(code, "INSTRUCTION")
                self.rearm_code(code)

    def traps(self, code: CodeType) -> bool:
        return _key(code) in self._trapped_code

    def rearm(self, start: int) -> int:
        """Turn the instructions' events on again, from that position. Return the next one."""
        with self._lock:
            for code in self._with_events[start:]:
                self.rearm_code(code)
            return len(self._with_events)

    def rearm_code(self, code: CodeType) -> None:
        with self._lock:
            events = self.api.get_local_events(self._number, code)
            self.api.set_local_events(self._number, code, events & ~self._events("INSTRUCTION"))
            self.api.set_local_events(self._number, code, events)

    def add_events(self, code: CodeType, *names: str) -> None:
        with self._lock:
            old = self.api.get_local_events(self._number, code)
            self.api.set_local_events(self._number, code, old | self._events(*names))
            self._with_events += [code] * (not old)

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            self.if_alone = self.api.DISABLE if self._users == 1 else None
            self._turn_off_if_unused()

    def _turn_off_if_unused(self) -> None:
        if not (self._users or self._trappers):
            self.api.set_events(self._number, 0)
            while self._with_events:
                self.api.set_local_events(self._number, self._with_events.pop(), 0)


_tool = _Tool()
