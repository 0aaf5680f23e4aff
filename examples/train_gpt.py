"""Trains a small GPT to count, three ways, and compares their losses.

python examples/train_gpt.py                         # on a GPU
UNIGRAPH_BACKEND=cpu python examples/train_gpt.py    # rehearsed on the host
"""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import unigraph as ug


class Size(NamedTuple):
    vocabulary: int = 512
    width: int = 256
    layers: int = 6
    heads: int = 4
    length: int = 128
    batch: int = 8


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        width, self.heads = size.width, size.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down, nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.zeros(size.length, size.width))
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary))

    def forward(self, ids, targets):
        logits = self.head(self.blocks(self.tokens(ids) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def adamw(model, device):
    """A graph can hold an optimizer whose step count and rate are on the device."""
    on_device = {"capturable": True} if device.type == "cuda" else {"fused": True}
    return torch.optim.AdamW(model.parameters(), torch.tensor(3e-3, device=device), **on_device)


def batch_of(size, device):
    starts = torch.randint(size.vocabulary, (size.batch, 1), device=device)
    ids = (starts + torch.arange(size.length, device=device)) % size.vocabulary
    return ids, (ids + 1) % size.vocabulary


def train(way, size, steps, device):
    """`way` is what to graph: the "module", the whole "step", or nothing."""
    torch.manual_seed(0)
    model = GPT(size).to(device)
    optimizer = adamw(model, device)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: math.cos(1.5 * at / steps))
    if way == "module":
        model = graphed = ug.graphed(model)

    def step(ids, targets):
        optimizer.zero_grad()
        loss = model(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if way == "step":
        step = graphed = ug.graphed(step)
    losses = []
    for _ in range(steps):
        losses.append(step(*batch_of(size, device)))
        schedule.step()  # outside the graph: it counts on the host
    return torch.stack(losses), None if way == "eager" else graphed.stats()


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    size = Size() if on_gpu else Size(32, 32, 2, 2, 16, 4)
    expected, _ = train("eager", size, 200, device)
    print(f"eager: the loss falls from {expected[0]:.3f} to {expected[-1]:.3f}")
    for way in ("module", "step"):
        losses, stats = train(way, size, 200, device)
        gap = (losses - expected).abs().max()
        print(f"graphed {way}: {stats.replays} replays, at most {gap:.1e} from eager's loss")
