"""Seeded programs that read, branch, count, print, raise and train, each against its eager twin."""

import io
import json
import math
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
EFFECTS = [
    "print(f'{s.calls}: {y.sum().item():.3f} at {t}', file=s.out)",
    "s.out.write(json.dumps({'count': s.count, 'y': round(y[1].item(), 2)}))",
    "print(s.total, math.isnan(y[0].item()), file=s.out)",
    "if s.calls % 5 == 0: print(y[2].item(), file=s.out)",
    "y = y * s.draws.random()",
    "y = y + s.draws.uniform(0, t)",
    "y = y * (0.5, 1.5, 2.0)[s.calls % 3]",
]
TESTS = ["x[0] > 0", "x[0].item() > 0", "(x > 0).all()", "s.calls % 2", "s.calls > 20", "t > 1"]
RARE = [
    "if s.calls % 17 == 0: y = y * len(s.log)",
    "if s.calls % 19 == 0: s.log = []",
    "if s.calls % 13 == 0: raise ValueError(s.calls)",
    "if x.abs().max() > 500: raise OverflowError(t)",
    "y = y * (1 / (s.calls - 30))",
]


def source_of(chance, trains, effects):
    def work(most):
        return chance.choices(
            WORK + TRAINING * 2 * trains + EFFECTS * effects, k=chance.randint(1, most)
        )

    def branch():
        arms = [textwrap.indent("\n".join(work(2)), "    ") for _ in range(2)]
        return f"if {chance.choice(TESTS)}:\n{arms[0]}\nelse:\n{arms[1]}"

    body = [*work(5), *(branch() for _ in range(chance.randint(1, 2))), *chance.sample(RARE, 2)]
    if effects:
        body += chance.sample(EFFECTS, 3)
    chance.shuffle(body)
    # Each place moves in every call, so that one set of graphs serves the whole run.
    start = ["s.calls += 1", "s.count += 1", "s.total += t", "s.hidden = s.hidden * 0.5"]
    start += ["s.log.append(0)", "y = x + 1", *["s.optimizer.zero_grad()"] * trains]
    end = [TRAINING[0], "s.optimizer.step()"] * trains
    lines = "\n".join([*start, *body, *end, "return y + 1, y.sum().item(), s.count"])
    return f"def step(x, t):\n{textwrap.indent(lines, '    ')}"


def arguments(chance, rand, effects):
    """After an effect, a branch on data that often goes another way would end the replays."""
    for at in range(CALLS):
        sign = (-1 if at == 24 else 1) if effects else chance.choice([1, -1])
        scale = sign * (1000 if at == 37 else 1)
        yield (rand(4).abs() + 1) * scale, chance.uniform(0.5, 1.5)


@pytest.mark.paths("native", "parallel")
@pytest.mark.parametrize("seed", range(24))
def test_a_generated_program(rand, monkeypatch, tmp_path, seed):
    monkeypatch.setenv("UNIGRAPH_NATIVE", str(seed // 4 % 2))
    trains, effects = seed % 4 == 3, seed >= 16
    print(source := source_of(random.Random(seed), trains, effects))
    (path := tmp_path / "step.py").write_text(source)

    def program(wrap):
        state = SimpleNamespace(calls=0, count=0, total=0.0, gain=1.0, log=[])
        state.buffer, state.hidden, state.mask = rand(4), rand(4), rand(4) > 0
        state.weight = nn.Parameter(rand(4))
        optimizer = (torch.optim.Adam if seed % 8 == 3 else torch.optim.SGD)([state.weight], 0.1)
        state.optimizer = optimizer
        state.out, state.draws = io.StringIO(), random.Random(0)
        names = {"torch": torch, "nn": nn, "json": json, "math": math, "s": state}
        exec(compile(source, str(path), "exec"), names)
        with torch.set_grad_enabled(trains):
            for each in calls(wrap(names["step"]), arguments(random.Random(seed), rand, effects)):
                yield each
                world = {"out": state.out.getvalue(), "draws": hash(state.draws.getstate()[1])}
                yield exactly(vars(state) | world | {"optimizer": optimizer.state_dict()})
        yield rand(4)

    as_eager(program, replays=CALLS // 3, fallback="silent")
