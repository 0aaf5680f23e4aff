"""Graphs give way when the device is full, and a capture can use the allocator's cache."""

import gc
import sys

import pytest
import torch

import unigraph as ug
from unigraph.backend import give_way

pytestmark = pytest.mark.paths("native")
MIB = 1 << 20


def needing(mib, x):
    """Takes that much memory while it runs."""
    return x + x[:1].expand(mib * MIB // 4).contiguous()[-1]


def check(fast, x, mib=1024, count=3):
    assert all(torch.equal(fast(mib, x), x + x[0]) for _ in range(count))


@pytest.fixture
def leave(gpu):
    """Limits the allocator to what it has in use, and so many MiB more."""

    def leave(mib):
        gc.collect()
        give_way(0)
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + mib * MIB) / total
        )
        return torch.randn(8, device=gpu)

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_an_eager_allocation_drops_idle_graphs_and_a_retry_works(leave):
    x, denoiser = leave(2304), ug.graphed(needing)
    check(denoiser, x)
    with pytest.raises(torch.OutOfMemoryError, match=r"dropped idle CUDA graphs.*10\d\d MiB"):
        needing(1536, x)
    assert sys.gettrace() is None and denoiser.stats().graphs == 0
    check(needing, x, 1536)
    check(denoiser, x)
    assert (denoiser.stats().eager_calls, denoiser.stats().captures) == (1, 2)


def test_a_graphed_call_needs_no_retry(leave):
    x, denoiser, decoder = leave(2304), ug.graphed(needing), ug.graphed(needing)
    for _ in range(6):
        check(denoiser, x, count=8)
        check(decoder, x, 1536, count=1)
    assert denoiser.stats().replays >= 14


def test_a_random_operator_that_is_tried_again_draws_as_in_eager(leave):
    x, idle = leave(2304), ug.graphed(needing)

    def noise(x):
        return x + torch.rand(1536 * MIB // 4, device=x.device)[:8] + torch.rand_like(x)

    torch.manual_seed(0)
    expected = noise(x)
    check(idle, x)
    torch.manual_seed(0)
    assert torch.equal(ug.graphed(noise)(x), expected) and idle.stats().graphs == 0


@pytest.mark.parametrize("order", ["abababab", "aaabbbab", "bbbaaaba"])
def test_two_sizes_replay_with_room_for_one_set_of_activations(leave, order):
    x, fast = leave(1536), ug.graphed(needing)
    for name in order * 2:
        check(fast, x, {"a": 900, "b": 1000}[name], count=1)
    replays = fast.stats().replays
    check(fast, x, 900), check(fast, x, 1000)
    assert (fast.stats().replays - replays, fast.stats().graphs) == (6, 2)


def test_a_capture_by_hand_can_use_what_its_warm_up_left_in_the_cache(leave):
    needing(1024, x := leave(1536))
    with ug.graph(graph := ug.CUDAGraph()):
        y = needing(1024, x)
    graph.replay()
    assert torch.equal(y, x + x[0])


def test_cupys_allocation_of_the_whole_card_succeeds_at_once(choose):
    choose("cupy")
    cupy = pytest.importorskip("cupy")
    x, fast = cupy.ones(4), ug.graphed(lambda x: x + cupy.ones(1024 * MIB, "uint8")[-1])
    assert all(fast(x).tolist() == [2] * 4 for _ in range(3))
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    try:
        assert cupy.empty(cupy.cuda.Device().mem_info[0] + 512 * MIB, "uint8").size
    finally:
        pool.free_all_blocks()
    assert fast.stats().graphs == 0
    assert fast(x).tolist() == [2] * 4 and fast.stats().replays == 3


def test_each_time_that_it_gives_way_again_it_waits_twice_as_long(rand):
    fast, x, eager_calls = ug.graphed(needing), rand(8), []
    for _ in range(4):
        before = fast.stats().eager_calls
        check(fast, x, 1, count=70)
        eager_calls.append(fast.stats().eager_calls - before)
        assert give_way(0) >= MIB and fast.stats().bytes == 0
    assert eager_calls == [1, 0, 16, 32]
    assert sum(n for reason, n in fast.stats().reasons.items() if "gave way" in reason) == 4 + 48


def test_graphs_that_have_lasted_come_back_at_once(rand):
    fast, x = ug.graphed(torch.sin), rand(8)
    for _ in range(4):
        assert all(torch.equal(fast(x), x.sin()) for _ in range(300)) and give_way(0)
    assert (fast.stats().eager_calls, fast.stats().captures) == (1, 4)


def test_graphs_that_could_not_come_back_or_are_in_use_stay(rand):
    frozen, shared = ug.graphed(torch.sin), ug.graphed(torch.sin, pool=ug.Pool())
    awaited, x = ug.graphed(torch.sin), rand(8)
    with torch.enable_grad():
        for _ in range(2):
            frozen(x), shared(x)
            y = awaited(leaf := x.clone().requires_grad_())
        frozen.freeze()
        give_way(0)
        assert [each.stats().graphs for each in (frozen, shared, awaited)] == [1, 1, 1]
        assert torch.equal(torch.autograd.grad(y.sum(), leaf)[0], x.cos())


def test_a_borrowed_result_outlasts_its_graph(rand):
    fast, x = ug.graphed(torch.sin, outputs="borrowed"), rand(1024)
    y = [fast(x) for _ in range(3)][-1]
    give_way(0)
    others = [torch.zeros_like(x) for _ in range(8)]
    assert fast.stats().graphs == 0 and torch.equal(y, x.sin()) and not others[0].any()


def test_a_capture_that_fails_leaves_its_memory_to_the_eager_call(leave):
    x = leave(2304)

    def function(x):
        y = needing(1536, x)
        return y + ug.to_numpy(x).item(0) * 0  # which no capture can do

    fast = ug.graphed(function, fallback="silent")
    assert all(torch.equal(fast(x), x + x[0]) for _ in range(4))
    assert fast.stats().reasons
