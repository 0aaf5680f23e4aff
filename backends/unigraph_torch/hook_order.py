"""Has the leaves' hooks called in eager's order, though a replay gives all gradients at once.

Of the nodes that are ready, autograd runs the one with the highest number. So the nodes that a
replayed node makes ready are numbered as eager would come to them. Parts that take turns need none
of this, since each leaf's last share has a detour there.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.history import leaf_at

_HOOKS = [attrgetter(name) for name in private.HOOK_ATTRIBUTES]
_LEAF_NUMBER = 2**64 - 1  # which autograd gives each leaf's node, so that it runs at once


def any_hooked(tensors: Sequence[torch.Tensor]) -> bool:
    return any(any(map(get, tensors)) for get in _HOOKS)


def arrange(node: Any) -> None:
    """Renumber the leaves' nodes behind a replayed node, and those detours that may run early."""
    ends, number = node.next_functions, private.node_number(node)
    for rank, at in enumerate(node.section.order, 1):
        end, _ = ends[at]
        if at in node.detours:
            if leaf_at(behind := end.next_functions[0][0]) is not None:
                private.set_node_number(behind, _LEAF_NUMBER)
            is_free = node.first <= private.node_number(end) < number
        else:
            is_free = leaf_at(end) is not None
        if is_free:
            private.set_node_number(end, _LEAF_NUMBER - rank)
