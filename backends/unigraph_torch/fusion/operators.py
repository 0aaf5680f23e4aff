"""Runs or defers a dispatched operator, and gives the core its formula."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from unigraph.backend import Layout
from unigraph.fusion.expression import Formula, Fusion
from unigraph_torch import private
from unigraph_torch.dispatch import at_kernel
from unigraph_torch.fusion.arguments import Arguments, NoFormula, Rule
from unigraph_torch.fusion.rules import FIXED, VERSIONED
from unigraph_torch.operators import map_tensors, tensors_in
from unigraph_torch.tensors import layout_of, torch_dtype

Tensor = torch.Tensor
PROVEN = {("2.11", "13")}
"""The releases of PyTorch and CUDA on which the tests of the versioned rules have passed."""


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
    if layout := fusion.deferred_result():
        result = writes[0] if writes else _allocated(layout, device_type)
    else:
        result = func(*args, **kwargs)
    if (rule := _rule_for(func, device_type)) and isinstance(result, Tensor):
        with suppress(NoFormula):
            fusion.note_formula(_formula(rule, func, args, kwargs, result, device_type))
    return result


def _formula(
    rule: Rule, func: Any, args: Any, kwargs: Any, result: Tensor, device_type: str
) -> Formula:
    given = tensors_in((args, kwargs))
    if not all(_is_plain(each, device_type) for each in (*given, result)):
        raise NoFormula
    if layout_of(result).repeats_elements:
        raise NoFormula
    slots = itertools.count()
    template = map_tensors(lambda _: _Slot(next(slots)), (args, kwargs))
    is_written = any(each is result for each in given)
    expression = Arguments(func, args, kwargs, result, is_written).translated(rule)
    return Formula(expression, functools.partial(_run, func, template, is_written, result.device))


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
        return at(given[value.number]) if isinstance(value, _Slot) else value

    args, kwargs = template
    with torch.inference_mode(), at_kernel(func):
        result = func(*filled(args), **{name: filled(each) for name, each in kwargs.items()})
        if not is_written:
            at(target).copy_(result)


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
