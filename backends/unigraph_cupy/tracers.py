"""Feeds CuPy's operators the numbers that change from call to call.

In `u + dt * v`, the product is a step between two segments, which each replay makes as it was
written. So CuPy itself converts the number and picks the kernel, and the bits are eager's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import cupy
import numpy as np

from unigraph.backend import Host, Observer, StandIns
from unigraph.values import Traced, is_number

_BASIC_INDICES = (int, slice, NoneType, EllipsisType)


@functools.cache
def has_weak_scalars() -> bool:
    """Return whether a number's value has no bearing on a result's type, as from CuPy 14 on."""
    return int(cupy.__version__.partition(".")[0]) >= 14


def _is_traced(value: object) -> bool:
    return issubclass(type(value), Traced)


def _feed(host: Host, name: str, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Make a call that has tracers among its arguments, as a step if it can be one."""
    flat = [*args, *kwargs.values()]
    flat += (each for group in flat.copy() if type(group) in (tuple, list) for each in group)
    numbers = [each.example for each in flat if _is_traced(each)]
    arrays = [each for each in flat if issubclass(type(each), cupy.ndarray)]
    if not (all(map(is_number, numbers)) and all(type(each) is cupy.ndarray for each in arrays)):
        return function(*host.specialized(args), **host.specialized(kwargs))
    if not numbers:
        return function(*args, **kwargs)
    # Only an integer can be out of an operator's range; or a float, if it has to become one.
    is_float = all(isinstance(each, float | np.floating) for each in numbers)
    has_only_floats = all(each.dtype.kind in "fc" for each in arrays)
    is_safe = is_float and (has_only_floats or not ("dtype" in kwargs or function in _STORES))
    return host.feed(name, function, args, kwargs, may_raise=not is_safe)


def members(host: Host) -> dict[str, object]:
    """Return the methods through which CuPy's and NumPy's ufuncs hand a tracer their calls."""

    def on_kernel(_: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _feed(host, kernel.name.removeprefix("cupy_"), kernel, args, kwargs)

    def on_ufunc(tracer: Any, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and any(issubclass(type(each), cupy.ndarray) for each in args):
            return _feed(host, ufunc.__name__, ufunc, args, kwargs)
        return super(type(tracer), tracer).__array_ufunc__(ufunc, method, *args, **kwargs)

    return {"__cupy_override_elementwise_kernel__": on_kernel, "__array_ufunc__": on_ufunc}


def with_output(function: Any) -> Callable[..., Any] | None:
    """Return a ufunc's form that takes an array for its result first."""
    is_ufunc = isinstance(function, cupy.ufunc | np.ufunc) and function.nout == 1
    return partial(_into, function) if is_ufunc else None


def _into(ufunc: Any, out: Any, /, *args: Any, **kwargs: Any) -> None:
    ufunc(*args[: ufunc.nin], **kwargs | {"out": out})


def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `RawKernel`, which has no hook through which it would hand a tracer its call."""
    observer = stand_ins.context()
    if not (observer and observer.host):
        return kernel(*args, **kwargs)
    return _feed(observer.host, kernel.name, kernel, args, kwargs)


def _fill(array: Any, value: Any) -> None:
    array.fill(value)


_STORES = (operator.setitem, _fill)


def _on_method(
    function: Any, observer: Observer, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Feed a method that would look at its number before any ufunc does."""
    is_fed = observer.host and not kwargs and _is_traced(args[-1])
    if is_fed and function is operator.setitem:
        indices = args[1] if type(args[1]) is tuple else (args[1],)
        is_fed = all(type(each) in _BASIC_INDICES for each in indices)  # a mask would be read
    if not (is_fed and observer.host):
        return original(*args, **kwargs)
    args = (*observer.host.specialized(args[:-1]), args[-1])
    return _feed(observer.host, function.__name__.strip("_"), function, args, {})


def _methods() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    forms = {"__pow__": operator.pow, "__setitem__": operator.setitem, "fill": _fill}
    return ((cupy.ndarray, name, partial(_on_method, each)) for name, each in forms.items())


stand_ins: StandIns[Observer] = StandIns(lambda: _methods() if has_weak_scalars() else ())
