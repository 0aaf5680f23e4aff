"""The history of a captured forward pass, and its division into the parts that replays attach."""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import casts, joined_sums, private, replayed, shared_casts
from unigraph_torch.contexts import Contexts
from unigraph_torch.dispatch import autocast_depth
from unigraph_torch.history import is_custom, leaf_at, meeting, nodes_behind
from unigraph_torch.inner import Gradients, Levels, Wanted
from unigraph_torch.outside_gradients import OutsideGradients
from unigraph_torch.saved import Saved
from unigraph_torch.section import Section
from unigraph_torch.shares import Casts, Uses, detours, end_of
from unigraph_torch.turns import Turns

Tensor = torch.Tensor
aten = torch.ops.aten

_APART = "apart"
_HOOKING = ("register_hook", "register_prehook", "register_multi_grad_hook", "retain_grad")


class Tape:
    """The autograd history of one captured forward pass, which all its replays share.

    It has a twin if it has casts that other code might share. The twin has the same history, and
    returns the shares of those casts apart.
    """

    def __init__(self) -> None:
        self._saved, self._outside = Saved(), OutsideGradients()
        self._twin: _Division | None = None

    def recording(self, stand_ins: Sequence[Tensor]) -> AbstractContextManager[object]:
        self._saved.stand_ins = stand_ins
        # Hooks also turn off the check of versions, which would compare with the capture's.
        return torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack)

    def close(
        self, outputs: Sequence[Tensor], leaves: Sequence[Tensor], names: Set[str]
    ) -> list[int]:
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
        self._divide(list(outputs), [leaves[n] for n in used], not names.isdisjoint(_HOOKING))
        return used

    def _divide(self, outputs: list[Tensor], leaves: list[Tensor], has_hooks: bool) -> None:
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
        whole.skips_unwanted = has_hooks or any(map(is_custom, nodes))
        whole.has_room = apart.fits(leaves)
        long = uses.long(leaves)
        self._own = _Division(whole, groups, cached, long)
        joinable = {part.leaves[at] for part in self._own.parts for at in part.section.long_sums}
        joins_all = (joined_sums.can_watch() or not long) and joinable.issuperset(long)
        self._sees_casts = bool(cached) and shared_casts.can_watch()
        if not (whole.has_room or (joins_all and (self._sees_casts or not cached))):
            raise UnsupportedError("the terms of its gradients' sums would take over 512 MiB")
        if cached:
            self._twin = _Division(replace(whole, uses=apart), groups, {}, ())
            for section, *_ in self._twin.parts:
                sums = section.uses.sums(len(section.leaves))
                section.doubtful = [[at for at, _ in sums[key]] for key in sums if key[1]]

    def saves(self, array: Any) -> bool:
        return array in self._saved

    def differentiate(self, gradients: Gradients, *options: Any) -> tuple[Any, ...]:
        """Run the backward.

        The options are `_APART` for the twin's, and then any from `_graphed`.
        """
        division = self._own
        if self._twin and options and options[0] == _APART:
            division, options = self._twin, options[1:]
        leaves, results, skipped, joined = options or (True, "", "", "")
        wanted = Wanted(leaves, _positions(results), _positions(skipped), _positions(joined))
        return division.whole.differentiate(gradients, wanted)

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        self._saved.replays += 1
        for each in self._own.whole.contexts:
            each.changes.clear()
        if self._twin and self._takes_sums_apart(link):
            return self._twin.attach(outputs, link, _APART)
        return self._own.attach(outputs, link)

    def _takes_sums_apart(self, link: Link) -> bool:
        """Return whether a replay needs the twin, or will probably save an eager backward by it."""
        if not casts.in_block():
            return False
        leaves = [link.inputs[at] for at in self._own.cast_leaves]
        shared_casts.before_casting(leaves)
        is_expected = self._own.whole.has_room and not self._outside.is_absent
        return is_expected or not (self._sees_casts and autocast_depth()) or casts.has_any(*leaves)


class _Part(NamedTuple):
    """Outputs whose histories meet. Each part is freed by its own backward, as in eager."""

    section: Section
    outputs: list[int]
    leaves: list[int]


