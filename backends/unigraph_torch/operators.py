"""What an operator does to its tensors, as far as its schema tells."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from unigraph_torch.private import schema_of

_RELABELLING = {"aten::_unsafe_view", "aten::set_", "aten::unsafe_split", "aten::record_stream"}
_RELABELLING |= {"aten::unsafe_split_with_sizes", "aten::_reshape_alias"}
_RELABELLING |= {"_c10d_functional::_wrap_tensor_autograd"}  # it gives a wrapper of its argument
# These schemas hide that training updates the running statistics.
_BATCH_NORMS = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::batch_norm_update_stats",
}
_BATCH_NORMS |= {"aten::batch_norm_gather_stats", "aten::batch_norm_gather_stats_with_counts"}
_MOVES_OR_SUMS = {"cat", "stack", "copy_", "_to_copy", "clone", "fill_", "zero_", "flip", "roll"}
_MOVES_OR_SUMS |= {"index", "index_select", "gather", "embedding", "sum", "mean", "amax", "amin"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "vdot", "addmm", "baddbmm", "addbmm", "addmv"}
_PRODUCTS |= {"addmm_activation", "int_mm", "scaled_mm"}
# No tag says so, and after cuSOLVER has met a capture, its next eager call fails too.
_ITERATIVE_SOLVERS = {"aten::_linalg_eigh", "aten::_linalg_svd", "aten::linalg_pinv"}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_FILLS = {"aten::masked_fill", "aten::masked_fill_", "aten::index_fill", "aten::index_fill_"}
_RUNNING_STATISTICS = ("running_mean", "running_var")
_NESTS = (list, tuple, dict)


# These two run for each operator of a capture, and torch.utils._pytree takes 5 to 10 times as long.
def tensors_in(value: Any) -> list[torch.Tensor]:
    if not isinstance(value, _NESTS):
        return [value] if isinstance(value, torch.Tensor) else []
    found: list[torch.Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is int:  # the commonest, and asking whether it is a tensor is slow
            continue
        if isinstance(item, _NESTS):
            found += tensors_in(item) if item else ()
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Operators nest their tensors only in lists, tuples and keyword dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


@functools.cache
def only_relabels(operator: Any) -> bool:
    """Whether the operator makes or changes a view, and so launches nothing."""
    name = schema_of(operator).name
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name in _RELABELLING


@functools.cache
def is_elementary(operator: Any) -> bool:
    """Whether it is sure to be PyTorch's own kernel, and not cuBLAS's, cuDNN's or attention."""
    name = schema_of(operator).name.removeprefix("aten::")
    return torch.Tag.pointwise in operator.tags or name in _MOVES_OR_SUMS


def uses_cublas(name: str) -> bool:
    """For the common ones, by a name such as "aten::mm.out"."""
    return name.removeprefix("aten::").partition(".")[0].strip("_") in _PRODUCTS


def _named(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(operator).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


@functools.cache
def _written_names(operator: Any) -> tuple[str, ...]:
    schema = schema_of(operator)
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if schema.name == "aten::_cudnn_rnn":
        names.append("dropout_state")  # it advances this, and does not say so
    return (*names, *(_RUNNING_STATISTICS if schema.name in _BATCH_NORMS else ()))


def may_write(operator: Any) -> bool:
    return bool(_written_names(operator))


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    names = _written_names(operator)
    if not names:
        return []
    given = _named(operator, args, kwargs)
    if given.get("training") is False:
        names = tuple(name for name in names if name not in _RUNNING_STATISTICS)
    if not (given.get("train") and given.get("dropout")):
        names = tuple(name for name in names if name != "dropout_state")
    return tensors_in([given.get(name) for name in names])


@functools.cache
def may_read_on_host(operator: Any) -> bool:
    name = schema_of(operator).name
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    is_named = name in (*_ITERATIVE_SOLVERS, *_INDEXING, *_FILLS, "aten::_linalg_check_errors")
    return is_named or name == "aten::repeat_interleave" or not tags.isdisjoint(operator.tags)


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def is_masked_fill(operator: Any, args: Any) -> bool:
    """PyTorch runs `x[mask] = number` as one, provided that the number is on the host."""
    if schema_of(operator).name not in _INDEXING[1:] or (len(args) > 3 and args[3]):
        return False
    indices, value = tensors_in(args[1]), args[2]
    is_number = value.numel() == 1 and value.is_cpu
    return (
        is_number
        and len(indices) == 1
        and _is_mask(indices[0])
        and indices[0].device == args[0].device
    )


def host_read_in(operator: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why a GPU would have to wait for the tensors' values to run this, if it would."""
    if not may_read_on_host(operator):
        return None
    name = schema_of(operator).name
    if torch.Tag.data_dependent_output in operator.tags or name == "aten::_linalg_check_errors":
        return f"{name} reads a tensor's value on the host, as item() and bool() do"
    if name in _ITERATIVE_SOLVERS:
        return f"{name} reads on the host whether it has converged"
    if name in _FILLS:
        value = _named(operator, args, kwargs)["value"]
        is_read = isinstance(value, torch.Tensor) and not value.is_cpu
        return f"{name} reads its value on the host, as torch.where does not" if is_read else None
    if name in _INDEXING:
        depends = any(map(_is_mask, tensors_in(args[1]))) and not is_masked_fill(operator, args)
    elif name == "aten::repeat_interleave":
        depends = _named(operator, args, kwargs).get("output_size") is None
    else:
        depends = torch.Tag.dynamic_output_shape in operator.tags
    return f"the shape of what {name} gives depends on a tensor's values" if depends else None


def is_collective(operator: Any) -> bool:
    return operator.namespace in ("c10d", "_c10d_functional", "symm_mem")


@functools.cache
def _is_seeded(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def draws_random_numbers(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not _is_seeded(operator):
        return False
    schema = schema_of(operator)
    has_dropout = any(argument.name == "dropout_p" for argument in schema.arguments)
    is_idle = has_dropout and not _named(operator, args, kwargs).get("dropout_p")
    return not (is_idle or "backward" in schema.name)


def group_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = _named(operator, args, kwargs)
    return given.get("process_group", given.get("group_name"))
