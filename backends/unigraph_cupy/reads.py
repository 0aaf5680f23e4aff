"""Hands the core each read of an array in a watched call, also those that CuPy makes itself.

`x[mask]` reads the mask's count with `int`. So a replay checks that count, as it does the outcome
of `if x.max() > 1`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

from unigraph.backend import Observer, StandIns
from unigraph_cupy import private

ITEM, COPY = "item()", "a copy to the host"
item = cupy.ndarray.item


def _read(observer: Observer, name: str, function: Any, array: Any, may_trace: bool) -> Any:
    host = observer.host
    with stand_ins.bypassed():
        if not host:
            return function(array)
        if may_trace and observer.capturing and host.traces_reads:
            return host.read_traced(name, function, array)
        return host.read(name, function, (array,), {})


def _is_plain(array: Any) -> bool:
    return type(array) is cupy.ndarray and array.size > 0 and array.dtype.kind in "biufc"


def is_scalar(value: Any) -> bool:
    """Return whether `float` or `format` would take of a value just what `item` gives."""
    return _is_plain(value) and not value.ndim and value.dtype.kind != "c"


def _item(observer: Observer, original: Any, array: Any) -> Any:
    is_item = _is_plain(array) and array.size == 1
    return _read(observer, ITEM, item, array, may_trace=True) if is_item else original(array)


def _convert(kind: type, observer: Observer, original: Any, array: Any) -> Any:
    """Make `bool`, `int` or `float` of an array. Python lets none of them give a tracer."""
    is_item = is_scalar(array) or (kind is bool and _is_plain(array) and array.size == 1)
    if not is_item:
        return original(array)
    return kind(_read(observer, ITEM, item, array, may_trace=kind is bool))


def _get(observer: Observer, original: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(private.GET_DEFAULTS, args, strict=False)) | kwargs
    order = options.pop("order", "C")
    is_usual = all(private.GET_DEFAULTS.get(name, ...) is each for name, each in options.items())
    if not (_is_plain(array) and is_usual and type(order) is str):
        return original(array, *args, **kwargs)
    return _read(observer, COPY, partial(original, order=order), array, may_trace=True)


def _methods() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    yield from ((cupy.ndarray, "get", _get), (cupy.ndarray, "item", _item))
    for kind in (bool, int, float):
        yield cupy.ndarray, f"__{kind.__name__}__", partial(_convert, kind)


@functools.cache
def pass_self_test() -> bool:
    """Return whether this release's compiled code reads through a replaced `get`."""
    seen: list[object] = []
    probe = StandIns[list[object]](lambda: [(cupy.ndarray, "get", _note)])
    try:
        with probe.in_place(seen):
            cupy.empty(0).tolist()
    except Exception:  # a release that differs may raise anything
        return False
    return bool(seen)


def _note(seen: list[object], original: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen.append(array)
    return original(array, *args, **kwargs)


stand_ins: StandIns[Observer] = StandIns(lambda: _methods() if pass_self_test() else ())
