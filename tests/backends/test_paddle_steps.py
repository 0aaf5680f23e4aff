"""Reads, changing numbers and draws on a GPU whose Paddle may have no operator that works.

Only unigraph's own kernels compute here, and draws are judged by the generator's state. The tests
also run rehearsed.
"""

from itertools import pairwise

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import registry
from unigraph.testing.paddle_layers import paddle_for
from unigraph.testing.programs import SIZE, affine, increment


@pytest.fixture(params=["cpu", "paddle"])
def paddle(request, choose):
    backend = choose(request.param)
    if request.param == "cpu":
        yield from paddle_for(backend)
    else:
        with (paddle := pytest.importorskip("paddle")).no_grad():
            yield paddle


def filled(paddle, value):
    return paddle.to_tensor(np.full(SIZE, value, "float32"))


def doubled(paddle, x):
    return affine(paddle.empty([SIZE]), x, 2)


def plain(value):
    if type(value) is tuple:
        return tuple(map(plain, value))
    return type(value), value.tolist() if hasattr(value, "tolist") else value


def as_eager(paddle, function, rows, replays, captures):
    """Compare each call's result, count and generator with eager's. `function` gets a counter."""

    def run(wrap):
        count, _ = filled(paddle, 0), paddle.seed(0)
        fast = wrap(lambda *args: function(count, *args))
        semantics = registry.find_owner(count).semantics
        cell = next(each for each in semantics.global_cells(0) if each.kind == "device_random")
        calls = [(plain((fast(filled(paddle, x), *more), count)), cell.get()) for x, *more in rows]
        return fast, calls

    fast, calls = run(lambda each: ug.graphed(each, fallback="raise"))
    assert calls == run(lambda each: each)[1]
    assert fast.stats().replays >= replays and fast.stats().captures <= captures, fast.stats()
    return [state for _, state in calls]


SIGNED = [(n * (-1) ** (n // 4),) for n in range(1, 17)]
READS = {
    "item": lambda y: y[3].item() + 1,
    "an indexed item": lambda y: y.item(3),
    "float": lambda y: float(y[3]),
    "int": lambda y: int(y[3]),
    "numpy": lambda y: y.numpy(),
    "tolist": lambda y: y[:4].tolist(),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_each_replays_value(paddle, name):
    read = READS[name]

    def function(count, x):
        y = doubled(paddle, x)
        return read(y), increment(y)

    as_eager(paddle, function, SIGNED, replays=13, captures=1)


@pytest.mark.parametrize("test", [lambda y: y[0].item() > 0, lambda y: bool(y[0])])
def test_a_branch_takes_back_what_the_wrong_graph_wrote(paddle, test):
    def function(count, x):
        y, _ = doubled(paddle, x), increment(count)
        return increment(y) if test(y) else doubled(paddle, y)

    as_eager(paddle, function, SIGNED, replays=12, captures=2)


def test_a_step_gets_each_calls_number_and_hands_on_its_result(paddle, monkeypatch):
    def scale(x, factor, bias, _):
        return affine(paddle.empty([SIZE]), x, factor, bias)

    def function(count, x, n):
        y = doubled(paddle, x)
        return y, increment(paddle.scale(y, n, n / 2))

    monkeypatch.setattr(paddle._C_ops, "scale", scale)
    as_eager(paddle, function, [(n, n / 4) for n in range(12)], replays=8, captures=1)


def test_paddles_arithmetic_shares_one_graph(paddle):
    def function(count, x, n):
        return (x * n).shape, (n - x).shape, doubled(paddle, x)

    as_eager(paddle, function, [(n, n / 4) for n in range(12)], replays=8, captures=1)


DRAWS = {
    "dropout": lambda p, x: p.nn.functional.dropout(x),
    "rand": lambda p, x: p.rand([SIZE]),
    "randn": lambda p, x: p.randn([SIZE]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_generator_moves_as_eagers_does_on_either_branch(paddle, name):
    draw = DRAWS[name]
    try:
        draw(paddle, filled(paddle, 1))
    except OSError as error:  # as Paddle reports CUDA's
        pytest.skip(f"this build cannot launch {name}: {error}")

    def function(count, x):
        y = doubled(paddle, x)
        draw(paddle, y)
        if y[0].item() > 0:
            draw(paddle, y)
        return increment(y)

    states = as_eager(paddle, function, SIGNED, replays=12, captures=2)
    assert all(old != new for old, new in pairwise(states))


def test_dropout_that_is_turned_off_replays(paddle):
    def function(count, x):
        return paddle.nn.functional.dropout(x, training=False).shape, doubled(paddle, x)

    as_eager(paddle, function, SIGNED, replays=14, captures=1)
