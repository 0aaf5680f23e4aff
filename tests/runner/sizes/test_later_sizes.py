"""What a call does at a size that is unlike those at which it was listed."""

import warnings
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import unigraph as ug
from twins import as_eager, exactly
from unigraph.runner.sizes.routine import Routine

pytestmark = pytest.mark.paths("native")
GROWING = range(3, 13)


def work(x):
    for _ in range(16):
        x = x + x.sin() * 0.1
    return x


def at_sizes(rand, function, sizes):
    def program(wrap):
        fast = wrap(function)
        for size in sizes:
            yield exactly((fast(rand(2, 6), k := rand(2, size)), k))

    return program


def test_a_copy_that_becomes_a_view_is_written(rand):
    def function(x, k):
        k[:, 0].contiguous().add_(1)  # a view when there is one column
        return work(k)

    as_eager(at_sizes(rand, function, [*GROWING, *GROWING, 1, 1, 1]), replays=5)


def test_a_copy_that_becomes_a_view_sees_a_write_to_its_source(rand):
    def function(x, k):
        a = k + work(x).sum()
        first = a[:, 0].contiguous()
        y = work(x) + first.sum()
        a.add_(y.sum())
        return work(y) + first.sum()

    as_eager(at_sizes(rand, function, [*GROWING, 1]), replays=4)


