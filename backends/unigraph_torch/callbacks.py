"""Calls back as a function of PyTorch's starts, where PyTorch has no hook. It needs Python 3.12."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from unigraph_torch import private

_SPARE_TOOLS = (4, 3)  # the others belong to debuggers, coverage, profilers and optimizers
_NAME = "unigraph_torch"
_monitoring: Any = getattr(sys, "monitoring", None)
_callbacks: dict[CodeType, list[Callable[[FrameType], None]]] = {}
_lock = threading.Lock()


def at_start(function: Any, callback: Callable[[FrameType], None]) -> bool:
    """Give `callback` each later frame of a function, and return whether Python allows that."""
    code = function.__code__
    with _lock:
        if (tool := _tool()) is None:
            return False
        if callback not in _callbacks.setdefault(code, []):
            _callbacks[code].append(callback)
            _monitoring.set_local_events(tool, code, _monitoring.events.PY_START)
    return True


def _tool() -> int | None:
    """Return this module's number in `sys.monitoring`, and claim one if it has none yet."""
    numbers = {_monitoring.get_tool(each): each for each in _SPARE_TOOLS} if _monitoring else {}
    if _NAME not in numbers and None in numbers:
        numbers[_NAME] = numbers[None]
        _monitoring.use_tool_id(numbers[_NAME], _NAME)
        _monitoring.register_callback(numbers[_NAME], _monitoring.events.PY_START, _on_start)
        private.skip_frames(_on_start.__code__)
    return numbers.get(_NAME)


def _on_start(code: CodeType, _: int) -> None:
    for callback in _callbacks[code]:
        callback(sys._getframe(1))
