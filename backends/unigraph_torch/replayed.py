"""The node that stands for a section of a tape after a replay, and runs its backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from unigraph.backend import Link
from unigraph_torch import casts, deputies, handover, hook_order, joined_sums, private, shared_casts
from unigraph_torch.further import Further
from unigraph_torch.inner import Gates, Gradients, Wanted, with_node_hooks
from unigraph_torch.saved import MODIFIED, Originals
from unigraph_torch.section import Section

Tensor = torch.Tensor

_DIFFERENTIATED = "it is itself differentiated (create_graph=True)"
_HOOKED = "a result has a hook, and another is computed from it"
_WRITTEN = "a tensor that its forward pass has saved has been written since"
_JOINED = "later code adds to sums that it makes itself, as in the same autocast block"
_CHANGING = "a custom Function's backward changes its context, and may run again"
_LEAVES = Wanted()
# What is saved under these hooks keeps its place in the history, and neither memory nor version.
_HISTORIES_ONLY = torch.autograd.graph.saved_tensors_hooks(type, lambda _: torch.empty(0))


def attach(
    section: Section,
    outputs: Sequence[Tensor],
    link: Link,
    detours: Mapping[int, Tensor] | None = None,
    first: int = 0,
) -> Sequence[Tensor]:
    """Return a replay's values of a section's outputs, with a node that leads to its inputs.

    `detours` has other ends for some of the node's edges. Those whose nodes have at least the
    number `first` were made for this replay alone.
    """
    edges = section.edges(link.inputs)
    for at, end in (detours := detours or {}).items():
        edges[at] = end
    with torch.enable_grad(), _HISTORIES_ONLY if private.allows_saved_hooks() else nullcontext():
        attached = private.apply(_Replayed, (section, link, outputs, detours, first), *edges)
        if section.casts and casts.in_block():
            leaves = [link.inputs[at] for at, _, _ in section.casts]
            shared_casts.expect(attached[0].grad_fn, leaves, section.casts[0][2])
        if section.long_sums:
            joined_sums.expect(attached[0].grad_fn)
        if section.levels.inner:
            node = attached[0].grad_fn
            node.gates = Gates(section.levels, node, _run)
            attached = node.gates.attach(attached)
    return tuple(attached)


@with_node_hooks
class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Any:
        ctx.section, ctx.link, outputs, detours, ctx.first = call
        ctx.gates, ctx.is_spent, ctx.replay = None, False, ctx.section.saved.replays
        ctx.handed, ctx.last_backward, ctx.may_share, ctx.reported = {}, None, False, set()
        ctx.deputies, ctx.detours, ctx.joined, ctx.beside = (), dict.fromkeys(detours), {}, {}
        ctx.set_materialize_grads(False)
        reread = [(ctx.section.outputs[at], outputs[at]) for at in ctx.section.reread]
        ctx.originals = Originals(ctx.link.saved, [*ctx.link.copies, *reread])
        results = [output.detach() for output in outputs]
        ctx.save_for_backward(*results, *detours.values())
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.deputies:
            return deputies.arrive(ctx, gradients)
        return _backward(ctx, gradients, frees=True)


def _backward(node: Any, gradients: Gradients, frees: bool) -> Any:
    """Do a replayed node's backward. If it `frees`, one that keeps no graph is the last."""
    found: Gradients | None = ()
    if node.link and not node.section.turns and hook_order.any_hooked(node.link.inputs):
        hook_order.arrange(node)
    try:
        found = node.gates.backward(gradients) if node.gates else _run(node, gradients, _LEAVES)
        return (None,) * len(node.needs_input_grad) if found is None else (None, *found)
    finally:
        if frees and node.link and found is not None and not private.backward_keeps_graph():
            _release(node)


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
    if node.may_share:
        shared_casts.require_seen(node)
    if node.joined:
        wanted = wanted._replace(joined=joined_sums.joined(node))
    if starts := handover.take(node):
        wanted = wanted._replace(starts=starts)
    written, rebound = node.originals.reread(), node.originals.rebound()
    has_changed = bool(written or rebound)
    if has_changed and isinstance(section, Further):  # which has no hooks to tell what it reads
        raise RuntimeError(MODIFIED)
    if not (reason := _WRITTEN if has_changed else _obstacle(node, wanted)):
        found = _replay(node, gradients, wanted)
        if section.doubtful and wanted.leaves and not section.outside.is_known:
            _look_outside(node, found)
        return found
    wanted = wanted._replace(skipped=_unwanted(node))
    with node.link.eagerly(reason), section.saved.after(written, rebound):
        for each in section.contexts:
            each.put_changes()
        if torch.is_grad_enabled():
            return deputies.with_history(node, gradients, wanted, attach, _backward)
        found = section.spread(section.differentiate(gradients, wanted), wanted)
    is_handed = isinstance(section, Further) and wanted.leaves
    return deputies.hand_over(node.section, found) if is_handed else found


def _obstacle(node: Any, wanted: Wanted) -> str | None:
    """Return why the running backward has to run a section eagerly, if it has to."""
    section: Section = node.section
    if torch.is_grad_enabled() or isinstance(section, Further) or (wanted.starts and node.deputies):
        return _DIFFERENTIATED
    if wanted.hooks or wanted.starts:
        return _HOOKED if wanted.hooks else _JOINED
    if wanted.leaves and not section.has_room and len(wanted.joined) < len(section.long_sums):
        return _JOINED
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
    for edges in node.section.doubtful:
        cast, _ = ends[edges[0]]
        if private.will_run(cast) and not casts.is_successor(cast):
            node.section.outside.look_at(cast, [found[at] for at in edges])