@pytest.mark.parametrize(
    "dropout",
    [
        lambda k: functional.dropout(k[:, 20:]),
        lambda k: torch.dropout(k, k.size(1) // 15 / 2, True),
    ],
)
def test_dropout_that_draws_only_later(rand, dropout):
    function = lambda x, k: (work(x), (y := dropout(k)), bool((y == 0).any()))  # noqa: E731
    as_eager(at_sizes(rand, function, range(3, 28)), replays=0, fallback="silent")


def test_a_list_that_is_read_keeps_the_sign_of_zero(rand):
    fast = ug.graphed(lambda x, k: (work(x), (k[:, 0] * 0).tolist()))
    for size in GROWING:
        fast(rand(6), rand(1, size).abs())
    assert fast.stats().replays and repr(fast(rand(6), -rand(1, 13).abs())[1]) == "[-0.0]"


@pytest.mark.parametrize("kind", ["writes", "draws"])
def test_a_call_that_does_less_while_its_operand_is_empty(rand, kind):
    """The branch at the end fails once, after that call, and the whole is then made again."""

    def program(wrap):
        device = rand(1).device
        norm = torch.nn.BatchNorm1d(4, device=device)
        attention = torch.nn.MultiheadAttention(4, 1, dropout=0.5, device=device)

        @wrap
        def step(x, cache):
            cache.k = torch.cat([cache.k, work(x)])
            old = cache.k[: cache.k.shape[0] // 32 * 32]
            y = norm(old).sum(0) if kind == "writes" else attention(work(x), old, old)[0]
            return -work(x + y) if x[0, 0] < 0 else work(x + y)

        cache = SimpleNamespace(k=rand(1, 4))
        for at in range(40):
            yield step(rand(1, 4).abs() * (-1 if at == 36 else 1), cache)
        yield norm.running_mean

    as_eager(program, replays=15, fallback="silent")


def test_a_warning_that_only_one_size_gives(gpu):
    """On `cpu`, a capture runs no operator from the listing's own code."""
    rand = partial(torch.randn, device=gpu)
    fast = ug.graphed(lambda k: (work(k), k.std(1)))
    for size in (*GROWING, *GROWING):
        fast(rand(2, size))
    with warnings.catch_warnings(action="ignore"):
        fast(rand(2, 1)), fast(rand(2, 1))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        fast(rand(2, 1))
    assert fast.stats().replays


def test_a_warning_that_a_later_size_gives_to_a_step_is_not_lost(rand):
    fast = ug.graphed(lambda x, k: (work(x), k[:, : 2 - k.shape[1] // 30].std(1)))
    for size in range(3, 30):
        fast(rand(2, 6), rand(2, size))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        fast(rand(2, 6), rand(2, 30))
    assert fast.stats().replays >= 15


def test_each_call_has_an_autocast_block_of_its_own(device, rand):
    def program(wrap):
        layers = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(40))).to(device)
        fast, cache = wrap(lambda x, k: torch.cat((k, layers(x)))), rand(1, 6)
        for turn in range(30):
            with torch.autocast(torch.device(device).type, torch.bfloat16):
                cache = fast(rand(1, 6), cache)
            layers[turn].bias.add_(1)
            yield cache

    as_eager(program, replays=15)


@pytest.mark.filterwarnings("ignore:std")
def test_a_step_whose_warning_is_ignored_at_every_size(rand):
    function = lambda x, k: (work(x), k[:, :1].std(1).nan_to_num(), k + 1)  # noqa: E731
    as_eager(at_sizes(rand, function, range(3, 30)), replays=15)


def test_a_tuple_that_is_passed_through_is_the_callers_own(rand):
    def program(wrap):
        fast = wrap(lambda x, past: (work(x), [(torch.cat((past[0][0], x)),), past[1]]))
        past = [(rand(1, 6),), (rand(2), None)]
        for _ in range(30):
            y, new = fast(rand(1, 6), past)
            yield y, new[1] is past[1]
            past = new

    as_eager(program, replays=15)


def test_checks_that_keep_failing_late_end_the_routines(rand, monkeypatch):
    fast, first = (
        ug.graphed(lambda x, k: (int(work(x).argmax()), k + 1), fallback="silent"),
        rand(500),
    )
    for size in range(3, 120):
        fast(first if size < 20 else rand(500), rand(2, size))
    monkeypatch.setattr(Routine, "run", None)
    assert fast.stats().replays and fast(first, rand(2, 200))[0] == work(first).argmax()
    assert not ug.runner.api.dispatcher_of(fast).router.routines()


def test_the_last_token_of_a_growing_row(rand):
    def program(wrap):
        fast = wrap(lambda last, k: (work(last), k + 1))
        yield from (fast(rand(1, size)[:, -1:], rand(2, size)) for size in range(3, 30))

    assert as_eager(program, replays=20).captures == 1


def test_a_few_sizes_with_a_changing_number_keep_their_own_graphs(rand):
    def program(wrap):
        fast = wrap(lambda k, scale: work(k) * scale)
        yield from (fast(rand(2, 3 + at % 6), at / 7) for at in range(90))

    as_eager(program, replays=50)


def test_an_eager_call_frees_each_old_array_as_it_replaces_it(rand):
    def step(x, cache):
        old = weakref.ref(cache.k)
        cache.k = torch.cat((cache.k, work(x)))
        return old() is None

    fast, cache = ug.graphed(step, fallback="silent"), SimpleNamespace(k=rand(1, 6))
    were_freed = [fast(rand(1, 6), cache) for _ in range(6)]
    assert any("have not come often" in each for each in fast.stats().reasons) and were_freed[-1]


def test_a_result_that_becomes_a_view_of_another(rand):
    def function(x, k):
        y, whole = work(x), k * 2
        last = whole[:, -1].contiguous()
        return work(y + last.sum()), whole, last

    def program(wrap):
        fast = wrap(function)
        for size in (*GROWING, 1):
            _, whole, last = fast(rand(2, 6), rand(2, size))
            yield whole.zero_(), last

    as_eager(program, replays=4)


def test_a_keyword_that_becomes_a_view_is_written(rand):
    def function(x, k):
        y, whole = work(x), k * 2
        last = torch.reshape(input=whole[:, :2], shape=(-1,))
        y = work(y + last.sum())
        return y, last.add_(y.sum()).sum(), whole

    as_eager(at_sizes(rand, function, [*GROWING, 2]), replays=4)


def test_a_loop_that_keeps_reading_the_device_is_not_listed(rand):
    def function(x, k):
        for _ in range(20):
            x = work(x) if x.isfinite().all() else -x
        return x, k + 1

    stats = as_eager(at_sizes(rand, function, range(3, 11)), replays=0, fallback="silent")
    assert not any("its sizes change" in each for each in stats.reasons)
