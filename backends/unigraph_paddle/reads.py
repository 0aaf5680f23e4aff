"""Hands the core the calls that read a tensor on the host."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import paddle

from unigraph.backend import Host, dtype_name
from unigraph_paddle import private
from unigraph_paddle.stand_ins import Operator
from unigraph_paddle.tensors import alias_of

READS = frozenset((*private.HOST_READS, *private.CONVERSIONS))
# Python and NumPy accept only real values from the other conversions.
_TRACED = frozenset((*private.HOST_READS, "item"))
_ON_FLOATS = "ceil cos erf exp fabs floor isfinite isinf isnan log log10 log1p log2 sin sqrt tanh"
_TAKE_FLOATS = frozenset(getattr(math, name) for name in _ON_FLOATS.split())
_CONVERTS_ANY_SHAPE = np.lib.NumpyVersion(np.__version__) < "2.4.0"  # of an array with one element
_FORMATS_ITEM = type(vars(paddle.Tensor).get("__format__")) is FunctionType


def read(
    host: Host, is_captured: bool, name: str, method: Operator, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Make one of `READS`, or in a capture have each replay make it."""
    tensor, *options = args
    label = f"{name.strip('_')}()"
    if is_captured:
        tensor, (options, kwargs) = alias_of(tensor), host.specialized((options, kwargs))
    function = partial(_with_options, method, options, kwargs) if options or kwargs else method
    if is_captured and host.traces_reads and name in _TRACED:
        return host.read_traced(label, function, tensor)
    return host.read(label, function, (tensor,), {})


def _with_options(method: Operator, options: Any, kwargs: dict[str, Any], tensor: Any) -> Any:
    return method(tensor, *options, **kwargs)


def is_item(function: Callable[..., Any]) -> bool:
    """Return whether the function of a read is `item()`, with no index."""
    return getattr(function, "__name__", None) == "item"


def takes_item(function: Callable[..., Any], tensor: Any) -> bool:
    """Return whether a function gives the same for a tensor as for its `item()`."""
    if not (isinstance(tensor, paddle.Tensor) and private.has_memory(tensor) and tensor.is_dense()):
        return False
    dtype, shape = dtype_name(tensor.dtype), tensor.shape
    if function is format:
        return _FORMATS_ITEM and not shape
    if math.prod(shape) != 1 or (shape and not _CONVERTS_ANY_SHAPE):
        return False
    if function is operator.getitem:
        return "int" in dtype
    if function in (float, int):
        return "complex" not in dtype and "float8" not in dtype
    return function in _TAKE_FLOATS and dtype in ("bfloat16", "float16", "float32", "float64")
