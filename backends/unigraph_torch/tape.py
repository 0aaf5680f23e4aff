"""The history of a captured forward pass, and the node that stands for it after each replay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import casts, private, shared_casts
from unigraph_torch.contexts import Contexts
from unigraph_torch.history import leaf_at, meeting, nodes_behind
from unigraph_torch.inner import Gates, Gradients, Levels, Wanted, with_node_hooks
from unigraph_torch.outside_gradients import OutsideGradients
from unigraph_torch.saved import MODIFIED, Originals, Saved
from unigraph_torch.shares import Casts, Detour, Uses, detours

Tensor = torch.Tensor
aten = torch.ops.aten

_DIFFERENTIATED = "it is itself differentiated (create_graph=True)"
_HOOKED = "a result has a hook, and another is computed from it"
_WRITTEN = "a tensor that its forward pass has saved has been written since"
_JOINED = "a later call in the same autocast block has cast its weights too"
_CHANGING = "a custom Function's backward changes its context, and may run again"
_LEAVES = Wanted()
_APART = "apart"


class _Part(NamedTuple):
    """Outputs whose histories meet. Each part is freed by its own backward, as in eager."""

    tape: Tape
    outputs: list[int]
    leaves: list[int]


class Tape:
    """The autograd history of one captured forward pass, which all its replays share.

    A whole tape is attached part by part, and each part is a tape too.

    A whole tape has a twin if it makes sums that other code might add to. The twin has the same
    history, and returns those shares apart.
    """

    def __init__(self, outputs: Sequence[Tensor] = (), leaves: Sequence[Tensor] = ()) -> None:
        self._outputs, self._leaves = outputs, leaves
        self._saved, self._uses, self._levels = Saved(), Uses({}), Levels()
        self._is_captured = True
        self._contexts: list[Contexts] = []
        self._parts: list[_Part] = []
        self._detours: list[Detour] = []
        self._twin: Tape | None = None
        self._has_long_sums = False
        self._reread: list[int] = []  # the outputs that the backward reads
        self._doubtful: list[tuple[int | None, list[int]]] = []
        """The sums that only a twin takes apart: a leaf, or None for a cast, and the edges."""
        self.outside = OutsideGradients()
        self.casts: list[tuple[int, Any, torch.dtype]] = []
        """The cached casts whose sums it makes itself, each as a leaf, a node and a type."""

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
        self._outputs, self._leaves = list(outputs), [leaves[number] for number in used]
        if any(output.retains_grad for output in outputs):
            raise UnsupportedError("it calls retain_grad() on a result")
        nodes, cached = list(nodes_behind(outputs)), self._saved.casts
        self._saved.stand_ins, self._saved.casts = (), {}
        self._divide(nodes, {node: cached[node] for node in nodes if node in cached})
        return used

    def _divide(self, nodes: list[Any], cached: Casts) -> None:
        """Make the parts, and any twin."""
        self._uses = Uses.of(nodes, self._leaves)
        # Autograd runs later nodes first, so the parts are attached as they were computed.
        order = [private.node_number(y.grad_fn) if y.grad_fn else 0 for y in self._outputs]
        groups = sorted(meeting(self._outputs), key=lambda group: max(order[at] for at in group))
        self._contexts = [Contexts(nodes_behind([self._outputs[at] for at in g])) for g in groups]
        for tensor in [tensor for each in self._contexts for tensor in each.tensors()]:
            self._saved.note(tensor)
        self._make_parts(groups, cached)
        apart = Uses.of(nodes, self._leaves, cached)
        sums = apart.sums(len(self._leaves))
        self._has_long_sums = any(not cast and leaf not in self._uses for leaf, cast in sums)
        if self._has_long_sums or any(cast for _, cast in sums):
            twin = self._twin = self._sharing(self._outputs, self._leaves, apart)
            twin._make_parts(groups, {})
            for own, (tape, *_) in zip(self._parts, twin._parts, strict=True):
                tape._doubtful = [
                    (None if cast else leaf, [at for at, _ in edges])
                    for (leaf, cast), edges in tape._uses.sums(len(own.leaves)).items()
                    if cast or leaf not in own.tape._uses
                ]

    def _sharing(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor], uses: Uses) -> Tape:
        """Return a tape over some of this one's history."""
        tape = Tape(outputs, leaves)
        tape._saved, tape._contexts, tape.outside = self._saved, self._contexts, self.outside
        tape._uses = uses
        return tape

    def _make_parts(self, groups: list[list[int]], cached: Casts) -> None:
        places = {id(leaf): at for at, leaf in enumerate(self._leaves)}
        for group, contexts in zip(groups, self._contexts, strict=True):
            outputs = [self._outputs[at] for at in group]
            nodes = list(nodes_behind(outputs))
            leaves = sorted(places[id(leaf)] for leaf in map(leaf_at, nodes) if leaf is not None)
            own = [self._leaves[at] for at in leaves]
            tape = self._sharing(outputs, own, self._uses.within(nodes, leaves))
            tape._contexts, tape._levels = [contexts], Levels(outputs)
            tape._reread = [at for at, y in enumerate(outputs) if self.saves(y)]
            numbers = {id(leaf): at for at, leaf in enumerate(own)}
            for node in filter(cached.__contains__, nodes):
                at = numbers[id(leaf_at(node.next_functions[0][0]))]
                tape.casts.append((at, node, cached[node]))
                self.casts.append((leaves[at], node, cached[node]))
            self._parts.append(_Part(tape, group, leaves))
        self._detours = detours([(each.tape._uses, each.leaves) for each in self._parts])

    def saves(self, array: Any) -> bool:
        return array in self._saved

    def differentiate(self, gradients: Gradients, *options: Any) -> tuple[Any, ...]:
        """Run the backward.

        The options are `_APART` for the twin's, and then any `Wanted.leaves` and a flag for each
        output.
        """
        if self._twin and options and options[0] == _APART:
            return self._twin.differentiate(gradients, *options[1:])
        leaves, *flags = options or (True,)
        results = [at for at, is_wanted in enumerate(flags) if is_wanted]
        return self._differentiate(gradients, Wanted(leaves, results))

    def _differentiate(
        self, gradients: Gradients, wanted: Wanted, create_graph: bool = False
    ) -> tuple[Any, ...]:
        pairs = zip(self._outputs, gradients, strict=True)
        given: list[Any] = [(GradientEdge(node, 0), start) for node, start in wanted.starts]
        given += [(output, gradient) for output, gradient in pairs if gradient is not None]
        leaves = self._leaves if wanted.leaves else ()
        inputs = dict(enumerate([*leaves, *map(self._outputs.__getitem__, wanted.results)]))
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

    @contextmanager
    def _hooked(self, wanted: Wanted) -> Iterator[dict[int, Any]]:
        """Surround one run of the history, which is left as it was. Give the leaves' shares."""
        with ExitStack() as stack:
            for each in self._contexts:
                stack.callback(each.take_changes)
            for at, register in wanted.hooks:
                stack.enter_context(register(self._outputs[at]))
            yield stack.enter_context(self._uses.diverted()) if wanted.leaves else {}

    def _obstacle(self, wanted: Wanted) -> str | None:
        """Return why the running backward has to run the tape eagerly, if it has to."""
        if torch.is_grad_enabled() or not self._is_captured:
            return _DIFFERENTIATED
        if wanted.hooks or wanted.starts:
            return _HOOKED if wanted.hooks else _JOINED
        (contexts,) = self._contexts
        if contexts.may_change:
            may_repeat = private.backward_keeps_graph() or self._saved.is_empty
            return _CHANGING if may_repeat or contexts.changes else None
        return None

    def _replay(self, gradients: Gradients, wanted: Wanted, link: Link) -> Gradients:
        """Return a gradient for each edge of a replayed node, if wanted, and each wanted result."""
        if not wanted.results:
            return self._spread(link.backward(gradients), wanted)
        flags = map(set(wanted.results).__contains__, range(len(gradients)))
        return self._spread(link.backward(gradients, wanted.leaves, *flags), wanted)

    def _unwanted(self, node: Any) -> set[int]:
        """Return the leaves whose gradients the running backward has no use for."""
        numbers = [*range(len(self._leaves)), *self._uses.further]
        edges = zip(numbers, node.next_functions, strict=True)
        return set(numbers) - {number for number, (end, _) in edges if private.will_run(end)}

    def _look_outside(self, node: Any, found: Gradients) -> None:
        ends = node.next_functions
        for leaf, edges in self._doubtful:
            end = ends[edges[0]]
            if not private.will_run(end[0]) or (leaf is None and casts.is_successor(end[0])):
                continue
            if leaf is not None:
                given = node.link.inputs[leaf]
                end = given if given.is_leaf else get_gradient_edge(given)[:2]
            self.outside.look_at(end, [found[at] for at in edges])

    def _spread(self, found: Sequence[Any], wanted: Wanted) -> list[Tensor | None]:
        count = len(self._leaves)
        return [*self._uses.spread(found[:count]), *found[count:]] if wanted.leaves else list(found)

    def _lasting(self, gradient: Any) -> Any:
        """A backward may hand on a saved tensor, which the next replay would overwrite."""
        return gradient.clone() if self.saves(gradient) else gradient

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        self._saved.replays += 1
        for each in self._contexts:
            each.changes.clear()
        if self._twin and self._may_share_sums(link):
            backward = partial(_backward_of_twin, link.backward)
            return self._twin._attach_parts(outputs, link._replace(backward=backward))
        return self._attach_parts(outputs, link)

    def _may_share_sums(self, link: Link) -> bool:
        if not (self.casts and casts.in_block()):
            return self._has_long_sums and not self.outside.is_absent
        leaves = [link.inputs[at] for at, _, _ in self.casts]
        shared_casts.before_casting(leaves)
        return not self.outside.is_absent or casts.has_any(*leaves)

    def _attach_parts(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        if len(self._parts) == 1 and not self._detours:
            return self._parts[0].tape._attach(outputs, link)
        attached = list(outputs)
        edges = [part.tape._edges([link.inputs[at] for at in part.leaves]) for part in self._parts]
        with torch.enable_grad():
            for number, at, dtype in self._detours:
                end = edges[number][at]
                edges[number][at] = casts.cast_of(end, dtype) if dtype else aten.alias(end)
        for part, ends in zip(self._parts, edges, strict=True):
            inputs = [link.inputs[at] for at in part.leaves]
            others = set(map(id, link.inputs)).difference(map(id, inputs))
            saved = [each for each in link.saved if id(each) not in others]
            backward = partial(_backward_of_part, part, len(outputs), link.backward)
            own = Link(inputs, saved, link.copies, backward, link.eagerly, list(link.lease))
            given = [outputs[at] for at in part.outputs]
            for at, output in zip(part.outputs, part.tape._attach(given, own, ends), strict=True):
                attached[at] = output
        return attached

    def _edges(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the input that each edge of a replayed node leads to."""
        return [*inputs, *map(inputs.__getitem__, self._uses.further)]

    def _attach(
        self, outputs: Sequence[Tensor], link: Link, edges: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        with torch.enable_grad():
            edges = edges or self._edges(link.inputs)
            attached = private.apply(_Replayed, (self, link, outputs), *edges)
            if self.casts and casts.in_block():
                leaves = [link.inputs[at] for at, _, _ in self.casts]
                shared_casts.expect(attached[0].grad_fn, leaves, self.casts[0][2])
            if self._levels.inner:
                node = attached[0].grad_fn
                node.gates = Gates(self._levels, node, _run)
                attached = node.gates.attach(attached)
        return tuple(attached)

    def _with_history(self, gradients: Gradients, wanted: Wanted, link: Link) -> Gradients:
        """Run the backward so that it can be differentiated: its results are a further tape's."""
        tracked = [each for each in gradients if each is not None and each.requires_grad]
        seeds = {id(each): each.detach().requires_grad_() for each in tracked}
        given = [seeds.get(id(each), each) for each in gradients]
        found = self._spread(self._differentiate(given, wanted, create_graph=True), wanted)
        places = [at for at, each in enumerate(found) if each is not None and each.requires_grad]
        outputs: list[Any] = [found[at] for at in places]
        further = self._sharing(outputs, [*self._leaves, *seeds.values()], Uses({}))
        further._is_captured = False
        inputs = [*link.inputs, *{id(each): each for each in tracked}.values()]
        next_link = link._replace(inputs=inputs, lease=list(link.lease))
        attached = further._attach(outputs, next_link) if outputs else ()
        results = list(found)
        for at, each in zip(places, attached, strict=True):
            results[at] = each
        return results


def _backward_of_part(
    part: _Part, count: int, backward: Any, gradients: Gradients, *options: bool
) -> Any:
    """Run one part's backward as a backward of the whole tape, which has `count` outputs."""
    given = dict(zip(part.outputs, gradients, strict=True))
    leaves, *flags = options or (True,)
    wanted = dict(zip(part.outputs, flags, strict=False))
    more = (leaves, *(wanted.get(at, False) for at in range(count))) if options else ()
    found = backward(tuple(map(given.get, range(count))), *more)
    own = part.tape._uses.own_shares([found[at] for at in part.leaves]) if leaves else []
    return [*own, *found[len(found) - sum(flags) :]]


def _backward_of_twin(backward: Any, gradients: Gradients, *options: bool) -> Any:
    return backward(gradients, _APART, *options)


@with_node_hooks
class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tape, Link, Sequence[Tensor]], *_: Tensor) -> Any:
        ctx.tape, ctx.link, outputs = call
        ctx.gates, ctx.is_spent, ctx.replay = None, False, ctx.tape._saved.replays
        ctx.handed = ctx.last_backward = None  # for `shared_casts`
        ctx.set_materialize_grads(False)
        results = [(ctx.tape._outputs[at], outputs[at]) for at in ctx.tape._reread]
        ctx.originals = Originals(ctx.link.saved, [*ctx.link.copies, *results])
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found: Gradients | None = ()
        try:
            found = ctx.gates.backward(gradients) if ctx.gates else _run(ctx, gradients, _LEAVES)
            return (None,) * len(ctx.needs_input_grad) if found is None else (None, *found)
        finally:
            if ctx.link and found is not None and not private.backward_keeps_graph():
                _release(ctx)


