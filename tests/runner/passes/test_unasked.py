"""With no `optimize=`, a graph is optimized once its replays have earned the time."""

import threading

import pytest
import torch

import unigraph as ug
from twins import as_eager, freeze
from unigraph.runner.passes import allowance, optimize
from unigraph.runner.policy import thresholds

pytestmark = pytest.mark.paths("native", "python")
_TIME_RATIO = optimize.time_ratio


def timed(monkeypatch, ratios=lambda: 0.5):
    def time_ratio(*given):
        return _TIME_RATIO(*given) and ratios()

    monkeypatch.setattr(optimize, "time_ratio", time_ratio)


@pytest.fixture(autouse=True)
def soon(monkeypatch, passes_must_work):
    """By the modelled costs, a graph is then optimized after 27 replays."""
    monkeypatch.setattr(thresholds, "REPLAYS_BEFORE_OPTIMIZING", 8)
    monkeypatch.setattr(thresholds, "MODELLED_OPTIMIZATION", 0.005)
    monkeypatch.setattr(optimize, "_ROUNDS", 1)
    timed(monkeypatch)


def chain(x):
    return (x * 2 + 1).tanh() * x


def branches(x):
    return (x @ x).sum() + (x.T @ x).sum()


def called(fast, rand, count=60):
    for _ in range(count):
        fast(rand(4, 4))
    return fast.stats()


def test_it_waits_for_the_budget_and_counts_no_capture(rand, path):
    fast = ug.graphed(chain)
    assert not called(fast, rand, 20).fused
    stats = called(fast, rand)
    assert stats.fused and (stats.captures, stats.graphs, stats.replays) == (1, 1, 79)
    assert not stats.reasons and (path == "python" or stats.native_replays >= 76)


def test_state_draws_and_arguments_are_as_in_eager(rand):
    def program(wrap):
        total, count = rand(4, 4), [0]

        @wrap
        def step(x):
            count[0] += 1
            x.mul_(0.5)
            return total.add_(chain(x) + torch.rand_like(x)).sum()

        for _ in range(70):
            yield step(x := rand(4, 4)), x, count[0]

    assert as_eager(program, replays=60).fused


def test_a_borrowed_result_that_is_passed_back(rand):
    def program(wrap):
        fast, x = wrap(lambda x: chain(x).cos()), rand(4, 4)
        for _ in range(70):
            yield (x := fast(x))

    assert as_eager(program, replays=60, outputs="borrowed").fused


def test_a_training_step(rand):
    def program(wrap):
        weight = rand(4, 4).requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.01, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            chain(x @ weight).sum().backward()
            optimizer.step()

        with torch.enable_grad():
            for _ in range(70):
                yield step(rand(4, 4)), weight, weight.grad

    assert as_eager(program, replays=60).fused


def test_each_size_gets_its_turn(rand):
    fast = ug.graphed(chain)
    for _ in range(60):
        fast(rand(4)), fast(rand(5))
    assert sum(fast.stats().fused.values()) == 2


def test_false_means_never(rand):
    stats = called(ug.graphed(chain, optimize=False), rand)
    assert stats.replays == 59 and not stats.fused


def test_nothing_changes_after_freeze(rand):
    called(fast := ug.graphed(chain), rand, 5)
    freeze(fast)
    stats = called(fast, rand)
    assert stats.replays == 64 and not stats.fused
    fast.clear()
    assert called(fast, rand).fused


def test_a_graph_that_cannot_be_compared_stays_plain(rand):
    seen = []
    note = ug.eager(lambda x: seen.append(1))
    stats = called(ug.graphed(lambda x: (note(x), chain(x))), rand)
    assert len(seen) == 60 and stats.replays > 50 and not stats.fused


def test_a_graph_whose_trial_needs_too_much_memory_stays_plain(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "OPTIMIZING_BYTES", 0)
    state = rand(2048, 2048)
    stats = called(ug.graphed(lambda x: state[:4, :4].add_(chain(x)).sum() + state.neg_()[0]), rand)
    assert stats.replays == 59 and not stats.fused


def test_one_that_runs_out_of_time_is_taken_up_later(rand, monkeypatch):
    fast = ug.graphed(chain)
    with monkeypatch.context() as patch:
        patch.setattr(
            allowance.Allowance, "deadline", property(lambda _: 0, lambda *_: None), False
        )
        assert not called(fast, rand).fused
    assert called(fast, rand, 120).fused and fast.stats().captures == 1


@pytest.mark.parametrize(
    ("ratios", "is_parallel"), [((2, 0.5, 0.5), True), ((0.5, 2, 2), False), ((2, 2), False)]
)
def test_streams_are_timed_until_two_choices_agree(rand, monkeypatch, ratios, is_parallel):
    monkeypatch.setattr(thresholds, "REPLAYS_BETWEEN_TIMINGS", 2)
    monkeypatch.setattr(optimize, "fuse", lambda *_: None)
    monkeypatch.setattr(thresholds, "OPTIMIZING_BYTES", 1 << 30)
    left = list(ratios)
    timed(monkeypatch, lambda: left.pop(0))
    fast, x = ug.graphed(branches), rand(4, 4)
    assert called(fast, rand, 400).captures == 1 and not left
    assert torch.equal(fast(x), branches(x))
    (program,) = (each.executable.program for *_, each in cache_of(fast).graphs())
    nodes, edges = program.segments[0].graph.topology()
    assert (len(nodes) - len({later for _, later in edges}) > 1) == is_parallel


def cache_of(fast):
    return fast._unigraph_dispatcher.builder.cache


def test_another_thread_sees_no_trial(rand):
    """A trial adds to the total and takes that back, which would show as a step backwards."""
    total, seen, done = torch.zeros(1, device=rand(1).device), [], threading.Event()

    def watch():
        while not done.wait(0.0002):
            seen.append(total.item())

    fast = ug.graphed(lambda x: total.add_(chain(x).sum() * 0 + 1))
    called(fast, rand, 5)
    (thread := threading.Thread(target=watch)).start()
    try:
        stats = called(fast, rand, 95)
    finally:
        done.set()
        thread.join()
    assert stats.replays > 90 and total.item() == 100 and seen == sorted(seen)
