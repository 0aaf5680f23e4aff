"""Tensors as layouts, on any device."""

from __future__ import annotations

import torch

from unigraph.backend import Extent, Layout, Storage, dtype_name


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is neither sparse nor nested."""
    return tensor.layout is torch.strided and not tensor.is_nested


def holds_own_values(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is strided, and its memory has its values as they are."""
    return is_strided(tensor) and not (tensor.is_conj() or tensor.is_neg())


def layout_of(tensor: torch.Tensor) -> Layout:
    if not holds_own_values(tensor):
        raise TypeError(
            "The tensor is sparse, nested or lazily conjugated, so its memory does not hold its "
            "values as they are. Use to_dense() or resolve_conj() first. For a gradient, build "
            "the layer with sparse=False, and use Adam in place of SparseAdam."
        )
    itemsize = tensor.element_size()
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    dtype, device = dtype_name(tensor.dtype), max(tensor.get_device(), 0)
    return Layout(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, device)


def storage_of(tensor: torch.Tensor) -> Storage:
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return Storage(Extent(start, start + storage.nbytes()), storage)


def tensor_over(storage: torch.UntypedStorage, layout: Layout, offset: int = 0) -> torch.Tensor:
    """Return a tensor with a layout's shape and strides, `offset` bytes into a storage."""
    itemsize = layout.itemsize
    strides = [each // itemsize for each in layout.strides]
    tensor = torch.empty(0, dtype=torch_dtype(layout.dtype), device=storage.device)
    return tensor.set_(storage, offset // itemsize, layout.shape, strides)
