"""The graph of a backward that is about to start, seen from its roots."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.further import End, end_at
from unigraph_torch.history import add_hook


class Roots:
    """Where the call of `private.run_backward` in a frame starts."""

    def __init__(self, frame: FrameType) -> None:
        self._ends: list[End] = []
        for each in private.roots_in(frame):
            if not isinstance(each, torch.Tensor):
                self._ends.append((each.node, each.output_nr))
            elif each.requires_grad:  # autograd refuses any other
                self._ends.append(end_at(each))

    def is_after(self, node: Any) -> bool:
        """Return whether any root is numbered as if it might lead to a node."""
        number = private.node_number(node)
        return any(private.node_number(root) >= number for root, _ in self._ends)

    def edges(self, last: Any = None) -> Iterator[tuple[Any, int, End]]:
        """Yield each edge as a node, a position and an end. The node of a root's is None.

        Those of the node `last` are left out, and so is what only they lead to.
        """
        yield from ((None, slot, end) for slot, end in enumerate(self._ends))
        waiting, seen = [node for node, _ in self._ends], {None, last}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                for slot, end in enumerate(node.next_functions):
                    yield node, slot, end
                    waiting.append(end[0])

    def once_running(self, callback: Callable[[int], None]) -> None:
        """Give `callback` the number of this backward, before its first node runs."""
        handles: list[Any] = []

        def hook(_: object) -> None:
            callback(private.backward_number())
            while handles:
                handles.pop().remove()

        handles += (add_hook(node, "register_prehook", hook) for node, _ in self._ends)
