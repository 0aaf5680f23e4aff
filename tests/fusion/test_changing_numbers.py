"""Fused kernels load the numbers that change from call to call."""

import dataclasses
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from fused import assert_same_bits
from unigraph.runner.passes import feeds, fusion, optimize

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
ORDINARY = 0.3, 0.7, 0.11, 1.9, 2.3, 0.17
MODERATE = 0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 6e-8, 5e-324, 1 / 3, 65504.0
MODERATE += 1237.5, 1 + 2**-11 + 2**-30, *np.random.default_rng(0).normal(0, 9, 8).tolist()
HUGE = 1e5, 3.4e38, 1e39, -1e300
WHOLE = 3, 5, 7, 9, 11, 13, 0, 1, -1, 2049, -65504
PARALLEL, TIME_RATIO = optimize.Optimizer._parallel, optimize.time_ratio


def sums_and_products(x, y, n):
    pure = [x * n, n * y, x + n, x - n, n - x, torch.rsub(x, n, alpha=3), x.add(n, alpha=0.3)]
    return [*pure, x.clone().mul_(n), x.clone().add_(n), x.clone().sub_(n), x.multiply(n)]


def quotients(x, y, n):
    return [x / n, n / x, x.clone().div_(n), torch.true_divide(y, n)]


def alphas(x, y, n):
    pure = [x.add(y, alpha=n), x.sub(y, alpha=n), torch.rsub(x, y, alpha=n), x.add(n, alpha=n)]
    return [*pure, x.clone().add_(y, alpha=n), x.clone().sub_(y, alpha=n)]


def fills(x, y, n):
    made = torch.full((5,), n, dtype=x.dtype, device=x.device), x.new_full((), n)
    return [*made, torch.full_like(x, n), x.clone().fill_(n), x.masked_fill(y > 0, n)]


@pytest.fixture(params=["native", "python"])
def launcher(request, monkeypatch):
    monkeypatch.setenv("UNIGRAPH_NATIVE", str(int(request.param == "native")))


def graphed(function, **options):
    return ug.graphed(function, optimize=True, fallback="raise", **options)


def eager_steps(fast):
    return [each.name for each in ug.describe(fast).nodes if each.kind == "eager"]


def arrays(rand, dtype):
    awkward = torch.tensor([0.0, -0.0, -0.0, 0.0, math.inf, math.nan, 1e-40, 1.0])
    x, y = rand(300), rand(300)
    x[:8], y[:8] = awkward, awkward.roll(1)
    return x.to(dtype), y.to(dtype)


def assert_as_eager(fast, function, given, numbers):
    """All calls are queued before any result is looked at."""
    results = [fast(*given, number) for number in numbers]
    for number, result in zip(numbers, results, strict=True):
        for at, pair in enumerate(zip(result, function(*given, number), strict=True)):
            assert_same_bits(*pair, f"result {at} for {number!r}")


def assert_fused(function, given, numbers, steps=(), **options):
    """The first six numbers are for the warm-up and the capture."""
    fast = graphed(function, **options)
    assert_as_eager(fast, function, given, numbers[:6])
    replays = fast.stats().replays
    assert_as_eager(fast, function, given, numbers[6:])
    assert (fast.stats().captures, fast.stats().replays) == (1, replays + len(numbers) - 6)
    assert eager_steps(fast) == list(steps)
    return fast


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", [sums_and_products, quotients, alphas, fills])
def test_any_float_or_int_gives_eager_bits(rand, function, dtype):
    is_unchecked = function in (sums_and_products, quotients) or dtype is torch.float64
    huge, large = (HUGE, (2**24 + 1, 2**53 + 2**29 + 1, 1 - 2**63)) if is_unchecked else ((), ())
    assert_fused(function, arrays(rand, dtype), (*ORDINARY, *MODERATE, *huge))
    assert_fused(function, arrays(rand, dtype), (*WHOLE, *large))


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int32, np.int64])
def test_numpy_numbers(rand, kind):
    numbers = [kind(1.37 * each) for each in range(2, 12)]
    assert_fused(lambda x, n: [x * n, x - n], [rand(9)], numbers)


