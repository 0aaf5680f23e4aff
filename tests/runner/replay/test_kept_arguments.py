"""An eager function that keeps an argument in some replays, and not in the warm-up."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import unigraph as ug
from twins import as_eager, exactly, mlp

pytestmark = pytest.mark.paths("native", "python")

KEPT = {
    "itself": lambda row: row["h"],
    "detached": lambda row: row["h"].detach(),
    "a view of that": lambda row: row["h"].detach()[1:].T,
    "its bytes": lambda row: row["h"].view(torch.uint8)[1],
    "in an object": lambda row: SimpleNamespace(h=row["h"][0]),
    "the caller's array": lambda row: row["pair"][0][1:],
    "the dict": lambda row: row,
    "a tuple in it": lambda row: row["pair"],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEPT)
def test_what_is_kept_sees_later_writes_and_no_later_replay(rand, name, mode):
    def program(wrap):
        kept, calls = [], itertools.count(1)

        @ug.eager
        def log(row):
            if next(calls) % 20 == 4:
                kept.append(KEPT[name](row))
            return row["h"][0], row["h"] * 2

        def function(x):
            h = x.sin()
            first, double = log({"h": h, "pair": (x, h.cos())})
            return h.add_(1), first + double

        fast = wrap(function)
        with mode():
            for _ in range(27):
                h, total = fast(x := rand(4, 4)[1:])
                yield exactly((h.mul_(2), x.add_(3), total, kept))

    assert as_eager(program, replays=24).captures == 1


@pytest.mark.parametrize("also", ["raises", "returns another shape"])
def test_an_argument_is_kept_by_a_call_that_stops_anyway(rand, also):
    def program(wrap):
        kept, calls = [], itertools.count(1)

        @ug.eager
        def check(h):
            if is_due := next(calls) == 4:
                kept.append(h[1:])
            if is_due and also == "raises":
                raise ValueError(h)
            return h[: 2 + is_due]

        fast = wrap(lambda x: check(x.sin()).sum())
        for _ in range(7):
            try:
                yield fast(rand(4))
            except ValueError as error:
                kept.append(error.args[0])
        yield kept

    as_eager(program, replays=5)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizers_hook_keeps_a_gradient(rand, when, set_to_none):
    def program(wrap):
        model, kept, steps = mlp(rand), [], itertools.count(1)
        optimizer = torch.optim.Adam(model.parameters())

        def record(*_):
            if next(steps) % 20 == 8:
                kept.extend([model[0].weight.grad.detach(), model[2].bias.grad])

        getattr(optimizer, f"register_step_{when}_hook")(record)

        def step(x):
            optimizer.zero_grad(set_to_none)
            model(x).square().mean().backward()
            optimizer.step()

        fast = wrap(step)
        with torch.enable_grad():
            for _ in range(31):
                fast(rand(3, 4))
                yield exactly((kept, list(model.parameters())))

    as_eager(program, replays=24)


def test_an_address_that_numpy_keeps_is_an_error(rand):
    if not rand(1).is_cpu:
        pytest.skip("NumPy shares only the host's memory")
    seen = []
    later = ug.eager(lambda h: seen.append(h.numpy() if len(seen) == 3 else None))
    fast = ug.graphed(lambda x: later(x + 1) or x.sin(), fallback="silent")
    for _ in range(3):
        fast(rand(4))
    with pytest.raises(ug.CaptureError, match="kept an array"):
        fast(rand(4))
