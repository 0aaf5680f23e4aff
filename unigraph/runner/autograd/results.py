"""What a warm-up's result and gradients say about replaying it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Backend
from unigraph.runner.autograd.leaves import with_grad_fn
from unigraph.runner.autograd.second_order import SecondOrder
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.state import gradients

_WHOLE_STEP = "Graph the whole training step, and return detached results"


class Judgement(NamedTuple):
    result: Any
    is_differentiable: bool = False
    fallback: Fallback | None = None
    second_order: SecondOrder | None = None


def judge(
    backend: Backend,
    result: Any,
    arguments: Arguments,
    effects: Any,
    guards: GuardSet,
    spent: set[Hashable],
    is_tracked: bool,
    sets_gradients: bool,
) -> Judgement:
    semantics, autograd = backend.semantics, backend.semantics.autograd
    older = {*guards.ids, *map(id, arguments.parts)}
    flattener = trees.Flattener(closed=older, objects=True)
    spec = flattener.add(result)
    flattener.add(effects)  # what it has stored
    if not autograd:
        arrays = [a for a in flattener.leaves if backend.owns(a) and id(a) not in guards.ids]
        if guards.usage.reads_gradients:
            arrays += (each.array for each in guards.arrays if each.backend is backend)
        is_needed = any(map(semantics.requires_gradient, arrays)) and semantics.gradients_enabled()
        return Judgement(result, False, gradients.unsupported() if is_needed else None)
    live, dead = with_grad_fn(backend, flattener.leaves, older, spent)
    if dead:  # as a replay gives it; the history would also tie a capture to this call's stream
        detached = {id(array): autograd.detached(array) for array in dead}
        result = trees.rebuild(spec, [detached.get(id(leaf), leaf) for leaf in flattener.leaves])
    causes = [(each.whole_step, _WHOLE_STEP) for each in guards.needs if each.whole_step and live]
    if live and sets_gradients:
        causes.insert(0, ("it sets gradients, and its results need more", _WHOLE_STEP))
    if (live or is_tracked) and (obstacle := autograd.obstacle()):
        causes.insert(0, (obstacle, "Graph a function that includes the checkpoint"))
    second_order = SecondOrder(semantics)
    for array in live:
        autograd.before_backward(array, second_order.note_backward)
    fallback = Fallback(Code.GRADIENTS, *causes[0]) if causes else None
    return Judgement(result, bool(live), fallback, second_order)
