"""Runs or defers a dispatched operator, and gives the core its formula."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from unigraph.backend import Layout
from unigraph.fusion.expression import Formula, Fusion, Read
from unigraph_torch import private
from unigraph_torch.dispatch import at_kernel
from unigraph_torch.fusion.arguments import Arguments, Changing, NoFormula, Rule, require
from unigraph_torch.fusion.rules import FIXED, VERSIONED
from unigraph_torch.operators import map_tensors, tensors_in
from unigraph_torch.tensors import layout_of, torch_dtype

Tensor = torch.Tensor
PROVEN = {("2.11", "13")}
"""The releases of PyTorch and CUDA on which the tests of the versioned rules have passed."""
# Their kernels are the same for any value of a number, which is not true of addcmul or pow.
_TAKE_CHANGING = {"add", "sub", "rsub", "mul", "div", "fill", "masked_fill", "scalar_tensor"}
_TAKE_CHANGING |= {"full", "full_like", "new_full"}
_OPERANDS = ("self", "other")  # any other number is checked against the result's range


def is_proven() -> bool:
    release = ".".join(torch.__version__.split(".")[:2])
    return (release, str(torch.version.cuda).partition(".")[0]) in PROVEN


@functools.cache
def _rule_for(operator: Any, device_type: str) -> Rule | None:
    name = operator.overloadpacket.__name__.removesuffix("_")
    return (FIXED | VERSIONED if device_type == "cpu" or is_proven() else FIXED).get(name)


def call(
    fusion: Fusion, func: Any, args: Any, kwargs: Any, writes: Sequence[Tensor], device_type: str
) -> Any:
    if layouts := fusion.deferred_results():
        made = writes[:1] or [_allocated(each, device_type) for each in layouts]
        result = tuple(made) if made[1:] else made[0]
    else:
        result = func(*args, **kwargs)
    first, *others = _results_in(result)
    if (rule := _rule_for(func, device_type)) and isinstance(first, Tensor):
        with suppress(NoFormula):
            require(not (others and writes))
            formula = _formula(rule, func, args, kwargs, first, device_type, fusion.markers())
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
    markers: Collection[float],
) -> Formula:
    given = tensors_in((args, kwargs))
    if not all(_is_plain(each, device_type) for each in (*given, result)):
        raise NoFormula
    if layout_of(result).repeats_elements:
        raise NoFormula
    slots = itertools.count()
    numbers: list[tuple[float, float]] = []
    if markers:
        args, kwargs, numbers = _with_changing(func, args, kwargs, result, markers, len(given))
    template = map_tensors(lambda _: _Slot(next(slots)), (args, kwargs))
    is_written = any(each is result for each in given)
    expression = Arguments(func, args, kwargs, result, is_written).translated(rule)
    reference = functools.partial(_run, func, template, is_written, result.device)
    return Formula(expression, reference, tuple(numbers))


def _with_changing(
    func: Any, args: Any, kwargs: Any, result: Tensor, markers: Collection[float], first_slot: int
) -> tuple[Any, Any, list[tuple[float, float]]]:
    """The arguments with each marker replaced, and the formula's numbers."""
    numbers: list[tuple[float, float]] = []

    def converted(name: str, value: Any) -> Any:
        if type(value) not in (int, float) or value not in markers:
            return value
        require(func.overloadpacket.__name__.removesuffix("_") in _TAKE_CHANGING)
        require(result.is_floating_point())
        read = Read(first_slot + len(numbers), "int64" if type(value) is int else "float64")
        numbers.append((value, math.inf if name in _OPERANDS else torch.finfo(result.dtype).max))
        return Changing(value, read)

    names = (each.name for each in private.schema_of(func).arguments)
    args = tuple(map(converted, names, args))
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
    is_written: bool,
    device: torch.device,
    target: Layout,
    given: Sequence[Layout],
) -> None:
    def at(layout: Layout) -> Tensor:
        start, stop = layout.extent
        return _over(private.storage_at(start, stop - start, device), layout)

    def filled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [filled(each) for each in value]
        if isinstance(value, Changing) and isinstance(value.value, Read):
            return at(given[value.value.slot]).item()
        return at(given[value.number]) if isinstance(value, _Slot) else value

    args, kwargs = template
    with torch.inference_mode(), at_kernel(func):
        result = func(*filled(args), **{name: filled(each) for name, each in kwargs.items()})
        if not is_written:
            at(target).copy_(_results_in(result)[0])


def _allocated(layout: Layout, device_type: str) -> Tensor:
    if device_type == "cpu":  # a rehearsal has to see the allocation
        strides = [each // layout.itemsize for each in layout.strides]
        dtype = torch_dtype(layout.dtype)
        return torch.empty_strided(layout.shape, strides, dtype=dtype, device="cpu")
    # With deterministic algorithms, `empty_strided` would launch a fill.
    start, stop = layout.extent
    device = torch.device(device_type, layout.device)
    return _over(torch.UntypedStorage(stop - start, device=device), layout)


def _over(storage: Any, layout: Layout) -> Tensor:
    strides = [each // layout.itemsize for each in layout.strides]
    tensor = torch.empty(0, dtype=torch_dtype(layout.dtype), device=storage.device)
    return tensor.set_(storage, 0, layout.shape, strides)
