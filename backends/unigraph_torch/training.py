"""What optimizers, schedulers, `DistributedDataParallel` and FSDP need in order to be captured."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from unigraph.backend import Needs
from unigraph_torch import private, private_wrappers

# DDP rebuilds its buckets at the second step, and times the first ten with events.
_DDP_CALLS = 11
_READY = (torch.optim.SGD, torch.optim.Muon)
_READY_ON_HOST = (*_READY, torch.optim.Adadelta, torch.optim.RMSprop, torch.optim.Rprop)

# Dynamo marks weights whenever it compiles, and `torch.cond` may compile again in a capture.
_TENSOR = Needs(scratch=private_wrappers.SIZE_CACHES | {private.STATIC_MARK})
_TENSOR_RATE = "a tensor rate, as in lr=torch.tensor(0.001, device=...)"
_OUTSIDE = "{name}'s zero_grad and step outside the function, and graph the rest"


def needs_of(value: Any, device_type: str) -> Needs | None:
    kind: type = type(value)
    if issubclass(kind, torch.Tensor):
        return _TENSOR
    if issubclass(kind, torch.optim.Optimizer):
        return _optimizer(value, device_type)
    if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        return Needs(eager_methods=("step",), moves=_moved_by(value))
    if issubclass(kind, torch.amp.GradScaler):
        return Needs(scratch=frozenset([private.SCALER_STEPS]))
    if issubclass(kind, torch.autocast):  # a capture may switch the cache off, and this notes that
        return Needs(scratch=frozenset(["prev_cache_enabled"]))
    if private_wrappers.is_fsdp_context(value):
        return Needs(scratch=frozenset([private_wrappers.FSDP_EVENTS]))
    if not issubclass(kind, DistributedDataParallel):
        return None
    searches = value.find_unused_parameters and not value.static_graph
    return Needs(
        advice="Build DistributedDataParallel on a side stream" if device_type == "cuda" else "",
        eager_calls=_DDP_CALLS,
        whole_step="DistributedDataParallel prepares for each backward in C++",
        scratch=frozenset(("modules_buffers", "named_module_buffers")),
        never="find_unused_parameters=True reads the device at each step" if searches else "",
    )


def _optimizer(optimizer: torch.optim.Optimizer, device_type: str) -> Needs:
    advice = _advice(optimizer, device_type)
    advice = advice.format(name=type(optimizer).__name__)
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        return Needs(advice=advice)  # no step of theirs replays, whatever else is wrong
    names = type(optimizer).__name__, os.path.dirname(torch.optim.__file__)
    if _steps_on_host(optimizer, device_type):
        return Needs(advice=advice, eager_methods=("step",), names=names)
    return Needs(advice=advice, spare_methods=("step",), names=names)


def _steps_on_host(optimizer: torch.optim.Optimizer, device_type: str) -> bool:
    """Return whether an optimizer has PyTorch's own `step`, and keeps its count on the host."""
    owner = next(each for each in type(optimizer).__mro__ if "step" in vars(each))
    if not owner.__module__.startswith("torch.optim"):
        return False
    if isinstance(optimizer, _READY):
        return False
    if device_type == "cpu" and isinstance(optimizer, _READY_ON_HOST):
        return False
    option = _option(optimizer, device_type)
    return not (option and all(group.get(option) for group in optimizer.param_groups))


def _moved_by(scheduler: Any) -> tuple[tuple[dict[str, Any], str], ...]:
    """Return the entries of parameter groups that a scheduler may change.

    Its own counts move at every step, and so are seen to. The rates may rest for long.
    """
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    is_torchs = type(scheduler).__module__.startswith("torch.optim")
    cycled = ("lr", "momentum", "betas") if getattr(scheduler, "cycle_momentum", False) else ("lr",)
    return tuple(
        (group, key)
        for group in groups
        for key, value in group.items()
        if (key in cycled if is_torchs else isinstance(value, float))
        and not isinstance(value, torch.Tensor)
    )


def _advice(optimizer: torch.optim.Optimizer, device_type: str) -> str:
    """Return advice on the options that would let an optimizer be captured.

    It names only those that the class has, and that work on this device with these parameters.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        return "Graph only the closure, and call {name}'s step outside it"
    if isinstance(optimizer, torch.optim.SparseAdam):
        return "Use dense gradients, and Adam in place of {name}"
    groups = optimizer.param_groups
    rates = [group.get("lr") for group in groups]
    is_tensor = [isinstance(rate, torch.Tensor) for rate in rates]
    # These optimizers read nothing on the host while their rate is a number.
    is_ready = isinstance(optimizer, _READY_ON_HOST if device_type == "cpu" else _READY)
    is_ready = is_ready and not any(is_tensor)
    option = _option(optimizer, device_type)
    if option is None:
        return f"If its rate changes, call {_OUTSIDE}" if is_ready else f"Call {_OUTSIDE}"
    wanted = []
    if not all(group.get(option) for group in groups):
        has_foreach = option == "fused" and any(group.get("foreach") for group in groups)
        wanted.append(f"{option}=True{' in place of foreach=True' * has_foreach}")
        if option == "fused" and "capturable" in optimizer.defaults:
            wanted[0] += " (on a GPU, capturable=True)"
    if any(isinstance(rate, torch.Tensor) and rate.device.type != device_type for rate in rates):
        wanted.append("its rate on the device, as in lr=torch.tensor(0.001, device=...)")
    elif not all(is_tensor):
        if is_ready:
            return f"If its rate changes, give {{name}} {' and '.join([*wanted, _TENSOR_RATE])}"
        wanted.append(f"{_TENSOR_RATE}, if that changes")
    return f"Give {{name}} {' and '.join(wanted)}" if wanted else ""


def _option(optimizer: torch.optim.Optimizer, device_type: str) -> str | None:
    """Return the option that keeps an optimizer's step count and rate on the device, if any."""
    parameters = inspect.signature(type(optimizer)).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    options = set(optimizer.defaults) if passes_on else set(parameters)
    if device_type != "cpu" and "capturable" in options:
        return "capturable"
    can_fuse = device_type == "cpu" or isinstance(optimizer, torch.optim.SGD)
    for group in optimizer.param_groups:
        is_real = all(each.is_floating_point() for each in group["params"])
        can_fuse = can_fuse and is_real and not group.get("differentiable")
    return "fused" if can_fuse and "fused" in options else None
