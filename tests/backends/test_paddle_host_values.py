"""Host reads, changing numbers and random draws under `graphed`, on Paddle's rehearsed tensors."""

import math
import threading
from functools import partial

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import ArenaRecording
from unigraph.testing.paddle_layers import paddle_for


@pytest.fixture
def paddle(choose):
    yield from paddle_for(choose("cpu"))


def exactly(value):
    """Return what tells 1 from 1.0, 0.0 from -0.0, and a tracer from its value."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(exactly, value))
    if hasattr(kind, "stop_gradient"):
        return "tensor", value.stop_gradient, exactly(value.numpy())
    if kind is np.ndarray:
        return value.dtype, value.shape, value.tobytes()
    return kind, repr(value)


def as_eager(paddle, program, replays, captures=4, **options):
    """Compare what `program(wrap)` yields, and the draw that follows it, with eager's."""
    wrapped = []

    def wrap(function):
        wrapped.append(ug.graphed(function, **options))
        return wrapped[-1]

    def run(wrapper):
        paddle.seed(0)
        return [*map(exactly, program(wrapper)), exactly(paddle.rand([4]))]

    assert run(wrap) == run(lambda function: function)
    stats = wrapped[0].stats()
    assert stats.replays >= replays if replays else not stats.replays, stats
    assert stats.captures <= captures, stats
    return stats


def batches(paddle, count=12, dtype="float32"):
    values = np.random.default_rng(0).standard_normal((count, 2, 4)) * 3
    return [paddle.to_tensor(each).astype(dtype) for each in values]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def on_batches(paddle, function, *columns, dtype="float32"):
    """Return the program that calls `function(paddle, x, ...)`, with a row of `columns` each."""

    def program(wrap):
        fast = wrap(partial(function, paddle))
        for row in zip(batches(paddle, *map(len, columns[:1]), dtype=dtype), *columns, strict=True):
            yield outcome(fast, *row), row[0]

    return program


# Reads

READS = {
    "item": lambda p, x: x * x.max().item(),
    "an indexed item": lambda p, x: (x + x.item(1, 2), x.T.item(3)),
    "float": lambda p, x: (x / float(x.sum()), float(x.mean())),
    "int": lambda p, x: x + int(x.abs().sum() * 100),
    "the shape": lambda p, x: x + int(p.shape(x)[0]),
    "bool": lambda p, x: x + 1 if bool(x.sum() > 0) else x * 2,
    "a float's truth": lambda p, x: x + 1 if x.sum() else x * 2,  # Paddle's is "above 0"
    "a comparison": lambda p, x: x + 1 if x.sum().item() > 0 else x * 2,
    "numpy": lambda p, x: (x + 1).numpy(),
    "strided numpy": lambda p, x: (x + 1).T[1:].numpy(),
    "numpy's sum": lambda p, x: x * x.exp().numpy().sum(),
    "asarray": lambda p, x: x + int(np.asarray(x.sum() > 0)),
    "tolist": lambda p, x: (x * x.tolist()[1][2], x.argmax(1).tolist()),
    "math": lambda p, x: x if math.isnan(x.sum()) else x * math.exp(x.mean()),
    "format": lambda p, x: f"{x.sum():.3f}",
    "a lookup": lambda p, x: x * (1.5, 2.5, 3.5, 4.5)[x[0].argmax()],
    "a later reshape": lambda p, x: ((y := x + 1).tolist(), y.reshape_([8])),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_replays(paddle, name):
    as_eager(paddle, on_batches(paddle, READS[name]), replays=7, captures=2, fallback="raise")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "int64", "bool"])
def test_reads_of_each_dtype(paddle, dtype):
    def function(p, x):
        one = x.clone()[0, 0]
        return one.item(), float(one), int(one), x.clone().numpy()

    as_eager(paddle, on_batches(paddle, function, dtype=dtype), replays=6)


