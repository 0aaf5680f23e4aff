"""One rank of test_distributed.py, started by torchrun."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import unigraph as ug

on_gpu = os.environ["UNIGRAPH_BACKEND"] == "torch"
device = torch.device("cuda:0" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
warnings.simplefilter("error", ug.UnigraphWarning)


def summed(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1


def one_rank_recaptures_and_falls_back():
    state = {"scale": 1, "reads": False}

    def function(x):
        y = summed(x * state["scale"])
        dist.all_reduce(y, async_op=True).wait()
        y = functional.wait_tensor(functional.all_reduce(y, "sum", dist.group.WORLD))
        return y + 0 * ug.to_numpy(y).item(0) if state["reads"] else y

    function(torch.ones(8, device=device))  # its imports would cost the first call's warm-up
    fast = ug.graphed(function, fallback="silent")
    for call in range(12):
        if rank == 0:
            state.update(scale=1 + (call >= 4), reads=call >= 8)
        x = torch.randn(8, device=device)
        assert torch.equal(fast(x), function(x))
    stats = fast.stats()
    assert (stats.replays, stats.captures) == ((11, 1) if rank else (6, 2)), stats
    return fast


def a_branch_after_a_collective_runs_eagerly():
    """No replay could be undone or finished there, if a later operator refused its number."""
    pause = ug.eager(lambda: None)

    def function(x):
        y = summed(x)
        y = y.neg() if y.sum() < 0 else y
        pause()
        return y.new_full((2,), x.sum().item(), dtype=torch.uint8)

    fast, x = ug.graphed(function, fallback="silent"), torch.ones(4, device=device)
    assert [fast(x).tolist() for _ in range(8)] == [[4, 4]] * 8
    assert not fast.stats().replays and "could not be undone" in str(fast.stats()), fast.stats()


def trials_are_refused():
    for option in ({"verify": 1}, {"optimize": True}):
        fast, x = ug.graphed(summed, **option), torch.ones(4, device=device)
        fast(x)
        with pytest.raises(ug.UnsupportedError, match="collectives"):
            fast(x)
        fast.clear()


def distributed(model, **options):
    if not on_gpu:
        return DistributedDataParallel(model, **options)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        wrapped = DistributedDataParallel(model, **options)
    torch.cuda.current_stream().wait_stream(side)
    return wrapped


def step_of(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, optimizer


def ddp_trains(way, **options):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(device)
    twin, searches = copy.deepcopy(model), options.get("find_unused_parameters")
    if way == "inner":
        step, optimizer = step_of(distributed(fast := ug.graphed(model)))
    elif way == "outer":
        step, optimizer = step_of(fast := ug.graphed(distributed(model), fallback="silent"))
    else:
        step, optimizer = step_of(distributed(model, **options))
        step = fast = ug.graphed(step, fallback="silent" if searches else "warn")
    eager, twins_optimizer = step_of(distributed(twin, **options))
    for call in range(20):
        if call == 15 and rank == 0:
            for each in (optimizer, twins_optimizer):
                each.param_groups[0]["lr"] = 0.01
        x = torch.randn(6, 4, device=device)
        torch.testing.assert_close(step(x), eager(x))
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    stats = fast.stats()
    if searches:  # the remedy is to turn that off, as the other runs do
        assert not stats.replays and "find_unused_parameters" in str(stats.reasons), stats
    else:
        assert stats.replays >= 7 if way != "outer" else "in C++" in str(stats.reasons), stats
    return fast


graphed = [one_rank_recaptures_and_falls_back()]
a_branch_after_a_collective_runs_eagerly()
trials_are_refused()
graphed += map(ddp_trains, ("step", "inner", "outer"))
graphed.append(ddp_trains("step", gradient_as_bucket_view=True))
graphed.append(ddp_trains("step", find_unused_parameters=True))
for each in graphed:
    each.clear()
dist.destroy_process_group()
print(f"rank {rank} of {ranks} is done")
