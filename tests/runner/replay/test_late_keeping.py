"""An eager function that starts to keep or reach something only once the call is replayed."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, exactly

pytestmark = pytest.mark.paths("native", "python")

ROWS = {
    "flat": lambda x: {"phase": "train"},
    "nested": lambda x: {"inner": {"phase": "train"}},
    "with an array": lambda x: {"h": x.cos()},
    "an object's": lambda x: vars(SimpleNamespace(items=[1])),
}


@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_a_container_that_the_call_goes_on_to_fill(rand, make):
    def program(wrap):
        kept, seen, calls = [], [], itertools.count(1)
        record = ug.eager(lambda row: kept.append(row) if next(calls) % 20 == 4 else None)
        look = ug.eager(lambda: seen.append(exactly(kept)))

        def step(x):
            record(row := make(x))
            row["half"] = True
            look()
            row["y"] = y = x.sin()
            return y

        yield from map(wrap(step), batches(rand, 27))
        yield exactly((kept, seen))

    as_eager(program, replays=24)


def test_a_result_that_the_call_goes_on_to_write(rand):
    def program(wrap):
        kept, calls = [], itertools.count(1)

        @ug.eager
        def double(x):
            y = x * 2
            kept.extend([y] * (next(calls) % 20 == 4))
            return y

        yield from map(wrap(lambda x: double(x.sin()).add_(1).cos()), batches(rand, 27))
        yield kept

    as_eager(program, replays=24)


@pytest.mark.parametrize("writes", [False, True])
def test_an_argument_that_it_reaches_as_state(rand, writes):
    def program(wrap):
        late, seen = [], []

        @ug.eager
        def record():
            seen.extend(each.mul_(2).clone() if writes else each.clone() for each in late)

        fast, x = wrap(lambda x: (x.add_(1), record(), x.add_(1), record(), x.sin())[-1]), rand(4)
        for at in range(8):
            late.extend([x] * (at == 4))
            yield fast(x), x.clone()
        yield seen

    as_eager(program, replays=7)


@pytest.mark.parametrize("start", [0, 4])
def test_autograd_learns_of_its_write_to_an_argument(rand, start):
    def program(wrap):
        calls = itertools.count()
        scale = ug.eager(lambda x: x.mul_(2).sum() if next(calls) >= start else x.sum())
        fast = wrap(lambda x: scale(x[1:]) + 1)
        for x in batches(rand):
            with torch.enable_grad():
                loss = (rand(4).requires_grad_() * x).sum()
            yield fast(x), x
            try:
                loss.backward()
                yield "passed"
            except RuntimeError:
                yield "raised"

    as_eager(program, replays=7)


def test_a_carried_array_that_is_gone_during_the_break(rand):
    def program(wrap):
        s, note = SimpleNamespace(h=rand(4)), ug.eager(lambda: None)

        def step(x):
            h, s.h = s.h, None
            note()
            s.h = h + x

        fast = wrap(step)
        yield from ((fast(x), s.h) for x in batches(rand, 12))

    as_eager(program, replays=6)
