"""All that a dispatch mode asks about an operator, worked out once.

A watched call dispatches thousands of operators, and hashing one runs Python code. So a mode makes
one lookup, by id, in place of a dozen cached calls.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from unigraph_torch import dispatch, operators, seeds, traffic

aten = torch.ops.aten
_NO_GRADIENT = {aten.detach, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_NO_GRADIENT |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_FROM_HOST = aten.lift_fresh.default
PRINT = aten._print.default


@dataclass(frozen=True, slots=True)
class Traits:
    operator: Any
    """Held, so that its id stays its own."""
    name: str
    is_builtin: bool
    """Whether it is one of PyTorch's own, whose schemas are trusted to declare their writes."""
    is_extension: bool
    """Whether its kernel is someone else's compiled code."""
    is_composite: bool
    is_elementary: bool
    only_relabels: bool
    is_view: bool
    """Whether it surely gives a view, and nothing else. A composite, as `reshape`, may copy."""
    passes_gradients: bool
    writes: bool
    has_seeds: bool
    may_need_host: bool
    """Whether it may read the device, or upload to it."""
    is_ordinary: bool
    """Whether a capture takes it as it is, if all its tensors are on the device."""


def traits_of(operator: Any, device_type: str) -> Traits:
    is_builtin, may_need_host = operator.namespace == "aten", traffic.may_matter(operator)
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    is_composite = dispatch.is_composite(operator, device_type)
    return Traits(
        operator,
        operator.name(),
        is_builtin,
        dispatch.is_custom(operator) and not dispatch.has_python_kernel(operator),
        is_composite,
        operators.is_elementary(operator),
        operators.only_relabels(operator),
        is_builtin and operator.is_view and not (is_composite or operator is _FROM_HOST),
        operator.overloadpacket not in _NO_GRADIENT,
        operators.may_write(operator),
        seeds.has_seeds(operator),
        may_need_host,
        is_builtin and not (may_need_host or is_seeded or operator is PRINT),
    )