@pytest.mark.parametrize("convert", [lambda y: float(y), lambda y: int(y), lambda y: bool(y)])
def test_reads_of_special_values(paddle, convert):
    def program(wrap):
        total = paddle.zeros([1])

        def function(x):
            total.add_(paddle.ones([1]))
            return convert(x * 1)

        fast = wrap(function)
        for value in (1, 2, 3, 4, 5, math.nan, -0.0, math.inf, -3, 1e30, 0, 6, 7):
            yield outcome(fast, paddle.full([], value)), total

    as_eager(paddle, program, replays=6, fallback="silent")


def test_conversions_that_differ_from_the_item(paddle):
    def function(p, x):
        return (1, 2)[(x.sum() > 0).astype("float32")], math.factorial(x.max().clip(2, 2))

    as_eager(paddle, on_batches(paddle, function), replays=4)


@pytest.mark.parametrize(
    "function", [lambda p, x: str(x + 1), lambda p, x: x + float(np.median(np.asarray(x + 1)))]
)
def test_other_work_on_a_copy_replays_only_for_the_same_contents(paddle, function):
    def program(wrap):
        fast, (x, other, *_) = wrap(partial(function, paddle)), batches(paddle)
        yield [fast(each) for each in (*[x] * 8, other, x)]

    as_eager(paddle, program, replays=4, fallback="silent")


def test_a_side_exit_takes_back_writes_and_draws(paddle):
    def program(wrap):
        state = paddle.zeros([2, 4])

        def function(x):
            state.add_(paddle.nn.functional.dropout(x))
            return state + paddle.rand([4]) if x.sum() > 0 else state * 2

        fast = wrap(function)
        yield from ((fast(x), state) for x in batches(paddle, 16))

    as_eager(paddle, program, replays=12, captures=2, fallback="raise")


