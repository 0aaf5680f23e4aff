"""The node that stands for a section of a tape after a replay, and runs its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from unigraph.backend import Link
from unigraph_torch import casts, handover, long_sums, private, shared_casts
from unigraph_torch.inner import Gates, Gradients, Wanted, with_node_hooks
from unigraph_torch.saved import MODIFIED, Originals
from unigraph_torch.section import Section
from unigraph_torch.shares import Uses

Tensor = torch.Tensor

_DIFFERENTIATED = "it is itself differentiated (create_graph=True)"
_HOOKED = "a result has a hook, and another is computed from it"
_WRITTEN = "a tensor that its forward pass has saved has been written since"
_JOINED = "later code adds to sums that it makes itself, as in the same autocast block"
_CHANGING = "a custom Function's backward changes its context, and may run again"
_LEAVES = Wanted()


def attach(
    section: Section, outputs: Sequence[Tensor], link: Link, edges: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """Return a replay's values of a section's outputs, with a node that leads to the `edges`."""
    with torch.enable_grad():
        edges = edges or section.edges(link.inputs)
        attached = private.apply(_Replayed, (section, link, outputs), *edges)
        if section.casts and casts.in_block():
            leaves = [link.inputs[at] for at, _, _ in section.casts]
            shared_casts.expect(attached[0].grad_fn, leaves, section.casts[0][2])
        if section.long_sums:
            long_sums.expect(attached[0].grad_fn)
        if section.levels.inner:
            node = attached[0].grad_fn
            node.gates = Gates(section.levels, node, _run)
            attached = node.gates.attach(attached)
    return tuple(attached)


@with_node_hooks
class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Section, Link, Sequence[Tensor]], *_: Tensor) -> Any:
        ctx.section, ctx.link, outputs = call
        ctx.gates, ctx.is_spent, ctx.replay = None, False, ctx.section.saved.replays
        ctx.handed, ctx.last_backward, ctx.shares_casts = {}, None, False
        ctx.set_materialize_grads(False)
        results = [(ctx.section.outputs[at], outputs[at]) for at in ctx.section.reread]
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
    if node.section.saved.is_empty:
        node.link = node.link._replace(inputs=())
    else:
        node.section = node.link = node.originals = None


def _run(node: Any, gradients: Gradients, wanted: Wanted) -> Gradients:
    """Run the section of a replayed node, if the tape still holds that call's values."""
    section: Section = node.section
    if node.is_spent and (
        not section or section.saved.replays != node.replay or torch.is_grad_enabled()
    ):
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass retain_graph=True to "
            "the first backward."
        )
    if starts := handover.take(node):
        wanted = wanted._replace(starts=starts)
    written = node.originals.reread()
    if written and not section.is_captured:  # its own nodes have no hooks to tell what they read
        raise RuntimeError(MODIFIED)
    if not (reason := _WRITTEN if written else _obstacle(section, wanted)):
        found = _replay(node, gradients, wanted)
        if section.doubtful and wanted.leaves and not section.outside.is_known:
            _look_outside(node, found)
        return found
    wanted = wanted._replace(skipped=_unwanted(node))
    with node.link.eagerly(reason), section.saved.without(written):
        for each in section.contexts:
            each.put_changes()
        if torch.is_grad_enabled():
            return _with_history(node, gradients, wanted)
        return section.spread(section.differentiate(gradients, wanted), wanted)


def _obstacle(section: Section, wanted: Wanted) -> str | None:
    """Return why the running backward has to run a section eagerly, if it has to."""
    if torch.is_grad_enabled() or not section.is_captured:
        return _DIFFERENTIATED
    if wanted.hooks or wanted.starts:
        return _HOOKED if wanted.hooks else _JOINED
    (contexts,) = section.contexts
    if contexts.may_change:
        may_repeat = private.backward_keeps_graph() or section.saved.is_empty
        return _CHANGING if may_repeat or contexts.changes else None
    return None


def _replay(node: Any, gradients: Gradients, wanted: Wanted) -> Gradients:
    """Run a node's section through the graphed backward.

    Asking autograd which leaves it wants is slow. So all get their gradients, unless the user's
    code could tell, or a derivative raises that eager may not have taken.
    """
    section: Section = node.section
    is_selective = wanted.leaves and private.backward_is_selective()
    if not (is_selective and section.skips_unwanted):
        try:
            return section.spread(node.link.backward(gradients, wanted), wanted)
        except RuntimeError:
            if not (is_selective and _unwanted(node)):
                raise
            section.skips_unwanted = True
    wanted = wanted._replace(skipped=_unwanted(node))
    return section.spread(node.link.backward(gradients, wanted), wanted)


def _unwanted(node: Any) -> set[int]:
    """Return the leaves whose gradients the running backward has no use for."""
    numbers = [*range(len(node.section.leaves)), *node.section.uses.further]
    edges = zip(numbers, node.next_functions, strict=True)
    return set(numbers) - {number for number, (end, _) in edges if private.will_run(end)}


def _look_outside(node: Any, found: Gradients) -> None:
    """Have the running backward show whether other code adds to a twin's doubtful sums."""
    ends = node.next_functions
    for leaf, edges in node.section.doubtful:
        end = ends[edges[0]]
        if not private.will_run(end[0]) or (leaf is None and casts.is_successor(end[0])):
            continue
        if leaf is not None:
            given = node.link.inputs[leaf]
            end = given if given.is_leaf else get_gradient_edge(given)[:2]
        node.section.outside.look_at(end, [found[at] for at in edges])


def _with_history(node: Any, gradients: Gradients, wanted: Wanted) -> Gradients:
    """Run the backward so that it can be differentiated: its results are a further section's."""
    section, link = node.section, node.link
    incoming = [*gradients, *(start for _, start in wanted.starts)]
    tracked = [each for each in incoming if each is not None and each.requires_grad]
    seeds = {id(each): each.detach().requires_grad_() for each in tracked}
    given = [seeds.get(id(each), each) for each in gradients]
    wanted = wanted._replace(starts=[(end, seeds.get(id(e), e)) for end, e in wanted.starts])
    found = section.spread(section.differentiate(given, wanted, create_graph=True), wanted)
    places = [at for at, each in enumerate(found) if each is not None and each.requires_grad]
    outputs: list[Any] = [found[at] for at in places]
    shared = section.saved, section.contexts, section.outside
    leaves = [*section.leaves, *seeds.values()]
    further = Section(outputs, leaves, Uses({}), *shared, is_captured=False)
    inputs = [*link.inputs, *{id(each): each for each in tracked}.values()]
    next_link = link._replace(inputs=inputs, lease=list(link.lease))
    attached = attach(further, outputs, next_link) if outputs else ()
    results = list(found)
    for at, each in zip(places, attached, strict=True):
        results[at] = each
    return results
