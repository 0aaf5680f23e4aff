"""The process's subscription to CUPTI's callbacks, and when CUPTI is detached after one.

While attached, CUPTI slows every launch, and a long graph's by a fifth. But each detaching loses
0.6 MiB of the device's memory for good. So the first few subscriptions end by detaching it, and
later ones leave that until some replays have passed with no other: twice as many each time.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

LAST_CALL = "cuCtxGetApiVersion"
"""As this one exits, the callback must call `cuptiFinalize`, which is safe only at an exit."""
MOST_CALLS = 2048
_DRIVER_CALLS = 1  # CUPTI's domain
_IN_USE = 39
_PROMPT_DETACHES = 4

lingering: Cupti | None = None
"""Set while it is attached with no subscription."""


class Cupti:
    """Its methods need the capture lock. The callback is given `watch`, and heeds its `thread`."""

    def __init__(self, library: Any, driver: Any, callback: Any, watch: ctypes.Structure) -> None:
        self._library, self._driver, self._callback, self._watch = library, driver, callback, watch
        self._subscriber = ctypes.c_void_p()
        self._detaches = self._replays_left = 0

    def subscribe(self) -> str | None:
        """Gives a reason if it cannot."""
        global lingering
        lingering, subscriber, watch = None, ctypes.c_void_p(), ctypes.byref(self._watch)
        if status := self._library.cuptiSubscribe(ctypes.byref(subscriber), self._callback, watch):
            return "a profiler has taken CUPTI" if status == _IN_USE else f"CUPTI failed ({status})"
        self._subscriber, self._watch.thread = subscriber, threading.get_ident()
        return None

    @functools.cached_property
    def calls(self) -> dict[int, str]:
        """Each driver call's name by its id. A name may end in a version such as _v2 or _ptsz."""
        name, found = ctypes.c_char_p(), {}
        for number in range(1, MOST_CALLS):
            if not self._library.cuptiGetCallbackName(_DRIVER_CALLS, number, ctypes.byref(name)):
                found[number] = (name.value or b"").decode()
        return found

    def enable(self, calls: Iterable[int]) -> None:
        for number in calls:
            self._library.cuptiEnableCallback(1, self._subscriber, _DRIVER_CALLS, number)

    def unsubscribe(self) -> None:
        global lingering
        self._replays_left = 2**self._detaches >> _PROMPT_DETACHES
        if self._replays_left:
            self._library.cuptiUnsubscribe(self._subscriber)
            lingering = self
        else:
            self._detach()

    def count_replay(self) -> None:
        self._replays_left -= 1
        # If a profiler has subscribed meanwhile, CUPTI is now its to detach.
        if self._replays_left <= 0 and not self.subscribe():
            self._detach()

    def _detach(self) -> None:
        self._detaches += 1
        self.enable(number for number, name in self.calls.items() if name == LAST_CALL)
        getattr(self._driver, LAST_CALL)(None, ctypes.byref(ctypes.c_uint()))


def _forget_in_child() -> None:
    global lingering
    lingering = None


os.register_at_fork(after_in_child=_forget_in_child)
