"""Seeded random programs, with state changed between and during calls, against eager."""

import random
import types

import torch

from twins import as_eager

SIDE = 4
VIEWS = [
    lambda base: base[:SIDE, :SIDE],
    lambda base: base[1 : SIDE + 1, 1 : SIDE + 1].t(),
    lambda base: base.view(-1)[1 : SIDE * SIDE + 1].view(SIDE, SIDE).t(),
    lambda base: base.view(-1)[2 * SIDE :][: SIDE * SIDE].view(SIDE, SIDE),
    lambda base: base[::2, ::2],
    lambda base: base.view(-1)[: SIDE * SIDE].view(SIDE, SIDE),
]
# Each takes two tensors and the state, and gives a tensor.
CALM = [
    lambda a, b, state: a + b,
    lambda a, b, state: (a @ b).tanh(),
    lambda a, b, state: a.t(),
    lambda a, b, state: a.flip(0) * state.factor,
    lambda a, b, state: a.add_(b.sin()),
    lambda a, b, state: a.mul_(0.5),
    lambda a, b, state: a[1:].zero_() is None or a,
    lambda a, b, state: a.copy_(b.clone()),
    lambda a, b, state: state.weight,
    lambda a, b, state: state.weight.add_(a.cos()),
    lambda a, b, state: sum(state.terms, a),
    lambda a, b, state: a + torch.rand_like(b),
    lambda a, b, state: a if state.flag else b * 2,
    lambda a, b, state: a + state.lazy.setdefault("cached", b + 1),
    lambda a, b, state: fail() if state.broken else a,
]
WILD = [
    lambda a, b, state: a * b[0, 0].item(),
    lambda a, b, state: a + b[b > 0].sum(),
    lambda a, b, state: setattr(state, "weight", a + 1) or a,
    lambda a, b, state: setattr(state, "factor", -state.factor) or a,
    lambda a, b, state: a * random.random(),
]
BETWEEN = [
    lambda state, fresh: state.weight.add_(1),
    lambda state, fresh: setattr(state, "weight", fresh),
    lambda state, fresh: setattr(state.weight, "data", fresh),
    lambda state, fresh: state.terms.append(fresh),
    lambda state, fresh: state.terms.reverse(),
    lambda state, fresh: setattr(state, "factor", state.factor + 1),
    lambda state, fresh: setattr(state, "flag", not state.flag),
    lambda state, fresh: state.lazy.clear(),
]


def fail():
    raise ArithmeticError


def build(seed, device):
    def program(wrap):
        chance = random.Random(seed)

        def fresh(side=SIDE):
            return torch.randn(side, side, device=device)

        state = types.SimpleNamespace(
            weight=fresh(), terms=[fresh()], factor=2.0, flag=True, broken=False, lazy={}
        )
        steps = [
            (
                chance.choice(WILD if chance.random() < 0.04 else CALM),
                chance.randrange(2 + n),
                chance.randrange(2 + n),
            )
            for n in range(chance.randint(2, 8))
        ]
        returned = chance.choices(range(2 + len(steps)), k=3)

        def function(x, y):
            values = [x, y]
            for step, a, b in steps:
                values.append(step(values[a], values[b], state))
            return [values[at] for at in returned]

        fast, results, bases = wrap(function), [], []
        ways = [(chance.choice(VIEWS), chance.choice(VIEWS), chance.randrange(6)) for _ in range(2)]
        for _ in range(24):
            if chance.random() < 0.1:
                chance.choice(BETWEEN)(state, fresh())
            state.broken = chance.random() < 0.08
            first, second, sharing = chance.choice(ways)
            bases += [fresh(2 * SIDE), fresh(2 * SIDE)]
            x = first(bases[-1])
            fed_back = results[-1] if results else x
            y = (x, second(bases[-1]), state.weight, fed_back, *[second(bases[-2])] * 2)[sharing]
            try:
                results += fast(x, y)
            except ArithmeticError:
                results.append(fresh())
            # Earlier results are read again, since they may alias state or arguments.
            yield [
                each.clone() for each in (*results[-6:], *bases[-4:], state.weight, *state.terms)
            ]

    return program


def test_random_programs_equal_eager(device, path):
    calls = replays = native = 0
    for seed in range(120):
        options = {"warmup": 1 + seed % 2 if seed % 5 else 0, "verify": 3 * (seed % 7 == 0)}
        try:
            stats = as_eager(build(seed, device), replays=None, fallback="silent", **options)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        calls, replays = calls + stats.calls, replays + stats.replays
        native += stats.native_replays
    assert native == 0 if path == "python" else native > 50
    assert replays > 0.4 * calls, (replays, calls)
