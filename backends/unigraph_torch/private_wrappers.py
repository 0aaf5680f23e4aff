"""The private PyTorch APIs for tensor wrappers, DTensor and FSDP, each with its reason."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from unigraph.trees import slot_names
from unigraph_torch.private import unwatched, wait_for, without_functions


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's own storage has an address, whatever its class would answer."""
    base = torch._C.TensorBase
    with without_functions():
        address = base.data_ptr(tensor)
        return bool(address) and address != base.storage_offset(tensor) * tensor.itemsize


def _is_pending_result(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a functional collective's result, whose class is private."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return type(tensor) is getattr(module, "AsyncCollectiveTensor", None)


def await_collective(wrapper: Any) -> None:
    """Have the current stream wait for the collective that fills a wrapper, if one does."""
    if _is_pending_result(wrapper) and not wrapper.completed:
        with unwatched():
            wait_for(wrapper.elem)


SIZE_CACHES = frozenset(
    f"_{name}_capsule{end}"
    for name in ("sizes", "strides", "sym_sizes", "sym_strides")
    for end in ("", "_len")
)
"""Where C++ keeps the answers of a wrapper that works out its own sizes."""


def is_note(attribute: str) -> bool:
    """Return whether a tensor's attribute is a private cache or mark, which changes no result."""
    return "_dynamo" in attribute or attribute in SIZE_CACHES


def attributes_of(wrapper: Any) -> dict[str, Any]:
    """Return a wrapper's attributes, but for PyTorch's own notes, and that of a wait."""
    if _is_pending_result(wrapper):
        return dict(vars(wrapper))
    found = {name: getattr(wrapper, name, None) for name in slot_names(type(wrapper))}
    return {k: each for k, each in sorted((found | vars(wrapper)).items()) if not is_note(k)}


def has_pending_mask(wrapper: Any) -> bool:
    """Return whether a DTensor's placement holds a tensor. That class of placement is private."""
    placements = getattr(getattr(wrapper, "_spec", None), "placements", ())
    return any(hasattr(each, "mask_buffer") for each in placements)


def dtensor_switches(kind: Any) -> dict[str, Callable[[], object]]:
    """Return getters for what `implicit_replication` and `loss_parallel` set in private."""
    dispatcher, core = kind._op_dispatcher, vars(torch._C)
    return {
        "implicit replication": core["_get_dtensor_allow_implicit_replication"],
        "table of special operators": lambda: tuple(dispatcher._custom_op_handlers.values()),
    }


FSDP_EVENTS = "_last_post_reduce_events"
"""FSDP's table of events. Each backward fills it and waits for them; 2.13 then makes a new one."""


def is_fsdp_context(value: object) -> bool:
    """Return whether a value holds FSDP's streams and events. Its class is private."""
    return type(value).__name__ == "FSDPCommContext"


def ragged_ids(values: Iterable[Any]) -> set[int]:
    """Return what identifies each ragged size among some values. Nothing public tells."""
    nodes = [each.node for each in values if type(each) is torch.SymInt]
    return {each.nested_int() for each in nodes if each.is_nested_int()}


def is_faking() -> bool:
    """Return whether operators only work out shapes, as for DTensor. Nothing public tells."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
