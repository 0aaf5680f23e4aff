"""Takes apart the tensor subclasses that flatten, such as DTensor and jagged nested tensors.

`__tensor_flatten__` gives the inner tensors, but need not tell all else that an instance holds. So
a wrapper's form has its attributes too, and the core checks that a rebuilt one has the same form.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any

import torch

from unigraph.backend import Cell, Wrapping, frozen
from unigraph_torch import private, private_wrappers

Tensor = torch.Tensor


def flattens(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def is_wrapper(value: object) -> bool:
    """Return whether a value is a tensor that flattens, and has no memory of its own."""
    return (
        flattens(type(value))
        and isinstance(value, Tensor)
        and not private_wrappers.has_memory(value)
    )


def unwrap(wrapper: Any) -> tuple[Wrapping, dict[str, Tensor]]:
    """Return how to make a wrapper again, and its inner tensors by name."""
    with private.without_functions():  # eager would not ask the class any of this
        return _unwrap(wrapper)


def _unwrap(wrapper: Any) -> tuple[Wrapping, dict[str, Tensor]]:
    if wrapper.requires_grad or wrapper.grad is not None:
        raise TypeError("needs gradients, or has one")
    private_wrappers.await_collective(wrapper)
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    inner = {name: each for name, each in parts.items() if _is_data(each)}
    if private_wrappers.has_pending_mask(wrapper):
        raise TypeError("awaits a masked reduction")
    if any(each.device != wrapper.device for each in inner.values()):
        raise TypeError("holds tensors on several devices")
    fixed = {name: each for name, each in parts.items() if name not in inner}
    describe = partial(_describe, {id(each): name for name, each in inner.items()})
    metadata = frozen((context, fixed), describe)
    attributes = frozen(private_wrappers.attributes_of(wrapper), describe)
    form = metadata.key, attributes.key, _outside_of(wrapper), wrapper.is_inference()
    shape, strides = _plain(wrapper.shape), _plain(wrapper.stride())
    outside = torch.Size(shape), strides, wrapper.is_inference()
    wrap = partial(_wrap, type(wrapper), tuple(inner), metadata.copy, *outside)
    is_private = type(wrapper).__module__.startswith("torch.")  # PyTorch's classes hide theirs
    return Wrapping(form, wrap, attributes.objects, () if is_private else attributes.mutable), inner


def _wrap(
    kind: Any,
    names: tuple[str, ...],
    copy: Any,
    shape: torch.Size,
    strides: tuple[int, ...],
    is_inference: bool,
    inner: list[Any],
) -> Any:
    context, fixed = copy()
    parts = dict(zip(names, inner, strict=True)) | fixed
    with private.inference_mode(is_inference), torch.no_grad():
        return kind.__tensor_unflatten__(parts, context, shape, strides)


def _is_data(part: object) -> bool:
    """Return whether a wrapper's part is a tensor with data.

    A nested tensor keeps its cached lengths as the shapes of empty host tensors.
    """
    return isinstance(part, Tensor) and not (part.is_cpu and not part.numel())


def _describe(names: dict[int, str], value: Any) -> Hashable:
    """Return what identifies one of PyTorch's objects in a wrapper's metadata; or None."""
    if type(value) is torch.SymInt:  # a ragged size, which goes by the inner tensor of offsets
        return torch.SymInt
    if not isinstance(value, Tensor):
        return None
    if not _is_data(value):
        return value.shape, value.dtype
    if id(value) not in names:
        raise TypeError("holds a tensor that its __tensor_flatten__ leaves out")
    return names[id(value)]


def has_loose_size(values: Collection[Any]) -> bool:
    """Return whether a value is a ragged size that no nested tensor among them has."""
    if not (sizes := private_wrappers.ragged_ids(values)):
        return False
    with private.without_functions():
        nested = [each for each in values if issubclass(type(each), Tensor) and is_wrapper(each)]
        return bool(
            sizes - private_wrappers.ragged_ids([size for each in nested for size in each.shape])
        )


def _plain(sizes: Any) -> tuple[int, ...]:
    """Return sizes or strides with -1 for a ragged one, as `__tensor_unflatten__` takes them."""
    return tuple([each if type(each) is int else -1 for each in sizes])


def _outside_of(wrapper: Tensor) -> tuple[object, ...]:
    """Return what a wrapper claims to be, which it keeps in C++."""
    with private.without_functions():
        flags = wrapper.dtype, wrapper.requires_grad, wrapper.is_conj(), wrapper.is_neg()
        return flags if wrapper.is_nested else (*flags, *wrapper.shape, *wrapper.stride())


def cell_of(wrapper: Tensor) -> Cell:
    return Cell("'s shape or flags", partial(_outside_of, wrapper), partial(_restore, wrapper))


def _restore(wrapper: Tensor, outside: tuple[Any, ...]) -> None:
    if wrapper.is_leaf:
        _, wrapper.requires_grad, *_ = outside
    if _outside_of(wrapper) != outside:
        raise LookupError("a wrapper's shape")


def class_cells(kind: type) -> list[Cell]:
    """Return the switches that a class's operators read where no walk sees it."""
    if kind is not _dtensor_class():
        return []
    return [
        Cell(f"DTensor's {name}", get)
        for name, get in private_wrappers.dtensor_switches(kind).items()
    ]


def has_own_seeds(wrapper: Tensor) -> bool:
    """Return whether a wrapper's draws set the generator's state, which a replay would not."""
    kind = _dtensor_class()
    return kind is not None and isinstance(wrapper, kind)


def _dtensor_class() -> type | None:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
