"""PyTorch's functions on values that change from call to call: each is fed, or specializes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from unigraph.backend import Host
from unigraph_torch.private import apply, are_transforms_active, dual_level, without_modes
from unigraph_torch.traffic import COPY, ITEM

Tensor = torch.Tensor


def _functions(names: str) -> frozenset[Any]:
    """Each as a function, a method, an operator and a foreach, also in place."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__", "_foreach_{}", "_foreach_{}_")
    spellings = [form.format(name) for name in names.split() for form in forms]
    found = (getattr(owner, each, None) for owner in (torch, Tensor) for each in spellings)
    return frozenset(filter(callable, found))


# The value of a scalar has no bearing on which result these give, or on its layout.
_CONSTANT_BACKWARD = _functions("add sub subtract rsub lt le gt ge eq ne fill masked_fill where")
_CONSTANT_BACKWARD |= {torch.full_like}
_FED = _CONSTANT_BACKWARD | _functions("mul multiply div divide truediv true_divide")
_FED |= _functions("pow lerp addcmul addcdiv clamp clamp_min clamp_max clip")
_FED |= {Tensor.__setitem__}
ARITHMETIC = _functions("add sub subtract mul multiply div divide truediv true_divide")
"""These take any float for their second operand."""
# These hand a number to one operator as it is.
_FUSIBLE = _functions("add sub subtract rsub mul multiply div divide truediv true_divide")
_FUSIBLE |= _functions("fill masked_fill full full_like new_full scalar_tensor")
_FUSIBLE -= {each for each in _FUSIBLE if each.__name__.startswith("_foreach")}
_SIZED = {torch.full: 1, Tensor.new_full: 2}  # the place of the value, which follows the size
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor, Tensor.new_tensor}
_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.to}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.copy_}


def _into(operator: Any, out: Tensor, *args: Any, **kwargs: Any) -> None:
    operator(*args, out=out, **kwargs)


WITH_OUTPUT = {
    method: partial(_into, operator)
    for operator, methods in {
        torch.add: (Tensor.add, Tensor.__add__, Tensor.__radd__),
        torch.sub: (Tensor.sub, Tensor.__sub__),
        torch.mul: (Tensor.mul, Tensor.__mul__, Tensor.__rmul__),
        torch.div: (Tensor.div, Tensor.__truediv__),
    }.items()
    for method in (*methods, operator)
}


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _leaves(each)
    else:
        yield value


