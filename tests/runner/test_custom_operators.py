"""A custom operator's kernel runs under the caller's modes, though unigraph is watching."""

import pytest
import torch

import unigraph as ug
from twins import as_eager

library = torch.library.Library("unigraph_bodies", "DEF")
operators = torch.ops.unigraph_bodies


@torch.library.custom_op("unigraph_bodies::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


@torch.library.custom_op("unigraph_bodies::power", mutates_args=())
def power(x: torch.Tensor) -> torch.Tensor:
    z = torch.complex(x, x + 1)
    return (z * z.conj()).real.clone()


def slope(x):
    with torch.enable_grad():
        return torch.autograd.grad((leaf := x.detach().requires_grad_()).sin().sum(), leaf)[0]


for name, kernel in {"slope": slope, "square": torch.square}.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", ["gram", "power", "slope"])
def test_autocast_conjugates_and_autograd_work_inside(device, rand, name, is_split):
    operator = getattr(operators, name)

    def program(wrap):
        fast = wrap(lambda x: operator(x.sin()) + 1)
        for _ in range(4):
            with torch.autocast(device.type, torch.bfloat16):
                yield fast(rand(4, 4))

    as_eager(program, replays=3, split_ops=[operator] * is_split)


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_gradients_through_an_operator_without_a_backward_stay_eager(device, rand):
    def program(wrap):
        fast = wrap(lambda x: operators.square(x * 2).sum())
        for _ in range(3):
            with torch.enable_grad():
                yield torch.autograd.grad(fast(x := rand(4).requires_grad_()), x)

    with pytest.warns(ug.UnigraphWarning, match="register_autograd"):
        as_eager(program, replays=0)
