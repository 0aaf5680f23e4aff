"""A new size of known code has no watched warm-up and no walk, and is as right as any other."""

import contextvars
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import unigraph as ug
from twins import as_eager, mlp
from unigraph.runner import attempts, dispatch
from unigraph.runner.guards.walk import Walk

pytestmark = pytest.mark.paths("native", "parallel")


@pytest.fixture
def work(monkeypatch):
    """Counts the watched warm-ups, and the walks that are more than stand-ins."""
    counts = SimpleNamespace(warm_ups=0, walks=0)
    warm_up, start = attempts.warm_up, Walk._start

    def counted(name, function):
        return lambda *given: setattr(counts, name, getattr(counts, name) + 1) or function(*given)

    monkeypatch.setattr(attempts, "warm_up", counted("warm_ups", warm_up))
    monkeypatch.setattr(Walk, "_start", counted("walks", start))
    return counts


def sizes(rand, fast, rows=range(2, 8), calls=3):
    return [fast(rand(each, 4)) for each in rows for _ in range(calls)]


def test_only_the_first_size_is_watched_and_walked(rand, work):
    def program(wrap):
        yield sizes(rand, wrap(mlp(rand)))

    stats = as_eager(program, replays=12)
    assert (stats.graphs, work.warm_ups, work.walks) == (6, 1, 1)
    assert [("first call" in each, count) for each, count in stats.reasons.items()] == [(True, 5)]


def test_a_training_step_with_an_eager_optimizer_shares_its_warm_up(rand, work):
    def program(wrap):
        model = mlp(rand)
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        with torch.enable_grad():
            yield sizes(rand, step, [2], 5)
            before = work.warm_ups
            yield sizes(rand, step, range(3, 7)), list(model.parameters())
        assert work.warm_ups == before

    assert as_eager(program, replays=10).graphs == 5


def test_a_module_s_gradients_at_new_sizes(rand):
    def program(wrap):
        model = mlp(rand)
        fast = wrap(model)
        with torch.enable_grad():
            for rows in [2, 3, 4] * 4:
                fast(x := rand(rows, 4).requires_grad_()).square().sum().backward()
                yield x.grad, [each.grad for each in model.parameters()]

    as_eager(program, replays=9)


def test_a_change_of_state_reaches_every_size(rand):
    def program(wrap):
        state = SimpleNamespace(scale=2.0)
        fast = wrap(lambda x: x * state.scale)
        yield sizes(rand, fast)
        state.scale = 3.0
        yield sizes(rand, fast)

    as_eager(program, replays=24)


def test_state_that_only_a_new_size_s_branch_reads_is_guarded(rand):
    def program(wrap):
        large = SimpleNamespace(scale=2.0)

        def scaled(x):
            return x * large.scale

        fast = wrap(lambda x: scaled(x) if len(x) > 4 else x + 1)
        yield sizes(rand, fast, calls=4)
        large.scale = 3.0
        yield sizes(rand, fast)

    as_eager(program, replays=28)


def test_an_attribute_that_is_named_by_the_size_is_guarded(rand):
    def program(wrap):
        scales = SimpleNamespace(**{f"of_{rows}": float(rows) for rows in range(2, 8)})
        fast = wrap(lambda x: x * getattr(scales, f"of_{len(x)}"))
        yield sizes(rand, fast)
        for rows in range(2, 8):
            setattr(scales, f"of_{rows}", -1.0 * rows)
            yield sizes(rand, fast, [rows])

    as_eager(program, replays=24)


@pytest.mark.parametrize("kind", ["dict", "functools"])
def test_a_table_with_an_entry_for_each_size(rand, kind):
    def program(wrap):
        table, device = {}, rand(1).device

        def entry(rows):
            return SimpleNamespace(ramp=torch.arange(rows, device=device)[:, None], shift=1.0)

        def in_table(rows):
            if rows not in table:
                table[rows] = entry(rows)
            return table[rows]

        get = in_table if kind == "dict" else functools.cache(entry)
        fast = wrap(lambda x: x * get(len(x)).ramp + get(len(x)).shift)
        yield sizes(rand, fast, calls=4)
        get(7).shift = 5.0
        yield sizes(rand, fast, [7])

    as_eager(program, replays=12)


