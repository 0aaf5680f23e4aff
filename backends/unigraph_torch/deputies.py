"""What a replayed node does in a backward that is itself differentiated, and in those after it.

The gradients that it returns get the history of a further section. That has edges back into the
node's own section, and these lead to a *deputy* of the node.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import casts, handover, private
from unigraph_torch.additions import Additions, Span
from unigraph_torch.further import Further, end_at, older_of
from unigraph_torch.inner import Gradients, Levels, Wanted
from unigraph_torch.section import Section
from unigraph_torch.shares import Edge, end_of
from unigraph_torch.taps import Taps

Tensor = torch.Tensor
Attach = Callable[[Section, Sequence[Tensor], Link, Mapping[int, Tensor]], Sequence[Tensor]]
Backward = Callable[[Any, Gradients, bool], Any]
"""Does a replayed node's backward. The flag says whether that may free the node."""


def with_history(
    node: Any, gradients: Gradients, wanted: Wanted, attach: Attach, backward: Backward
) -> Gradients:
    """Run the backward so that it can be differentiated: its results are a further section's."""
    section, link = node.section, node.link
    anchor = _new_deputy(node, backward)
    deputy: Any = anchor.grad_fn
    older = older_of(section, deputy.results, deputy.edges, (node, anchor))
    incoming = [*gradients, *(start for _, start in wanted.starts)]
    plain = {id(each): private.unbatched(each) for each in incoming if each is not None}
    tracked = {id(each): each for each in plain.values() if each.requires_grad}
    seeds = {key: each.detach().requires_grad_() for key, each in tracked.items()}
    real = {**older.real, **{end_at(seeds[key]): each for key, each in tracked.items()}}
    given = [private.batched_like(e, seeds.get(id(p := plain.get(id(e))), p)) for e in incoming]
    starts = zip(wanted.starts, given[len(gradients) :], strict=True)
    given, wanted = (
        given[: len(gradients)],
        wanted._replace(starts=[(e, g) for (e, _), g in starts]),
    )
    routes = _routes(node)
    beside = [each for each in node.beside.pop(private.backward_number(), ()) if each[1].numbers]
    with section.turns.noted() if section.turns else nullcontext() as run:
        taps = Taps({*section.exits, *routes, *(tap for _, _, tap in beside)}, run)
        with taps.noted():
            shares = section.spread(section.differentiate(given, wanted, create_graph=True), wanted)
    found = list(map(private.unbatched, shares))
    results = {id(seeds[key]): each for key, each in tracked.items()}  # those that pass unchanged
    made = {id(e): e for e in found if e is not None and e.requires_grad and id(e) not in results}
    outputs, older = list(made.values()), older._replace(real=real)
    pairs = zip(section.exits if wanted.leaves else (), found, strict=False)
    by_edge = {edge: each for edge, each in pairs if each is not None}
    tapped = taps.make(by_edge, outputs, older)
    additions = Additions.of(run.turns if run else node)
    additions.moments |= taps.moments
    if outputs:
        further = Further.of(outputs, tapped, section, older)
        if further.has_inner(
            _visible(outputs, by_edge, found[len(section.exits) * wanted.leaves :])
        ):
            further.levels = Levels(outputs)
        next_link = link._replace(inputs=further.leaves, lease=list(link.lease))
        detours: dict[int, Tensor] = {}
        if run:
            further.turns = run.turns
            inputs = () if isinstance(section, Further) else link.inputs
            run.turns.shared |= tracked | {id(each): each for each in inputs}
            detours = run.aliases(further.exits, further.leaves)
        attached = attach(further, outputs, next_link, detours)
        results.update(zip(made, attached, strict=True))
        replayed = attached[further.levels.members[0][0][0] if further.levels.inner else 0].grad_fn
        additions.outputs |= {end_at(each): (replayed, at) for at, each in enumerate(attached)}
        additions.taps.append((replayed, taps.moments, taps.positions))
        if run:
            run.renumber(replayed)
    for each in beside:
        additions.adopt(*each)
    found = list(map(private.batched_like, shares, [results.get(id(e), e) for e in found]))
    return _send(node, found, routes, additions) if wanted.leaves else found


