"""A backward that asks for some gradients shows no sign of the others."""

import pytest
import torch
from torch import nn

from twins import as_eager

pytestmark = pytest.mark.paths("native", "python")


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.count.add_(1)
        return gradient * 2, None


def hooked(h, count):
    h.register_hook(lambda gradient: (count.add_(1), gradient)[1])
    return h


BRANCHES = {
    "plain": lambda h, count: h,
    "a hook": hooked,
    "a custom Function": lambda h, count: Counted.apply(h, count),
    "no derivative": lambda h, count: torch.special.zeta(h.abs() + 2, 2.0),
}


@pytest.mark.parametrize("has_parts", [False, True])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_is_not_asked_for(rand, name, has_parts):
    def program(wrap):
        asked, other = (nn.Linear(4, 4).to(rand(1).device) for _ in range(2))
        count, branch, seen = rand(1).zero_(), BRANCHES[name], []
        other.weight.register_hook(lambda _: seen.append(1))

        def function(x):
            y = asked(x) * branch(other(x), count)
            return (other(x).sin(), y) if has_parts else (y,)

        fast = wrap(function)
        with torch.enable_grad():
            for step in range(12):
                total = sum(fast(rand(3, 4))).sum()
                if step % 3 == 2 and name != "no derivative":
                    total.backward()
                elif step % 2:
                    total.backward(inputs=[asked.weight])
                else:
                    yield torch.autograd.grad(total, asked.bias)
                yield count, len(seen), [e.grad for e in (*asked.parameters(), *other.parameters())]

    assert as_eager(program, replays=10).backward_replays >= 5


def test_a_module_hook_on_a_branch_that_is_not_asked_for(rand):
    def program(wrap):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(rand(1).device)
        fast, seen = wrap(model), []
        model[1].register_full_backward_hook(lambda *_: seen.append(1))
        with torch.enable_grad():
            for _ in range(5):
                yield torch.autograd.grad(fast(rand(3, 4)).sum(), model[2].weight), len(seen)

    as_eager(program, replays=4)
