"""State that a call changes itself."""

import random
import types
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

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
    "state.box was replaced": lambda state, x: setattr(state, "box", types.SimpleNamespace()),
    "state.last was moved": moves_data,
    "state.log grows, and is also read": lambda state, x: state.log.append(x + len(state.log)),
    "state.host changed": lambda state, x: x * float(np.add(state.host, 1, out=state.host)[0]),
    "iterator state.numbers": lambda state, x: x * next(state.numbers),
}


@pytest.mark.paths("native")
@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("reason", MOVING)
def test_state_that_moves_at_every_call_means_eager(rand, reason, warmup):
    def program(wrap):
        state = type("State", (), {})()
        state.last, state.log, state.host = rand(3), [], np.zeros(1)
        state.box = object()
        state.numbers = iter(range(99)) if "iterator" in reason else None
        fast = wrap(MOVING[reason])
        for _ in range(6):
            yield fast(state, rand(3)), state.last, state.log

    if (reason, warmup) == ("state.last was moved", 0):
        with pytest.raises(ug.CaptureError, match="cannot be undone"):
            as_eager(program, warmup=warmup)
        return
    with pytest.warns(ug.UnigraphWarning, match=reason) as caught:
        as_eager(program, replays=0, warmup=warmup)
    assert len(caught) == 1


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("function", [rebinds, counts, lambda state, x: state.log.append(x + 1)])
def test_an_arguments_array_counter_and_log_are_carried(rand, function, warmup):
    def program(wrap):
        fast, state = wrap(function), type("State", (), {})()
        state.last, state.count, state.log = rand(3), 0, []
        for _ in range(8):
            yield fast(state, rand(3)), state.last, state.count, state.log

    as_eager(program, replays=5, warmup=warmup)


@pytest.mark.paths("native")
@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_function_that_changes_its_arguments_containers(rand, reshapes, warmup):
    def change(batch):
        return batch["x"].t_() if reshapes else batch.update(y=batch["x"] * 2)

    def program(wrap):
        fast = wrap(lambda batch: change(batch) is None)
        for _ in range(5):
            fast(batch := {"x": rand(2, 3)})
            yield batch

    with pytest.warns(ug.UnigraphWarning, match="argument") if reshapes else nullcontext():
        as_eager(program, replays=0 if reshapes else 4, warmup=warmup)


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


class Stream(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.cell, self.state, self.tail = nn.LSTMCell(4, 4, device=device), None, None
        self.register_buffer("mean", torch.zeros(2, 4, device=device))

    def forward(self, x):
        self.state = self.cell(x, self.state)
        self.mean = 0.9 * self.mean + 0.1 * x
        before, self.tail = self.tail, x[..., -2:]
        return self.state[0] + self.mean + (0 if before is None else before.sum())


@pytest.mark.parametrize("options", [{}, {"verify": 2}, {"outputs": "borrowed"}], ids=str)
def test_rebound_arrays_are_carried(device, rand, options):
    def program(wrap):
        fast, kept = wrap(model := Stream(device)), []
        for call in range(16):
            if call in (8, 12):  # a new utterance
                model.state = model.tail = None
            kept.append(model.state)  # later replays must leave these alone
            yield fast(x := rand(2, 4)).clone(), model.state_dict(), kept[1:8]
            assert model.tail.data_ptr() == x[..., -2:].data_ptr()

    as_eager(program, replays=10, **options)


@pytest.mark.parametrize("seed", range(12))
def test_generated_rebindings(device, rand, seed):
    """Rebinding, swapping, aliasing and writing in place, in a closure, a global and a dict."""
    rng, names = random.Random(seed), ["FIELD", "near", "table['a']", "box.value"]
    forms = ["{0} = {1} * 0.5 + x", "{0}, {1} = {1}, {0}", "{0} = {1}", "{0}.mul_(0.5)", "{0} = x"]
    lines = [f"{each} = {each} * 0.5 - x" for each in rng.sample(names, 2)]
    lines += (rng.choice(forms).format(*rng.sample(names, 2)) for _ in range(3))
    rng.shuffle(lines)
    body = "".join(f"\n        {line}" for line in lines)
    source = f"""
def make(near, table, box):
    def step(x):
        global FIELD
        nonlocal near{body}
        return FIELD + near
    return step, lambda: [{", ".join(names)}]
"""

    def program(wrap):
        exec(source, scope := {"FIELD": rand(3)})
        box = types.SimpleNamespace(value=rand(3))
        step, look = scope["make"](rand(3), {"a": rand(3)}, box)
        fast, history = wrap(step), []
        for call in range(14):
            if call == 9:
                box.value = rand(3)
            history += [fast(x := rand(3)), x, *look()]
            yield history, [a is b for a in (x, *look()) for b in look()]

    as_eager(program, replays=4, fallback="silent")


def test_a_carried_state_in_training(device, rand):
    def program(wrap):
        cell, state = nn.GRUCell(4, 4, device=device), types.SimpleNamespace(h=rand(2, 4))

        def loss(x):
            h = cell(x, state.h)
            state.h = h.detach()
            return h.square().sum()

        fast = wrap(loss)
        for _ in range(8):
            with torch.enable_grad():
                fast(rand(2, 4)).backward()
            yield state.h, [each.grad for each in cell.parameters()]

    assert as_eager(program, replays=5).backward_replays >= 3


@pytest.mark.parametrize("given", ["in the closure", "as an argument"])
def test_a_generator_of_its_own_advances(device, rand, given):
    def program(wrap):
        own = torch.Generator(device).manual_seed(1)

        def sample(x, generator):
            noise = torch.randn(x.shape, device=device, generator=generator)
            return x + noise + torch.rand_like(x)

        fast = wrap(sample if given == "as an argument" else lambda x, _: sample(x, own))
        for call in range(8):
            if call == 5:
                own.manual_seed(7)
            yield fast(rand(8), own if given == "as an argument" else None), own.get_state()
            yield torch.rand(2, device=device, generator=own)

    as_eager(program, replays=7)
