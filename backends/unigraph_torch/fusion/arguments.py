"""An operator's arguments as expressions, converted as PyTorch's kernels convert them."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from unigraph.fusion.expression import DTYPES, FLOATS, Apply, Expression, Read, Scalar
from unigraph_torch.operators import map_tensors
from unigraph_torch.private import schema_of

HALVES = frozenset(("float16", "bfloat16"))
INTEGERS = DTYPES - FLOATS
# These decide where the result lies and what type it has, which is known anyway.
_OF_THE_RESULT = {"out", "grad_input", "dtype", "layout", "device", "pin_memory", "memory_format"}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class NoFormula(Exception):
    """The operator's rule does not cover these arguments."""


class Given(NamedTuple):
    tensor: torch.Tensor
    read: Read


@dataclass(frozen=True)
class Changing:
    """A number that the kernel loads, as an int64 or a float64. No rule may go by its sentinel."""

    sentinel: float
    value: Expression

    def mapped(self, code: str, dtype: str | None = None) -> Changing:
        return Changing(self.sentinel, Apply(code, dtype or self.value.dtype, (self.value,)))


Rule = Callable[["Arguments"], Expression]


def require(condition: object) -> None:
    if not condition:
        raise NoFormula


def name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    require(name in DTYPES)
    return name


def widened(dtype: str) -> str:
    """The type that kernels compute in."""
    return "float32" if dtype in HALVES else dtype


def cast(value: Expression, dtype: str) -> Expression:
    if value.dtype == dtype:
        return value
    code = "float32({0})" if HALVES & {value.dtype, dtype} else "{0}"
    if value.dtype in FLOATS and dtype in ("uint8", "int8", "int16"):
        code = f"{'int64' if dtype == 'uint8' else 'int32'}({code})"
    return Apply(code, dtype, (value,))


def scalar(value: Any, dtype: str) -> Expression:
    """A half is rounded from a float32, and so twice."""
    if isinstance(value, Changing):
        require(dtype in FLOATS)
        return cast(cast(value.value, widened(dtype)), dtype)
    require(type(value) in (bool, int, float))
    if dtype in FLOATS:
        require(type(value) is float or abs(value) <= 1 << 53)
        require(dtype == "float64" or not math.isfinite(value) or abs(value) <= _LARGEST_FLOAT32)
    elif dtype != "bool":
        require(type(value) is not float and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)
    return cast(Scalar(np.array(value, widened(dtype)).tobytes(), widened(dtype)), dtype)


def computed(code: str, dtype: str, *operands: Expression) -> Expression:
    """In the code, `T` is the type that it computes in, and `rounded` rounds to `dtype`."""
    return cast(Apply(_typed(code, dtype), widened(dtype), operands), dtype)


@functools.cache
def _typed(code: str, dtype: str) -> str:
    return re.sub(r"\bT\(", f"{widened(dtype)}(", code).replace("rounded(", f"rounded<{dtype}>(")


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in schema_of(operator).arguments}


def argument_names(operator: Any) -> Iterable[str]:
    return _defaults(operator).keys()


class Arguments:
    """By their names in the schema. A rule has to look at each one that was passed."""

    def __init__(
        self, operator: Any, args: Any, kwargs: Any, result: torch.Tensor, is_written: bool
    ) -> None:
        self.result, self.dtype, self._is_written = result, name_of(result.dtype), is_written
        slots = itertools.count()
        passed = dict(zip(_defaults(operator), args, strict=False)) | kwargs
        self._unread = passed.keys() - _OF_THE_RESULT
        self._values = _defaults(operator) | map_tensors(
            lambda each: Given(each, Read(next(slots), name_of(each.dtype))), passed
        )

    def translated(self, rule: Rule) -> Expression:
        expression = rule(self)
        require(not self._unread)
        return cast(expression, self.dtype)

    def __getitem__(self, name: str) -> Any:
        require(name in self._values)
        self._unread.discard(name)
        return self._values[name]

    def get(self, name: str) -> Any:
        return self[name] if name in self._values else None

    def ignore(self, *names: str) -> None:
        self._unread.difference_update(names)

    def array(self, name: str) -> Given:
        require(isinstance(self[name], Given))
        return self[name]  # type: ignore[no-any-return]

    def number(self, name: str) -> Any:
        require(type(self[name]) in (bool, int, float))
        return self[name]

    def any_number(self, name: str) -> Any:
        return self[name] if isinstance(self[name], Changing) else self.number(name)

    def promoted(self, *names: str) -> str:
        values = [self[name] for name in names]
        values = [each.sentinel if isinstance(each, Changing) else each for each in values]
        arrays = [each.tensor for each in values if isinstance(each, Given)]
        require(arrays)
        if len(values) == 2:
            pair = (each.tensor if isinstance(each, Given) else each for each in values)
            return name_of(torch.result_type(*pair))
        require(len({each.dtype for each in arrays}) == 1)
        return name_of(arrays[0].dtype)

    def common(self, *names: str) -> str:
        """The type that the operands are converted to. An array that is written keeps its own."""
        return self.promoted(*names) if self._is_written else self.dtype

    def exact(self, name: str, dtype: str) -> Expression:
        value = self[name]
        return cast(value.read, dtype) if isinstance(value, Given) else scalar(value, dtype)

    def narrow(self, name: str, dtype: str) -> Expression:
        """Rounded to the common type, and then widened."""
        return cast(self.exact(name, dtype), widened(dtype))

    def wide(self, name: str, dtype: str) -> Expression:
        """The same, but a number keeps its precision."""
        is_array = isinstance(self[name], Given)
        return self.narrow(name, dtype) if is_array else scalar(self[name], widened(dtype))
