"""CUDA events that outlive a call, and libraries' handles that a body is the first to need."""

import pytest
import torch

import unigraph as ug
from processes import output

pytestmark = pytest.mark.paths("native", "python")


@pytest.fixture
def x(gpu):
    return torch.randn(256, 256, device=gpu)


@pytest.mark.parametrize("kind", ["cuda", "generic"])
@pytest.mark.parametrize("are_arguments", [False, True])
def test_timing_events_can_be_read_after_each_call(x, are_arguments, kind):
    make = torch.cuda.Event if kind == "cuda" else lambda **options: torch.Event("cuda", **options)
    events = [make(enable_timing=True) for _ in range(2)]

    def timed(x, start, end):
        start.record()
        torch.cuda._sleep(1_000_000)
        end.record()
        return x + 1

    fast = ug.graphed(timed if are_arguments else lambda x: timed(x, *events))
    with pytest.warns(ug.UnigraphWarning, match="timing event"):
        for _ in range(6):
            assert torch.equal(fast(x, *events * are_arguments), x + 1)
            events[1].synchronize()
            assert events[0].elapsed_time(events[1]) > 0.1


def test_timing_events_that_the_call_makes_and_returns(x):
    def timed(x):
        (start := torch.cuda.Event(enable_timing=True)).record()
        y = x @ x
        return y, start, torch.cuda.current_stream().record_event(torch.cuda.Event(True))

    fast = ug.graphed(timed)
    with pytest.warns(ug.UnigraphWarning, match="Event"):
        for _, start, end in [fast(x) for _ in range(6)]:
            end.synchronize()
            assert start.elapsed_time(end) > 0


def test_cupys_timing_events(choose):
    choose("cupy")
    cupy = pytest.importorskip("cupy")
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    fast = ug.graphed(lambda x: (start.record(), x + 1, end.record())[1])
    with pytest.warns(ug.UnigraphWarning, match="timing event"):
        for _ in range(5):
            assert fast(cupy.ones(4)).tolist() == [2] * 4
            end.synchronize()
            assert cupy.cuda.get_elapsed_time(start, end) > 0


def test_another_stream_can_wait_for_an_event_that_replays_record(x):
    done, side = torch.cuda.Event(), torch.cuda.Stream()

    def slow(x):
        torch.cuda._sleep(5_000_000)
        y = x + 1
        done.record()
        return y

    fast = ug.graphed(slow)
    for at in range(8):
        y = fast(x + at)
        with torch.cuda.stream(side):
            done.wait()
            assert torch.equal(y.clone(), x + at + 1)
    assert fast.stats().replays >= 6


def test_an_event_that_it_only_could_reach_is_no_obstacle(x):
    events = {"start": torch.cuda.Event(enable_timing=True)}
    events["start"].record()
    fast = ug.graphed(lambda x: x * len(events))
    assert all(torch.equal(fast(x), x) for _ in range(4)) and fast.stats().replays == 3


def test_a_wait_for_an_earlier_event_is_named(x):
    ready = torch.cuda.Event()
    fast = ug.graphed(lambda x: ready.wait() or x + 1)
    with pytest.warns(ug.UnigraphWarning, match=r"waits for an event.*test_events.py:\d+"):
        for _ in range(5):
            ready.record()
            assert torch.equal(fast(x), x + 1)


FIRST_USES = {
    "cuBLAS": "x[0, 0] @ x[0, 1]",
    "cuBLASLt": "F.linear(x[0, 0], x[0, 1], x[0, 2, 0])",
    "cuDNN": "F.conv2d(x, x[:, :, :3, :3], padding=1)[0, 0]",
}


@pytest.mark.paths("native")
@pytest.mark.parametrize("library", FIRST_USES)
def test_a_branch_that_no_warm_up_took_is_the_first_to_use_a_library(gpu, library):
    code = f"""
import torch, torch.nn.functional as F, unigraph as ug
def function(x, flag):
    return ug.cond(flag, lambda x: {FIRST_USES[library]}, lambda x: x[0, 0] + 1, x)
fast, x = ug.graphed(function, fallback="raise"), torch.randn(4, 4, 16, 16, device="cuda")
flags = [torch.tensor(each, device="cuda") for each in (False, False, False, True, False, True)]
results = [fast(x, each) for each in flags]
print(all(torch.equal(y, function(x, f)) for y, f in zip(results, flags)), fast.stats().replays)
"""
    assert output("-c", code) == "True 5\n"