class _Division:
    """A whole tape's section, and its parts, each of which gets a node after a replay."""

    def __init__(
        self, whole: Section, groups: list[list[int]], cached: Casts, long: Sequence[int]
    ) -> None:
        self.whole = whole
        self.parts: list[_Part] = []
        self.cast_leaves: list[int] = []
        """The leaves at whose cached casts the tape makes the sums itself."""
        places = {id(leaf): at for at, leaf in enumerate(whole.leaves)}
        histories = [list(nodes_behind([whole.outputs[at] for at in group])) for group in groups]
        for group, nodes, contexts in zip(groups, histories, whole.contexts, strict=True):
            outputs = [whole.outputs[at] for at in group]
            leaves = sorted(places[id(leaf)] for leaf in map(leaf_at, nodes) if leaf is not None)
            own, uses = [whole.leaves[at] for at in leaves], whole.uses.within(nodes, leaves)
            section = Section(outputs, own, uses, whole.saved, [contexts], whole.outside)
            section.levels, section.skips_unwanted = Levels(outputs), whole.skips_unwanted
            section.has_room, section.exits = whole.has_room, uses.exits(len(own))
            section.reread = [at for at, y in enumerate(outputs) if y in whole.saved]
            numbers = {id(leaf): at for at, leaf in enumerate(own)}
            for node in filter(cached.__contains__, nodes):
                at = numbers[id(leaf_at(node.next_functions[0][0]))]
                section.casts.append((at, node, cached[node]))
                self.cast_leaves.append(leaves[at])
            section.order = [at for _, at, _, _ in uses.arrivals(len(own))]
            self.parts.append(_Part(section, group, leaves))
        parts = [(each.section.uses, each.leaves) for each in self.parts]
        self._detours = detours(parts)
        # Separate parts' uses may alternate, and then no part's sum is one of eager's.
        detoured = {(each.part, each.edge) for each in self._detours}
        for number, (section, _, leaves) in enumerate(self.parts):
            section.long_sums = {
                at: end_of(section.uses[at][0])[0]
                for at in range(len(leaves))
                if leaves[at] in long and (number, at) not in detoured
            }
        if len(parts) > 1 and ((turns := Turns.of(histories)).alternate or self._detours):
            self._detours = detours(parts, ends_all=True)  # a hook may be registered at any time
            for section, *_ in self.parts:
                section.turns = turns

    def attach(self, outputs: Sequence[Tensor], link: Link, *options: str) -> Sequence[Tensor]:
        """Attach each part. The options tell `Tape.differentiate` which division this is."""
        whole = partial(_graphed, link.backward, options)
        if len(self.parts) == 1 and not self._detours:
            return replayed.attach(self.parts[0].section, outputs, link._replace(backward=whole))
        attached = list(outputs)
        ends: list[dict[int, Tensor]] = [{} for _ in self.parts]
        edges = [each.section.edges([link.inputs[at] for at in each.leaves]) for each in self.parts]
        first = private.next_node_number()
        with torch.enable_grad():
            for number, at, dtype in self._detours:
                end = edges[number][at]
                ends[number][at] = casts.cast_of(end, dtype) if dtype else aten.alias(end)
        for part, own_ends in zip(self.parts, ends, strict=True):
            inputs = [link.inputs[at] for at in part.leaves]
            others = set(map(id, link.inputs)).difference(map(id, inputs))
            saved = [each for each in link.saved if id(each) not in others]
            backward = partial(_backward_of_part, part, len(outputs), whole)
            own = Link(inputs, saved, link.copies, backward, link.eagerly, list(link.lease))
            results = replayed.attach(
                part.section, [outputs[at] for at in part.outputs], own, own_ends, first
            )
            for at, result in zip(part.outputs, results, strict=True):
                attached[at] = result
        return attached


def _graphed(backward: Any, options: Sequence[str], gradients: Gradients, wanted: Wanted) -> Any:
    """Call the graphed backward. Positions go as text, so that each choice gets its own graph."""
    if wanted.leaves and not (wanted.results or wanted.skipped or wanted.joined):
        return backward(gradients, *options)
    lists = wanted.results, sorted(wanted.skipped), sorted(wanted.joined)
    return backward(gradients, *options, wanted.leaves, *(" ".join(map(str, e)) for e in lists))


def _positions(text: str) -> list[int]:
    return list(map(int, text.split()))


def _backward_of_part(
    part: _Part, count: int, backward: Any, gradients: Gradients, wanted: Wanted
) -> Any:
    """Run one part's backward as a backward of the whole tape, which has `count` outputs."""
    given = dict(zip(part.outputs, gradients, strict=True))
    results = [part.outputs[at] for at in wanted.results]
    skipped, joined = ([part.leaves[at] for at in e] for e in (wanted.skipped, wanted.joined))
    whole = Wanted(wanted.leaves, results, skipped, joined)
    found = backward(tuple(map(given.get, range(count))), whole)
    own = part.section.uses.own_shares([found[at] for at in part.leaves]) if wanted.leaves else []
    return [*own, *found[len(found) - len(results) :]]
