"""unigraph's tool in `sys.monitoring`, which all threads' monitors and traps share."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

OnTrap = Callable[[FrameType], object]

key_of = object.__hash__  # `id` would run any audit hook, and filelock has one
_SPARE_TOOLS = (3, 4)  # the others belong to debuggers, coverage, profilers and optimizers


class EventTool:
    """Events are the whole process's, so they are on only while some thread wants them."""

    def __init__(self) -> None:
        self.api: Any = getattr(sys, "monitoring", None)
        self.callbacks: dict[Any, tuple[str, ...]] = {}
        """The names of each callback's events. `monitor.py` gives them, as it is imported."""
        self._number: int | None = None
        self._users = 0
        self.if_alone: object = None
        """`DISABLE`, which holds for all threads, unless another thread is being watched too."""
        self.on_trap: OnTrap | None = None
        """Every thread's callback, for functions' starts and trapped code's instructions."""
        self.trapper = 0
        """The id of the thread that has set the traps, and has none itself."""
        self._trappers = 0
        self._trapped_code: set[int] = set()
        self._with_events: list[CodeType] = []
        self._lock = threading.RLock()

    def claim(self) -> bool:
        """Take a spare tool's number unless it has one, and return whether it has one now."""
        with self._lock:
            api = self.api
            free = [each for each in _SPARE_TOOLS if api and api.get_tool(each) is None]
            if self._number is None and free:
                self._number = free[0]
                api.use_tool_id(self._number, "unigraph")
                for callback, names in self.callbacks.items():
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
    def trapping(self, on_trap: OnTrap) -> Iterator[None]:
        with self._lock:
            self._trappers += 1
            self.trapper, self.on_trap = threading.get_ident(), on_trap
            self._turn_on()
        try:
            yield
        finally:
            with self._lock:
                self._trappers -= 1
                if not self._trappers:
                    self.on_trap = None
                    self._trapped_code.clear()
                self._turn_off_if_unused()

    def trap(self, codes: Iterable[CodeType]) -> None:
        with self._lock:
            for code in codes:
                self._trapped_code.add(key_of(code))
                self.add_events(code, "INSTRUCTION")
                self.rearm_code(code)

    def traps(self, code: CodeType) -> bool:
        return key_of(code) in self._trapped_code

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


tool = EventTool()