def _visible(
    outputs: Sequence[Tensor], shares: Mapping[Edge, Tensor], results: Gradients
) -> list[Tensor]:
    """Return the outputs that the caller may get as they are: results, and sums' only shares."""
    counts = Counter(map(end_of, shares))
    alone = (each for edge, each in shares.items() if counts[end_of(edge)] == 1)
    visible = set(map(id, (*alone, *results)))
    return [each for each in outputs if id(each) in visible]


def _send(
    node: Any, found: Gradients, routes: Mapping[Edge, Any], additions: Additions
) -> Gradients:
    """Return what a node gives autograd for its shares, and have their additions found."""
    section, span = node.section, Span()
    sent = hand_over(section, found, additions) if isinstance(section, Further) else found
    for edge, end, share, own in zip(section.exits, node.next_functions, sent, found, strict=False):
        if share is not None and share is own and edge not in routes:
            additions.expect(end, span, edge, share)
    for edge, detour in routes.items():
        if private.will_run((end := end_of((detour, 0)))[0]):
            additions.expect(end, Span(detour), edge)
    return sent


def _routes(node: Any) -> dict[Edge, Any]:
    """Return a replayed node's own detours, each by the edge of the section that it stands for."""
    found, ends, exits = {}, node.next_functions, node.section.exits
    for at, detour in ((at, ends[at][0]) for at in node.detours):
        if not casts.is_cast(detour) and not casts.is_successor(detour):
            found[exits[at]] = detour
        elif private.node_number(detour) >= node.first:
            found[end_of(exits[at])[0], 0] = detour
    return found


def hand_over(section: Further, shares: Gradients, additions: Additions | None = None) -> Gradients:
    """Give older nodes the shares that belong inside them. Their deputies get an empty gradient.

    With `additions`, each is added to its sum at once.
    """
    found = list(shares)
    for at, owner, end in section.handed():
        if (share := found[at]) is not None:
            handover.give(owner, end, share)
            if additions and (addition := handover.add_up(owner, end)):
                additions.found[addition] = section.exits[at]
        found[at] = section.leaves[at].detach()
    return found


def arrive(node: Any, gradients: Gradients) -> Any:
    """Do the backward of a node that has deputies, or leave it to one that is yet to run."""
    node.waiting[private.backward_number()] = gradients
    return _resume(node) if _is_last(node, node) else (None,) * len(node.needs_input_grad)


class _Deputy(torch.autograd.Function):
    """A second node for a replayed one, which a further section's node has edges to.

    The shares that those hand over may reach no result, and then a result's hooks must not run. Of
    a replayed node and its deputies, the last that a backward comes to runs the section.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, list[Tensor], list[Tensor]], *_: Tensor) -> Tensor:
        ctx.node, ctx.results, ctx.edges = call
        ctx.arrival = None
        return torch.empty(0, device=ctx.node.section.outputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        if not _is_last(ctx.node, ctx):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.next_functions != ctx.node.next_functions:
            raise UnsupportedError(
                "An argument of a graphed function was written in place before a backward with "
                "create_graph=True. Write to a new tensor, or graph both derivatives together."
            )
        return _resume(ctx.node)


def _resume(node: Any) -> Any:
    """Do the backward of a node that has deputies, with any gradients that it has been sent."""
    gradients = node.waiting.pop(private.backward_number(), None)
    return node.resume(node, gradients or [None] * node.count, gradients is not None)


def _is_last(node: Any, arriving: Any) -> bool:
    """Return whether the running backward has come to a node and all its deputies that it will."""
    number = arriving.arrival = private.backward_number()
    return not any(e.arrival != number and private.will_run(e) for e in (node, *node.deputies))


def _new_deputy(node: Any, backward: Backward) -> Tensor:
    """Give a replayed node another deputy, and return the empty tensor that is its result."""
    if earlier := next(iter(node.deputies), None):
        results, edges = earlier.results, earlier.edges
    else:
        node.deputies, node.waiting, node.arrival = weakref.WeakSet(), {}, None
        node.resume = backward
        count = node.count = len(node.section.outputs)
        saved = node.saved_tensors
        results, edges = list(saved[:count]), node.section.edges(node.link.inputs)
        for at, end in zip(node.detours, saved[count:], strict=True):
            edges[at] = end
        for at, result in node.gates.gated() if node.gates else ():
            results[at] = result
    anchor: Tensor = private.apply(_Deputy, (node, results, edges), *edges)
    private.set_node_number(anchor.grad_fn, private.node_number(node))
    node.deputies.add(anchor.grad_fn)
    return anchor