def test_an_effect_that_only_a_new_size_has_is_never_lost(rand, capsys):
    def function(x):
        if len(x) == 5:
            print("five")
        return x * 2

    as_eager(lambda wrap: iter([sizes(rand, wrap(function), calls=6)]), replays=26)
    assert capsys.readouterr().out == "five\n" * 12


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x[:, 0] > -9].sum(0),
        lambda x: x + torch.tensor([1.0, len(x), 3.0, 4.0], device=x.device),
        lambda x: x * 2 if x.abs().sum() > 0 else x,
    ],
    ids=["a read of its size", "an upload of its size", "a read of one number"],
)
def test_traffic_with_the_host_at_new_sizes(rand, function):
    as_eager(lambda wrap: iter([sizes(rand, wrap(function), calls=4)]), replays=13)


def test_an_eager_function_that_goes_by_the_size_has_its_own_warm_up(rand):
    @ug.eager
    def extend(x, found):
        if len(x) > 5:
            found.append(x + 1)

    def function(x):
        extend(x * 1, found := [x * 1])
        return found[-1] * 2

    as_eager(lambda wrap: iter([sizes(rand, wrap(function))]), replays=8, fallback="silent")


def test_a_first_call_that_raises_is_no_warm_up(rand):
    fast = ug.graphed(lambda x, index: x[index])
    index = torch.zeros(1, dtype=torch.long, device=rand(1).device)
    assert all(torch.equal(fast(x, index), x[:1]) for x in rand(3, 4, 4))
    interrupted = mock.patch.object(dispatch.Dispatcher, "_timed", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        fast(rand(5, 4), index)
    fast(rand(5, 4), index)
    assert fast.stats().captures == 1
    fast(rand(5, 4), index)
    assert fast.stats().captures == 2


def test_a_mode_that_only_a_new_size_leaves_switched(rand):
    def function(x):
        was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(len(x) > 3)
        return x * 2, was_enabled

    def program(wrap):
        fast = wrap(function)
        for rows in [2] * 3 + [5] * 6:
            with torch.no_grad():
                yield fast(rand(rows, 4)), torch.is_grad_enabled()

    as_eager(program, replays=2, fallback="silent")


def test_a_new_branch_while_a_context_variable_is_set(rand):
    scale = contextvars.ContextVar("scale", default=1)

    def function(x):
        token = scale.set(3)
        y = (x + 1 if len(x) > 4 else x) * scale.get()
        scale.reset(token)
        return y * scale.get()

    as_eager(lambda wrap: iter([sizes(rand, wrap(function))]), replays=10)


def test_an_iterator_that_only_a_new_size_advances(rand):
    def program(wrap):
        counter = itertools.count(1)
        yield sizes(rand, wrap(lambda x: x + sum(itertools.islice(counter, len(x) // 5))))

    as_eager(program, replays=6, fallback="silent")


def test_two_calls_of_each_size_are_enough_before_a_freeze(rand):
    fast = ug.graphed(lambda x: x + 1 if len(x) > 4 else x * 2, fallback="raise")
    sizes(rand, fast, calls=2)
    fast.freeze()
    before = fast.stats().replays
    sizes(rand, fast, calls=2)
    assert fast.stats().replays == before + 12


@pytest.mark.paths("native")
def test_a_new_size_leaves_the_others_on_the_fast_path(rand):
    fast = ug.graphed(lambda x: x.sin() + 1)
    for size in (4, 4, 4, 5, 5):
        fast(rand(size))
    before, x = fast.stats().native_replays, rand(4)
    assert torch.equal(fast(x), x.sin() + 1)
    assert (fast.stats().graphs, fast.stats().native_replays) == (2, before + 1)
