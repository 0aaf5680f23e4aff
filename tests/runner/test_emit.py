"""A closed trace is captured again without the user's Python, and any other with it."""

import pytest
import torch

from twins import as_eager, calls, mlp, signed
from unigraph.runner.record.capture import Recorder
from unigraph.testing.programs import affine

pytestmark = pytest.mark.paths("parallel")


@pytest.fixture
def runs(monkeypatch):
    """One item for each capture that runs the user's Python."""
    seen, run = [], Recorder.run
    monkeypatch.setattr(Recorder, "run", lambda recorder: seen.append(1) or run(recorder))
    return seen


def branches(x):
    return (x * 2).sin().cumsum(-1) + (x + 1).cos().flip(-1)


def views_of_one_result(x):
    y = branches(x)
    return y[1:], y.T, y[0, 0], y[:0]


def writes_its_argument(x):
    x[1].mul_(2).add_(1)
    return branches(x), x


def draws(x):
    return branches(x + torch.rand_like(x)) * torch.randn_like(x)


def several_results(x):
    values, indices = branches(x).max(0)
    return values.exp() + indices, torch.cat([x, x * x]).sort(0)


def host_scalar(x, scale=torch.tensor(1.5)):  # noqa: B008
    return branches(x) * scale


@pytest.mark.parametrize(
    "function",
    [branches, views_of_one_result, writes_its_argument, draws, several_results, host_scalar],
)
@pytest.mark.parametrize("outputs", ["owned", "borrowed"])
def test_passes_run_no_python(rand, runs, function, outputs):
    def program(wrap):
        fast = wrap(function)
        for _ in range(5):
            yield fast(x := rand(3, 4)), x

    assert as_eager(program, replays=4, outputs=outputs).fused
    assert len(runs) == 1


def test_a_training_step_is_closed(rand, runs):
    def program(wrap):
        model = mlp(rand)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            loss = branches(model(x)).square().mean()
            loss.backward()  # it adds to the gradients that the last call left
            optimizer.step()
            return loss.detach()

        with torch.enable_grad():
            for _ in range(8):
                yield step(rand(3, 4)), [(each, each.grad) for each in model.parameters()]

    stats = as_eager(program, replays=5)
    assert stats.fused and len(runs) == stats.captures


def test_reads_of_one_number_are_closed(rand, runs):
    def program(wrap):
        total = rand(4)

        @wrap
        def step(x):
            total.mul_(0.5).add_(x)
            y = branches(x + torch.rand_like(x))
            if x.sum() > 0 and x[0] > 0:
                return (y.sin() * 2 + total).exp(), (y * y).sum().item(), total[1].item()
            return y.cos() - 1

        yield from calls(step, signed(rand, "++++-+--+-++--"), total)

    stats = as_eager(program, replays=10)
    # Each capture among tracers is confirmed by a plain one.
    assert stats.fused and stats.graphs == 2 and len(runs) == stats.captures + 1


def unseen_kernel(x):
    affine(y := branches(x), z := x.clone(), 2)
    return y.sin() * 2 + z


def changes_a_switch(x):
    torch.set_default_dtype(torch.float64)
    try:
        ones = torch.ones(256, device=x.device)
    finally:
        torch.set_default_dtype(torch.float32)
    return branches(x) + ones


def reads_a_list(x):
    y = branches(x)
    return y.sin() * 2, y[:2].tolist()


@pytest.mark.parametrize("function", [unseen_kernel, changes_a_switch, reads_a_list])
def test_an_open_trace_is_fused_by_running_its_python_again(rand, runs, function):
    def program(wrap):
        fast = wrap(function)
        yield [fast(rand(256)) for _ in range(5)]

    assert as_eager(program, replays=4).fused
    assert len(runs) > 1
