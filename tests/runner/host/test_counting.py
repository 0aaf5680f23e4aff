"""Calls that index a table by a count. No one graph serves them, and they get none for each."""

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager


def looking_up(rand, device, order, follows=False):
    def program(wrap):
        table = rand(16)
        fast = wrap(lambda x, at: x * (table[at[None]] if follows else table[at]))
        return (fast(rand(4), torch.tensor(at, device=device)) for at in order)

    return program


@pytest.mark.parametrize("order", [range(16), range(15, 0, -1)], ids=["up", "down"])
def test_an_index_that_counts_is_given_up(rand, device, order):
    with pytest.warns(ug.UnigraphWarning, match=r"an integer that counts.*x\[i\[None\]\]"):
        stats = as_eager(looking_up(rand, device, [*order] * 3), replays=None)
    assert stats.captures <= 1 and stats.eager_calls - sum(stats.reasons.values()) <= 8
    stats = as_eager(looking_up(rand, device, order, follows=True), replays=len(order) - 1)
    assert stats.captures == 1


def test_an_index_that_jumps_about_gets_its_graphs(rand, device):
    as_eager(looking_up(rand, device, [3, 7, 1, 8, 2, 9, 0, 5, 4] * 4), replays=24)


@pytest.mark.paths("native")
@pytest.mark.parametrize("name", ["EulerDiscreteScheduler", "DDIMScheduler"])
def test_a_diffusion_scheduler_is_not_captured_for_each_step(rand, device, name):
    kind = getattr(pytest.importorskip("diffusers"), name)

    def program(wrap):
        scheduler, denoiser = kind(), nn.Linear(4, 4, device=device)

        @wrap
        def step(x, timestep):
            noise = denoiser(scheduler.scale_model_input(x, timestep) + timestep / 1000)
            return scheduler.step(noise, timestep, x).prev_sample

        for _ in range(5):
            scheduler.set_timesteps(20, device=device)
            x = rand(1, 4)
            for timestep in scheduler.timesteps:
                yield (x := step(x, timestep))

    with pytest.warns(ug.UnigraphWarning):
        stats = as_eager(program, replays=None)
    assert stats.captures <= 2 and sum(stats.reasons.values()) >= 60
