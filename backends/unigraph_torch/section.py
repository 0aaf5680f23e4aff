"""A section of a tape's history, and how one backward runs through it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from unigraph_torch.contexts import Contexts
from unigraph_torch.inner import Gradients, Levels, Wanted
from unigraph_torch.outside_gradients import OutsideGradients
from unigraph_torch.saved import Saved
from unigraph_torch.shares import Edge, Uses
from unigraph_torch.turns import Turns

Tensor = torch.Tensor


@dataclass(eq=False)
class Section:
    """The history between some outputs and their leaves: a whole tape's, or one part's."""

    outputs: Sequence[Tensor]
    leaves: Sequence[Tensor]
    uses: Uses
    saved: Saved
    contexts: list[Contexts]
    outside: OutsideGradients
    levels: Levels = field(default_factory=Levels)
    reread: list[int] = field(default_factory=list)
    """The outputs that the backward reads."""
    casts: list[tuple[int, Any, torch.dtype]] = field(default_factory=list)
    """The cached casts whose sums it makes itself, each as a leaf, a node and a type."""
    long_sums: dict[int, Any] = field(default_factory=dict)
    """The leaves whose shares are dear to return apart, each with the node where it adds them."""
    has_room: bool = True
    """Whether all shares can be held at once."""
    order: list[int] = field(default_factory=list)
    """A replayed node's edges, as eager would bring their gradients to the leaves."""
    exits: Sequence[Edge] = ()
    """The edge in the section that each of a replayed node's stands for."""
    turns: Turns | None = None
    skips_unwanted: bool = False
    """Whether a backward must leave out the gradients that were not asked for."""
    doubtful: list[list[int]] = field(default_factory=list)
    """The edges to each cast whose sum only a twin takes apart."""

    def edges(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the input that each edge of a replayed node leads to."""
        return [*inputs, *map(inputs.__getitem__, self.uses.further)]

    def differentiate(
        self, gradients: Gradients, wanted: Wanted, create_graph: bool = False
    ) -> tuple[Any, ...]:
        """Return the gradient or the shares of each leaf, and then of each wanted result."""
        pairs = zip(self.outputs, gradients, strict=True)
        given: list[Any] = list(wanted.starts)
        given += [(output, gradient) for output, gradient in pairs if gradient is not None]
        leaves = self.leaves if wanted.leaves else ()
        inputs = dict(enumerate([*leaves, *map(self.outputs.__getitem__, wanted.results)]))
        count = len(inputs)
        for at in wanted.skipped if leaves else ():
            del inputs[at]
        if not (given and inputs):
            return (None,) * count
        outputs, seeds = zip(*given, strict=True)
        with self._hooked(wanted) as shares:
            found = torch.autograd.grad(
                outputs, list(inputs.values()), seeds, True, create_graph, allow_unused=True
            )
        sums = dict(zip(inputs, found, strict=True))
        return tuple(
            tuple(map(self._lasting, shares[at])) if at in shares else self._lasting(sums.get(at))
            for at in range(count)
        )

    def spread(self, found: Sequence[Any], wanted: Wanted) -> list[Tensor | None]:
        """Return a gradient for each edge of a replayed node, if wanted, and each wanted result."""
        count = len(self.leaves)
        return [*self.uses.spread(found[:count]), *found[count:]] if wanted.leaves else list(found)

    @contextmanager
    def _hooked(self, wanted: Wanted) -> Iterator[dict[int, Any]]:
        """Surround one run of the history, which is left as it was. Give the leaves' shares."""
        with ExitStack() as stack:
            for each in self.contexts:
                stack.callback(each.take_changes)
            for at, register in wanted.hooks:
                stack.enter_context(register(self.outputs[at]))
            yield stack.enter_context(self.uses.diverted(wanted.joined)) if wanted.leaves else {}

    def _lasting(self, gradient: Any) -> Any:
        """Copy a gradient that is a saved tensor, which the next replay would overwrite."""
        return gradient.clone() if gradient in self.saved else gradient
