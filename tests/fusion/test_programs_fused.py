"""Whole programs under fusion: what has to be stored, and what may stand between operators."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import unigraph as ug
from fused import as_eager_when_fused
from twins import as_eager, calls, exactly, signed
from unigraph.runner.passes import optimize

pytestmark = pytest.mark.usefixtures("unchecked")
PARALLEL = optimize.Optimizer._parallel  # before a fixture turns it off


def is_fused(program, replays=3, **options):
    return as_eager(program, replays=replays, optimize=True, **options).fused


@pytest.mark.parametrize(
    ("count", "step"),
    [
        (40, lambda x: x.t().reshape(4, 6) + 1),
        (250, lambda x: x.roll(1, 1)),
        (250, lambda x: F.pad(x, (1, -1))),
    ],
    ids=["shuffles", "rolls", "pads"],
)
def test_a_long_chain_of_rearrangements_is_cut(rand, count, step):
    def chain(x):
        for _ in range(count):
            x = step(x)
        return [x]

    assert as_eager_when_fused(chain, rand(4, 6)).stats().fused


USES = {
    "data": lambda y: y.data,
    "another dtype": lambda y: y.view(torch.int32) + 1,
    "set_": lambda y: y.new_empty(0).set_(y.untyped_storage(), 2, (3,), (2,)) * 2 + 1,
    "deepcopy": lambda y: copy.deepcopy(y) + 1,
    "as_strided_": lambda y: y.as_strided_((3, 3), (1, 2), 1) * 2 + 1,
    "windows": lambda y: y.unfold(1, 3, 1) * 2 + 1,
    "its diagonal": lambda y: y.diagonal().mul_(3) + y[:, :4],
    "interleaved": lambda y: y[:, ::2].add_(y[:, 1::2]) * y[:, :3],
    "an empty out": lambda y: torch.add(y, 1, out=y.new_empty(0)) * 2 + 1,
    "a wider out": lambda y: torch.mul(y, y, out=y.new_empty(4, 6, dtype=torch.float64)) + 1,
    "no dimensions": lambda y: y.new_zeros(()).add_(y[0, 0]) * y,
    "cropping": lambda y: F.pad(y, (-1, 2, 1, -2), value=3) + 1,
    "an axis rolled twice": lambda y: y.roll((1, 2, -13), (0, 1, -1)) + 1,
    "random numbers": lambda y: y * torch.rand_like(y) + F.dropout(y * 2),
    "vmap": lambda y: torch.vmap(lambda row: row * 2 + 1)(y),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_of_a_fused_result(rand, use):
    def program(wrap):
        fast = wrap(lambda x: use(x * 2 + 1))
        return (fast(rand(4, 6)) for _ in range(4))

    assert is_fused(program)


@ug.eager
def positive(x):
    if x.sum() < 0:
        raise ValueError("negative")
    return x + 1


@pytest.mark.parametrize(
    "middle", [positive, lambda x: x * 2 + 1 if x.sum() > 0 else x * x - 1], ids=["raises", "flips"]
)
def test_a_call_that_goes_another_way_midway(rand, middle):
    def program(wrap):
        state = rand(4)

        def function(x):
            y = x * 2 + 1
            state.mul_(0.5).add_(y)
            return state.add_(middle(x.mul_(2)) * y + 1) * 2

        return calls(wrap(function), signed(rand, "++++-++---++"), state)

    assert is_fused(program)


def test_what_a_forward_saves_lasts_until_its_backward(rand):
    def program(wrap):
        weight = rand(4).requires_grad_()
        fast = wrap(lambda x: ((x * weight + 1).abs() * 2 + x)[1:] * x[1:])
        for _ in range(5):
            with torch.enable_grad():
                (fast(rand(4)) * fast(rand(4))).sum().backward()
            yield exactly(weight)

    assert is_fused(program)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_training_step(rand, device, monkeypatch, is_parallel):
    if is_parallel:
        monkeypatch.setattr(optimize.Optimizer, "_parallel", PARALLEL)
        monkeypatch.setattr(optimize, "time_ratio", lambda *_: 0.5)

    def program(wrap):
        model = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)

        @wrap
        @torch.enable_grad()
        def step(x):
            optimizer.zero_grad()
            y = checkpoint(model, x * 2 + 1, use_reentrant=False, preserve_rng_state=False)
            (y * 2 + x).square().mean().backward()
            optimizer.step()

        for _ in range(7):
            step(rand(3, 4))
            yield from model.parameters()

    assert is_fused(program)


def test_buckets(rand):
    def program(wrap):
        fast = wrap(lambda x: (x.mul_(2) + 1).abs() * 3)
        return calls(fast, (rand(rows, 6) for rows in (3, 4, 1, 7, 8, 5, 2)))

    assert is_fused(program, buckets=ug.Buckets([4, 8]))


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning", "ignore::DeprecationWarning")
def test_the_missing_tangent_of_a_constant_is_no_real_zero(rand):
    def program(wrap):
        fast = wrap(lambda x: torch.func.jvp(lambda y: y * 2 + 1, (x / 0,), (x,))[1] * 2 + 1)
        return (fast(rand(4)) for _ in range(4))

    as_eager(program, replays=None, optimize=True)


def test_fusion_leaves_independent_branches_apart(rand, monkeypatch):
    monkeypatch.setattr(optimize.Optimizer, "_parallel", PARALLEL)
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 0.5)

    def branch(x):
        for _ in range(2):
            x = x.flip(0).relu_()
        return x

    fast = as_eager_when_fused(lambda x: [torch.cat([branch(x) for _ in range(4)]) * 2], rand(8))
    graph = ug.describe(fast)
    assert fast.stats().fused and len(graph.critical_path) <= 5 < len(graph.nodes)


def test_two_kernels_whose_steps_alternate(rand):
    def function(x):
        left = x.flip(0) * 2
        right = x.flip(1) * 3
        x.flip(0)
        left = left + 1
        return [x.flip(1), right - 1, left]

    assert sum(as_eager_when_fused(function, rand(4, 8)).stats().fused.values()) == 2