def test_a_side_exit_takes_back_the_write_of_a_step(paddle):
    def program(wrap):
        state = paddle.ones([])
        fast = wrap(lambda dt: "up" if state.scale_(dt).item() > 0 else "down")
        yield from ((fast((1 + n / 16) * (-1) ** (n // 3)), state) for n in range(20))

    as_eager(paddle, program, replays=10)


def test_a_loop_ends_by_a_read(paddle):
    def function(p, x):
        while x.abs().max() > 2:
            x = x / 2
        return x

    as_eager(paddle, on_batches(paddle, function), replays=6)


def test_each_call_gets_its_own_host_array(paddle):
    def program(wrap):
        fast = wrap(lambda x: (x + 1).numpy())
        results = [fast(x) for x in batches(paddle)]
        results[5][:] = 0
        yield results

    as_eager(paddle, program, replays=10)


def test_a_read_is_printed_and_kept(paddle, capsys):
    def program(wrap):
        losses = []

        def function(x):
            loss = (x * x).mean()
            print(f"{loss:.4f}")
            losses.append(loss.item())

        fast = wrap(function)
        yield [fast(x) for x in batches(paddle)], losses, capsys.readouterr().out

    as_eager(paddle, program, replays=4)


# Changing numbers


def assigned(p, x, n):
    y = x + 1
    y[0, 1:] = n
    return y


NUMBERS = {
    "arithmetic": lambda p, x, n: (x * n + n - x / n, n * x, n - x, n / x, n + x),
    "host arithmetic": lambda p, x, n: x * (n * n / 2 - 1),
    "powers": lambda p, x, n: (x.abs() ** n, n**x, p.pow(x.abs(), n)),
    "remainders": lambda p, x, n: (x % n, x // n),
    "comparisons": lambda p, x, n: (x > n, n >= x, x == n),
    "scale": lambda p, x, n: (p.scale(x, n), x.scale(2.0, n), p.scale(x, scale=n, bias=-n)),
    "in place": lambda p, x, n: x.scale_(n, n).clip_(-n, n),
    "clip": lambda p, x, n: p.clip(x, -n, n),
    "full": lambda p, x, n: (p.full([2], n), p.full_like(x, n), (x + 1).fill_(n)),
    "masked_fill": lambda p, x, n: x.masked_fill(x > 0, n),
    "an assignment": assigned,
    "a view": lambda p, x, n: x.T[1:] * n,
    "a later reshape": lambda p, x, n: ((y := x + 1) * n, y.reshape_([8])),
    "a branch": lambda p, x, n: x * n if n > 0 else x,
}
FLOATS = [0.1 * n for n in range(1, 13)]


@pytest.mark.parametrize("values", [FLOATS, range(1, 13)], ids=["float", "int"])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_changing_number_shares_one_graph(paddle, name, values):
    program = on_batches(paddle, NUMBERS[name], values)
    as_eager(paddle, program, replays=8, captures=1, fallback="raise")


def test_any_operator_takes_a_changing_float(paddle):
    def function(p, x, n):
        f = p.nn.functional
        return f.leaky_relu(x, n), f.layer_norm(x, 4, epsilon=n / 1e4), p.lerp(x, x.exp(), n)

    as_eager(paddle, on_batches(paddle, function, FLOATS), replays=8, captures=1, fallback="raise")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "bool", "complex64"])
@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64, np.int64])
def test_numbers_and_tensors_of_each_type(paddle, kind, dtype):
    values = [kind(1.7 * n) for n in range(1, 13)]
    program = on_batches(paddle, lambda p, x, n: (x * n, n + x), values, dtype=dtype)
    as_eager(paddle, program, replays=8, captures=1)


@pytest.mark.parametrize("name", ["arithmetic", "powers", "scale", "clip", "full", "in place"])
def test_special_numbers(paddle, name):
    values = [*FLOATS[:6], 0.0, -0.0, 1.0, 2.0, 0.5, -1.0, math.inf, math.nan, 1e-50, 1e50, *FLOATS]
    as_eager(paddle, on_batches(paddle, NUMBERS[name], values), replays=14, fallback="silent")


def test_an_operator_that_refuses_a_number_raises_where_eager_does(paddle):
    def program(wrap):
        state = paddle.zeros([2, 4])

        def function(x, n):
            state.add_(x + paddle.rand([4]))
            try:
                return paddle.clip(x, 0.0, n)
            except ValueError:
                return state + 1

        fast = wrap(function)
        for x, n in zip(batches(paddle), [*FLOATS[:8], -1.0, *FLOATS[:3]], strict=True):
            yield fast(x, n), state

    as_eager(paddle, program, replays=7, fallback="silent")


@pytest.mark.parametrize(
    "function",
    [
        lambda p, x, n: x[:, :n] + 1,
        lambda p, x, n: p.arange(n) + 1,
        lambda p, x, n: p.full([n], 2.0),
        lambda p, x, n: p.rand([n]),
        lambda p, x, n: p.topk(x, n),
    ],
)
def test_a_changing_size_is_never_fed(paddle, function):
    as_eager(paddle, on_batches(paddle, function, [1, 2, 3, 4] * 8), replays=8, fallback="silent")


def test_a_number_in_the_state_may_change(paddle):
    def program(wrap):
        state = {"t": 0.0}

        def function(x):
            state["t"] += 0.25
            return x * state["t"]

        fast = wrap(function)
        yield from ((fast(x), state["t"]) for x in batches(paddle))

    as_eager(paddle, program, replays=7, captures=1)


# Draws

DRAWS = {
    "dropout": lambda p, x: p.nn.functional.dropout(x + 1, 0.3).exp(),
    "dropout in place": lambda p, x: p.nn.functional.dropout(x, inplace=True),
    "dropout with an axis": lambda p, x: p.nn.functional.dropout(x, axis=1),
    "alpha_dropout": lambda p, x: p.nn.functional.alpha_dropout(x),
    "rrelu": lambda p, x: p.nn.functional.rrelu(x),
    "gumbel_softmax": lambda p, x: p.nn.functional.gumbel_softmax(x),
    "rand": lambda p, x: x + p.rand([4]) * p.randn(x.shape) + p.normal(1.0, 2.0, [4]),
    "integers": lambda p, x: (p.randint(0, 9, [3]), x[:, p.randperm(4)]),
    "in place": lambda p, x: (x.uniform_() + 1, (x + 1).normal_(), (x + 1).exponential_()),
    "bernoulli": lambda p, x: p.bernoulli(x.sigmoid()) * x,
    "multinomial": lambda p, x: p.multinomial(x.exp(), 2) + 1,
    "poisson": lambda p, x: p.poisson(x.abs()),
    "an unused draw": lambda p, x: (p.rand([3]), x + 1)[1],
    "a branch on one": lambda p, x: x + 1 if p.rand([]) > 0.5 else x * p.rand([4]),
}


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"optimize": True}], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_each_replay_draws_as_eager_does(paddle, name, options):
    program = on_batches(paddle, DRAWS[name])
    as_eager(paddle, program, replays=9, captures=2, fallback="raise", **options)


