"""State that a call changes itself."""

import random

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager


def test_first_use_set_up_only_extends_the_warm_up(device, rand):
    def program(wrap):
        cache = {}

        def function(x):
            if "first" not in cache:
                cache["first"] = x.max().item()
            elif "second" not in cache:
                cache["second"] = x * 2
            cache["shape"] = tuple(x.shape)
            return x * cache["first"] + cache.get("second", 0)

        fast = wrap(function)
        yield [fast(rand(3)) for _ in range(7)]

    as_eager(program, replays=4)
    as_eager(program, replays=3, warmup=0)


def rebinds(state, x):
    state.last = state.last + x
    return state.last


def counts(state, x):
    state.count += 1
    return x * state.count


def moves_data(state, x):
    state.last.data = state.last + x
    return state.last * 1


MOVING = {
    "state.last was replaced": rebinds,
    "state.count changed": counts,
    "state.last was moved": moves_data,
    "state.log grew": lambda state, x: state.log.append(x + 1),
    "state.host changed": lambda state, x: x * float(np.add(state.host, 1, out=state.host)[0]),
    "Python's random": lambda state, x: x * random.random(),
    "NumPy's random": lambda state, x: x * np.random.rand(),
    "state.generator was drawn": lambda state, x: x * state.generator.random(),
    "iterator state.numbers": lambda state, x: x * next(state.numbers),
}


@pytest.mark.paths("native")
@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("reason", MOVING)
def test_state_that_moves_at_every_call_means_eager(rand, reason, warmup):
    def program(wrap):
        state = type("State", (), {})()
        state.last, state.count, state.log, state.host = rand(3), 0, [], np.zeros(1)
        state.generator = np.random.default_rng(0)
        state.numbers = iter(range(99)) if "iterator" in reason else None
        fast = wrap(MOVING[reason])
        for _ in range(6):
            yield fast(state, rand(3)), state.last, state.count, state.log

    if (reason, warmup) == ("state.last was moved", 0):
        with pytest.raises(ug.CaptureError, match="cannot be undone"):
            as_eager(program, warmup=warmup)
        return
    with pytest.warns(ug.UnigraphWarning, match=reason) as caught:
        as_eager(program, replays=0, warmup=warmup)
    assert len(caught) == 1


@pytest.mark.paths("native")
@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("change", [lambda d: d.update(y=d["x"] * 2), lambda d: d["x"].t_()])
def test_a_function_that_changes_its_arguments_containers(rand, change, warmup):
    def program(wrap):
        fast = wrap(lambda batch: change(batch) is None)
        for _ in range(5):
            fast(batch := {"x": rand(2, 3)})
            yield batch

    with pytest.warns(ug.UnigraphWarning, match="argument"):
        as_eager(program, replays=0, warmup=warmup)


@pytest.mark.paths("native")
def forks(x):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return x + torch.rand_like(x)


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.manual_seed(1) and x + torch.rand_like(x),
        lambda x: (x + torch.rand_like(x), torch.manual_seed(1))[0],
        lambda x: x.normal_(generator=torch.Generator(x.device).manual_seed(1)),
        lambda x: np.random.seed(3) or x * np.random.rand(),
        lambda x: random.seed(3) or x * random.random(),
        forks,
    ],
)
def test_seeding_inside_the_function_means_eager(rand, function):
    def program(wrap):
        fast = wrap(function)
        yield [fast(rand(3)) for _ in range(6)]

    with pytest.warns(ug.UnigraphWarning):
        as_eager(program, replays=0)
