"""Shows the core PyTorch's public calls, above the C++ that chooses a kernel or a view by size."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigraph.backend import Audit, CallKind, PublicCall
from unigraph_torch import private
from unigraph_torch.operators import draws_random_numbers, host_read_in, written_by
from unigraph_torch.tensors import layout_of
from unigraph_torch.traits import PRINT, Traits

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)
_NAMES = {
    CallKind.LAYOUT: """shape size numel nelement dim ndim ndimension __len__ is_contiguous dtype
        device get_device layout requires_grad element_size itemsize is_floating_point is_complex
        is_cuda is_cpu is_meta is_mps is_xpu is_xla is_sparse is_nested is_quantized result_type""",
    CallKind.VIEW: "__getitem__ select narrow view transpose permute unbind detach",
    CallKind.STORE: "__setitem__ copy_ index_copy_ fill_ zero_",
    CallKind.NUMBER: "item",
    CallKind.READ: """__bool__ __int__ __index__ __float__ __contains__ tolist equal allclose
        is_nonzero""",
    CallKind.UNLISTABLE: """__set__ __delete__ backward requires_grad_ detach_ retain_grad
        record_stream share_memory_ rename_ as_strided new""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class CallWatcher(TorchFunctionMode):
    """Hands each of PyTorch's public calls to the core, with its kind."""

    def __init__(self, call: PublicCall) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        # Anyone's Python function can hand itself to a mode, and its state would go unguarded.
        module = getattr(func, "__globals__", {}).get("__name__", "torch")
        is_own = module.partition(".")[0] == "torch"
        is_listable = is_own and not _may_drop_out(name, args, kwargs or {})
        kind = _KINDS.get(name, CallKind.WORK) if is_listable else CallKind.UNLISTABLE
        return self._call(func, args, kwargs or {}, kind)


def _may_drop_out(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call is a dropout that is on, and whose rate is not a plain 0."""
    if "dropout" in name:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        rate, is_on = given.get("p", 0.5), given.get("train", given.get("training", True))
    elif name == "scaled_dot_product_attention":
        rate, is_on = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0), True
    else:
        return False
    return is_on is not False and not (type(rate) in (int, float) and rate == 0)


def size_tracer_members() -> dict[str, object]:
    """PyTorch's parser takes a symbolic number wherever it takes a plain one, and asks the mode.

    A `__torch_function__` would not do: in `x.view(n, -1)` the parser takes `n` for the whole list.
    """
    return {"classes_in_c": {int: torch.SymInt, float: torch.SymFloat}}


def audit_of(traits: Traits, args: Any, kwargs: Any, given: list[Tensor], device: str) -> Audit:
    operator, obstacle, needs_host = traits.operator, None, False
    if not traits.is_builtin or operator is PRINT:
        obstacle = f"it calls {traits.name}, which may have effects"
    elif not traits.is_ordinary:
        needs_host = bool(host_read_in(operator, args, kwargs))
        if draws_random_numbers(operator, args, kwargs):
            obstacle = "it draws random numbers"
    places = [each.device for each in given] + [kwargs.get("device")]
    needs_host |= any(each and each.type != device for each in places)
    needs_host |= operator is torch.ops.aten.lift_fresh.default
    writes = memory_written_by(operator, args, kwargs) if traits.writes else ()
    return Audit(writes, traits.only_relabels, needs_host, obstacle)


def memory_written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> set[int]:
    return set(map(private.storage_id, written_by(operator, args, kwargs)))


def traits_of(value: Any) -> Hashable:
    if type(value) not in _PLAIN or value.layout is not torch.strided or value.is_nested:
        return None
    if value.is_quantized or value.is_conj() or value.is_neg():
        return None
    return value.dtype, value.device, value.ndim, value.requires_grad


def form_of(value: Any) -> Hashable:
    """Return a tensor's shape, strides and dtype.

    The stride of an axis of length 1 counts as 0. It addresses nothing, and often varies.
    """
    if not issubclass(type(value), Tensor):
        return None
    if value.layout is not torch.strided or value.is_nested:
        return (value.layout,)
    shape, strides = value.shape, value.stride()
    steps = tuple([step * (size > 1) for size, step in zip(shape, strides, strict=True)])
    return shape, steps, value.dtype


def form_test(form: Any) -> Callable[[Tensor], bool]:
    """Return a test of a tensor's form, which is quick if its strides are the last one's."""
    (shape, _, dtype), last = form, None

    def test(tensor: Tensor) -> bool:
        nonlocal last
        if tensor.shape != shape or tensor.dtype is not dtype:
            return False
        if (strides := tensor.stride()) != last and form_of(tensor) != form:
            return False
        last = strides
        return True

    return test


def have_same_bits(one: Any, other: Any) -> bool:
    if not traits_of(one) or (traits_of(one), form_of(one)) != (traits_of(other), form_of(other)):
        return False
    first, second = (e.clone(memory_format=torch.contiguous_format).view(-1) for e in (one, other))
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def blank_of(array: Tensor) -> Callable[[], Tensor] | None:
    if array.storage_offset() or not layout_of(array).is_dense:
        return None
    place: dict[str, Any] = {"dtype": array.dtype, "device": array.device}
    return partial(torch.empty_strided, array.shape, array.stride(), **place)


def conformer(array: Tensor) -> Callable[[Tensor], Tensor]:
    return partial(_with_strides, array.stride())


def _with_strides(strides: tuple[int, ...], array: Tensor) -> Tensor:
    return array if array.stride() == strides else array.as_strided(array.shape, strides)