def _release(node: Any) -> None:
    """Let the next replay overwrite the tape, as a backward ends that keeps no graph.

    Eager allows another backward if nothing was saved. So does the node, until that replay.
    """
    node.link.lease.clear()
    node.is_spent = True
    if node.tape._saved.is_empty:
        node.link = node.link._replace(inputs=())
    else:
        node.tape = node.link = node.originals = None


def _run(node: Any, gradients: Gradients, wanted: Wanted) -> Gradients:
    """Run the tape of a replayed node, if it still holds that call's values."""
    tape: Tape = node.tape
    if node.is_spent and (
        not tape or tape._saved.replays != node.replay or torch.is_grad_enabled()
    ):
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass retain_graph=True to "
            "the first backward."
        )
    node.last_backward = private.backward_number()
    if node.handed:
        wanted = wanted._replace(starts=node.handed.pop(node.last_backward, ()))
    written = node.originals.reread()
    if written and not tape._is_captured:  # its own nodes have no hooks to tell what they read
        raise RuntimeError(MODIFIED)
    if not (reason := _WRITTEN if written else tape._obstacle(wanted)):
        found = tape._replay(gradients, wanted, node.link)
        if tape._doubtful and wanted.leaves and not tape.outside.is_known:
            tape._look_outside(node, found)
        return found
    wanted = wanted._replace(skipped=tape._unwanted(node))
    with node.link.eagerly(reason), tape._saved.without(written):
        for each in tape._contexts:
            each.put_changes()
        if torch.is_grad_enabled():
            return tape._with_history(gradients, wanted, node.link)
        return tape._spread(tape._differentiate(gradients, wanted), wanted)
