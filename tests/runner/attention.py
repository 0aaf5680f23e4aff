"""A model with an operator that cannot be captured: it reads a value on the host."""

import torch
from torch import Tensor, nn

calls = []


def _attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    calls.append(q.abs().max().item())
    out.copy_(torch.softmax(q @ k.mT / calls[-1], -1) @ v)


attention = torch.library.custom_op(
    "unigraph_test::attention", _attend, mutates_args=["out"], tags=(torch.Tag.cudagraph_unsafe,)
)
plain_attention = torch.library.custom_op(
    "unigraph_test::plain_attention", _attend, mutates_args=["out"]
)


class Block(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.norm, self.qkv, self.mix = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.operator = operator

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        out = torch.empty_like(x)
        self.operator(q, k, v, out)
        return x + self.mix(out)


class TwoBlocks(nn.Sequential):
    def __init__(self, operator):
        super().__init__(Block(operator), Block(operator))
