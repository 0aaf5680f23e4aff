"""The methods that are reached through a wrapper, as `graphed(model).generate` is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from unigraph.backend import Diversion
from unigraph.capture.session import current_capture
from unigraph.runner.nesting import nesting
from unigraph.runner.parts.modules import stand_in_class_of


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
    if not ((kind := stand_in_class_of(method.__self__)) and kind.suits_method(method)):
        return nullcontext()
    stand_in = kind.of(method.__self__)

    def route(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_in.count(absences=1)  # so that the guards are those of a direct call
        try:
            return wrapper(*args, **kwargs)
        finally:
            stand_in.count(absences=-1)

    return Diversion({stand_in: route})
