"""The rules that reduce over the last axis, which add in the order of PyTorch's kernels."""

from __future__ import annotations

import numpy as np

from unigraph.fusion.expression import (
    LONGEST_ROW,
    Apply,
    Expression,
    OneOf,
    RowMoments,
    RowSum,
    SumOrder,
)
from unigraph_torch.fusion.arguments import HALVES, Arguments, Rule, computed, require, scalar

_BLOCK, _WARP, _VECTOR = 512, 32, 4
_SHORTEST_IN_VECTORS = 128
_SHORT_ROW, _MOST_SHORT_ROWS = 64, 4096  # a block for each would be slower than PyTorch
_AFFINE = {
    (): "{0} * {1}",
    ("weight",): "{2} * ({0} * {1})",
    ("weight", "bias"): "fma({2}, {0} * {1}, {3})",
}


def _order(rows: int, columns: int) -> SumOrder:
    """As `setReduceConfig` in ATen's Reduce.cuh has it, for rows that one block takes whole."""
    vector = _VECTOR if columns >= _SHORTEST_IN_VECTORS else 1
    across, down = (min(1 << each.bit_length() - 1, _BLOCK) for each in (columns // vector, rows))
    height = min(down, _BLOCK // min(across, _WARP))
    width = min(across, _BLOCK // height)
    shares_a_row = -(-columns // width) >= min(16 * height, 256)
    return SumOrder(width, height if shares_a_row else 1, vector)


def _sum(given: Arguments) -> Expression:
    given.ignore("keepdim")
    tensor, read = given.array("self")
    require(tensor.ndim and tensor.is_contiguous() and read.dtype == given.dtype == "float32")
    require([each % tensor.ndim for each in given["dim"] or ()] == [tensor.ndim - 1])
    columns = tensor.shape[-1]
    rows = tensor.numel() // columns
    require(1 < columns <= LONGEST_ROW and (columns >= _SHORT_ROW or rows <= _MOST_SHORT_ROWS))
    require(given.result.is_contiguous() and tensor.nbytes < 1 << 31)  # or it is done in parts
    order = _order(rows, columns)
    # A row that starts between two vectors is added in another order.
    require(columns % order.vector == 0 and tensor.data_ptr() % (4 * order.vector) == 0)
    return RowSum(read.slot, order)


def _mean(given: Arguments) -> Expression:
    total = _sum(given)
    factor = np.float32(given.result.numel()) / np.float32(given["self"].tensor.numel())
    return computed("{0} * {1}", "float32", total, scalar(float(factor), "float32"))


def _layer_norm(given: Arguments) -> Expression:
    """PyTorch has another kernel, with another order, for rows that it cannot load in vectors."""
    (tensor, read), dtype = given.array("input"), given.dtype
    affine = tuple(name for name in ("weight", "bias") if given[name] is not None)
    require(affine in _AFFINE)  # with a bias alone, it contracts only some elements' sums
    require(dtype in {"float32", *HALVES} and len(given["normalized_shape"]) == 1)
    require(tensor.shape[-1] % _VECTOR == 0 and tensor.shape[-1] <= LONGEST_ROW)
    require(given.result.is_contiguous())
    for each, _ in map(given.array, ("input", *affine)):
        is_aligned = each.data_ptr() % (_VECTOR * each.element_size()) == 0
        require(each.dtype == tensor.dtype and (is_aligned or not each.is_contiguous()))
    epsilon = scalar(given.number("eps"), "float32")

    def formula(moments: RowMoments) -> Expression:
        scale = Apply("rsqrt({0}.variance + {1})", "float32", (moments, epsilon))
        centred = Apply("{0} - {1}.mean", "float32", (given.narrow("input", dtype), moments))
        parameters = (given.narrow(each, dtype) for each in affine)
        return computed(_AFFINE[affine], dtype, scale, centred, *parameters)

    # PyTorch 2.16 changed how the means of a row's parts are merged.
    return OneOf(tuple(formula(RowMoments(read.slot, each)) for each in (False, True)))


RULES: dict[str, Rule] = {"sum": _sum, "mean": _mean, "native_layer_norm": _layer_norm}
