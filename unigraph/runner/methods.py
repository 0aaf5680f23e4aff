"""The methods that are reached through a wrapper, as `graphed(model).generate` is."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from unigraph.backend.registry import BUILT_IN
from unigraph.capture.session import current_capture
from unigraph.runner.nesting import nesting


def through(wrapper: Callable[..., Any], method: MethodType) -> Callable[..., Any]:
    """Return a method in which each call of its own object is a call of the wrapper."""
    owner = method.__self__

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_outermost = not (nesting.depth or current_capture())
        with _diverting(method, wrapper) if is_outermost else nullcontext():
            result = method(*args, **kwargs)
        return wrapper if result is owner else result  # as eval() and to() chain

    vars(call)["__func__"] = method.__func__  # a compiler asks a module's methods for it
    return call


def _diverting(method: MethodType, wrapper: Callable[..., Any]) -> AbstractContextManager[object]:
    entries = (e for e in BUILT_IN.values() if e.diverter and sys.modules.get(e.framework or ""))
    found = (pkgutil.resolve_name(str(each.diverter))(method, wrapper) for each in entries)
    return next(filter(None, found), nullcontext())
