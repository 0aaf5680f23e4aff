"""Checkpointing inside a graphed function, around it, and in a whole step."""

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

from twins import as_eager


@pytest.fixture
def device(torch_device):
    return torch_device


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "outside", "step"])
def test_checkpointing(device, rand, dropout, reentrant, where):
    def program(wrap):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout), nn.Tanh()).to(device)
        inner = wrap(model) if where == "outside" else model

        def loss(x):
            return checkpoint(inner, x.detach().requires_grad_(), use_reentrant=reentrant).sum()

        forward = wrap(loss) if where == "inside" else loss
        step = lambda x: forward(x).backward()  # noqa: E731
        step = wrap(step) if where == "step" else step
        for _ in range(5):
            step(rand(3, 4))
            yield [each.grad for each in model.parameters()]

    draws = "it draws random numbers under checkpointing" if dropout else None
    reason = {
        ("inside", False): draws or "it needs the gradient of a tensor that is not an argument",
        ("inside", True): "it uses reentrant checkpointing",
        ("outside", False): "it is called under checkpointing",
        ("outside", True): None,
        ("step", False): draws,
        ("step", True): draws,
    }[where, reentrant]
    stats = as_eager(program, replays=None, fallback="silent")
    assert stats.replays == (0 if reason else 8 if where == "outside" else 3)
    assert [each[: len(reason or "")] for each in stats.reasons] == ([reason] if reason else [])
