"""Each remedy for an eager break leads to replays."""

import types

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from remedies import calls, remedy


def around(wrap, rand, function):
    inner = ug.eager(function)
    return calls(wrap(lambda x: inner(x * 2) + 1), rand)


@remedy("Keep a copy of it")
def test_a_copy_is_kept(wrap, rand, follows):
    log = []
    yield around(wrap, rand, lambda x: log.append(x.clone() if follows else x) or x * 3), log


@remedy("Return a copy")
def test_a_copy_is_returned(wrap, rand, follows):
    log = []

    @ug.eager
    def noted(x):
        log.append(x * 3)
        return log[-1].clone() if follows else log[-1]

    yield calls(wrap(lambda x: noted(x).add_(1)), rand), log


@remedy("Return new arrays")
def test_new_arrays(wrap, rand, follows):
    yield around(wrap, rand, lambda x: (x.unsqueeze(0) if follows else x.unsqueeze_(0)) * 3)


@remedy("Return device arrays and plain values")
def test_a_plain_result(wrap, rand, follows):
    size = ug.eager(lambda x: (0,) * len(x) if follows else np.zeros(len(x)))
    yield calls(wrap(lambda x: x * len(size(x))), rand)


@remedy("Make it dense")
def test_a_dense_result(wrap, rand, follows):
    inner = ug.eager(lambda x: x.to_sparse().to_dense() if follows else x.to_sparse())
    yield calls(wrap(lambda x: inner(x).to_dense() + 1), rand)


@remedy("Pass them as arguments")
def test_values_as_arguments(wrap, rand, follows):
    triple = ug.eager(lambda y: y * 3)

    def function(x):
        y = x * 2
        return triple(y) if follows else ug.eager(lambda: y * 3)()

    yield calls(wrap(function), rand)


@remedy("Pass it as an argument")
def test_a_rebound_variable_as_an_argument(wrap, rand, follows):
    def function(x):
        for scale in (2, 3):
            if follows:
                x = ug.eager(lambda y, by: y * by)(x, scale)
            else:
                x = ug.eager(lambda y: y * scale)(x)  # noqa: B023
        return x

    yield calls(wrap(function), rand)


@remedy("Pass device arrays, plain values and objects that outlive the call")
def test_a_lasting_object(wrap, rand, follows):
    lasting, inner = np.ones(1), ug.eager(lambda x, scale: x * float(scale[0]))
    yield calls(wrap(lambda x: inner(x, lasting if follows else np.ones(1))), rand)


@remedy("Set them inside it")
def test_switches_inside(wrap, rand, follows):
    def math_only():
        return nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)

    @ug.eager
    def inside(x):
        with math_only():
            return x * 3

    def outside(x, triple=ug.eager(lambda x: x * 3)):  # noqa: B008
        with math_only():
            return triple(x)

    yield calls(wrap((lambda x: inside(x)) if follows else outside), rand)


@remedy("Move the work that depends on this into that function", replays=5)
def test_dependent_work_inside(wrap, rand, follows):
    peak, scaled = ug.eager(lambda x: x.max().item()), ug.eager(lambda x: x * x.max().item())
    yield calls(wrap(lambda x: scaled(x) if follows else x * peak(x)), rand)


@remedy("Detach it")
def test_a_detached_argument(wrap, rand, follows):
    layer, peak = nn.Linear(4, 4).to(rand(1).device), ug.eager(lambda y: y.detach().max())

    def function(x):
        y = layer(x)
        return y * peak(y.detach() if follows else y)

    with torch.enable_grad():
        fast = wrap(function)
        yield calls(lambda x: fast(x).detach(), rand)


@remedy("Do that outside it")
def test_gradients_are_set_outside(wrap, rand, follows):
    layer = nn.Linear(4, 4).to(rand(1).device)
    reset = layer.zero_grad if follows else ug.eager(layer.zero_grad)
    fast = wrap(lambda x: reset() or layer(x).sum().backward())
    with torch.enable_grad():
        yield calls(lambda x: fast(x) or layer.weight.grad.clone(), rand)


@remedy("Make its calls alike")
def test_calls_alike(wrap, rand, follows):
    triple = ug.eager(lambda x: x * 3)
    fast = wrap(lambda x: triple(x) if follows or ug.is_current_stream_capturing() else x * 3)
    yield calls(fast, rand, 8)


def by_hand(function, x):
    with ug.graph(ug.CUDAGraph()) as graph:
        result = function(x * 2) + 1
    return types.SimpleNamespace(replay=graph.replay, result=result)


@pytest.mark.parametrize("way", [lambda y: y.add_(1), lambda y: y.unsqueeze(0) + 1])
def test_a_hand_made_break_writes_or_returns(rand, way):
    x = rand(4)
    with pytest.raises(ug.CaptureError, match="Write into the arrays, or return new ones"):
        by_hand(ug.eager(lambda y: y.unsqueeze_(0) + 1), x)
    captured = by_hand(ug.eager(way), x)
    x.add_(1), captured.replay()
    assert torch.equal(captured.result, way(x * 2) + 1)


def test_a_hand_made_break_under_no_grad(device, rand):
    layer, x = nn.Linear(4, 4).to(device), rand(4)
    with torch.enable_grad(), pytest.raises(ug.CaptureError, match=r"Capture under no_grad\(\)"):
        by_hand(ug.eager(layer), x)
    captured = by_hand(ug.eager(layer), x)
    x.add_(1), captured.replay()
    assert torch.equal(captured.result, layer(x * 2) + 1)
