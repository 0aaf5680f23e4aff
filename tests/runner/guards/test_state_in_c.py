"""State that no `__dict__` shows: scripted modules, arithmetic's settings, fields and caches."""

import collections
import decimal
import functools
import io

import numpy as np
import pytest
import torch
from torch import nn

from twins import around, as_eager, batches, beside, calls, replays, setting

pytestmark = pytest.mark.paths("native", "python")
needs_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="PyTorch has removed torch.jit.script"
)


class Bounds:
    def __init__(self, most: float):
        self.most = most


class Scale(nn.Module):
    offsets: dict[str, float]

    def __init__(self, shift):
        super().__init__()
        self.temperature, self.gains, self.offsets = 2.0, [1.0], {"a": 0.5}
        self.shift, self.bounds = shift, Bounds(9.0)

    def forward(self, x):
        y = x / self.temperature * self.gains[0] + self.offsets["a"] + self.shift
        return y.clamp(max=self.bounds.most)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def reloaded(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


@needs_script
@pytest.mark.parametrize("name", ["temperature", "gains", "offsets", "shift", "bounds"])
def test_an_attribute_of_a_scripted_submodule(rand, name):
    def program(wrap):
        model = torch.jit.script(nn.Sequential(Scale(rand(4))))
        values = {"temperature": 0.5, "gains": [3.0], "offsets": {"a": 2.0}}
        values |= {"shift": rand(4), "bounds": Bounds(0.0)}
        yield from around(rand, wrap(model), setting(getattr(model, "0"), name, values[name]))

    with torch.jit.optimized_execution(False):
        as_eager(program, replays=6)


@needs_script
@replays(6)
def test_a_method_of_a_loaded_module(wrap, rand):
    model = reloaded(torch.jit.script(Scale(rand(4))))
    forward = model.forward
    with torch.jit.optimized_execution(False):
        yield from around(rand, wrap(lambda x: forward(x)), setting(model, "temperature", 0.5))


@needs_script
@pytest.mark.parametrize("warmup", [0, 1])
def test_a_scripted_modules_counter(rand, warmup):
    def program(wrap):
        model = torch.jit.script(Counting())
        yield list(map(wrap(lambda x: model(x)), batches(rand))), model.calls

    stats = as_eager(program, replays=0, warmup=warmup, fallback="silent")
    assert "model.calls changed" in str(stats.reasons)


COUNTS, TINY = np.zeros(1), np.float64(1e-300)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x * float(COUNTS[0] / (COUNTS[0] + 1e300) + (COUNTS[0] + 1e-300) ** 2),
        lambda x, _: x * float(TINY * TINY),
        lambda x, _: x * float(np.exp(-1e4)),
        lambda x, tiny: x * float(tiny * tiny),
    ],
    ids=["array", "scalar", "function", "argument"],
)
def test_numpys_error_state(rand, function):
    def program(wrap):
        fast, given = wrap(function), TINY if "tiny" in function.__code__.co_varnames else None
        yield from calls(fast, beside(rand, [given] * 4))
        with np.errstate(under="raise"):
            yield from calls(fast, beside(rand, [given] * 2))
        yield from calls(fast, beside(rand, [given] * 4))

    as_eager(program, replays=6)


@replays(7)
def test_an_error_state_that_the_call_sets_for_itself(wrap, rand):
    def step(x):
        with np.errstate(divide="ignore"):
            return x * float(min(1 / COUNTS[0], 3))

    yield from around(rand, wrap(step))


ONE = decimal.Decimal(1)


@pytest.mark.parametrize("one", [lambda: ONE, lambda: decimal.Decimal(1)], ids=["held", "made"])
def test_decimals_context(rand, one):
    def program(wrap):
        fast = wrap(lambda x: x * float(one() / 3))
        with decimal.localcontext() as context:
            yield from around(rand, fast, setting(context, "prec", 2))
            with decimal.localcontext(rounding=decimal.ROUND_UP):
                yield from around(rand, fast)
            context.clear_flags()
            yield fast(rand(4)), context.flags[decimal.Inexact]

    as_eager(program, replays=10)


@replays(5)
def test_a_decimal_context_of_the_programs_own(wrap, rand):
    context = decimal.Context(prec=5)
    fast = wrap(lambda x: x * float(context.divide(1, 3)))
    yield from around(rand, fast, setting(context, "prec", 1))


@replays(6)
def test_a_default_factory(wrap, rand):
    table = collections.defaultdict(int)
    fast = wrap(lambda x: x + table.default_factory())
    yield from around(rand, fast, setting(table, "default_factory", lambda: 5))


@replays(6)
def test_an_exceptions_arguments(wrap, rand):
    error = ValueError(1.0)
    yield from around(rand, wrap(lambda x: x * error.args[0]), setting(error, "args", (3.0,)))


@replays(6)
def test_a_read_only_view_of_a_bytearray(wrap, rand):
    memory = bytearray(8192)
    table = np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
    change = functools.partial(memory.__setitem__, -1, 7)
    yield from around(rand, wrap(lambda x: x + int(table[-1])), change)


