"""Corners of rebound arrays, generators, parameters, eager breaks and threads."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager

# Arrays that each call rebinds


def test_a_call_may_delete_what_it_rebinds(rand):
    def program(wrap):
        state = SimpleNamespace(h=rand(3))

        def step(x, is_last):
            state.h = getattr(state, "h", 0) + x
            result = state.h * 2
            if is_last:
                del state.h
            return result

        fast = wrap(step)
        for i in range(30):
            yield fast(rand(3), i > 5 and i % 3 == 0)
            yield hasattr(state, "h")

    as_eager(program)


def test_the_order_of_a_dict_of_rebound_arrays_is_guarded(rand):
    def program(wrap):
        states = {"a": rand(3), "b": rand(3)}

        def step(x):
            for key in states:
                states[key] = states[key] * 0.5 + x
            return torch.cat(list(states.values()))

        fast = wrap(step)
        yield from [fast(rand(3)) for _ in range(7)]
        states["a"] = states.pop("a")
        yield from [fast(rand(3)) for _ in range(4)]

    as_eager(program)


def test_a_call_may_reorder_a_dict_of_rebound_arrays(rand):
    def program(wrap):
        states = {"a": rand(3), "b": rand(3)}

        def step(x, latest):
            for key in [latest] if latest else list(states):
                states[key] = (states.pop(key) if latest else states[key]) + x

        fast = wrap(step)
        for latest in [None] * 6 + ["a", "b"] * 6:
            fast(rand(3), latest)
            yield next(iter(states.values()))

    with pytest.warns(ug.UnigraphWarning, match="order of states"):
        as_eager(program)


def test_a_list_in_a_rebound_place_stays_the_callers(rand):
    def program(wrap):
        state = SimpleNamespace(h=(rand(3), rand(3)))

        def step(x, updates):
            a, b = state.h
            if updates:
                state.h = (a + x, b + a)
            return a * b

        fast = wrap(step)
        yield from [fast(rand(3), True) for _ in range(6)]
        mine = state.h = [rand(3), rand(3)]
        for _ in range(6):
            yield fast(rand(3), False)
            mine[0] = rand(3)

    as_eager(program, replays=7)


# Generators


def draws_twice_alike(x, generator):
    saved = generator.get_state()
    first = torch.randn(3, generator=generator, device=x.device)
    generator.set_state(saved)
    return first - torch.randn(3, generator=generator, device=x.device)


def reads_the_seed(x, generator):
    return x + generator.initial_seed() % 1000


@pytest.mark.parametrize(
    ("function", "reason"),
    [(draws_twice_alike, "it calls Generator.set_state"), (reads_the_seed, "a random state")],
)
def test_a_function_may_read_its_generators_state(device, rand, function, reason):
    def program(wrap):
        generator = torch.Generator(device).manual_seed(1)
        fast = wrap(lambda x: function(x, generator))
        yield from [fast(rand(3)) for _ in range(5)]

    with pytest.warns(ug.UnigraphWarning, match=reason):
        as_eager(program, replays=None)


# Parameters in a capture


def test_a_parameters_hook_applies_to_a_gradient_taken_inside(device, rand):
    def program(wrap):
        model = nn.Linear(3, 3).to(device)
        model.weight.register_hook(lambda gradient: gradient * 2)

        def penalty(x):
            (gradient,) = torch.autograd.grad(
                model(x).tanh().sum(), model.weight, create_graph=True
            )
            return gradient.square().sum()

        fast = wrap(penalty)
        with torch.enable_grad():
            yield from [fast(rand(3)).detach() for _ in range(5)]

    with pytest.warns(ug.UnigraphWarning, match="has a hook"):
        as_eager(program, replays=None)


def test_state_with_a_history_is_no_leaf_in_a_capture(device, rand):
    def program(wrap):
        with torch.enable_grad():
            weight = nn.Parameter(rand(3, 3)).t()
            fast = wrap(lambda x: weight @ x * (2 if weight.is_leaf else 3))
            yield from [fast(rand(3)).detach() for _ in range(4)]

    as_eager(program, replays=3)


# Eager breaks


def test_a_class_attribute_that_an_eager_function_changes_is_noticed(device):
    class Scaler:
        scale = 1.0

        @ug.eager
        def adjust(self, y):
            if y[0] > 9:
                type(self).scale = 10.0

        def step(self, x):
            y = x * 2
            self.adjust(y)
            return y * self.scale

    fast = ug.graphed(Scaler().step, fallback="silent")
    for i in range(5):
        fast(torch.full((3,), float(i), device=device))
    assert fast.stats().replays == 4
    with pytest.raises(ug.CaptureError, match="scale changed"):
        fast(torch.full((3,), 5.0, device=device))


# Threads


@pytest.mark.paths("native")
def test_a_warm_up_may_wait_for_another_threads_call(rand):
    def program(wrap):
        def function(x, hands_over):
            if hands_over:
                return workers.submit(fast, x, False).result(timeout=30)
            return x * 2

        fast = wrap(function)
        with ThreadPoolExecutor(1) as workers:
            yield fast(rand(3), True)

    as_eager(program, replays=None)