class Feeder:
    """Makes a call that has tracers among its arguments."""

    def __init__(self, host: Host, device_type: str) -> None:
        self._host, self._type = host, device_type

    def members(self) -> dict[str, object]:
        def torch_function(
            _: type, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.call(func, tuple(args), kwargs or {})

        def to(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call(Tensor.to, (tracer, *args), kwargs)

        def cuda(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call(Tensor.cuda, (tracer, *args), kwargs)

        methods = {"to": _if_tensor(to), "cuda": _if_tensor(cuda)}
        return {"__torch_function__": classmethod(torch_function), **methods}

    def stand_ins(self) -> dict[int, object]:
        """For the constructors that take only a real NumPy array, and ask no mode."""
        module, swaps = _Forwarding(torch.__name__), {}
        for name in ("from_numpy", "FloatTensor", "LongTensor"):
            swaps[id(getattr(torch, name))] = vars(module)[name] = _Constructor(
                name, self._construct
            )
        return {id(torch): module, **swaps}

    def _construct(self, name: str, *args: Any) -> Any:
        host, constructor = self._host, getattr(torch, name)
        if not (len(args) == 1 and host.is_traced(args[0]) and isinstance(args[0], np.ndarray)):
            return constructor(*host.specialized(args))
        if self._type != "cpu":
            return host.compute(constructor, *args)
        result = host.feed(name, constructor, args, {})
        host.require_unwritten(result)
        return result

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        host = self._host
        if func in _SIZED:
            args = (*host.specialized(args[: _SIZED[func]]), *args[_SIZED[func] :])
            kwargs = kwargs | (
                {"size": host.specialized(kwargs["size"])} if "size" in kwargs else {}
            )
        if func is Tensor.__setitem__:
            args = (args[0], host.specialized(args[1]), args[2])
        leaves = list(_leaves((args, kwargs)))
        tracers = [each for each in leaves if host.is_traced(each)]
        tensors = [each for each in leaves if issubclass(type(each), Tensor)]
        is_plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors)
        # A tangent or a batch is computed around the operator, where no step would repeat it.
        is_plain &= dual_level() < 0 and not are_transforms_active()
        if tracers and is_plain and "out" not in kwargs and not kwargs.get("requires_grad"):
            if func in _FROM_DATA or func in _MOVES or func in _SIZED:
                return self._make(func, args, kwargs, tensors)
            is_on_device = tensors and all(each.device.type == self._type for each in tensors)
            if is_on_device and func in _FED:
                return self._operate(func, args, kwargs, tensors)
        return self._specialized(func, args, kwargs)

    def _specialized(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*self._host.specialized(args), **self._host.specialized(kwargs))

    def _feed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.__name__.strip("_")
        return self._host.feed(name, func, args, kwargs, may_fuse=func in _FUSIBLE)

    def _make(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """For a function that makes a tensor of the values, wherever that is to lie."""
        if any(each.requires_grad for each in tensors):
            return self._specialized(func, args, kwargs)
        if not self._reaches_device(func, args, kwargs, tensors):
            is_pure = not tensors and not any(map(self._host.is_traced, _leaves(kwargs)))
            if is_pure and sum(map(self._host.is_traced, _leaves(args))) == sum(
                map(self._host.is_traced, args)
            ):
                return self._host.compute(partial(func, **kwargs), *args)
            return self._specialized(func, args, kwargs)
        result = self._feed(func, args, kwargs)
        if self._type == "cpu" and func in (torch.as_tensor, torch.asarray):
            self._host.require_unwritten(result)
        return result

    def _reaches_device(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> bool:
        if func is Tensor.cuda:
            return self._type == "cuda"
        named = [each for each in args[1:] if type(each) in (str, torch.device, int)]
        device = kwargs.get("device", named[0] if func is Tensor.to and named else None)
        if device is None and func not in _MOVES and not tensors:
            device = torch.get_default_device()
        if device is None:
            return bool(tensors) and tensors[0].device.type == self._type
        return torch.device(device).type == self._type

    def _operate(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Autograd keeps a scalar for the backward where nothing can feed it."""
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
            return self._feed(func, args, kwargs)
        numbers = all(isinstance(e, int | float) for e in _leaves(args) if self._host.is_traced(e))
        if numbers and not kwargs and func in _CONSTANT_BACKWARD and len(args) <= 3:
            is_alpha = len(args) == 3 and func.__name__.strip("_") in ("add", "sub", "subtract")
            if not is_alpha:
                return self._feed(func, args, kwargs)
        name = func.__name__
        is_product = name in ("mul", "multiply", "__mul__", "__rmul__")
        is_scaling = is_product or name in ("div", "divide", "true_divide", "__truediv__")
        is_simple = numbers and not kwargs and len(args) == 2 and args[0] is tensors[0]
        operator = torch.mul if is_product else torch.div
        if is_scaling and is_simple and not self._host.has_tape:
            return apply(_Scaled, args[0], [args[1]], operator)
        if is_scaling and is_simple and args[0].is_floating_point():
            dtype = torch.promote_types(args[0].dtype, torch.float32)
            # A GPU divides by a number by multiplying with its reciprocal.
            backward = torch.mul if self._type != "cpu" else operator
            make = partial(_factor, dtype, args[0].device, operator is not backward)
            factor = self._host.feed(
                name.strip("_"), make, (args[1],), {}, is_extra=True, may_fuse=True
            )
            return apply(_ScaledOnTape, args[0], [args[1]], operator, [factor], backward)
        return self._specialized(func, args, kwargs)


def _if_tensor(method: Callable[..., Any]) -> property:
    def get(tracer: Any) -> Any:
        if not isinstance(tracer, Tensor):
            raise AttributeError(method.__name__)
        return partial(method, tracer)

    return property(get)


class _Scaled(torch.autograd.Function):
    """A product with a tracer, or a quotient, whose backward is the same operator."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, boxed: list[Any], operator: Any) -> Any:
        ctx.boxed, ctx.operator = boxed, operator
        return operator(tensor, boxed[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.operator(gradient, ctx.boxed[0]), None, None


def _factor(dtype: torch.dtype, device: torch.device, is_inverse: bool, number: float) -> Tensor:
    one = torch.ones((), dtype=dtype, device=device)
    return one / number if is_inverse else one * number


class _ScaledOnTape(torch.autograd.Function):
    """The same for a backward that comes after the call, and finds the number on the device."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, boxed: list[Any], operator: Any, *saved: Any) -> Any:
        (ctx.factor,), ctx.operator = saved
        return operator(tensor, boxed[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        scaled = ctx.operator(gradient.to(ctx.factor.dtype), ctx.factor)
        return scaled.to(gradient.dtype), None, None, None, None


class _Constructor:
    def __init__(self, name: str, construct: Callable[..., Any]) -> None:
        self._name, self._construct = name, construct

    def __call__(self, *args: Any) -> Any:
        return self._construct(self._name, *args)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, getattr(torch, self._name))


class _Forwarding(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class HostValues(TorchFunctionMode):
    """Gives tracers for what is read, and finds those that PyTorch takes as plain data."""

    def __init__(self, host: Host, device_type: str) -> None:
        super().__init__()
        self._host, self._type = host, device_type
        self._feeder = Feeder(host, device_type)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        host, kwargs = self._host, kwargs or {}
        if func in _FROM_DATA and any(map(host.is_traced, _leaves((tuple(args), kwargs)))):
            return self._feeder.call(func, tuple(args), kwargs)
        if func in _READS and host.traces_reads and self._is_read(func, args, kwargs):
            return self._read(func, args[0])
        return func(*args, **kwargs)

    def _is_read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        tensor, options = args[0], (*args[1:], *kwargs.values())
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.device.type != self._type:
            return False
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            return False
        if func is Tensor.item:
            return bool(tensor.numel() == 1)
        if func is Tensor.tolist:
            return True
        if func is Tensor.numpy:
            return self._type == "cpu" and not (options or tensor.requires_grad)
        is_tracked = tensor.requires_grad and torch.is_grad_enabled()
        devices = [str(each) if type(each) in (str, torch.device) else None for each in options]
        to_host = devices == ["cpu"] * (func is Tensor.to)
        return self._type != "cpu" and to_host and not is_tracked

    def _read(self, func: Any, tensor: Tensor) -> Any:
        host = self._host
        if func is Tensor.item:
            return host.read_traced(ITEM, func, tensor)
        if self._type != "cpu":
            with without_modes():
                is_padded = host.saw_other_size(COPY, tensor)
                blank = torch.zeros_like(tensor, device="cpu") if is_padded else None
            copy = host.read_traced(COPY, Tensor.cpu, tensor, blank)
            return copy.tolist() if func is Tensor.tolist else copy
        # A rehearsal reads without an operator, which no warm-up sees.
        with without_modes():
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
            function = func if func is Tensor.tolist else _to_numpy
            default = function(zeros)
        if func is Tensor.numpy:
            host.require_unwritten(tensor)
        return host.read_traced(func.__name__, function, tensor, default)


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.numpy().copy(order="K")
