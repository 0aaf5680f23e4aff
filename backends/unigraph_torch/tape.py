"""The history of a captured forward pass, and its division into the parts that replays attach."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import casts, private, replayed, shared_casts
from unigraph_torch.contexts import Contexts
from unigraph_torch.history import leaf_at, meeting, nodes_behind
from unigraph_torch.inner import Gradients, Levels, Wanted
from unigraph_torch.outside_gradients import OutsideGradients
from unigraph_torch.saved import Saved
from unigraph_torch.section import Section
from unigraph_torch.shares import Casts, Uses, detours

Tensor = torch.Tensor
aten = torch.ops.aten

_APART = "apart"


class Tape:
    """The autograd history of one captured forward pass, which all its replays share.

    It has a twin if it makes sums that other code might add to. The twin has the same history, and
    returns those shares apart.
    """

    def __init__(self) -> None:
        self._saved, self._outside = Saved(), OutsideGradients()
        self._twin: _Division | None = None

    def recording(self, stand_ins: Sequence[Tensor]) -> AbstractContextManager[object]:
        self._saved.stand_ins = stand_ins
        # Hooks also turn off the check of versions, which would compare with the capture's.
        return torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack)

    def close(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[int]:
        numbers, used = {id(leaf): number for number, leaf in enumerate(leaves)}, []
        for node in nodes_behind(outputs):
            if node.name() == "CheckpointFunctionBackward":
                raise UnsupportedError("it uses reentrant checkpointing")
            if node.name() == "CompiledFunctionBackward" and private.donates_buffers():
                raise UnsupportedError(
                    "its compiled backward overwrites saved tensors "
                    "(torch._functorch.config.donated_buffer is on)"
                )
            if (leaf := leaf_at(node)) is not None:
                if id(leaf) not in numbers:
                    raise UnsupportedError(
                        "it needs the gradient of a tensor that is not an argument, an attribute "
                        "or an item, as a scripted module's are not"
                    )
                used.append(numbers[id(leaf)])
        used.sort()
        if any(output.retains_grad for output in outputs):
            raise UnsupportedError("it calls retain_grad() on a result")
        self._divide(list(outputs), [leaves[number] for number in used])
        return used

    def _divide(self, outputs: list[Tensor], leaves: list[Tensor]) -> None:
        """Make the parts, and any twin."""
        nodes, noted = list(nodes_behind(outputs)), self._saved.casts
        cached = {node: noted[node] for node in nodes if node in noted}
        self._saved.stand_ins, self._saved.casts = (), {}
        # Autograd runs later nodes first, so the parts are attached as they were computed.
        order = [private.node_number(y.grad_fn) if y.grad_fn else 0 for y in outputs]
        groups = sorted(meeting(outputs), key=lambda group: max(order[at] for at in group))
        contexts = [Contexts(nodes_behind([outputs[at] for at in group])) for group in groups]
        for tensor in [tensor for each in contexts for tensor in each.tensors()]:
            self._saved.note(tensor)
        uses, apart = Uses.of(nodes, leaves), Uses.of(nodes, leaves, cached)
        whole = Section(outputs, leaves, uses, self._saved, contexts, self._outside)
        self._own = _Division(whole, groups, cached)
        sums = apart.sums(len(leaves))
        self._has_long_sums = any(not cast and leaf not in uses for leaf, cast in sums)
        if self._has_long_sums or any(cast for _, cast in sums):
            self._twin = _Division(replace(whole, uses=apart), groups, {})
            for own, (section, *_) in zip(self._own.parts, self._twin.parts, strict=True):
                section.doubtful = [
                    (None if cast else leaf, [at for at, _ in edges])
                    for (leaf, cast), edges in section.uses.sums(len(own.leaves)).items()
                    if cast or leaf not in own.section.uses
                ]

    def saves(self, array: Any) -> bool:
        return array in self._saved

    def differentiate(self, gradients: Gradients, *options: Any) -> tuple[Any, ...]:
        """Run the backward.

        The options are `_APART` for the twin's, and then any `Wanted.leaves` and a flag for each
        output.
        """
        division = self._own
        if self._twin and options and options[0] == _APART:
            division, options = self._twin, options[1:]
        leaves, *flags = options or (True,)
        results = [at for at, is_wanted in enumerate(flags) if is_wanted]
        return division.whole.differentiate(gradients, Wanted(leaves, results))

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        self._saved.replays += 1
        for each in self._own.whole.contexts:
            each.changes.clear()
        if self._twin and self._may_share_sums(link):
            backward = partial(_backward_of_twin, link.backward)
            return self._twin.attach(outputs, link._replace(backward=backward))
        return self._own.attach(outputs, link)

    def _may_share_sums(self, link: Link) -> bool:
        if not (self._own.cast_leaves and casts.in_block()):
            return self._has_long_sums and not self._outside.is_absent
        leaves = [link.inputs[at] for at in self._own.cast_leaves]
        shared_casts.before_casting(leaves)
        return not self._outside.is_absent or casts.has_any(*leaves)


class _Part(NamedTuple):
    """Outputs whose histories meet. Each part is freed by its own backward, as in eager."""

    section: Section
    outputs: list[int]
    leaves: list[int]


class _Division:
    """A whole tape's section, and its parts, each of which gets a node after a replay."""

    def __init__(self, whole: Section, groups: list[list[int]], cached: Casts) -> None:
        self.whole = whole
        self.parts: list[_Part] = []
        self.cast_leaves: list[int] = []
        """The leaves at whose cached casts the tape makes the sums itself."""
        places = {id(leaf): at for at, leaf in enumerate(whole.leaves)}
        for group, contexts in zip(groups, whole.contexts, strict=True):
            outputs = [whole.outputs[at] for at in group]
            nodes = list(nodes_behind(outputs))
            leaves = sorted(places[id(leaf)] for leaf in map(leaf_at, nodes) if leaf is not None)
            own, uses = [whole.leaves[at] for at in leaves], whole.uses.within(nodes, leaves)
            section = Section(outputs, own, uses, whole.saved, [contexts], whole.outside)
            section.levels = Levels(outputs)
            section.reread = [at for at, y in enumerate(outputs) if y in whole.saved]
            numbers = {id(leaf): at for at, leaf in enumerate(own)}
            for node in filter(cached.__contains__, nodes):
                at = numbers[id(leaf_at(node.next_functions[0][0]))]
                section.casts.append((at, node, cached[node]))
                self.cast_leaves.append(leaves[at])
            self.parts.append(_Part(section, group, leaves))
        self._detours = detours([(each.section.uses, each.leaves) for each in self.parts])

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        if len(self.parts) == 1 and not self._detours:
            return replayed.attach(self.parts[0].section, outputs, link)
        attached = list(outputs)
        edges = [each.section.edges([link.inputs[at] for at in each.leaves]) for each in self.parts]
        with torch.enable_grad():
            for number, at, dtype in self._detours:
                end = edges[number][at]
                edges[number][at] = casts.cast_of(end, dtype) if dtype else aten.alias(end)
        for part, ends in zip(self.parts, edges, strict=True):
            inputs = [link.inputs[at] for at in part.leaves]
            others = set(map(id, link.inputs)).difference(map(id, inputs))
            saved = [each for each in link.saved if id(each) not in others]
            backward = partial(_backward_of_part, part, len(outputs), link.backward)
            own = Link(inputs, saved, link.copies, backward, link.eagerly, list(link.lease))
            results = replayed.attach(part.section, [outputs[at] for at in part.outputs], own, ends)
            for at, result in zip(part.outputs, results, strict=True):
                attached[at] = result
        return attached


def _backward_of_part(
    part: _Part, count: int, backward: Any, gradients: Gradients, *options: bool
) -> Any:
    """Run one part's backward as a backward of the whole tape, which has `count` outputs."""
    given = dict(zip(part.outputs, gradients, strict=True))
    leaves, *flags = options or (True,)
    wanted = dict(zip(part.outputs, flags, strict=False))
    more = (leaves, *(wanted.get(at, False) for at in range(count))) if options else ()
    found = backward(tuple(map(given.get, range(count))), *more)
    own = part.section.uses.own_shares([found[at] for at in part.leaves]) if leaves else []
    return [*own, *found[len(found) - sum(flags) :]]


def _backward_of_twin(backward: Any, gradients: Gradients, *options: bool) -> Any:
    return backward(gradients, _APART, *options)
