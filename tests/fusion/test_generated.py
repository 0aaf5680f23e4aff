"""Generated expressions over views, with writes in place. On the host, g++ runs the kernels."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from fused import as_eager_when_fused
from unigraph.fusion import lowering

SEEDS = int(os.environ.get("FUSION_SEEDS", "24"))
DTYPES = torch.float32, torch.float32, torch.bfloat16, torch.int32, torch.float64


def view_of(x, choose):
    axis = choose.randrange(x.ndim)
    size = x.shape[axis]
    length = choose.choice([size, max(size - 1, 1), max(size // 2, 1)])
    return choose.choice(
        [
            lambda: x,
            lambda: x,
            lambda: x.transpose(axis, -1),
            lambda: x.narrow(axis, choose.randint(0, size - length), length),
            lambda: x[..., ::2],
            lambda: x.reshape(-1, x.shape[0]),
            lambda: x.select(axis, -1).unsqueeze(axis),
        ]
    )()


def partner_of(x, arrays, choose):
    """Some array's elements, in a shape that broadcasts to that of `x`."""
    fitting = [each for each in arrays if each.numel() >= x.numel()]
    y = choose.choice(fitting) if fitting else x
    if y.ndim == x.ndim and all(map(int.__ge__, y.shape, x.shape)):
        for axis, size in enumerate(x.shape):
            y = y.narrow(axis, choose.randint(0, y.shape[axis] - size), size)
    else:
        y = y.flatten()[-x.numel() :].view(x.shape)
    return y.narrow(choose.randrange(y.ndim), 0, 1) if choose.random() < 0.2 else y


def program(seed, *given):
    """Its sums are of whole numbers, so that their order does not matter on the host."""
    choose, arrays = random.Random(seed), list(given)
    for _ in range(choose.randint(4, 14)):
        x = view_of(choose.choice(arrays[-3:] if choose.random() < 0.7 else arrays), choose)
        y, axis = partner_of(x, arrays, choose), choose.randrange(x.ndim)
        is_apart = x.untyped_storage() is not y.untyped_storage()
        whole = lambda x=x: x.float().clamp(-9, 9).floor().contiguous()  # noqa: E731
        steps = [
            lambda x=x, y=y: x + y,
            lambda x=x, y=y: x - y * 2,
            lambda x=x, y=y: torch.where(x < y, -x, y),
            lambda x=x: x.to(choose.choice(DTYPES)).abs(),
            lambda x=x, axis=axis: torch.cat([-x, x.narrow(axis, 0, 1), x], axis),
            lambda x=x, axis=axis: torch.stack([x, x + 1], axis).flatten(axis, axis + 1),
            lambda x=x, axis=axis: x.roll(choose.randint(-9, 9), axis),
            lambda x=x: F.pad(x, (choose.randint(0, 4), choose.randint(0, 4)), value=5),
            lambda x=x, y=y, whole=whole: y + whole().sum(-1, keepdim=True),
            lambda x=x: x.flip(0),  # which is not fused
            lambda x=x: x.add_(1),
            lambda x=x: x.fill_(2),
            lambda x=x, y=y: x.add_((y * 2).to(x.dtype)),
            lambda x=x, y=y, is_apart=is_apart: x.copy_(y if is_apart else y.clone()),
        ]
        arrays.append(choose.choice(steps)())
    return [each * 1 for each in choose.sample(arrays, 2)] + [arrays[-1].contiguous()]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_generated_program(device, monkeypatch, emulation, seed):
    choose = random.Random(seed)
    if seed % 2:  # so that small arrays take the vector and strided forms too
        monkeypatch.setattr(lowering, "SMALL", 8)
    shape = choose.choice([(4, 16), (2, 3, 8), (5, 7), (3, 64), (2, 2, 4, 4), (1, 24)])
    arrays = [(torch.randn(shape, device=device) * 4).to(choose.choice(DTYPES)) for _ in range(3)]
    fast = as_eager_when_fused(lambda *given: program(seed, *given), *arrays)
    assert fast.stats().fused
