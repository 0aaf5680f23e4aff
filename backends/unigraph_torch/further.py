"""The history that a backward makes under `create_graph=True`, as a section of its own.

Its nodes have edges to the tensors that the forward has saved, and so into the forward's history.
Eager's second derivative adds what they send to the other gradients there, and then runs each of
the forward's nodes once. So a further section ends at those edges, its *exits*, and returns a share
for each. Exits to inputs and results are edges of its node. The others' shares are handed over.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from unigraph_torch import private
from unigraph_torch.history import leaf_at, nodes_behind
from unigraph_torch.inner import Gradients, Wanted
from unigraph_torch.section import Section
from unigraph_torch.shares import Uses, end_of, turn_of

Tensor = torch.Tensor
End = tuple[Any, int]
"""A node, and the position of one of its results."""


class Older(NamedTuple):
    """The sections that a further one is made from, and what stands for them in real histories."""

    outputs: Sequence[Tensor]
    real: dict[End, Tensor]
    """The caller's tensor for each of their leaves and outputs."""
    owners: Mapping[Any, tuple[Any, Tensor]]
    """Each older node's replayed node, and a tensor whose history has that run."""


@dataclass(eq=False)
class Further(Section):
    """A section whose leaves are its exits, each given as the tensor that its edge leads to."""

    older: Older = field(default_factory=lambda: Older((), {}, {}))
    nodes: Sequence[Any] = ()
    taps: Sequence[Tensor] = ()
    """Where the gradients of autograd's own additions enter it."""
    stop: Any = None
    """The result of a `_Stop`, which is a root of each run."""

    @classmethod
    def of(
        cls, outputs: Sequence[Tensor], taps: Sequence[Tensor], section: Section, older: Older
    ) -> Further:
        """Return the history of the gradients that a run of `section` has given."""
        nodes, exits, leaves = list(nodes_before([*outputs, *taps], older)), [], []
        own = set(nodes)
        edges = ((node, slot) for node in nodes for slot in range(len(node.next_functions)))
        for edge in sorted(edges, key=turn_of):
            if (end := end_of(edge))[0] is not None and end[0] not in own:
                exits.append(edge)
                if end in older.real or end[0] not in older.owners:
                    leaves.append(older.real[end] if end in older.real else end[0].variable)
                else:
                    leaves.append(_entry_to(end[0], *older.owners[end[0]]))
        stop = private.apply(_Stop, *older.outputs)
        private.set_node_number(stop.grad_fn, 0)
        shared = Uses({}), section.saved, section.contexts, section.outside
        return cls(
            outputs, leaves, *shared, older=older, nodes=nodes, exits=exits, taps=taps, stop=stop
        )

    def handed(self) -> Iterator[tuple[int, Any, End]]:
        """Yield each exit whose share is handed over: its position, the replayed node, its end."""
        for at, end in enumerate(map(end_of, self.exits)):
            if end not in self.older.real and end[0] in self.older.owners:
                yield at, self.older.owners[end[0]][0], end

    def differentiate(
        self, gradients: Gradients, wanted: Wanted, create_graph: bool = False
    ) -> tuple[Any, ...]:
        """Return the share of each exit, if those are wanted, and each wanted result's gradient."""
        pairs = zip(self.outputs, gradients, strict=True)
        given: list[Any] = [*wanted.starts, *(each for each in pairs if each[1] is not None)]
        exits = self.exits if wanted.leaves else ()
        ends = [end_of(each) for at, each in enumerate(exits) if at not in wanted.skipped]
        ends += (end_at(self.outputs[at]) for at in wanted.results)
        if not (given and ends):
            return (None,) * (len(exits) + len(wanted.results))
        outputs, seeds = zip(*given, (self.stop, self.stop.detach()), strict=True)
        inputs = [GradientEdge(*each) for each in dict.fromkeys(ends)]
        streams: set[Any] = set()
        results: dict[int, Tensor] = {}  # noted by hooks, since the stop leaves no return value
        with ExitStack() as stack:
            # With one queue, the stop comes last.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            shares = stack.enter_context(Uses({0: list(exits)}).diverted(streams=streams))[0]
            for at in wanted.results:
                stack.enter_context(self.outputs[at].register_hook(partial(setitem, results, at)))
            for at, register in wanted.hooks:
                stack.enter_context(register(self.outputs[at]))
            with suppress(_Stopped):
                torch.autograd.grad(outputs, inputs, seeds, True, create_graph, allow_unused=True)
        for stream in streams:  # which autograd leaves undone if a node raises
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        return tuple(map(self._lasting, (*shares, *map(results.get, wanted.results))))

    def has_inner(self, results: Iterable[Tensor]) -> bool:
        """Return whether another output is computed from any of these, as for a sum's two terms."""
        nodes = nodes_before(self.outputs, self.older)
        used = {end for node in nodes for end in node.next_functions}
        return not used.isdisjoint(map(end_at, results))


def older_of(
    section: Section, results: Sequence[Tensor], edges: Sequence[Tensor], owner: tuple[Any, Tensor]
) -> Older:
    """Return a section and all before it. `results` and `edges` are those of its replayed node."""
    real = {end_at(own): theirs for own, theirs in zip(section.outputs, results, strict=True)}
    if isinstance(section, Further):
        outputs, earlier, owners = section.older
        own = dict.fromkeys(section.nodes, owner)
        return Older([*outputs, *section.outputs], {**earlier, **real}, {**owners, **own})
    nodes = list(nodes_behind(section.outputs))
    inputs = dict(zip(map(id, section.leaves), owner[0].link.inputs, strict=True))
    real |= {(node, 0): inputs[id(leaf_at(node))] for node in nodes if leaf_at(node) is not None}
    for (_, cast), ((at, _), *_) in section.uses.sums(len(section.leaves)).items():
        if cast:
            real[cast, 0] = edges[at]
    return Older(section.outputs, real, dict.fromkeys(nodes, owner))


def end_at(tensor: Tensor) -> End:
    """Return where a tensor's gradient arrives."""
    return (tensor.grad_fn or get_gradient_edge(tensor).node), tensor.output_nr


def _entry_to(node: Any, owner: Any, anchor: Any) -> Any:
    """Return the end of the edge for a share that is handed to a node in the section of `owner`."""
    return owner.gates.entry(node, anchor, anchor.grad_fn.results) if owner.gates else anchor


def nodes_before(outputs: Sequence[Tensor], older: Older) -> Iterator[Any]:
    """Yield the nodes of the outputs' history, as far as the older sections and any leaves."""
    waiting: list[Any] = [each.grad_fn for each in outputs]
    seen = {None, *older.owners}
    while waiting:
        if (node := waiting.pop()) not in seen and leaf_at(node) is None:
            seen.add(node)
            yield node
            waiting += (earlier for earlier, _ in node.next_functions)


class _Stopped(Exception):
    """Ends a backward before the nodes of the older sections."""


class _Stop(torch.autograd.Function):
    """A node that the older sections have to wait for, and that raises.

    Autograd computes a share only if it goes on to the node at its end, so only an error spares it.
    """

    @staticmethod
    def forward(ctx: Any, *older: Tensor) -> Tensor:
        return torch.empty(0, device=older[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise _Stopped
