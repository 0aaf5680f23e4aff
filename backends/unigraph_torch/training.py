"""What optimizers and `DistributedDataParallel` need in order to be captured."""

from __future__ import annotations

import torch
from torch.nn.parallel import DistributedDataParallel

from unigraph.backend import Needs
from unigraph_torch import private

# It rebuilds its buckets at the second step, and times the first ten with events.
_DDP_CALLS = 11


def needs_of(value: object, device_type: str) -> Needs | None:
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer(value, device_type)
    if isinstance(value, torch.amp.GradScaler):
        return Needs(scratch=frozenset([private.SCALER_STEPS]))
    if not isinstance(value, DistributedDataParallel):
        return None
    searches = value.find_unused_parameters and not value.static_graph
    return Needs(
        advice="Build DistributedDataParallel on a side stream" if device_type == "cuda" else "",
        eager_calls=_DDP_CALLS,
        whole_step="DistributedDataParallel prepares for each backward in C++",
        scratch=frozenset(("modules_buffers", "named_module_buffers")),
        never="find_unused_parameters=True reads the device at each step" if searches else "",
    )


def _optimizer(optimizer: torch.optim.Optimizer, device_type: str) -> Needs | None:
    groups, wanted = optimizer.param_groups, []
    if device_type == "cpu":
        if not all(group.get("fused", True) for group in groups):
            wanted.append("fused=True (on a GPU, capturable=True)")
    elif not all(group.get("capturable", True) for group in groups):
        wanted.append("capturable=True")
    elif not all("capturable" in group or group.get("fused", True) for group in groups):
        wanted.append("fused=True")
    if not all(isinstance(group.get("lr"), torch.Tensor) for group in groups):
        wanted.append("a tensor rate if that changes, as in lr=torch.tensor(0.001, device=...)")
    if not wanted:
        return None
    return Needs(advice=f"Give {type(optimizer).__name__} {' and '.join(wanted)}")
