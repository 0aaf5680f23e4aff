"""Sizes that come in any order end in about the memory that the largest needs."""

import gc
import threading

import pytest
import torch

import unigraph as ug
from twins import as_eager
from unigraph.capture.pool import resources_of
from unigraph.runner.api import dispatcher_of
from unigraph.runner.cache import packing

MIB = 1 << 20
SIZES = [12, 16, 20, 24]
MOVED = "recapture: it moves to a smaller pool"


def recaptures(stats):
    """All reasons but that of each size's first call."""
    return {why: count for why, count in stats.reasons.items() if "first call" not in why}


def double(x):
    return x * 2


@pytest.fixture
def visit(rand):
    """Calls with each size, in MiB, and compares with eager."""

    def visit(fast, sizes, calls=1):
        for size in sizes:
            x = rand(256).repeat(int(size * 1024))
            assert all(torch.equal(fast(x), x * 2) for _ in range(calls))
        return fast.stats()

    return visit


@pytest.fixture
def alone(visit):
    return visit(ug.graphed(double), SIZES[-1:], 2).bytes


@pytest.fixture
def unpacked(visit):
    """What one pool comes to."""
    return visit(ug.graphed(double, pool=ug.Pool()), SIZES, 2).bytes


@pytest.fixture
def no_floor(monkeypatch):
    """Small programs move too."""
    monkeypatch.setattr(packing.thresholds, "TOLERATED_POOL_BYTES", 0)


@pytest.mark.parametrize("again", [SIZES, SIZES[::-1], [16, 24, 12, 20]])
def test_ascending_sizes_end_in_the_memory_of_the_largest(visit, alone, unpacked, again, path):
    fast = ug.graphed(double, fallback="raise")
    first = visit(fast, SIZES, 3)
    assert (first.captures, first.bytes) == (4, unpacked + alone)
    second = visit(fast, again)
    assert second.bytes <= 1.3 * alone < unpacked
    assert (second.eager_calls, second.replays, recaptures(second)) == (4, 12, {MOVED: 3})
    last = visit(fast, SIZES * 2)
    assert (last.captures, last.graphs, last.replays, last.bytes) == (7, 4, 20, second.bytes)
    assert path == "python" or last.native_replays >= second.native_replays + 4


def test_the_device_gets_the_memory_back_without_the_collector(visit, device, alone, unpacked):
    used = ug.get_backend().device(0).used_memory if device.type == "cpu" else None
    used = used or torch.cuda.memory_reserved
    fast = ug.graphed(double)
    gc.collect(), gc.disable()
    try:
        visit(fast, SIZES, 2)
        before = used()
        visit(fast, SIZES)
        assert before - used() >= 0.9 * unpacked
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sizes", "shares"), [(SIZES[::-1], False), ([1, 2, 3, 4], False), (SIZES, True)]
)
def test_a_tight_or_small_or_given_pool_is_left_alone(visit, sizes, shares):
    fast = ug.graphed(double, pool=ug.Pool() if shares else None)
    first, second = visit(fast, sizes, 2), visit(fast, sizes)
    assert (second.captures, second.replays, second.bytes) == (4, 8, first.bytes)


@pytest.mark.parametrize("moved", [0, 1, 2])
def test_freezing_keeps_every_graph(visit, unpacked, alone, moved, path):
    fast = ug.graphed(double, fallback="raise")
    visit(fast, SIZES, 2), visit(fast, SIZES[:moved])
    fast.freeze()
    stats = visit(fast, SIZES, 2)
    assert (stats.captures, stats.replays, stats.eager_calls) == (4 + moved, 12 + moved, 4)
    assert stats.bytes == unpacked + alone * bool(moved)
    assert path == "python" or stats.native_replays >= 4


def test_a_size_that_never_comes_back_holds_only_one_old_pool(visit):
    fast = ug.graphed(double)
    for size in range(12, 36, 4):
        visit(fast, [size], 2), visit(fast, [12])
    pools = {each.executable.pool for *_, each in dispatcher_of(fast).builder.cache.graphs()}
    assert len(pools) == 2 and len({resources_of(each).fence for each in pools}) == 1
    stats = visit(fast, [*range(12, 36, 4)] * 3)
    assert stats.bytes <= 1.3 * visit(ug.graphed(double), [32], 2).bytes and stats.eager_calls == 6


@pytest.mark.paths("native")
def test_moves_are_bounded_and_trip_no_limit(visit, no_floor):
    fast, sizes = ug.graphed(double, fallback="raise", max_graphs=16), range(2, 34, 2)
    for count, size in enumerate(sizes):
        visit(fast, [size], 2), visit(fast, sizes[:count])
    stats = visit(fast, sizes)
    assert (stats.graphs, stats.eager_calls) == (16, 16) and 32 < stats.captures <= 5 * 16


@pytest.mark.parametrize("room", [0, 1])
def test_max_bytes_counts_a_spare_and_gives_up_no_graph_for_it(visit, alone, unpacked, room):
    limit = unpacked + room * alone
    fast = ug.graphed(double, max_bytes=limit, fallback="raise", optimize=False)
    assert all(visit(fast, [size], 2).bytes <= limit for size in SIZES * 2)
    stats = fast.stats()
    assert (stats.graphs, stats.eager_calls, stats.captures) == (4, 4, 4 + 3 * room)


