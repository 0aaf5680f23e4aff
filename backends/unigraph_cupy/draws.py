"""Makes an eager break of each draw from a `RandomState`, as `cupy.random.rand` makes.

Its place in the sequence is kept on the host, so a graph would repeat the same numbers.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import cupy

from unigraph.backend import StandIns
from unigraph_cupy import private
from unigraph_cupy.tracers import with_fixed_integers

EagerCaller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _on_default_state(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method of whichever state is the default at each call."""

    @functools.wraps(method)
    def draw(*args: Any, **kwargs: Any) -> Any:
        return method(cupy.random.get_random_state(), *args, **kwargs)

    return draw


def is_draw(function: Callable[..., Any]) -> bool:
    """Return whether an eager function is a draw whose state has no code of the user's."""
    method: object
    if type(function) is MethodType:
        method, is_plain = function.__func__, type(function.__self__) is cupy.random.RandomState
    else:
        method = getattr(function, "__wrapped__", None)
        is_plain = getattr(function, "__globals__", None) is globals()
    return is_plain and getattr(method, "__module__", None) == cupy.random.RandomState.__module__


def _draw(call: EagerCaller, method: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(2)  # past the stand-in
    with stand_ins.bypassed():
        if private.is_making_random_state(caller):
            return method(state, *args, **kwargs)
        is_default = private.draws_from_default(caller, state)
        # Bound, the state goes by its identity. As an argument it might be copied.
        draw = _on_default_state(method) if is_default else MethodType(method, state)
        return call(draw, with_fixed_integers(args), with_fixed_integers(kwargs))


def _methods() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    kind = cupy.random.RandomState
    for name, each in list(vars(kind).items()):
        if type(each) is FunctionType and not name.startswith("_"):
            yield kind, name, _draw


stand_ins: StandIns[EagerCaller] = StandIns(_methods)
