"""Decides what hooked code calls: a host call, a recorded computation, or what was written."""

from __future__ import annotations

import json
import math
import operator
import os
import sys
from collections.abc import Callable, Container
from functools import partial
from types import BuiltinFunctionType, FrameType
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.backend import Backend
from unigraph.capture.eager_calls import call_eagerly
from unigraph.runner.guards.effects import frames_of_call
from unigraph.runner.hooks.relay import relay_of
from unigraph.runner.hooks.site import Site, join
from unigraph.runner.host.tracers import NumberTracer, Tracer, is_tracer
from unigraph.runner.host.value_tracers import Handle, Method, is_computable
from unigraph.runner.replay.host_calls import LOCKS, HostCall
from unigraph.values import is_plain_type

_FORMATTING = (format, str, repr, ascii, join, operator.mod, json.dumps)
_NUMERIC = (float, int, *filter(callable, vars(math).values()))
_OTHERS = (len, operator.getitem, os.path.join, np.float32, np.float64, np.int32, np.int64)
_COMPUTING = frozenset(map(id, (*_FORMATTING, *_NUMERIC, *_OTHERS)))
_NEVER_FAILING = frozenset(map(id, (format, str, repr, ascii, join)))
_SCALAR = frozenset(map(id, _NUMERIC))

Takes = Callable[[Site, Any], bool]
"""Tells whether a site is to make a host call. The callee is `True` if it is known to need one."""


class Interceptor:
    """The `site.Handler` of a warm-up, a capture or a resumed call.

    It passes each host call to `call_eagerly`, whose listener makes, records or skips it.
    """

    def __init__(self, backend: Backend, state: Container[int], takes: Takes) -> None:
        self.returned: set[tuple[int, type]] = set()
        """The id and type of each object that a host call returned. Its methods are host calls."""
        self._backend, self._state, self._takes = backend, state, takes

    def callee(self, site: Site, function: Any) -> Any:
        if type(function) is Method or self._is_returned(getattr(function, "__self__", None)):
            return partial(self._host_call, site, function) if self._takes(site, True) else function
        if _is_method_of(dict, function, "get"):
            return partial(self._get, function)
        if id(function) in _COMPUTING or _is_method_of_text(function):
            return partial(self._compute, site, function)
        if self._takes(site, function):
            return partial(self._host_call, site, function)
        own = self._backend.semantics.in_place_of(function) if site.is_optional else None
        return own or function

    def context(self, site: Site, manager: Any) -> Any:
        kind: type = type(manager)
        has_effects = kind in LOCKS or issubclass(kind, Handle) or self._is_returned(manager)
        return _Block(self, site, manager) if has_effects and self._takes(site, True) else manager

    def _is_returned(self, value: Any) -> bool:
        return (id(value), type(value)) in self.returned

    def _host_call(self, site: Site, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_from(sys._getframe(1), site, callee, args, kwargs)

    def call_from(
        self,
        frame: FrameType,
        site: Site,
        callee: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        call = HostCall(site, callee, args, kwargs, self._state, frames_of_call(frame))
        return call_eagerly(call, (), {})

    def _compute(self, site: Site, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a pure function. If it is given tracers, each replay calls it again."""
        frame = sys._getframe(1)
        relay = partial(relay_of, [frame])
        if _is_method_of_text(function, "join") and len(args) == 1:
            args = (relay()(list, args, {}),)  # a generator may yield tracers
        args = self._with_scalars(function, args)
        if (
            (function is operator.getitem and not _is_lookup(*args))
            or (function is operator.mod and args[0].__class__ is not str)
            or (function is len and not (args and is_tracer(args[0])))
        ):
            return relay()(function, args, kwargs)
        flattener = trees.Flattener()
        flattener.add((args, kwargs))
        if is_computable((args, kwargs)):
            tracer = next(filter(is_tracer, flattener.leaves), None)
            return (
                function(*args, **kwargs)
                if tracer is None
                else _record(tracer, function, args, kwargs)
            )
        is_text = function in _FORMATTING or _is_method_of_text(function)
        if is_text and any(map(self._backend.owns, flattener.leaves)) and self._takes(site, True):
            return self.call_from(frame, site, function, args, kwargs)
        return relay()(function, args, kwargs)

    def _get(self, get: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a dict's `get`. If the key is a tracer, each replay looks it up again."""
        table = get.__self__
        if args and not kwargs and _is_lookup(table, args[0]):
            operands = (table, *args)
            if all(map(_is_value, args[1:])) and is_computable(operands):
                return args[0].tracing.compute(dict.get, *operands, may_fail=True, is_coarse=True)
        return relay_of([sys._getframe(1)])(get, args, kwargs)

    def _with_scalars(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Read an array with `item()`, where the function would take its one number anyway."""
        if function is operator.getitem:
            position = 1 if type(args[0]) in (list, tuple) else None
        else:
            position = 0 if id(function) in _SCALAR or function is format else None
        if position is None or len(args) <= position or not self._backend.owns(args[position]):
            return args
        is_alone = len(args) == 1 or function in (format, operator.getitem)
        number = self._backend.semantics.scalar_of(args[position], function) if is_alone else None
        return args if number is None else (*args[:position], number, *args[position + 1 :])


class _Block:
    """A context manager whose `__enter__` and `__exit__` are host calls."""

    def __init__(self, interceptor: Interceptor, site: Site, manager: Any) -> None:
        self._interceptor, self._site, self._manager = interceptor, site, manager

    def __enter__(self) -> Any:
        return self._call(sys._getframe(1), "__enter__", ())

    def __exit__(self, *raised: Any) -> Any:
        return self._call(sys._getframe(1), "__exit__", raised)

    def _call(self, frame: FrameType, name: str, args: tuple[Any, ...]) -> Any:
        method = Method(self._manager, name) if is_tracer(self._manager) else None
        callee = method or getattr(self._manager, name)
        return self._interceptor.call_from(frame, self._site, callee, args, {})


def _record(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_safe = id(function) in _NEVER_FAILING or (
        function is float and issubclass(type(args[0]), NumberTracer)
    )
    compute = partial(tracer.tracing.compute, may_fail=not is_safe)
    is_coarse = function in (len, operator.getitem)
    if kwargs:
        return compute(lambda args, kwargs: function(*args, **kwargs), args, kwargs)
    return compute(function, *args, is_coarse=is_coarse)


def _is_method_of_text(function: Any, name: str | None = None) -> bool:
    return _is_method_of(str, function, name)


def _is_method_of(kind: type, function: Any, name: str | None) -> bool:
    is_method = type(function) is BuiltinFunctionType and type(function.__self__) is kind
    return is_method and name in (None, function.__name__)


def _is_lookup(table: Any, key: Any) -> bool:
    """Return whether a tracer indexes a list, tuple or dict whose items are all immutable."""
    items = table.values() if type(table) is dict else table
    return is_tracer(key) and type(table) in (list, tuple, dict) and all(map(_is_value, items))


def _is_value(item: Any) -> bool:
    kind: type = type(item)
    return all(map(_is_value, item)) if kind is tuple else is_plain_type(kind) or is_tracer(item)
