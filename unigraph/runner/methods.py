"""The methods that are reached through a wrapper, as `graphed(model).generate` is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from unigraph.backend.diversion import Diversion
from unigraph.capture.session import current_capture
from unigraph.runner.nesting import nesting
from unigraph.runner.parts.modules import stand_in_class_of


def through(wrapper: Callable[..., Any], method: MethodType) -> Callable[..., Any]:
    """Return a method in which each call of its own object is a call of the wrapper."""
    owner = method.__self__

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_outermost = not (nesting.depth or current_capture())
        diversion = _diversion_for(method, wrapper) if is_outermost else None
        result = diversion.run(method, args, kwargs) if diversion else method(*args, **kwargs)
        return wrapper if result is owner else result  # as eval() and to() chain

    vars(call)["__func__"] = method.__func__  # a compiler asks a module's methods for it
    return call


def _diversion_for(method: MethodType, wrapper: Callable[..., Any]) -> Diversion | None:
    if not ((kind := stand_in_class_of(method.__self__)) and kind.suits_method(method)):
        return None
    stand_in = kind.of(method.__self__)

    def route(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without the stand-in, the guards are those of a direct call.
        return Diversion({}, absent=[stand_in]).run(wrapper, args, kwargs)

    return Diversion({stand_in: route})