@pytest.mark.parametrize("numbers", [(*ORDINARY, *MODERATE), WHOLE], ids=["floats", "ints"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_generated_code_loads_the_number(rand, emulation, dtype, numbers):
    def function(x, y, n):  # what a CPU rounds as a GPU does
        signs = (y > 0).to(dtype) * 2 - 1
        exact = [x * n, n - x, x + n, n / x, x.add(signs, alpha=n)]
        return [*exact, *fills(x, y, n)]

    assert_fused(function, arrays(rand, dtype), numbers)


def runge_kutta(u, dt):
    def slope(v):
        return v.roll(1) + v.roll(-1) - 2 * v

    k1 = slope(u)
    k2 = slope(u + dt / 2 * k1)
    k3 = slope(u + dt / 2 * k2)
    k4 = slope(u + dt * k3)
    return [u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)]


def test_a_simulation_step_is_one_graph(rand, launcher):
    fast = assert_fused(runge_kutta, [rand(64)], (*ORDINARY, *MODERATE))
    assert sum(each.name.startswith("fused") for each in ug.describe(fast).nodes) <= 4


def test_a_step_that_draws_random_numbers(rand):
    def langevin(x, dt):
        return x - dt * (x @ x) + (2 * dt) ** 0.5 * torch.randn_like(x)

    fast, x = graphed(langevin), rand(4, 4)
    for at in range(1, 10):
        results = [(torch.manual_seed(at), way(x, 0.1 / at))[1] for way in (fast, langevin)]
        assert_same_bits(*results)
    assert (fast.stats().captures, fast.stats().replays, eager_steps(fast)) == (1, 6, [])


def test_one_operator_gets_a_kernel_of_its_own(rand, launcher):
    assert_fused(lambda x, n: [(x @ x * n) @ x], [rand(8, 8)], (*ORDINARY, *MODERATE))


def test_a_constant_is_not_taken_for_the_number(rand):
    def function(x, n):
        constants = (*ORDINARY, 1237.5, 1238.5)
        return [y for c in constants for y in (x.add(c, alpha=n), x.add(n, alpha=c), x * c)]

    assert_fused(function, [rand(9)], (*ORDINARY, *MODERATE))


def test_more_numbers_than_one_launch_sets(rand):
    def function(x, n):
        return [sum(x * (n + at) for at in range(260))]

    assert_fused(function, [rand(4)], (*ORDINARY, 0.9, -4.0))


def test_an_unused_result(rand):
    def function(x, n):
        torch.full_like(x, n)
        return [x + 1]

    assert_fused(function, [rand(4).half()], (*ORDINARY, 0.9, -4.0))


def test_other_operators_stay_steps(rand):
    def function(x, counts, n):
        floored = torch.div(x * n, n + 1, rounding_mode="floor")
        return [(floored.clamp(max=n) - n).addcmul(x, x, value=n), (counts * n).float() * n]

    given = rand(9), (rand(9) * 9).int()
    assert_fused(function, given, (*WHOLE[:8], 4), ["div", "clamp", "addcmul", "mul"])


def test_nothing_changes_without_the_option(rand):
    def function(x, n):
        return [x * n + 1]

    fast = ug.graphed(function)
    assert_as_eager(fast, function, [rand(4)], ORDINARY)
    assert eager_steps(fast) == ["mul"]


def test_a_number_out_of_range_raises_before_any_effect(rand):
    x, calls = rand(4).half(), torch.zeros_like(rand(1))
    fast = graphed(lambda n: (calls.add_(1), torch.full_like(x, n))[1])
    for number in ORDINARY:
        fast(number)
    with pytest.raises(RuntimeError, match="overflow"):
        fast(1e6)
    assert fast(2.0).tolist() == [2.0] * 4 and calls.item() == len(ORDINARY) + 2
    assert fast.stats().captures == 1 and not eager_steps(fast)


def test_a_kernel_that_fails_its_proof_leaves_a_step(rand, monkeypatch):
    monkeypatch.setattr(fusion, "log", SimpleNamespace(warning=lambda *_: None))
    monkeypatch.setattr(fusion, "gives_same_bits", lambda kernel: "mul" not in kernel.title)
    numbers = (*ORDINARY, 0.9, -4.0)
    assert_fused(lambda x, n: [(x * n) @ x + n], [rand(4, 4)], numbers, ["mul"])


def test_a_capture_with_a_sentinel_in_it_is_never_replayed(rand, monkeypatch):
    def without_kernels(*given):
        trace = feeds.fuse_with_feeds(*given)
        return dataclasses.replace(trace, fusion=trace.fusion._replace(kernels={}))

    monkeypatch.setattr(optimize, "fuse_with_feeds", without_kernels)
    assert_fused(lambda x, n: [x * n], [rand(4)], (*ORDINARY, 0.9, -4.0), ["mul"])


def test_the_trials_and_verify_take_the_call_s_numbers(rand, monkeypatch, launcher):
    ratios = []
    monkeypatch.setattr(optimize.Optimizer, "_parallel", PARALLEL)
    monkeypatch.setattr(optimize, "time_ratio", lambda *e: ratios.append(TIME_RATIO(*e)) or 0.5)
    x, state = rand(8, 8), rand(8, 8)
    expected = state.clone()

    def step(target, n):
        target.add_((x * n) @ x + (x - n) @ x, alpha=n)

    fast = graphed(lambda n: step(state, n), verify=2)
    for number in (*ORDINARY, 0.9, -4.0, 0.0, 1.0):
        fast(number), step(expected, number)
        assert_same_bits(state, expected)
    assert len(ratios) == 2 and None not in ratios
    assert fast.stats().captures == 1 and not eager_steps(fast)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_backward_inside_the_step(rand, dtype):
    weight = rand(33).to(dtype).requires_grad_()

    def step(x, n):
        loss = ((n - weight * n) * x / n + n).square().sum()
        return [loss.detach(), *torch.autograd.grad(loss, weight)]

    with torch.enable_grad():
        assert_fused(step, [rand(33).to(dtype)], (*ORDINARY, *MODERATE, *HUGE))


def test_a_backward_after_the_call(rand):
    weight = rand(33).requires_grad_()

    def forward(n):
        return (weight * n + n) * weight / n

    fast = graphed(forward)
    with torch.enable_grad():
        for number in (*ORDINARY, *MODERATE):
            got, expected = fast(number), forward(number)
            assert_same_bits(got.detach(), expected.detach())
            assert_same_bits(*(torch.autograd.grad(e.sum(), weight)[0] for e in (got, expected)))
    assert fast.stats().captures == 1 and fast.stats().replays > len(MODERATE)
    assert not eager_steps(fast)


def test_a_counter_in_the_state(rand, launcher):
    def averager():
        state, mean = {"calls": 0}, torch.zeros_like(rand(5))

        def average(x):
            state["calls"] += 1
            return mean.add_((x - mean) / state["calls"]).clone()

        return average

    fast, eager = graphed(averager()), averager()
    for x in rand(12, 5).unbind():
        assert_same_bits(fast(x.clone()), eager(x))
    assert fast.stats().captures == 1 and fast.stats().replays > 6 and not eager_steps(fast)


def test_a_number_that_is_read_and_a_replay_that_is_undone(rand, launcher):
    def step(state, x, n):
        state.add_(x * n)
        largest = x.max().item()
        return state / largest if largest > 0 else state * (largest - n)

    state = rand(5)
    expected, fast = state.clone(), graphed(lambda x, n: step(state, x, n))
    for at in range(30):
        x, number = rand(5).abs() * (-1 if at % 5 == 4 else 1), 0.1 * at
        assert_same_bits(fast(x, number), step(expected, x, number))
    assert fast.stats().captures == 2 and fast.stats().replays > 15
    assert len(eager_steps(fast)) == 1


def test_a_call_that_stops_at_a_break_is_resumed(rand):
    answers = []
    ask = ug.eager(lambda _: answers.pop())

    def function(x, n):
        y = x * n + 1
        return y - n if ask(y) else y / n

    fast, x = ug.graphed(function, optimize=True), rand(5)
    for at, answer in enumerate([True] * 8 + [False] + [True] * 2):
        answers += [answer] * 2
        assert_same_bits(fast(x, 0.3 + at), function(x, 0.3 + at))
    assert fast.stats().captures == 1 and fast.stats().replays > 4 and len(eager_steps(fast)) == 1


def test_threads_and_graphs_in_one_pool(rand, launcher):
    fast, given, results = graphed(runge_kutta), [rand(16), rand(24)], {}
    for x in given:
        assert_as_eager(fast, runge_kutta, [x], ORDINARY)
    replays = fast.stats().replays

    def work(first):
        with torch.no_grad():
            results.update({at: fast(given[at % 2], at / 7)[0] for at in range(first, first + 20)})

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 20, 40)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    for at in range(60):
        assert_same_bits(results[at], runge_kutta(given[at % 2], at / 7)[0])
    assert (fast.stats().captures, fast.stats().replays) == (2, replays + 60)
    assert not eager_steps(fast)
