"""The methods that are reached through a wrapper, as `graphed(model).generate` is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from unigraph.backend.diversion import Route, divert
from unigraph.capture.session import current_capture
from unigraph.runner.nesting import nesting
from unigraph.runner.parts.modules import diverter_of


def through(wrapper: Callable[..., Any], method: MethodType) -> Callable[..., Any]:
    """Return a method in which each call of its own object is a call of the wrapper."""
    owner = method.__self__

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_outermost = not (nesting.depth or current_capture())
        diverter = diverter_of(owner) if is_outermost else None
        if diverter and diverter.suits_method(method):
            result = divert({id(owner): _route_to(wrapper)}, method, *args, **kwargs)
        else:
            result = method(*args, **kwargs)
        return wrapper if result is owner else result  # as eval() and to() chain

    vars(call)["__func__"] = method.__func__  # a compiler asks a module's methods for it
    return call


def _route_to(wrapper: Callable[..., Any]) -> Route:
    return lambda _, /, *args, **kwargs: divert({}, wrapper, *args, **kwargs)
