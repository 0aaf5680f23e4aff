"""Calls that cannot be replayed cost little, and do not keep later ones from it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager
from unigraph.runner import attempts, dispatch, replays
from unigraph.runner.cache import judge
from unigraph.runner.policy import Attempt, policy, thresholds
from unigraph.runner.record import subject

pytestmark = pytest.mark.paths("native")


def count_calls(monkeypatch, module, name):
    made, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: made.append(1) or original(*a, **k))
    return made


def test_a_changing_float_replays(rand):
    def program(wrap):
        fast = wrap(lambda x, dt: x * dt)
        yield [fast(rand(4), call / 7) for call in range(20)]

    assert as_eager(program, replays=17).captures == 1


@pytest.mark.parametrize(("static", "first", "watched"), [("dt", 4, 3), ((), 7, 6)])
def test_a_float_in_the_key_gets_a_reason_soon_and_replays_once_it_settles(
    rand, monkeypatch, static, first, watched
):
    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    fast, x = ug.graphed(lambda x, dt: x * float(np.sqrt(np.array(dt))), static=static), rand(4)
    with pytest.warns(ug.UnigraphWarning, match="argument dt keeps changing"):
        for call in range(first):
            fast(x, call / 7)
    assert all(torch.equal(fast(x, n / 7), x * math.sqrt(n / 7)) for n in range(first, 100))
    assert (len(warm_ups), fast.stats().eager_calls) == (watched, 100)
    assert all(torch.equal(fast(x, 0.25), x * 0.5) for _ in range(50))
    assert fast.stats().replays >= 30


@pytest.mark.parametrize("use", [lambda n: n, lambda n: range(30)[n]], ids=["added", "looked up"])
def test_an_index_that_comes_round_again_gets_no_warning(rand, use):
    def program(wrap):
        fast = wrap(lambda x, layer: x + use(layer))
        yield [fast(rand(4), layer) for _ in range(4) for layer in range(30)]

    as_eager(program, replays=60)


def test_calls_that_stay_eager_skip_the_key_and_are_still_counted(rand, monkeypatch):
    keys = count_calls(monkeypatch, dispatch, "Call")
    fast, x = (
        ug.graphed(lambda x, read: x * (ug.to_numpy(x).item(0) if read else 2), fallback="silent"),
        rand(4),
    )
    assert all(torch.equal(fast(x, True), x * x[0].item()) for _ in range(300))
    stats = fast.stats()
    assert len(keys) < 20 and stats.eager_calls == 300 and sum(stats.reasons.values()) > 295
    for call in range(400):
        fast(x, call % 2 == 0)
    assert fast.stats().replays > 100


def waits_of(fast):
    return {why: count for why, count in fast.stats().reasons.items() if "first call" not in why}


@pytest.mark.parametrize(("fallback", "waiting"), [("warn", 8), ("raise", 0)])
def test_rare_sizes_among_replays_are_not_watched_and_get_a_graph_if_they_come_again(
    rand, monkeypatch, fallback, waiting
):
    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    fast = ug.graphed(torch.sin, fallback=fallback)

    def call(*sizes):
        assert all(torch.equal(fast(x), x.sin()) for x in map(rand, sizes))

    for prompt in range(2, 22):
        call(prompt, *[1] * 10)
    assert (len(warm_ups), fast.stats().replays) == (1, 199)
    call(21, 21)
    assert (fast.stats().graphs, sum(waits_of(fast).values())) == (2, waiting)


def serve(model, x):
    raise ValueError(model(x).shape)


def test_calls_that_keep_raising_are_seldom_watched(rand, monkeypatch):
    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    fast = ug.graphed(serve, fallback="silent")
    for _ in range(600):
        with pytest.raises(ValueError, match="Size"):
            fast(torch.sin, rand(4))
    assert len(warm_ups) < 20 and sum(fast.stats().reasons.values()) == 600 - len(warm_ups)


def test_new_lambdas_are_seldom_watched_beside_calls_that_replay(rand, monkeypatch):
    def program(wrap):
        fast = wrap(lambda x, finish: finish(x * 2))
        yield [fast(rand(4), (lambda y: y + 1) if at % 2 else torch.sin) for at in range(600)]

    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    assert as_eager(program, replays=299) and len(warm_ups) < 30


def test_a_state_that_stops_changing_replays_again(rand):
    def program(wrap):
        holder = SimpleNamespace(weight=rand(4))
        fast = wrap(lambda x: x * holder.weight)
        for call in range(400):
            holder.weight = rand(4) if call < 40 else holder.weight
            yield fast(rand(4))

    with pytest.warns(ug.UnigraphWarning, match="state keeps changing.*holder.weight"):
        as_eager(program, replays=150)


@pytest.fixture
def dear_captures(monkeypatch):
    """Two graphs beside the first use the budget up."""
    monkeypatch.setitem(policy._MODELLED, Attempt.CAPTURE, 0.45)


def twice_each(fast, rand, sizes):
    assert all(torch.equal(fast(x), x.sin()) for n in sizes for x in (rand(n), rand(n)))


def test_a_size_waits_with_a_reason_until_replays_have_paid(rand, dear_captures):
    fast = ug.graphed(torch.sin)
    twice_each(fast, rand, range(1, 7))
    ((reason, count),) = waits_of(fast).items()
    assert (fast.stats().graphs, count) == (3, 3) and "cost more than replays have saved" in reason
    twice_each(fast, rand, [1] * 600 + [6])
    assert fast.stats().graphs == 4


def test_what_the_user_asks_for_ignores_the_budget(rand, dear_captures):
    raising = ug.graphed(torch.sin, fallback="raise")
    twice_each(raising, rand, range(1, 9))
    padded = ug.graphed(torch.sin, buckets=ug.Buckets(range(1, 9)))
    padded.capture_buckets(rand(1))
    assert (raising.stats().graphs, padded.stats().graphs) == (8, 8)


def test_sizes_that_were_waiting_get_their_graphs_after_a_freeze(rand, dear_captures):
    fast = ug.graphed(torch.sin)
    twice_each(fast, rand, range(1, 9))
    fast(rand(9))
    fast.freeze()
    twice_each(fast, rand, range(1, 9))
    with pytest.warns(ug.UnigraphWarning, match="frozen"):
        twice_each(fast, rand, [9])
    assert fast.stats().graphs == 8


def test_by_default_the_cache_is_bounded_by_its_nodes(rand, monkeypatch):
    fast = ug.graphed(torch.sin)
    twice_each(fast, rand, [n for n in range(1, 81) for _ in range(2)])
    assert fast.stats().graphs == 80
    monkeypatch.setattr(thresholds, "MOST_NODES", 5 * thresholds.LEAST_NODES)
    twice_each(fast, rand, [81])
    assert fast.stats().graphs == 5


def test_raise_never_rests_or_waits_for_a_second_call(rand):
    fast, x = ug.graphed(lambda x, dt: x * dt, static="dt", fallback="raise"), rand(4)
    for _ in range(2):
        assert all(torch.equal(fast(x, call / 7), x * (call / 7)) for call in range(10))
    assert fast.stats().replays == 10
    reads = ug.graphed(lambda x: ug.to_numpy(x).item(0), fallback="raise")
    reads(x)
    for _ in range(20):
        with pytest.raises(ug.CaptureError):
            reads(x)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_new_cache_that_each_call_grows_is_seldom_watched(rand, monkeypatch, is_masked):
    class Cache:
        def __init__(self):
            self.keys = rand(1)

    def step(x, cache, mask):
        cache.keys = torch.cat([cache.keys, x])
        return len(cache.keys)

    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    fast, x = ug.graphed(step, fallback="silent"), rand(1)
    for cache in (Cache() for _ in range(40)):
        assert all(fast(x, cache, rand(n) if is_masked else None) == n for n in range(2, 10))
    assert len(warm_ups) < 16 and "cache.keys was replaced" in str(fast.stats().reasons)


def test_a_new_object_that_each_call_counts_in_replays(rand):
    class Cache:
        length = 0

    def step(x, cache):
        cache.length += 1
        return x * cache.length

    fast, x = ug.graphed(step, fallback="silent"), rand(4)
    for cache in [Cache() for _ in range(25)]:
        assert all(torch.equal(fast(x, cache), x * length) for length in range(1, 9))
    assert fast.stats().eager_calls < 16


def test_forward_passes_that_mostly_await_their_backward_stop_replaying(rand, monkeypatch):
    weight = rand(4).requires_grad_()
    fast = ug.graphed(lambda x: (x * weight).tanh(), fallback="silent")
    with torch.enable_grad():
        for _ in range(4):
            sum(fast(rand(4)) for _ in range(16)).sum().backward()
    assert fast.stats().replays and not fast.stats().graphs
    assert "still await" in str(fast.stats().reasons)
    dispatches, original = [], dispatch.Dispatcher.dispatch
    monkeypatch.setattr(
        dispatch.Dispatcher, "dispatch", lambda *given: dispatches.append(1) or original(*given)
    )
    with torch.enable_grad():
        sum(fast(rand(4)) for _ in range(700)).sum().backward()
    assert 0 < len(dispatches) < 10


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("pays", [False, True])
def test_replays_that_need_the_host_are_timed_against_eager(rand, monkeypatch, pays):
    clock = SimpleNamespace(now=0.0)

    def perf_counter():
        clock.now += (1 + pays) * (fast.stats().eager_calls - clock.eager) + (2 - pays) * (
            fast.stats().replays - clock.replays
        )
        clock.eager, clock.replays = fast.stats().eager_calls, fast.stats().replays
        return clock.now

    clock.eager = clock.replays = 0
    monkeypatch.setattr(judge, "time", SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(replays, "is_doubtful", lambda executable: True)
    fast, x = ug.graphed(lambda x, t: x * t, fallback="silent"), rand(4)
    assert all(torch.equal(fast(x, t / 7), x * (t / 7)) for t in range(350))
    before = fast.stats().replays
    assert all(torch.equal(fast(x, t / 7), x * (t / 7)) for t in range(10))
    assert fast.stats().replays - before == 10 * pays
    assert ("2.0 times as long" in str(fast.stats().reasons)) != pays


def test_eager_calls_skip_the_key_beside_a_rare_one_that_replays(rand, monkeypatch):
    requests, submit = [], dispatch.Dispatcher.dispatch
    monkeypatch.setattr(
        dispatch.Dispatcher, "dispatch", lambda *a: requests.append(1) or submit(*a)
    )

    def program(wrap):
        fast = wrap(lambda x: (np.random.seed(0), x * 3)[1] if len(x) > 1 else x * 2)
        yield [fast(rand(4 if call % 10 else 1)) for call in range(600)]

    assert as_eager(program, fallback="silent").replays == 59 and len(requests) < 120


def test_sizes_that_never_come_again_have_one_warm_up(rand, monkeypatch):
    warm_ups, weight = count_calls(monkeypatch, attempts, "warm_up"), rand(1).requires_grad_()
    fast = ug.graphed(lambda x: (x * weight).sin(), fallback="silent")
    with torch.enable_grad():
        sizes = [*range(2, 70), 2, 3, 40]  # the last three come again, as some will by chance
        assert all(torch.equal(fast(x), (x * weight).sin()) for x in map(rand, sizes))
        assert (len(warm_ups), fast.stats().captures) == (1, 0)
        assert all(torch.equal(fast(x), (x * weight).sin()) for x in map(rand, [5] * 40))
    assert fast.stats().replays >= 10


def test_objects_that_die_after_each_call_are_soon_not_watched(rand, monkeypatch):
    class Opaque:
        pass

    warm_ups, x = count_calls(monkeypatch, attempts, "warm_up"), rand(4)
    fast = ug.graphed(lambda x, token: x * 2, static="token", fallback="silent")
    assert all(torch.equal(fast(x, Opaque()), x * 2) for _ in range(20))
    assert len(warm_ups) == 2
    lasting = Opaque()
    assert all(torch.equal(fast(x, lasting), x * 2) for _ in range(20))
    assert fast.stats().replays >= 10


def test_a_call_whose_sizes_follow_its_data_is_given_up_after_two_warm_ups(rand, monkeypatch):
    def program(wrap):
        fast = wrap(lambda x: [row[row > 0.5].sum() for row in x])
        yield [fast(rand(8, 500)) for _ in range(12)]

    warm_ups = count_calls(monkeypatch, attempts, "warm_up")
    with pytest.warns(ug.UnigraphWarning, match="other sizes at each call"):
        as_eager(program, replays=0)
    assert len(warm_ups) == 2


def test_signatures_with_other_shapes_are_not_taken_for_moving_data(rand):
    def program(wrap):
        x = rand(8, 500)
        fast = wrap(lambda x, least: [row[row > least].sum() for row in x])
        yield [fast(x, least) for _ in range(10) for least in (0.25, 0.5)]

    as_eager(program, replays=18)


def test_calls_that_have_only_new_objects_are_not_each_surveyed(rand, monkeypatch):
    class Batch:
        __slots__ = ("__weakref__", "get")

        def __init__(self, x):
            self.get = lambda: x

    surveys, x = count_calls(monkeypatch, subject, "survey"), rand(4)
    fast = ug.graphed(lambda batch: batch.get() * 2, fallback="silent")
    assert all(torch.equal(fast(Batch(x)), x * 2) for _ in range(40))
    assert len(surveys) == 2
