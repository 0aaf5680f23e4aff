"""The rules of `sum` and `mean` over the last axis, which add in the order of PyTorch's kernel."""

from __future__ import annotations

import numpy as np

from unigraph.fusion.expression import LONGEST_ROW, Expression, RowSum, SumOrder
from unigraph_torch.fusion.arguments import Arguments, Rule, computed, require, scalar

_BLOCK, _WARP, _VECTOR = 512, 32, 4
_SHORTEST_IN_VECTORS = 128
_SHORT_ROW, _MOST_SHORT_ROWS = 64, 4096  # a block for each would be slower than PyTorch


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


RULES: dict[str, Rule] = {"sum": _sum, "mean": _mean}
