"""The rules of operators that fill, copy, cast or rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unigraph.fusion.expression import FLOATS, Expression, Read, Select
from unigraph_torch.fusion.arguments import Arguments, Given, Rule, cast, require, scalar

_MOST_PARTS = 32


def _constant(value: int) -> Rule:
    def rule(given: Arguments) -> Expression:
        given.ignore("self", "size")
        return scalar(value, given.dtype)

    return rule


def _filled(name: str) -> Rule:
    def rule(given: Arguments) -> Expression:
        given.ignore("self", "size")
        return scalar(given.any_number(name), given.dtype)

    return rule


def _copy(name: str) -> Rule:
    def rule(given: Arguments) -> Expression:
        given.ignore("self", "non_blocking")
        return given.array(name).read

    return rule


def _shifted(array: Given, starts: dict[int, int]) -> Read:
    return replace(array.read, shifts=tuple(starts.get(at, 0) for at in range(array.tensor.ndim)))


def _without_axis(array: Given, axis: int) -> Read:
    return replace(array.read, axes=tuple(at for at in range(array.tensor.ndim + 1) if at != axis))


def _joined(axis: int, parts: Sequence[tuple[range, Read]], dtype: str) -> Expression:
    require(len(parts) <= _MOST_PARTS)
    value = cast(parts[0][1], dtype)
    for within, read in parts[1:]:
        value = Select(axis, within, cast(read, dtype), value, dtype)
    return value


def _cat(given: Arguments) -> Expression:
    axis, start, parts = given.number("dim") % given.result.ndim, 0, []
    for each in given["tensors"]:
        require(each.read.dtype == given.dtype)
        parts.append((range(start, start + each.tensor.shape[axis]), _shifted(each, {axis: start})))
        start = parts[-1][0].stop
    return _joined(axis, parts, given.dtype)


def _stack(given: Arguments) -> Expression:
    axis, arrays = given.number("dim") % given.result.ndim, given["tensors"]
    require(all(each.read.dtype == given.dtype for each in arrays))
    parts = [(range(at, at + 1), _without_axis(each, axis)) for at, each in enumerate(arrays)]
    return _joined(axis, parts, given.dtype)


def _roll(given: Arguments) -> Expression:
    array, axes = given.array("self"), given["dims"]
    require(array.tensor.ndim == 1 or (axes and array.tensor.ndim))
    starts: dict[int, int] = {}
    for axis, shift in zip(axes or [0], given["shifts"], strict=True):
        starts[axis % array.tensor.ndim] = starts.get(axis % array.tensor.ndim, 0) + shift
    return _shifted(array, starts)


def _padded(array: Given, starts: dict[int, int], fill: Expression) -> Expression:
    value: Expression = _shifted(array, starts)
    for axis, start in starts.items():
        within = range(max(start, 0), max(start + array.tensor.shape[axis], 0))
        value = Select(axis, within, value, fill, fill.dtype)
    return value


def _constant_pad(given: Arguments) -> Expression:
    array = given.array("self")
    starts = {array.tensor.ndim - 1 - at: each for at, each in enumerate(given["pad"][::2])}
    value = given.number("value")  # Python's pad makes a float of it
    is_whole = given.dtype not in FLOATS and float(value).is_integer()
    return _padded(array, starts, scalar(int(value) if is_whole else value, given.dtype))


def _slice_backward(given: Arguments) -> Expression:
    given.ignore("input_sizes")
    array, axis = given.array("grad_output"), given.number("dim") % given.result.ndim
    within = range(given.result.shape[axis])[given["start"] : given["end"] : given["step"]]
    shape = (*given.result.shape[:axis], len(within), *given.result.shape[axis + 1 :])
    require(within.step == 1 and array.tensor.shape == shape)
    return _padded(array, {axis: within.start}, scalar(0, given.dtype))


def _select_backward(given: Arguments) -> Expression:
    given.ignore("input_sizes")
    array, axis = given.array("grad_output"), given.number("dim") % given.result.ndim
    require(array.tensor.ndim == given.result.ndim - 1)
    at, zero = given.number("index") % given.result.shape[axis], scalar(0, given.dtype)
    return Select(axis, range(at, at + 1), _without_axis(array, axis), zero, given.dtype)


ELEMENTWISE: dict[str, Rule] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _constant(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _constant(1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _filled("fill_value")),
    "fill": _filled("value"),
    "scalar_tensor": _filled("s"),
    "copy": _copy("src"),
    "clone": _copy("self"),
    "_to_copy": _copy("self"),
}
REARRANGING: dict[str, Rule] = {
    "cat": _cat,
    "stack": _stack,
    "roll": _roll,
    "constant_pad_nd": _constant_pad,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
}
