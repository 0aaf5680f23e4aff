"""What a capture gets in place of a value that changes from call to call.

A tracer is no subclass of its value's type, so C code cannot read it unnoticed: it has to ask, and
asking specializes the value. Once its capture is over, a tracer acts as that value.
"""

from __future__ import annotations

import dis
import math
import operator
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from types import CodeType, FrameType, MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from unigraph.values import Traced, is_number

if TYPE_CHECKING:
    from unigraph.runner.host.tracing import Tracing

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COARSE = ("floordiv", "mod", "and", "rshift")  # many values give one result
_FIXED = frozenset(("shape", "dtype", "ndim", "size", "device", "dim", "numel", "requires_grad"))
_FIXED |= {"is_cuda", "is_cpu", "layout", "is_floating_point", "is_sparse", "is_nested"}
_PURE_METHODS = frozenset(("astype", "copy", "reshape", "flatten", "ravel", "squeeze", "transpose"))
_PURE_METHODS |= {"numpy", "tolist", "item", "detach", "clone", "contiguous", "unsqueeze", "cpu"}
_PURE_METHODS |= {"float", "long", "half", "double", "int", "permute", "clip", "round"}
_PURE_METHODS |= {"max", "min", "mean", "sum", "std", "argmax", "argmin"}


class Tracer(Traced):
    def __new__(cls, *_: Any) -> Any:  # so that nothing takes it for a record to rebuild
        return super().__new__(cls)

    def __init__(self, tracing: Tracing, register: int, value: Any) -> None:
        self.tracing, self.register, self.example = tracing, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.example)

    def feed(self, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return self.tracing.feed(name, function, args, {})

    def combines_with(self, other: Any) -> bool:
        """Return whether its operators can be recorded with this operand, which is no number."""
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tracing.specialize(self).__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(name)
        return getattr(self.tracing.specialize(self), name)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.tracing.specialize(self), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        tracing = self.tracing
        if method == "__call__" and not kwargs and ufunc.nout == 1 and all(map(_is_host, inputs)):
            return tracing.compute(ufunc, *inputs, may_fail=True)
        return getattr(ufunc, method)(*tracing.specialized(inputs), **tracing.specialized(kwargs))


class NumberTracer(Tracer):
    """Arithmetic is recorded, a comparison becomes a check, and anything else specializes."""

    summands: tuple[Any, ...] = ()
    """For a partial result of `sum`."""
    classes_in_c: Mapping[type, type] = MappingProxyType({})
    """What a framework's parser is to take it for, by its value's class."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        kind = type(self.example)
        is_disguised = kind in self.classes_in_c and not _asks_for_class(sys._getframe(1))
        return self.classes_in_c[kind] if is_disguised else kind

    def __bool__(self) -> bool:
        return bool(self.tracing.check(bool, self))

    def __int__(self) -> int:
        return int(self.tracing.specialized(self.tracing.compute(int, self, may_fail=True)))

    def __round__(self, digits: Any = None) -> Any:
        return self.tracing.compute(round, self, digits, may_fail=True)


class HostArrayTracer(Tracer):
    """An array on the host. Its layout is fixed, and its contents may only be passed on."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Only Python's `isinstance` is misled. C code would go on to read it as a tensor."""
        frame = sys._getframe(1)
        is_asked = frame.f_lasti in _isinstance_calls(frame.f_code)
        return type(self.example if is_asked else self)

    def __getattr__(self, name: str) -> Any:
        if name in _FIXED:
            return getattr(self.example, name)
        if name == "T":
            return self.tracing.compute(operator.attrgetter(name), self)
        if name in _PURE_METHODS and hasattr(self.example, name):
            return partial(self._call_method, name)
        return super().__getattr__(name)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        tracing = self.tracing
        given = (*args, *kwargs.values())
        if any(hasattr(each, "shape") and not isinstance(each, type | np.dtype) for each in given):
            return getattr(tracing.specialize(self), name)(*args, **kwargs)  # it may write to that
        method = operator.methodcaller(
            name, *tracing.specialized(args), **tracing.specialized(kwargs)
        )
        return tracing.compute(method, self)

    def __len__(self) -> int:
        return len(self.example)

    def __getitem__(self, index: Any) -> Any:
        index = self.tracing.specialized(index)
        parts = index if type(index) is tuple else (index,)
        if not all(each is None or each is ... or type(each) in (int, slice) for each in parts):
            return self.tracing.specialize(self)[index]
        return self.tracing.compute(operator.itemgetter(index), self)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracing.specialize(self)[index] = value

    def __bool__(self) -> bool:
        return bool(self.tracing.specialize(self))


class ListTracer:
    """A list that only grows. Any look at what it held before is refused."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, tracing: Tracing, real: list[Any], refuse: Callable[[], NoReturn]) -> None:
        self.appended: list[Any] = []
        self.seen_by_others = 0
        """How many of those an eager function has had the chance to change."""
        self._tracing, self._real, self._refuse = tracing, real, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def append(self, item: Any, /) -> None:
        self.extend((item,))

    def extend(self, items: Any, /) -> None:
        (self.appended if self._tracing.is_open else self._real).extend(items)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __getitem__(self, index: Any) -> Any:
        is_new = type(index) is int and self.seen_by_others - len(self.appended) <= index < 0
        return (self.appended if is_new and self._tracing.is_open else self._whole())[index]

    def __bool__(self) -> bool:
        return bool(
            (self._tracing.is_open and self.appended[self.seen_by_others :]) or self._whole()
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            raise AttributeError(name)
        return getattr(self._whole(), name)

    def _whole(self) -> list[Any]:
        return self._refuse() if self._tracing.is_open else self._real


class ListCopy(list[Any]):
    """What a plain capture gets in its place. Other threads still add to the real list."""

    def __init__(self, tracing: Tracing, real: list[Any]) -> None:
        super().__init__(real)
        self._tracing, self._real = tracing, real

    def append(self, item: Any, /) -> None:
        self.extend((item,))

    def extend(self, items: Any, /) -> None:
        list.extend(self if self._tracing.is_open else self._real, items)


def is_tracer(value: object) -> bool:
    """`isinstance` would consult `__class__`, which may be anyone's code."""
    return issubclass(type(value), Tracer)


def _is_host(value: Any) -> bool:
    return is_tracer(value) or is_number(value) or type(value) is bool


def _binary(name: str, is_reflected: bool = False) -> Callable[[Tracer, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Tracer, other: Any) -> Any:
        tracing, operands = self.tracing, (other, self) if is_reflected else (self, other)
        if not (_is_host(other) or self.combines_with(other)):
            if tracing.is_operand(other) and not is_reflected:
                return NotImplemented  # the array's own method hands the tracer to the backend
            if other is None and name in ("eq", "ne"):
                return name == "ne"
            return function(*tracing.specialized(operands))
        if not is_number(self.example) and self.combines_with(self.example):
            return tracing.compute(function, *operands, may_fail=True)
        if name == "add" and tracing.is_open and _is_in_sum(sys._getframe(1)):
            return _add_to_sum(tracing, *operands)
        divides = name in ("truediv", "floordiv", "mod") and is_tracer(operands[1])
        may_fail = divides or name in ("pow", "lshift", "rshift")
        return tracing.compute(function, *operands, may_fail=may_fail, is_coarse=name in _COARSE)

    return method


@lru_cache(maxsize=256)
def _isinstance_calls(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that start where that name does."""
    starts = [
        (each, (at.lineno, at.col_offset))
        for each in dis.get_instructions(code)
        if (at := each.positions) and at.col_offset is not None
    ]
    named = {start for each, start in starts if each.argval == "isinstance"}
    return frozenset(each.offset for each, start in starts if start in named)


def _asks_for_class(frame: FrameType) -> bool:
    """Return whether Python code wants an object's class, and not some function in C."""
    code = frame.f_code
    is_named = dis.opname[code.co_code[frame.f_lasti]] in ("LOAD_ATTR", "MATCH_CLASS")
    is_tested = frame.f_lasti in _isinstance_calls(code) or code.co_name == "__instancecheck__"
    return is_named or is_tested


def _is_in_sum(frame: FrameType) -> bool:
    code = frame.f_code
    return "sum" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]


def _add_to_sum(tracing: Tracing, total: Any, item: Any) -> Any:
    """From Python 3.12 on, `sum` makes up for the rounding of floats, but only of real ones."""
    summands = (
        (total,)
        if type(total) is int
        else vars(total).get("summands")
        if is_tracer(total)
        else None
    )
    if not summands:  # plain floats came first, and the rest of their rounding is lost
        tracing.refuse("it is summed after plain floats", "Add it with +")
    result = tracing.compute(lambda *each: sum(each), *summands, item)
    if issubclass(type(result), NumberTracer):
        result.summands = (*summands, item)
    return result


def _computed(function: Callable[[Any], Any], may_fail: bool) -> Callable[[Tracer], Any]:
    return lambda self: self.tracing.compute(function, self, may_fail=may_fail)


def _specializing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(
        self.tracing.specialize(self), *self.tracing.specialized(others)
    )


def _on_whole_list(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._whole(), name)(*others)


def _add_methods() -> None:
    looks = ("len", "iter", "contains", "reversed", "reduce_ex", "repr", "setitem", "delitem")
    for name in (*looks, *_COMPARISONS, "add", "mul", "rmul", "imul"):
        setattr(ListTracer, f"__{name}__", _on_whole_list(f"__{name}__"))
    for name in (*_ARITHMETIC, *_BITWISE):
        setattr(Tracer, f"__{name}__", _binary(name))
        setattr(Tracer, f"__r{name}__", _binary(name, is_reflected=True))
        setattr(HostArrayTracer, f"__i{name}__", _specializing(getattr(operator, f"__i{name}__")))
    for name in _COMPARISONS:
        setattr(Tracer, f"__{name}__", _binary(name))
    for name in ("neg", "pos", "abs", "invert"):
        setattr(Tracer, f"__{name}__", _computed(getattr(operator, name), may_fail=False))
    for name in ("floor", "ceil", "trunc"):
        setattr(NumberTracer, f"__{name}__", _computed(getattr(math, name), may_fail=True))
    for function in (float, complex, str, repr, format, hash, divmod, operator.index):
        setattr(Tracer, f"__{function.__name__}__", _specializing(function))


_add_methods()