@pytest.mark.parametrize("dtype", ["datetime64[s]", "i4,f8", "U3"])
def test_a_strided_host_array_of_any_dtype(rand, dtype):
    def program(wrap):
        whole = np.zeros(8, dtype)
        table = whole[::2]
        fast = wrap(lambda x: x + table.tobytes().count(0))
        yield from around(rand, fast, lambda: np.copyto(whole, np.ones(8, dtype)))

    as_eager(program, replays=6)


def test_hits_decide_what_a_full_cache_evicts(rand):
    def program(wrap):
        projection = functools.lru_cache(maxsize=2)(lambda name: rand(4))
        fast = wrap(lambda x: x * projection("own"))
        yield from around(rand, fast)
        for name in "abc":
            yield projection(name), fast(rand(4))

    as_eager(program, replays=5, fallback="silent")


@replays(6)
def test_a_full_cache_that_each_call_reorders(wrap, rand):
    projection = functools.lru_cache(maxsize=2)(lambda name: rand(4))
    fast = wrap(lambda x: x * projection("own"))
    projection("own")
    for x in batches(rand):
        yield projection("other"), fast(x)


def test_hits_decide_what_a_cache_with_room_evicts_later(rand):
    def program(wrap):
        projection = functools.lru_cache(maxsize=3)(lambda name: rand(4))
        fast = wrap(lambda x: x * projection("own"))
        yield from around(rand, fast, lambda: projection("a"))
        yield projection("b"), projection("c"), fast(rand(4))

    as_eager(program, replays=4)


@replays(6)
def test_a_cache_in_reach_that_only_others_hit(wrap, rand):
    projection = functools.lru_cache(lambda name: rand(4))
    fast = wrap(lambda x: x * projection("own") if len(x) > 4 else x + 1)
    for name in "abababab":
        yield projection(name), fast(rand(4))


@replays(12)
def test_sizes_that_take_turns_in_a_bounded_cache(wrap, rand):
    table = functools.lru_cache(maxsize=8)(lambda size: rand(size))
    fast = wrap(lambda x: x * table(len(x)))
    yield table(3), table(4)
    yield from (fast(rand(size)) for size in (3, 4) * 9)


KEYS = {
    "a lone name": lambda name: ((name,), {}),
    "several": lambda name: ((name, 1.5, (2,)), {}),
    "keywords": lambda name: ((1, 2), {"name": name, "scale": 2.0}),
    "keywords alone": lambda name: ((), {"name": name}),
}


@pytest.mark.parametrize("options", [{}, {"warmup": 0}, {"optimize": True}], ids=str)
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_replays_repeat_hits_in_order(rand, key, typed, options):
    def program(wrap):
        cache = functools.lru_cache(4, typed)(lambda *args, **kwargs: rand(4))

        def get(name):
            args, kwargs = key(name)
            return cache(*args, **kwargs)

        fast = wrap(lambda x: x * get("a") + get("b") * get("a"))
        for x in batches(rand, 10):
            yield get("a"), get("c"), get("b"), get("d"), fast(x)
        yield [get(name) for name in "efgabcd"], cache.cache_info().misses

    as_eager(program, replays=6, **options)


def test_only_the_path_that_is_taken_repeats_its_hits(rand):
    def program(wrap):
        table = functools.lru_cache(3)(lambda name: rand(4))
        fast = wrap(lambda x: x * table("up" if x.sum() > 0 else "down"))
        yield table("up"), table("down"), table("other")
        for at, x in enumerate(batches(rand, 20)):
            yield fast(x.abs() * (-1) ** at), table("other")
        yield table("new"), table("down"), table("up")

    as_eager(program, replays=12)


@replays(12)
def test_sizes_that_take_turns_in_an_unbounded_cache(wrap, rand):
    table = functools.cache(rand)
    fast = wrap(lambda x: x * table(len(x)))
    yield from (fast(rand(size)) for size in (3, 4) * 9)


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
@pytest.mark.parametrize("maxsize", [None, 8])
@pytest.mark.parametrize(
    ("key_of", "least"),
    [(int, 1), (torch.Tensor.item, 1), (lambda x: x, 0)],
    ids=["int", "item", "x"],
)
def test_a_miss_that_only_a_capture_makes_loses_no_entry(rand, maxsize, key_of, least):
    """A tracer or an argument's copy is another key than eager's."""

    def program(wrap):
        total = functools.lru_cache(maxsize)(lambda session: rand(4))
        fast = wrap(lambda x, session: total(key_of(session)).add_(x).clone())
        sessions = list(torch.arange(3, device=rand(1).device))
        for at in (0, 0, 0, 0, 1, 2, 0, 1, 1, 2, 0, 0) * 3:
            yield fast(rand(4), sessions[at]), total.cache_info().currsize

    as_eager(program, replays=least)


@needs_script
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_first_call_that_traces_a_script(rand):
    def program(wrap):
        scripts = []

        def function(x):
            if not scripts:
                scripts.append(torch.jit.trace(lambda x: x.tanh() * 2.0, x))
            return scripts[0](x)

        fast = wrap(function)
        yield from (fast(rand(4)) for _ in range(8))

    as_eager(program, replays=4)
