"""Numbers that change from call to call, and share one graph."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import unigraph as ug
from twins import as_eager, batches, beside, calls, falls_back, freeze, replays
from unigraph.testing.programs import affine_kernel, run_program

pytestmark = pytest.mark.paths("native")

RATES = [0.3 + 0.1 * at for at in range(8)]
COUNTS = list(range(1, 9))
ODD = [math.nan, math.inf, -0.0, 0.0, 1e39, 1e-50, -1.0, 2, True, 3.0]


def same_as_eager(rand, function, numbers, *, replays=5, **options):
    def program(wrap):
        return calls(wrap(function), beside(rand, numbers))

    return as_eager(program, replays=replays, **options)


# What is fed


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * t + t / x - t,
        lambda x, t: x.abs() ** t + t**x,
        lambda x, t: x.clamp(-t, t),
        lambda x, t: x.add_(x, alpha=t),
        lambda x, t: torch.lerp(x, x * 2, t),
        lambda x, t: torch.where(x > t, t, x),
        lambda x, t: torch.full((4,), t, device=x.device),
        lambda x, t: torch._foreach_mul([x, x + 1], t),
        lambda x, t: x.bfloat16() * t,
        lambda x, t: x * (1 / t + t**0.5 - t % 1 + np.sqrt(abs(t))),
        lambda x, t: (x + 1, -t, t > 1, t // 1),
    ],
)
def test_floats_and_then_odd_values(rand, function):
    assert same_as_eager(rand, function, RATES).captures == 1
    with np.errstate(all="ignore"):
        same_as_eager(rand, function, RATES + ODD, fallback="silent")


@pytest.mark.paths("native", "python", "parallel")
@pytest.mark.parametrize("options", [{}, {"verify": 1}, {"outputs": "borrowed"}], ids=str)
def test_options(rand, options):
    same_as_eager(rand, lambda x, t: (x * t).sin() + x.cos(), RATES, **options)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_numpy_scalars(rand, kind):
    same_as_eager(rand, lambda x, t: (x * t, t * 2), list(map(kind, COUNTS)))


def test_integers_and_floats_in_turn(rand):
    same_as_eager(rand, lambda x, t: x.long() * t, COUNTS + RATES + COUNTS, replays=20)


def test_one_float_after_many(rand):
    same_as_eager(rand, lambda x, t: x * t, [at / 7 for at in range(100)] + [0.5] * 50, replays=145)


def test_one_float_after_many_that_are_pinned(rand):
    numbers = [at / 7 for at in range(100)] + [0.5] * 50
    same_as_eager(rand, lambda x, t: x * math.cos(t), numbers, replays=40, fallback="silent")


@replays(5)
def test_a_kernels_scalar(wrap, rand):
    y = rand(4)
    yield from calls(wrap(lambda x, t: affine_kernel(1, 4, y, x, t, 1, 4)), beside(rand, RATES), y)


@replays(5)
def test_a_number_that_the_caller_sets(wrap, rand):
    config = SimpleNamespace(gain=0.0)
    fast = wrap(lambda x: x * config.gain)
    for config.gain in RATES + RATES:
        yield fast(rand(4))


@replays(10)
def test_after_freezing(wrap, rand):
    fast = wrap(lambda x, t: x * t if t < 5 else x, fallback="silent")
    yield from calls(fast, beside(rand, RATES))
    freeze(fast)
    yield from calls(fast, beside(rand, [2.0, 6.0, *RATES]))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.autocast])
def test_inside_a_mode(rand, device, mode):
    def function(x, t):
        with mode(device.type) if mode is torch.autocast else mode():
            return (x.view(2, 2) @ x.view(2, 2)).pow(2) * t + t

    same_as_eager(rand, function, RATES)


# What is guarded, and what is pinned


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * t if t > 9 else x + t,
        lambda x, t: x * max(t, 9),
        lambda x, t: x * [2, 3][t % 2],
        lambda x, t: x[t % 2] * 2,
        lambda x, t: x * (t in (3, 20)),
        lambda x, t: x * (2 if (t > 9) is True else 3),
        lambda x, t: x * (2 if isinstance(t, int) and t > 9 else 3),
    ],
)
def test_a_comparison_is_a_guard(rand, function):
    same_as_eager(rand, function, range(1, 22), replays=14)


@pytest.mark.parametrize(
    "function",
    [lambda x, t: x * math.cos(t), lambda x, t: x * len(f"{t * 20:.2f}")],
)
def test_math_and_text_are_traced(rand, function):
    same_as_eager(rand, function, [*RATES, *(each + 0.01 for each in RATES)], replays=3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * t.is_integer(),
        lambda x, t: x * np.array([t, 1]).sum(),
        lambda x, t: nn.functional.dropout(x, t / 2),
    ],
)
def test_anything_else_pins(rand, function):
    with pytest.warns(ug.UnigraphWarning, match="argument t keeps changing"):
        same_as_eager(rand, function, [*RATES, *(each + 0.01 for each in RATES), 0.0], replays=0)


def serializes(number):
    try:
        return bool(json.dumps(number))
    except TypeError:
        return False


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, t: x * (2 if type(t) is int else 3), id="type"),
        pytest.param(lambda x, t: x * (2 if type(t) is int and t > 9 else 3), id="type_and_test"),
        pytest.param(lambda x, t: (x * 2, t if type(t) is int else t % 10), id="type_and_result"),
        pytest.param(lambda x, t: x * (2 if serializes(t) and t > 9 else 3), id="caught_error"),
    ],
)
def test_code_that_tells_a_tracer_gets_plain_values(rand, function):
    same_as_eager(rand, function, COUNTS + [12] * 20, fallback="silent")


def test_identity_with_a_sentinel(rand):
    def function(x, t):
        return x * (2 if t is math.inf else 3)

    same_as_eager(rand, function, RATES + [math.inf] * 20, fallback="silent")


@falls_back("kept where a replay could not set it")
def test_a_tracer_that_escapes(wrap, rand):
    scale = ug.eager(lambda x, get: x * get.rate)
    fast = wrap(lambda x, t: scale(x + 1, SimpleNamespace(rate=t)))
    yield from calls(fast, beside(rand, [at / 7 for at in range(24)]))


def test_a_number_as_the_key_of_a_cache(device):
    """In a process of its own, which dies if a discarded capture damages the cache."""
    code = """
        import functools, gc
        gain, state = functools.lru_cache(lambda phase: phase + 1), {"calls": 0}

        def step(x):
            state["calls"] += 1
            return affine(x, x, gain(state["calls"] % 3))

        def run(function):
            state["calls"] = 0
            gain.cache_clear()
            return [value_of(function(full(1))) for _ in range(24)]

        fast = ug.graphed(step, fallback="silent")
        assert run(fast) == run(step) and "gain's cache" in str(fast.stats().reasons)
        gc.collect()
    """
    result = run_program(ug.get_backend(), code)
    assert result.returncode == 0, result.stderr


# Arithmetic and operators that raise


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        pytest.param(lambda x, t: x * (1 / t), [*RATES, 0.0, 2.0], id="division"),
        pytest.param(lambda x, t: x * (2 - t) ** 0.5, [*RATES, 3.0, 1.5], id="complex_power"),
        pytest.param(lambda x, t: x * round(t), [*RATES, math.nan, 2.0], id="rounding"),
        pytest.param(lambda x, t: x.half().fill_(t), [*RATES, 1e5, 2.0], id="half"),
        pytest.param(lambda x, t: x.to(torch.int8).fill_(t), [*COUNTS, 300, 2], id="int8"),
        pytest.param(lambda x, t: x.long() ** t, [*COUNTS, -1, 2], id="negative_power"),
        pytest.param(lambda x, t: x * (x[0].item() * t), [*COUNTS, 10**400, 2], id="overflow"),
        pytest.param(
            lambda x, t: x.half().fill_((x.abs() * 0 + t).max().item() ** 2),
            [*RATES, 1e3, 2.0],
            id="read_value",
        ),
    ],
)
def test_what_came_before_an_error_stays(rand, function, numbers):
    def program(wrap):
        state = SimpleNamespace(before=0, after=0)

        def step(x, t):
            state.before += 1
            y = function(x.add_(1), t)
            state.after += 1
            return y

        return calls(wrap(step), beside(rand, numbers[:8] + numbers), state)

    as_eager(program, replays=8, fallback="silent")


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, t: x * (1 / (t + 1)), id="arithmetic"),
        pytest.param(lambda x, t: x.long() ** t, id="operator"),
    ],
)
def test_an_error_that_the_function_catches(rand, function):
    def careful(x, t):
        try:
            return function(x, t)
        except (ZeroDivisionError, RuntimeError):
            return x * 0

    same_as_eager(rand, careful, [*COUNTS, -1, 2], fallback="silent")


@pytest.mark.parametrize("limit", [3, 4, 5])
def test_an_error_that_holds_the_number_is_raised_in_a_capture(rand, limit):
    def function(x, t):
        if t == limit:
            raise ValueError(t)
        return x * t

    same_as_eager(rand, function, range(1, 16), fallback="silent")


# Gradients


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: y * t,
        lambda y, t: t * y.half(),
        lambda y, t: y.sin() / t,
        lambda y, t: (t - y).exp(),
        lambda y, t: y.masked_fill(y > t, t) * y,
        lambda y, t: y / y.sum().item(),
    ],
)
def test_in_a_training_step(rand, loss):
    def program(wrap):
        weight = nn.Parameter(rand(4))
        fast = wrap(lambda x, t: loss(x * weight, t).sum().backward())
        with torch.enable_grad():
            yield from calls(fast, beside(rand, RATES + RATES), weight)

    as_eager(program, replays=10)


def backwards(wrap, rand, forward):
    weight = nn.Parameter(rand(4).abs())
    fast = wrap(lambda x, t: forward(x.abs() * weight, t))
    for at in range(1, 20):
        fast(rand(4), at / 7).sum().backward()
        yield weight.grad


@replays(12)
def test_a_backward_that_does_not_need_the_number(wrap, rand):
    yield from backwards(wrap, rand, lambda y, t: (y + t).sin())


@falls_back("argument t keeps changing")
def test_a_backward_that_derives_a_scalar(wrap, rand):
    yield from backwards(wrap, rand, lambda y, t: y**t)


@falls_back("argument t keeps changing")
def test_a_hook_that_holds_the_number(wrap, rand):
    def forward(y, t):
        y.register_hook(lambda gradient: gradient * t)
        return y.sin()

    yield from backwards(wrap, rand, forward)


def test_a_tangent(rand):
    def function(x, t):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x, x + 1) * t))

    # Its zero tangents go through the meta device.
    same_as_eager(rand, function, RATES + [2.0] * 20, replays=0, fallback="silent")


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [torch.mul, torch.div])
def test_a_changing_scale_in_a_backward_that_comes_later(rand, scale, dtype):
    def program(wrap):
        weight = torch.nn.Parameter(rand(512).to(dtype))
        fast = wrap(lambda x, temperature: scale(x * weight, temperature).sin())
        with torch.enable_grad():
            for step in range(10):
                fast(rand(512).to(dtype), 0.37 + step / 7).sum().backward()
                yield weight.grad

    assert as_eager(program, replays=6).backward_replays >= 4


@replays(6)
def test_a_sum_rounds_as_pythons_does(wrap, rand):
    fast = wrap(lambda x: sum([x[0].item() * 1e16, x[1].item(), -x[0].item() * 1e16]))
    yield from calls(fast, batches(rand))
