"""The context of a custom Function starts each call's backward as its forward has left it."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import grad

import unigraph as ug
from twins import as_eager

pytestmark = pytest.mark.paths("native", "python")


def counts(ctx):
    ctx.count += 1
    return ctx.count


def frees(ctx):
    doubled = ctx.doubled
    del ctx.doubled
    return doubled


def remembers(ctx):
    factor, ctx.seen = 2 if hasattr(ctx, "seen") else 3, True
    return factor


def counts_in_an_object(ctx):
    ctx.notes.count += 1
    return ctx.notes.count


def function_with(factor, log=None):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.count, ctx.doubled, ctx.notes, ctx.log = 1, x * 2, SimpleNamespace(count=1), log
            ctx.stacks, ctx.x = ([x + 1, x + 2, x + 3],), x
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * factor(ctx)

    return lambda x: Scaled.apply(x).sin()


def pops(ctx):
    return ctx.stacks[0].pop()


@pytest.mark.parametrize("factor", [counts, frees, remembers, counts_in_an_object, pops])
def test_a_change_ends_with_its_call(rand, factor):
    def program(wrap):
        fast = wrap(function_with(factor))
        with torch.enable_grad():
            for _ in range(6):
                yield grad(fast(x := rand(4).requires_grad_()).sum(), x)

    stats = as_eager(program, replays=5)
    assert stats.backward_replays == 4 and not stats.reasons


@pytest.mark.parametrize("factor", [counts, remembers, pops])
def test_a_retained_graph_keeps_a_change(rand, factor):
    def program(wrap):
        fast = wrap(function_with(factor))
        with torch.enable_grad():
            for call in range(7):
                y = fast(x := rand(4).requires_grad_()).sum()
                yield [grad(y, x, retain_graph=True) for _ in range(call % 3)], grad(y, x)

    with pytest.warns(ug.UnigraphWarning, match="changes its context"):
        as_eager(program, replays=6)


def test_a_list_from_outside_keeps_what_a_backward_adds(rand):
    def program(wrap):
        fast = wrap(function_with(lambda ctx: ctx.log.append(1) or 2, log := []))
        with torch.enable_grad():
            for _ in range(5):
                yield grad(fast(x := rand(4).requires_grad_()).sum(), x), len(log)

    as_eager(program, replays=None, fallback="silent")


def test_an_argument_on_a_context_is_the_callers(rand):
    def program(wrap):
        fast = wrap(function_with(lambda ctx: ctx.x))
        with torch.enable_grad():
            for _ in range(5):
                y = fast(x := rand(4).requires_grad_() * 2).sum()
                x.detach().mul_(3)
                yield grad(y, x)

    as_eager(program, replays=4, fallback="silent")
