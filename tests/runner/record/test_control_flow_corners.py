"""What a body may do to Python behind a capture's back, and what merely lies within its reach."""

import dataclasses
import functools
import itertools
import types

import numpy as np
import pytest
from test_control_flow import compare, counts, repeat, stays_eager

import unigraph as ug
from unigraph.runner.guards import walk

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("mode", ["gradients", "autocast", "dtype"])
def test_a_body_that_leaves_a_mode_switched_runs_eagerly(device, rand, mode):
    switch = {
        "gradients": torch.set_grad_enabled,
        "autocast": lambda on: torch.set_autocast_enabled(device.type, on),
        "dtype": lambda on: torch.set_default_dtype(torch.float64 if on else torch.float32),
    }[mode]

    def function(n, x):
        ug.cond(n > 2, lambda: switch(True) and None, lambda: None)
        y = (x @ x).double() + torch.ones(4, device=device) / 3 + torch.is_grad_enabled()
        switch(False)
        return y

    calls = counts(device, rand(4, 4))
    stays_eager(function, calls, "leaves a mode of the framework switched")
    with pytest.raises(ug.CaptureError, match="leaves a mode"), ug.graph(ug.CUDAGraph()):
        function(*calls[0])


def test_a_branch_that_is_not_taken_switches_no_mode(device, rand):
    def function(n, x):
        ug.cond(n < 0, lambda: torch.set_grad_enabled(True) and None, lambda: None)
        return x + 1

    stays_eager(function, counts(device, rand(4)), "leaves a mode")
    assert not torch.is_grad_enabled()


def test_a_cache_that_a_branch_fills_is_not_used_after_it(device, rand):
    def function(n, x):
        scaled = functools.cache(lambda by: x * by)
        return ug.cond(n > 2, lambda: scaled(2), lambda: x) + scaled(2)

    stays_eager(function, counts(device, rand(4)), "scaled's cache changed")


def test_a_method_of_the_state_that_changes_a_variable_runs_eagerly(device, rand):
    seen = []

    @dataclasses.dataclass
    class State:
        y: torch.Tensor

        def step(self):
            seen.append(None)
            return State(self.y + len(seen))

    def function(n, x):
        y = repeat(n, lambda state: state.step(), State(x)).y
        seen.clear()
        return y

    stays_eager(function, counts(device, rand(4)), "seen grew")


def test_a_host_array_too_large_to_check_keeps_a_body_eager(device, rand):
    def function(n, x):
        visits = np.zeros(3 << 20)

        def body(y):
            visits[0] += 1
            return y + 1

        return repeat(n, body, x) * float(visits[0])

    stays_eager(function, counts(device, rand(4)), "visits is a host array too large")


@pytest.mark.parametrize(
    ("lengths", "reason"), [((30_000, 1), "totals.* changed"), ((15_000, 15_000), "over 20000")]
)
def test_long_lists_nearby_hide_no_change(device, rand, monkeypatch, lengths, reason):
    monkeypatch.setattr(walk, "_MOST_ITEMS", 20_000)
    model = types.SimpleNamespace(scale=2, samples=[0] * lengths[0], labels=[0] * lengths[1])

    def function(n, x):
        totals = [[[0]]]

        def body(y):
            totals[0][0][0] += model.scale
            return y + 1

        return repeat(n, body, x) * totals[0][0][0]

    stays_eager(function, counts(device, rand(4)), reason)


def test_what_a_body_never_names_does_not_keep_it_eager(device, rand):
    class Model:
        def __init__(self):
            self.scale, self.samples = 2, np.zeros(3 << 20)
            self.trials = itertools.product("ab", "cd")

        def body(self, y):
            return y * self.scale

        def __call__(self, n, x):
            return repeat(n, self.body, x)

    compare(Model(), counts(device, rand(4)))


def test_a_branch_that_no_warm_up_ran_cannot_take_from_an_opaque_iterator(device, rand):
    def function(n, x):
        pairs = itertools.product((1, 2), (3, 4))
        return ug.cond(n > 4, lambda: x * next(pairs)[1], lambda: x) * next(pairs)[1]

    stays_eager(function, counts(device, rand(4)), "pairs may have been advanced")


def test_a_selector_that_is_a_slip_is_named(device, rand):
    x = rand(4)
    with pytest.raises(TypeError, match="pred is a function"):
        ug.cond((x > 0).any, torch.sin, torch.cos, x)
    with pytest.raises(TypeError, match=r"index is 1\.5"):
        ug.switch(1.5, [torch.sin, torch.cos], x)
    with pytest.raises(TypeError, match="cond_fn is None"):
        ug.while_loop(lambda y: None, torch.sin, x, 3)
    with pytest.raises(TypeError, match="cond_fn is a tuple"):
        ug.while_loop(lambda y: (y[0] > 9,), torch.sin, x, 3)


class Box:
    def __init__(self, y):
        self.y = y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda n, x: repeat(n, lambda box: Box(box.y + 1), Box(x)).y, "its class a dataclass"),
        (lambda n, x: repeat(n, torch.conj, torch.complex(x, x)), "a conjugate view"),
    ],
)
def test_a_state_that_a_graph_cannot_hold_is_told_why(device, rand, function, reason):
    stays_eager(function, counts(device, rand(4)), reason)


def test_an_index_that_reads_the_device_has_a_remedy_that_works(device, rand):
    def summing(take):
        def function(n, x):
            return repeat(n, lambda s: (s[0] + 1, s[1] + take(x, s[0])), (n * 0, x[:1]))

        return function

    calls = counts(device, rand(8))
    stays_eager(summing(lambda x, i: x[i]), calls, r"x\[i\[None\]\]")
    compare(summing(lambda x, i: x[i[None]]), calls)


@pytest.mark.paths("native")
def test_pytorchs_own_cond_replays_on_a_second_model(device, rand):
    def model():
        one, other = (torch.nn.Linear(4, 4, device=device) for _ in range(2))
        return lambda n, x: torch.cond(n > 1, one, other, (x,))

    for function in (model(), model()):
        fast = ug.graphed(function)
        for call in counts(device, rand(4), values=(2, 0) * 5):
            assert torch.equal(fast(*call), function(*call))
        assert fast.stats().replays >= 6


@pytest.mark.parametrize("is_loop", [True, False])
def test_a_weight_cast_on_both_sides_of_a_body_gets_eagers_gradient(torch_device, is_loop):
    layer = torch.nn.Linear(8, 8, device=torch_device)

    def function(n, x):
        with torch.autocast(torch_device.type, torch.bfloat16):
            before = layer(x)
            with torch.no_grad():
                y = before.detach()
                y = repeat(n, layer, y) if is_loop else ug.cond(n > 2, layer, torch.neg, y)
            loss = (layer(y) * before).sum()
        return torch.autograd.grad(loss, layer.weight)

    compare(function, counts(torch_device, torch.randn(4, 8, device=torch_device)))
