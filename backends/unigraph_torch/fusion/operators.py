"""Runs or defers a dispatched operator, and gives the core its formula."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from unigraph.backend import Layout
from unigraph.fusion.expression import Claim, Formula, Fusion, Library, Read
from unigraph_torch import private
from unigraph_torch.dispatch import at_kernel
from unigraph_torch.fusion.arguments import (
    Arguments,
    Changing,
    NoFormula,
    Rule,
    argument_names,
    require,
)
from unigraph_torch.fusion.rules import KEEP_THEIR_SHAPES, RULES
from unigraph_torch.operators import map_tensors, tensors_in
from unigraph_torch.targets import target_of
from unigraph_torch.tensors import layout_of, tensor_over, torch_dtype

Tensor = torch.Tensor
# Their kernels are the same for any value of a number, which is not true of addcmul or pow.
_TAKE_CHANGING = {"add", "sub", "rsub", "mul", "div", "fill", "masked_fill", "scalar_tensor"}
_TAKE_CHANGING |= {"full", "full_like", "new_full"}
_OPERANDS = ("self", "other")  # any other number is checked against the result's range


def _library() -> Library:
    kernels = Path(torch.__file__).with_name("lib").glob("libtorch_cuda.*")
    return Library("torch", str(torch.__version__), (torch.__file__, *map(str, kernels)))


@functools.cache
def _name_of(operator: Any) -> str:
    """Returns the name of the operator's rule, which its in-place form shares."""
    return str(operator.overloadpacket.__name__.removesuffix("_"))


def call(
    fusion: Fusion, func: Any, args: Any, kwargs: Any, writes: Sequence[Tensor], device_type: str
) -> Any:
    if layouts := fusion.deferred_results():
        made = writes[:1] or [_allocated(each, device_type) for each in layouts]
        result = tuple(made) if made[1:] else made[0]
    else:
        result = func(*args, **kwargs)
    if fusion.wants_targets and (target := target_of(func, args, kwargs, device_type)):
        fusion.note_target(target)
    first, *others = _results_in(result)
    if (rule := RULES.get(_name_of(func))) and isinstance(first, Tensor):
        with suppress(NoFormula):
            require(not (others and writes))
            formula = _formula(rule, func, args, kwargs, first, device_type, fusion.sentinels())
            fusion.note_formula(formula._replace(side_results=len(others)) if others else formula)
    return result


def _results_in(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple and result else (result,)


def _formula(
    rule: Rule,
    func: Any,
    args: Any,
    kwargs: Any,
    result: Tensor,
    device_type: str,
    sentinels: Collection[float],
) -> Formula:
    given = tensors_in((args, kwargs))
    if not all(_is_plain(each, device_type) for each in (*given, result)):
        raise NoFormula
    if layout_of(result).repeats_elements:
        raise NoFormula
    slots = itertools.count()
    numbers: list[tuple[float, float]] = []
    if sentinels:
        args, kwargs, numbers = _with_changing(func, args, kwargs, result, sentinels, len(given))
    template = map_tensors(lambda _: _Slot(next(slots)), (args, kwargs))
    is_written = any(each is result for each in given)
    expression = Arguments(func, args, kwargs, result, is_written).translated(rule)
    reference = functools.partial(_run, func, template, result.device)
    claim = Claim(_library, None if _name_of(func) in KEEP_THEIR_SHAPES else reference)
    return Formula(expression, reference, claim, tuple(numbers))


def _with_changing(
    func: Any, args: Any, kwargs: Any, result: Tensor, sentinels: Collection[float], first_slot: int
) -> tuple[Any, Any, list[tuple[float, float]]]:
    """The arguments with each sentinel replaced, and the formula's numbers."""
    numbers: list[tuple[float, float]] = []

    def converted(name: str, value: Any) -> Any:
        if type(value) not in (int, float) or value not in sentinels:
            return value
        require(_name_of(func) in _TAKE_CHANGING)
        require(result.is_floating_point())
        read = Read(first_slot + len(numbers), "int64" if type(value) is int else "float64")
        numbers.append((value, math.inf if name in _OPERANDS else torch.finfo(result.dtype).max))
        return Changing(value, read)

    args = tuple(map(converted, argument_names(func), args))
    return args, {name: converted(name, each) for name, each in kwargs.items()}, numbers


def _is_plain(tensor: Tensor, device_type: str) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device.type == device_type
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
        and (address := tensor.data_ptr()) > 0  # autograd's zeros have no memory
        and address % tensor.element_size() == 0
    )


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number


def _run(
    func: Any,
    template: Any,
    device: torch.device,
    target: Layout,
    given: Sequence[Layout],
) -> None:
    """Calls the operator on this memory. One that is told its result's size gets the target's."""

    def at(layout: Layout) -> Tensor:
        start, stop = layout.extent
        return tensor_over(private.storage_at(start, stop - start, device), layout)

    def filled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [filled(each) for each in value]
        if isinstance(value, Changing) and isinstance(value.value, Read):
            return at(given[value.value.slot]).item()
        return at(given[value.number]) if isinstance(value, _Slot) else value

    args, kwargs = template
    pairs = zip(argument_names(func), args, strict=False)
    args = [target.shape if name == "size" else each for name, each in pairs]
    with torch.inference_mode(), at_kernel(func):
        results = func(*filled(args), **{name: filled(each) for name, each in kwargs.items()})
        if (result := _results_in(results)[0]).data_ptr() != target.address:
            at(target).copy_(result)


def _allocated(layout: Layout, device_type: str) -> Tensor:
    if device_type == "cpu":  # a rehearsal has to see the allocation
        strides = [each // layout.itemsize for each in layout.strides]
        dtype = torch_dtype(layout.dtype)
        return torch.empty_strided(layout.shape, strides, dtype=dtype, device="cpu")
    # With deterministic algorithms, `empty_strided` would launch a fill.
    start, stop = layout.extent
    device = torch.device(device_type, layout.device)
    return tensor_over(torch.UntypedStorage(stop - start, device=device), layout)
