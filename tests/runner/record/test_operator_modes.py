"""An operator's kernel runs under the caller's modes, though unigraph is watching."""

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


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch._C._AutoDispatchBelowAutograd():
            return operators.halved(x * 0.5)


for name, kernel in {"slope": slope, "square": torch.square, "halved": torch.sin}.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
library.impl("halved", Halved.apply, "Autograd")


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", ["gram", "power", "slope", "halved"])
def test_autocast_conjugates_and_autograd_work_inside(device, rand, name, is_split):
    operator = getattr(operators, name)

    def program(wrap):
        fast = wrap(lambda x: operator(x.sin()) + 1)
        for _ in range(4):
            with torch.autocast(device.type, torch.bfloat16):
                yield fast(rand(4, 4))

    as_eager(program, replays=3, split_ops=[operator] * is_split)


@pytest.mark.paths("native")
@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_gradients_through_an_operator_without_a_backward_stay_eager(device, rand):
    def program(wrap):
        fast = wrap(lambda x: operators.square(x * 2).sum())
        for _ in range(3):
            with torch.enable_grad():
                yield torch.autograd.grad(fast(x := rand(4).requires_grad_()), x)

    with pytest.warns(ug.UnigraphWarning, match="register_autograd"):
        as_eager(program, replays=0)


COMPOSITES = {
    "einsum": lambda x: torch.einsum("ij,jk->ik", x, x),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "cdist": lambda x: torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist"),
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(
        x[None], x[None], x[None]
    ),
    "bilinear": lambda x: torch.nn.functional.bilinear(x, x, x.expand(2, 8, 8)),
    "vecdot": lambda x: torch.linalg.vecdot(z := torch.complex(x, x.sin()), z + 1),
    "hfft": lambda x: torch.fft.hfft(torch.complex(x, x.sin())),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COMPOSITES)
def test_pytorchs_composites_keep_autocast_and_conjugates(device, rand, name, mode):
    def program(wrap):
        fast = wrap(COMPOSITES[name])
        for _ in range(3):
            with mode(), torch.autocast(device.type, torch.bfloat16, enabled=name != "vecdot"):
                y = fast(rand(8, 8))
            yield y.clone()

    as_eager(program, replays=2)


def precise_gram(x):
    with torch.autocast(x.device.type, enabled=False):
        return gram(x)


for name, kernel in {"plain": gram, "ruled": gram, "switching": precise_gram}.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x, kernel=kernel: kernel(x), "CompositeImplicitAutograd")
for device_type in ("cpu", "cuda"):
    torch.library.register_autocast("unigraph_bodies::ruled", device_type, torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["plain", "ruled", "switching"])
def test_autocast_within_a_composite_is_followed_or_refused(device, rand, name, mode):
    def program(wrap):
        fast = wrap(lambda x: getattr(operators, name)(x + 1))
        for _ in range(3):
            with mode(), torch.autocast(device.type, torch.bfloat16):
                y = fast(rand(4, 4))
            yield y.clone()

    if (name, mode) == ("switching", torch.no_grad):
        with pytest.raises(ug.UnsupportedError, match="Keep to one block"):
            as_eager(program)
    else:
        as_eager(program, replays=2)


def test_a_disabled_autocast_block_around_a_composite_is_no_obstacle(device, rand):
    fast, x = ug.graphed(operators.plain), rand(4, 4)
    with torch.autocast(device.type, enabled=False):
        assert all(torch.equal(fast(x), gram(x)) for _ in range(3))
    assert fast.stats().replays == 2


def test_a_number_added_to_a_gradient_that_has_no_memory(rand):
    def program(wrap):
        weight = rand(4).requires_grad_()
        fast = wrap(lambda x: torch.autograd.grad((weight.sgn() * x).sum(), weight)[0] * 2 + 0.1)
        with torch.enable_grad():
            yield [fast(rand(4)) for _ in range(3)]

    as_eager(program, replays=0, fallback="silent")
