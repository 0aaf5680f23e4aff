"""Operators that take another formula under a dispatch mode have eager's bits, from call one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import unigraph as ug
from twins import as_eager


def gradient(loss, x, **options):
    return torch.autograd.grad(loss, x, **options)[0]


def with_zeros(x):
    return x * (x.abs() > 0.05)


def smoothed(x):
    target = x.detach().argmax(1)
    weight = x.detach()[0].abs() + 0.1
    return F.cross_entropy(x, target.masked_fill(target < 9, -100), weight, label_smoothing=0.1)


def filled_in_place(x):
    y = x * 2
    y[1:].masked_fill_(y[1:] > 0, x[0, 0])
    return y.sin()


LOSSES = {
    "prod": lambda x: (1 + x / 8).prod(),
    "prod along an axis": lambda x: (1 + x / 8).prod(1),
    "prod with zeros": lambda x: with_zeros(x[:, :4]).prod(1),
    "cumprod": lambda x: (1 + x / 8).cumprod(1),
    "cumprod with zeros": lambda x: with_zeros(x).cumprod(1),
    "cumprod in place": lambda x: (1 + x / 8).cumprod_(0),
    "masked_fill's value": lambda x: x.masked_fill(x > 0, x[0, 0]).sin() * x,
    "masked_fill_ on a view": filled_in_place,
    "max": lambda x: -x.max(),
    "smoothed cross entropy": smoothed,
    "a constant batch of one": lambda x: x.detach().view(1, 25, 40) @ x.view(5, 40, 5),
    "checkpointed": lambda x: checkpoint(torch.prod, 1 + x / 8, use_reentrant=False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_step(rand, name):
    def step(x):
        y = LOSSES[name](x := x.detach().requires_grad_())
        return y.detach(), gradient(y.sin().sum(), x).view(torch.int32)

    def program(wrap):
        fast = wrap(step)
        with torch.enable_grad():
            yield [fast(rand(25, 40)) for _ in range(5)]

    as_eager(program, replays=4)


@pytest.mark.paths("native")
@pytest.mark.parametrize("name", [each for each in LOSSES if each != "checkpointed"])
def test_a_module(rand, name):
    def program(wrap):
        fast = wrap(LOSSES[name])
        with torch.enable_grad():
            for _ in range(5):
                y = fast(x := rand(25, 40).requires_grad_())
                yield y.detach(), gradient(y.sin().sum(), x).view(torch.int32)

    assert as_eager(program, replays=4).backward_replays == 3


@pytest.mark.paths("native")
@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_a_gradient_that_is_differentiated_again_runs_eagerly(rand, name):
    def step(x):
        y = LOSSES[name](x := x.detach().requires_grad_())
        return gradient((gradient(y.sum(), x, create_graph=True).square() + y).sum(), x)

    def program(wrap):
        fast = wrap(step)
        with torch.enable_grad():
            yield [fast(rand(6, 7)) for _ in range(4)]

    with pytest.warns(ug.UnigraphWarning, match=f"gradients pass through.*{name}"):
        as_eager(program, replays=0)


def pinv_under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch.linalg.pinv(x)


FUNCTIONS = {
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x @ x.T),
    "eigvals": lambda x: torch.linalg.eigvals(x * 2).abs(),
    "svdvals": lambda x: torch.linalg.svdvals(x * 2),
    "spectral norm": lambda x: torch.linalg.matrix_norm(x * 2, 2),
    "pinv under autocast": pinv_under_autocast,
    "a batch of one, left": lambda x: x.view(1, 40, 40) @ x.view(8, 40, 5),
    "a batch of one, right": lambda x: x.view(8, 5, 40) @ x.view(1, 40, 40),
    "a wider bias": lambda x: F.linear(x.view(8, 5, 40).transpose(0, 1), x, x[0].double()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_inference(rand, name, mode):
    def program(wrap):
        fast = wrap(FUNCTIONS[name])
        for _ in range(4):
            with mode():
                y = fast(rand(40, 40))
            yield y.clone()

    as_eager(program, replays=3)


@pytest.mark.paths("native")
def test_the_users_own_mode_still_sees_each_operator(rand):
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    def function(x):
        with Listing():
            return torch.linalg.svdvals(x)

    ug.graphed(function)(rand(4, 4)), function(rand(4, 4))
    assert seen.count("aten::_linalg_svd") == 2


@pytest.mark.paths("native")
def test_a_loss_that_depends_on_a_phase_raises_as_in_eager(rand):
    def step(x):
        z = torch.complex(x, x.T).requires_grad_()
        return gradient(torch.linalg.svd(z).U.imag.sum(), z)

    for function in (step, ug.graphed(step)):
        with torch.enable_grad(), pytest.raises(RuntimeError, match="phase"):
            function(rand(4, 4))
