"""Makes chosen operators eager calls, with no change to the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigraph_torch.dispatch import (
    AsDispatched,
    DispatchMode,
    innermost_mode,
    is_composite,
    is_operator,
)
from unigraph_torch.private import CustomOpDef, schema_of
from unigraph_torch.watcher import Watcher

EagerCaller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def overloads_of(given: Any) -> list[Any]:
    """The operators that a name such as "ns::op" or "ns::op.out", or an operator, stands for."""
    given = given.operator if isinstance(given, AsDispatched) else given
    if is_operator(given):
        return [given]
    if isinstance(given, CustomOpDef):
        given = repr(given).partition("(")[2].partition(")")[0]
    elif callable(given) and not hasattr(given, "overloads"):
        return []  # its text may be anything, and may show the user's state
    namespace, name, overload, *_ = (*str(given).replace("::", ".").split("."), "", "")
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    known = packet.overloads() if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return [getattr(packet, each) for each in known if overload in ("", each)]


@cache
def _is_unsafe(operator: Any) -> bool:
    return torch.Tag.cudagraph_unsafe in operator.tags


class SplitOperators:
    """Those that are named, and all that are tagged `cudagraph_unsafe`."""

    def __init__(self, names: Collection[Any]) -> None:
        self._named = {operator for name in names for operator in overloads_of(name)}

    def __contains__(self, target: Any) -> bool:
        """`target` may also be an operator's packet, its definition, or `torch`'s function."""
        if is_operator(target):
            return target in self._named or _is_unsafe(target)
        if isinstance(target, CustomOpDef) or hasattr(target, "overloads"):
            return any(map(self.__contains__, overloads_of(target)))
        is_torchs = str(getattr(target, "__module__", None) or "torch").startswith("torch")
        name = f"aten::{getattr(target, '__name__', '')}"
        return is_torchs and any(schema_of(each).name == name for each in self._named)

    def composites(self, device_type: str) -> SplitOperators | None:
        """Those that PyTorch takes apart before a dispatch mode could see them."""
        found = [each for each in self._named if is_composite(each, device_type)]
        return SplitOperators(found) if found else None


@contextmanager
def splitting(names: Collection[Any], device_type: str, call: EagerCaller) -> Iterator[None]:
    operators = SplitOperators(names)
    composites = operators.composites(device_type)
    # A function mode turns some fast paths off, so there is one only if it is needed.
    with (
        _dispatched(operators, call),
        _Composites(composites, call) if composites else nullcontext(),
    ):
        yield


@contextmanager
def _dispatched(operators: SplitOperators, call: EagerCaller) -> Iterator[None]:
    """Each mode costs as much again, so a watcher that is on top takes this job as well."""
    splitter, watcher = _Splitter(operators, call), innermost_mode()
    if not isinstance(watcher, Watcher) or watcher.splitter:
        with splitter:
            yield
        return
    watcher.splitter = splitter
    try:
        yield
    finally:
        watcher.splitter = None


class _Splitter(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operators: SplitOperators, call: EagerCaller) -> None:
        super().__init__()
        self._operators, self._call = operators, call

    def takes(self, func: Any) -> bool:
        return func in self._operators

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_operator(func) and func in self._operators:
            return self._call(AsDispatched(func), tuple(args), kwargs)
        return func(*args, **kwargs)


class _Composites(TorchFunctionMode):
    def __init__(self, operators: SplitOperators, call: EagerCaller) -> None:
        super().__init__()
        self._operators, self._call = operators, call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._operators:
            return self._call(func, tuple(args), kwargs or {})
        return func(*args, **(kwargs or {}))
