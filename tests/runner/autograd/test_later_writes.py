"""A write to a saved tensor, between a forward and its backward, has eager's outcome."""

import pytest
import torch
from torch import nn
from torch.autograd import grad

import unigraph as ug
from twins import as_eager

pytestmark = pytest.mark.paths("native", "python")


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return "raised"


def program_of(rand, use, make=lambda x: x, start=0):
    def program(wrap):
        first, second = (nn.Linear(4, 4).to(rand(1).device) for _ in range(2))
        fast = wrap(lambda x, unsaved: second(first(x).tanh() + unsaved).exp())
        with torch.enable_grad():
            for _ in range(start):
                fast(make(rand(3, 4)), rand(3, 4))
            for _ in range(6 - start):
                x, unsaved = make(rand(3, 4)), rand(3, 4)
                yield outcome(use, x, unsaved, fast(x, unsaved), first.weight, second.weight)

    return program


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "broadcast": lambda x: x[0].expand(3, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_through_data_is_seen(rand, layout):
    def use(x, unsaved, y, first, second):
        x.data[0].clamp_(-0.1, 0.1), unsaved.zero_()
        return grad(y.sum(), [first, second])

    stats = as_eager(program_of(rand, use, LAYOUTS[layout]), replays=5)
    assert stats.backward_replays == 4 and not stats.reasons


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("written", ["argument", "result"])
def test_any_other_write_is_an_error(rand, written, create_graph):
    def use(x, unsaved, y, first, second):
        (x if written == "argument" else y).mul_(2)
        return grad(y.sum(), [first, second], create_graph=create_graph)

    assert not as_eager(program_of(rand, use, start=5 * create_graph), replays=5).reasons


def test_a_write_before_a_second_derivative_is_an_error(rand):
    def use(x, unsaved, y, first, second):
        (slope,) = grad(y.sum(), first, create_graph=True)
        with torch.no_grad():
            second.mul_(0.5)
        return grad(slope.square().sum(), first)

    as_eager(program_of(rand, use, start=5), replays=5, fallback="silent")


def test_a_write_that_the_backward_does_not_get_to_is_no_error(rand):
    def use(x, unsaved, y, first, second):
        x.mul_(2)
        return grad(y.sum(), second)

    with pytest.warns(ug.UnigraphWarning, match="has been written"):
        as_eager(program_of(rand, use), replays=5)


def test_a_borrowed_argument_may_expire_before_the_backward(rand):
    def program(wrap):
        fast = wrap(layer := nn.Linear(4, 4).to(rand(1).device))
        encode = wrap(torch.sin, outputs="borrowed")
        with torch.enable_grad():
            for _ in range(6):
                y = fast(encode(rand(3, 4))[1:])
                encode(rand(3, 4))
                yield grad(y.sum(), layer.weight)

    as_eager(program, replays=5)


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(4, 4, 1), lambda: nn.Linear(4, 4)])
def test_a_parameter_that_gets_other_data_before_the_backward(rand, make):
    """A convolution saves its weight, and so reads the new data. A linear layer saves a view."""

    def program(wrap):
        model = nn.Sequential(make(), nn.LayerNorm(4), make()).to(rand(1).device)
        fast = wrap(model)
        for call in range(14):
            model.zero_grad()
            with torch.enable_grad():
                loss = fast(rand(4, 4)).square().sum()
            if call == 6:
                for each in model.parameters():
                    each.data = each.data.clamp(-0.1, 0.1)
            loss.backward()
            yield [each.grad for each in model.parameters()]

    expected = pytest.warns(ug.UnigraphWarning, match="has been written since")
    with expected, torch.backends.cudnn.flags(enabled=False):
        as_eager(program, replays=8)