def test_dropout_takes_a_changing_rate(paddle):
    rates = [*(n / 20 for n in range(1, 13)), 1.0, 0.0, 2.0, 0.5]
    program = on_batches(paddle, lambda p, x, rate: p.nn.functional.dropout(x, rate), rates)
    as_eager(paddle, program, replays=9, fallback="silent")


def test_a_layer_is_seeded_and_switched_between_calls(paddle):
    def program(wrap):
        layer = paddle.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2)
        fast, saved = wrap(layer), paddle.get_rng_state()
        rewind = partial(paddle.set_rng_state, saved)
        for change in (layer.train, partial(paddle.seed, 3), layer.eval, rewind, layer.train):
            change()
            yield [(fast(x[None]), paddle.rand([1])) for x in batches(paddle, 4)]

    as_eager(paddle, program, replays=16, captures=2, fallback="raise")


def test_dropout_in_eval_stays_in_the_graph(paddle):
    layer = paddle.nn.Dropout()
    x = paddle.ones([4])
    assert "dropout" in ug.explain(layer, x).trace
    layer.eval()
    assert "dropout" not in ug.explain(layer, x).trace


SEEDINGS = {
    "seed": lambda p, generator, state: p.seed(0),
    "manual_seed": lambda p, generator, state: generator.manual_seed(0),
    "set_state": lambda p, generator, state: generator.set_state(state),
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", SEEDINGS)
def test_a_function_that_seeds(paddle, name, is_first):
    def program(wrap):
        generator = paddle.seed(0)
        seed, state = SEEDINGS[name], generator.get_state()

        def function(x):
            if is_first:
                seed(paddle, generator, state)
            y = x + paddle.rand([4])
            if not is_first:
                seed(paddle, generator, state)
            return y

        fast = wrap(function)
        yield [fast(x) for x in batches(paddle, 6)]
        yield [(fast(x), paddle.rand([1])) for x in batches(paddle, 6)]

    as_eager(paddle, program, replays=0, fallback="silent")


def test_the_programs_seed_may_be_set_between_calls(paddle):
    def program(wrap):
        fast, main = wrap(paddle.nn.Dropout()), paddle.static.default_main_program()
        for main.random_seed in (0, 5, 0):
            yield [fast(x) for x in batches(paddle, 4)]

    as_eager(paddle, program, replays=9)


def test_an_unknown_draw_runs_eagerly(paddle):
    def program(wrap):
        fast = wrap(paddle.nn.LSTM(4, 4, num_layers=2, dropout=0.5))
        yield [fast(x[None]) for x in batches(paddle)]

    with pytest.warns(ug.UnigraphWarning, match="random"):
        as_eager(paddle, program, replays=0)


def test_a_draw_in_a_body_runs_eagerly(paddle):
    def function(p, x):
        return ug.cond(x.sum() > 0, lambda: p.nn.functional.dropout(x), lambda: x + 1)

    with pytest.warns(ug.UnigraphWarning, match="random"):
        as_eager(paddle, on_batches(paddle, function), replays=0)


def test_a_draw_under_the_functions_own_settings_runs_eagerly(paddle):
    def function(p, x):
        p.set_default_dtype("float64")
        try:
            return p.nn.functional.dropout(x)
        finally:
            p.set_default_dtype("float32")

    with pytest.warns(ug.UnigraphWarning, match="settings"):
        as_eager(paddle, on_batches(paddle, function), replays=0)


def test_a_draw_that_raises_has_eagers_effects(paddle):
    def program(wrap):
        state = paddle.zeros([4])
        fast = wrap(lambda x: (state.add_(paddle.rand([4])), paddle.multinomial(x, 1))[1])
        for value in (1, 2, 3, 4, -1, 5, 0, 6):
            yield outcome(fast, paddle.full([4], value)), state

    as_eager(paddle, program, replays=5, fallback="silent")


def test_draws_go_on_around_an_eager_break(paddle):
    noisy = ug.eager(lambda x: x + paddle.randn([4]) * float(x.max()))
    program = on_batches(paddle, lambda p, x: noisy(x * p.rand([4])) + p.rand([4]))
    as_eager(paddle, program, replays=10, fallback="raise")


def test_explain_leaves_the_generator_as_it_was(paddle):
    def program(wrap):
        fast, x = wrap(lambda x: x * paddle.rand([4]).sum().item()), paddle.ones([4])
        assert not ug.explain(fast, x).blockers
        yield [fast(x) for _ in range(4)]

    as_eager(paddle, program, replays=3)


# All of them


def everything(p, x, n):
    y = p.nn.functional.dropout(x * n)
    return y / y.abs().max().clip(1).item() if x.sum() > 0 else y


def test_gradients_stay_eager(paddle):
    def program(wrap):
        layer = paddle.nn.Linear(4, 4)
        fast = wrap(lambda x, n: everything(paddle, layer(x), n).sum())
        for x, n in zip(batches(paddle), FLOATS, strict=True):
            with paddle.enable_grad():
                fast(x, n).backward()
            yield layer.weight.grad

    with pytest.warns(ug.UnigraphWarning, match="gradients"):
        as_eager(paddle, program, replays=0)


@pytest.mark.parametrize("options", [{}, {"warmup": 0}, {"outputs": "borrowed"}], ids=str)
def test_all_three_in_one_function(paddle, options):
    as_eager(paddle, on_batches(paddle, everything, FLOATS * 2), replays=16, **options)


def test_steps_need_not_know_which_tensors_are_the_pools(paddle, monkeypatch):
    """Paddle's GPU allocator does not say."""
    monkeypatch.setattr(ArenaRecording, "allocated", lambda *_: False)

    def function(p, x, n):
        y = x + 1
        return y, everything(p, y, n), y.tolist()

    as_eager(paddle, on_batches(paddle, function, FLOATS * 2), replays=16, fallback="raise")


def test_threads_get_their_own_values(paddle):
    def function(x, n):
        y = x * n
        return y.max().item() if y.sum() > 0 else y.tolist()

    fast, results = ug.graphed(function, fallback="silent"), {}
    rows = list(zip(batches(paddle), FLOATS, strict=True))

    def call(at):
        with paddle.no_grad():
            results[at] = [fast(x, n + at) for x, n in rows]

    threads = [threading.Thread(target=call, args=(at,)) for at in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == {at: [function(x, n + at) for x, n in rows] for at in range(4)}
    assert fast.stats().replays >= 12


def test_an_eager_break_replays_beside_a_tensor_in_the_state(paddle):
    total, halved = paddle.ones([2]), ug.eager(lambda x: x / 2)
    fast = ug.graphed(lambda x: halved(x + total) * 3, fallback="raise")
    assert [fast(paddle.ones([2])).tolist() for _ in range(5)] == [[3, 3]] * 5
    assert fast.stats().replays == 4
