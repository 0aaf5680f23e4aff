"""Joins tensors by plain copies, where PyTorch's own kernel uploads a table of their addresses.

FSDP packs gradients that way. The table is in the host's memory, which a graph must not read.
"""

from __future__ import annotations

import torch

Tensor = torch.Tensor

CHUNK_CATS = frozenset(("fsdp::chunk_cat", "aten::_chunk_cat.out"))


def chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, out: Tensor) -> Tensor:
    """Cut each tensor into equal chunks, padded with zeros, and fill a row of `out` from each."""
    rows = []
    for each in tensors:
        at = dim % each.ndim
        if missing := -each.shape[at] % num_chunks:
            zeros = each.new_zeros((*each.shape[:at], missing, *each.shape[at + 1 :]))
            each = torch.cat((each, zeros), at)
        rows.append(each.reshape(*each.shape[:at], num_chunks, -1))
    return torch.cat(rows, -1, out=out)
