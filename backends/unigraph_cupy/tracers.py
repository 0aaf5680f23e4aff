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
from unigraph_cupy import private

_BASIC_INDICES = (int, slice, NoneType, EllipsisType)


class _Probe:
    def __cupy_override_elementwise_kernel__(self, *_: Any, **kwargs: Any) -> Any:
        return kwargs


@functools.cache
def pass_self_test() -> bool:
    """Return whether this release's ufuncs hand a tracer their whole call.

    It also has to be 14 or later, where a number's value has no bearing on a result's type.
    """
    try:
        is_handed = cupy.add(_Probe(), 1, dtype="f") == {"dtype": "f"}
    except Exception:  # a release that differs may raise anything
        return False
    return is_handed and int(cupy.__version__.partition(".")[0]) >= 14


def _is_traced(value: object) -> bool:
    return issubclass(type(value), Traced)


def with_fixed_integers(value: Any) -> Any:
    """Return an eager break's arguments with each traced integer specialized. It may be a size."""
    if type(value) in (tuple, list):
        return type(value)(map(with_fixed_integers, value)) if _has_tracers(value) else value
    if type(value) is dict:
        return {key: with_fixed_integers(each) for key, each in value.items()}
    is_integer = _is_traced(value) and isinstance(value.example, int | np.integer)
    return type(value.example)(operator.index(value)) if is_integer else value


def _has_tracers(value: Any) -> bool:
    return any(map(_has_tracers, value)) if type(value) in (tuple, list) else _is_traced(value)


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
        if not isinstance(kernel, cupy.ufunc):  # it has dropped `block_size=` and the like by now
            raise TypeError(f"{kernel.name} is given a number that changes from call to call")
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


def as_step(callee: Any) -> Callable[..., Any] | None:
    """Return a form of a user's kernel that takes tracers. Return None for any other callee."""
    kinds = cupy.RawKernel | cupy.ElementwiseKernel | cupy.ReductionKernel
    is_kernel = isinstance(callee, kinds) or private.is_fused(callee)
    return partial(_launch, callee) if is_kernel and pass_self_test() else None


def _launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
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
    indices = args[1] if function is operator.setitem else ()
    indices = indices if type(indices) is tuple else (indices,)
    is_basic = all(type(each) in _BASIC_INDICES for each in indices)  # a mask would be read
    if not (observer.host and is_basic and not kwargs and _is_traced(args[-1])):
        return original(*args, **kwargs)
    args = (*observer.host.specialized(args[:-1]), args[-1])
    return _feed(observer.host, function.__name__.strip("_"), function, args, {})


def _methods() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    forms = {"__pow__": operator.pow, "__setitem__": operator.setitem, "fill": _fill}
    return ((cupy.ndarray, name, partial(_on_method, each)) for name, each in forms.items())


stand_ins: StandIns[Observer] = StandIns(lambda: _methods() if pass_self_test() else ())
