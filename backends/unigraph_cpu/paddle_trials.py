"""Finds out what a Paddle operator would return, without touching its operands.

Paddle cannot infer shapes for a running program. So the operator runs on made-up tensors with the
operands' layouts, more than once and with different values. If its results then differ in shape,
a GPU would have had to read those values on the host.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import paddle

from unigraph.backend import Layout
from unigraph_paddle import private
from unigraph_paddle.tensors import layout_of, storage_of, tensors_in, view_of

# Some kernels check neither their indices nor their divisors, so wrong ones would crash them.
_TAKES_INDICES = re.compile(r"index|gather|scatter|embedding|_axis|item|loss|entropy|unpool|send_u")
_DIVIDES = re.compile(r"div|mod|remainder")
_PATTERNS = ((0,), (1, 0), (2,))


def block_of(tensor: Any) -> int:
    """Return the address of the tensor's block; 0 if it has no elements."""
    return storage_of(tensor).extent.start


class Result(NamedTuple):
    """One tensor that an operator returns."""

    layout: Layout
    """Its address counts from the operand's, or is 0 in new memory."""
    operand: int | None = None
    """The operand whose memory it lies in."""
    is_operand: bool = False


class Trial(NamedTuple):
    value: Any
    """What the operator returned, for the made-up operands."""
    results: list[Result]
    relabels_operand: bool
    """Whether it changed an operand's shape or strides."""
    moves_operand: bool
    """Whether it gave an operand other memory, or another dtype."""
    draws: bool


def try_out(
    name: str, run: Callable[[list[Any]], Any], operands: list[Any], known: Container[int]
) -> Trial | None:
    """Try `run` on made-up operands. Return None if it depends on their values.

    `known` has the blocks whose values are the same in each replay, and so are used as they are.
    """
    has_values = [bool(block) and block not in known for block in map(block_of, operands)]
    if not any(has_values):
        return _attempt(run, list(map(_made_up, operands)))
    trials = []
    for pattern in _PATTERNS:
        made_up = [
            _made_up(each, _values(name, each, pattern) if varies else None)
            for each, varies in zip(operands, has_values, strict=True)
        ]
        try:
            trials.append(_attempt(run, made_up))
        except Exception:  # these values do not suit it
            continue
    if not trials:
        _attempt(run, list(map(_made_up, operands)))  # raises if the arguments are to blame
    is_steady = len(trials) > 1 and all(each.results == trials[0].results for each in trials)
    return trials[0]._replace(draws=any(each.draws for each in trials)) if is_steady else None


def _values(name: str, tensor: Any, pattern: tuple[int, ...]) -> tuple[int, ...]:
    if "int" not in layout_of(tensor).dtype:
        return pattern
    if _TAKES_INDICES.search(name):
        return (0,)
    return tuple(each + 1 for each in pattern) if _DIVIDES.search(name) else pattern


def _made_up(tensor: Any, values: tuple[int, ...] | None = None) -> Any:
    """Return a tensor of the same layout that repeats `values`, or else is a copy."""
    layout = layout_of(tensor)
    if not private.has_memory(tensor) and 0 not in tensor.shape:
        return tensor
    count = (layout.extent.stop - layout.extent.start) // layout.itemsize
    block = paddle.empty([count], layout.dtype)
    memory = layout_of(block).host_view()
    if values is None:
        memory[:] = Layout.row_major(layout.address, (count,), layout.dtype, 0).host_view()
    else:
        for at, value in enumerate(values):
            memory[at :: len(values)] = np.asarray(value)
    return view_of(block, layout._replace(address=layout_of(block).address))


def _attempt(run: Callable[[list[Any]], Any], operands: list[Any]) -> Trial:
    layouts, storages = list(map(layout_of, operands)), list(map(storage_of, operands))
    blocks = [each.extent.start for each in storages]
    generator = private.host_generator()
    state = generator.get_state()
    text = private.state_text(state)
    try:
        with paddle.no_grad():
            value = run(operands)
    finally:
        if draws := private.state_text(generator.get_state()) != text:
            generator.set_state(state)

    def describe(tensor: Any) -> Result:
        layout, block = layout_of(tensor), block_of(tensor)
        same = next((at for at, each in enumerate(operands) if each is tensor), None)
        at = blocks.index(block) if block and block in blocks else same
        address = 0 if at is None else layout.address - layouts[at].address
        return Result(layout._replace(address=address), at, same is not None)

    pairs = list(zip(layouts, map(layout_of, operands), strict=True))
    relabels = any(old != new for old, new in pairs)
    moves = any((old.address, old.dtype) != (new.address, new.dtype) for old, new in pairs)
    return Trial(value, list(map(describe, tensors_in(value))), relabels, moves, draws)