def test_max_bytes_drops_a_retired_pool_too(visit, alone, unpacked):
    fast = ug.graphed(double, max_bytes=unpacked + alone, fallback="raise")
    visit(fast, SIZES, 2), visit(fast, SIZES[:1])
    stats = visit(fast, [28], 4)
    assert stats.graphs == 1 and stats.bytes < unpacked and stats.replays >= 7


def test_no_spare_is_kept_on_a_full_device(visit, unpacked, monkeypatch):
    monkeypatch.setattr(packing, "_has_room_for", lambda *_: False)
    stats = visit(ug.graphed(double), SIZES * 2, 2)
    assert (stats.bytes, stats.captures, stats.replays) == (unpacked, 4, 12)


@pytest.mark.parametrize("moved", [0, 1])
def test_a_graph_that_cannot_be_captured_again_goes_on(visit, monkeypatch, unpacked, alone, moved):
    def refuse(*_):
        raise ug.CaptureError("out of memory")

    fast = ug.graphed(double, fallback="raise")
    visit(fast, SIZES, 2), visit(fast, SIZES[:moved])
    monkeypatch.setattr("unigraph.runner.record.capture.Capture", refuse)
    stats = visit(fast, SIZES, 2)
    assert (stats.replays, stats.eager_calls) == (12 + moved, 4)
    assert stats.bytes == unpacked + alone * moved


def test_a_call_does_not_wait_to_move(visit, alone):
    fast, held, done = ug.graphed(double), threading.Event(), threading.Event()
    visit(fast, SIZES, 2)

    def hold():
        with dispatcher_of(fast).builder.lock:
            held.set(), done.wait(60)

    thread = threading.Thread(target=hold)
    thread.start(), held.wait()
    stats = visit(fast, SIZES)
    done.set(), thread.join()
    assert (stats.captures, stats.replays) == (4, 8)
    assert visit(fast, SIZES).bytes <= 1.3 * alone


def test_borrowed_results_are_right_through_a_move(rand):
    fast = ug.graphed(lambda x: (x * 2)[:4] + 1, outputs="borrowed")
    inputs = [rand(size * MIB // 4) for size in SIZES]
    for x in inputs:
        for _ in range(2):
            fast(x)
    for x in (*inputs[::-1], *inputs):
        result = fast(x)
        gc.collect()
        assert torch.equal(result, x[:4] * 2 + 1)
    assert recaptures(fast.stats()) == {MOVED: 3} and fast.stats().replays == 12


def test_a_borrowed_result_may_be_the_argument_of_the_move_that_ends_its_pool(rand):
    def function(x, copies):
        return x.repeat(copies)[:256] + 1

    fast, x = ug.graphed(function, outputs="borrowed"), rand(256)
    for copies in (40 << 10, 40 << 10, 48 << 10, 48 << 10):
        y = fast(x, copies)
    before = fast.stats()
    assert torch.equal(fast(y, 40 << 10), x + 1 + 1)
    stats = fast.stats()
    assert stats.replays == before.replays + 1 and stats.bytes < before.bytes / 2


def rounds(rand, count=3):
    for _ in range(count):
        for size in (10, 12, 14, 16):  # PyTorch packs smaller ones into shared segments
            yield from (rand(size * MIB // 64, 16) for _ in range(4))


def test_effects_happen_once(rand, device, no_floor):
    def program(wrap):
        norm, total, log = torch.nn.BatchNorm1d(16).to(device), rand(16), []

        def step(x, scale):
            total.add_(x[0])
            x.mul_(scale)
            log.append(scale)
            y = norm(x) + torch.rand(16, device=device)
            return y[:2] * 2 if total[0].item() > -1e9 else y[:2]

        fast = wrap(step)
        for count, x in enumerate(rounds(rand)):
            yield fast(x, 1.0 + count), x[:2], total, len(log), norm.state_dict()

    assert as_eager(program, replays=32).reasons[MOVED] >= 3


def test_a_training_step_moves(rand, device, no_floor):
    def program(wrap):
        model = torch.nn.Linear(16, 16).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            model(x).tanh().mean().backward()
            optimizer.step()

        fast = wrap(step)
        with torch.enable_grad():
            for x in rounds(rand):
                fast(x)
                yield model.weight, model.weight.grad

    assert as_eager(program, replays=36).reasons[MOVED] >= 3


def test_a_graph_that_awaits_its_backward_stays(rand, device, no_floor):
    def program(wrap):
        model = torch.nn.Linear(16, 16).to(device)
        fast = wrap(model)
        for x in rounds(rand, 2):
            with torch.enable_grad():
                loss = fast(x[:4].clone()).square().sum()
            yield fast(x)[:2]
            loss.backward()
            yield model.weight.grad

    stats = as_eager(program, replays=50)
    assert stats.backward_replays and MOVED not in stats.reasons
