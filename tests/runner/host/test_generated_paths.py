"""Seeded programs that read, branch, count, log, raise and train, each against its eager twin."""

import random
import textwrap
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from twins import as_eager, calls, exactly

CALLS = 48

# `y` is the running result, `x` the batch, `t` a changing float, and `s` the state.
WORK = [
    "y = y.sin() + x",
    "y = y * t",
    "y = y + s.calls / 8",
    "y = y.clamp(max=t) - s.gain",
    "y = y + torch.rand_like(y)",
    "y = nn.functional.dropout(y, 0.25)",
    "y = y / (1 + y.abs().max().item())",
    "y = y + s.buffer",
    "y = y + y[s.mask].sum()",
    "y = y + torch.tensor([1.0, 2.0, 3.0, 4.0], device=y.device)",
    "x.mul_(1.5)",
    "s.buffer.mul_(0.5).add_(y)",
    "s.buffer[1:3].add_(t)",
    "s.hidden = (s.hidden + y).tanh()",
    "s.hidden, y = y * 2, s.hidden + 1",
    "s.count += 2",
    "s.total = 0.9 * s.total + y.sum().item()",
    "s.log.append(y.mean())",
    "s.log.append((s.calls, t, y[0].item()))",
]
TRAINING = [
    "(s.weight * y).sin().sum().backward()",
    "((s.weight * y).cos().sum() * t).backward()",
]
TESTS = ["x[0] > 0", "x[0].item() > 0", "(x > 0).all()", "s.calls % 2", "s.calls > 20", "t > 1"]
RARE = [
    "if s.calls % 17 == 0: y = y * len(s.log)",
    "if s.calls % 19 == 0: s.log = []",
    "if s.calls % 13 == 0: raise ValueError(s.calls)",
    "if x.abs().max() > 500: raise OverflowError(t)",
    "y = y * (1 / (s.calls - 30))",
]


def source_of(chance, trains):
    def work(most):
        return chance.choices(WORK + TRAINING * 2 * trains, k=chance.randint(1, most))

    def branch():
        arms = [textwrap.indent("\n".join(work(2)), "    ") for _ in range(2)]
        return f"if {chance.choice(TESTS)}:\n{arms[0]}\nelse:\n{arms[1]}"

    body = [*work(5), *(branch() for _ in range(chance.randint(1, 2))), *chance.sample(RARE, 2)]
    chance.shuffle(body)
    # Each place moves in every call, so that one set of graphs serves the whole run.
    start = ["s.calls += 1", "s.count += 1", "s.total += t", "s.hidden = s.hidden * 0.5"]
    start += ["s.log.append(0)", "y = x + 1", *["s.optimizer.zero_grad()"] * trains]
    end = [TRAINING[0], "s.optimizer.step()"] * trains
    lines = "\n".join([*start, *body, *end, "return y + 1, y.sum().item(), s.count"])
    return f"def step(x, t):\n{textwrap.indent(lines, '    ')}"


def arguments(chance, rand):
    for at in range(CALLS):
        scale = chance.choice([1, -1]) * (1000 if at == 37 else 1)
        yield (rand(4).abs() + 1) * scale, chance.uniform(0.5, 1.5)


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_program(rand, monkeypatch, seed):
    monkeypatch.setenv("UNIGRAPH_NATIVE", str(seed // 4 % 2))
    trains = seed % 4 == 3
    source = source_of(random.Random(seed), trains)
    print(source)

    def program(wrap):
        state = SimpleNamespace(calls=0, count=0, total=0.0, gain=1.0, log=[])
        state.buffer, state.hidden, state.mask = rand(4), rand(4), rand(4) > 0
        state.weight = nn.Parameter(rand(4))
        optimizer = (torch.optim.Adam if seed % 8 == 3 else torch.optim.SGD)([state.weight], 0.1)
        state.optimizer, names = optimizer, {"torch": torch, "nn": nn, "s": state}
        exec(source, names)
        with torch.set_grad_enabled(trains):
            for each in calls(wrap(names["step"]), arguments(random.Random(seed), rand)):
                yield each
                yield exactly(vars(state) | {"optimizer": optimizer.state_dict()})
        yield rand(4)

    as_eager(program, replays=CALLS // 3, fallback="silent")
