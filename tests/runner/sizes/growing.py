"""Small models whose sizes change from call to call."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 8


class Cache:
    def __init__(self, layers, device):
        self.keys = [torch.zeros(1, 1, WIDTH, device=device) for _ in range(layers)]
        self.seen = 1

    def add(self, layer, key):
        self.keys[layer] = torch.cat((self.keys[layer], key), 1)
        return self.keys[layer]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.both = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.feed = nn.Sequential(
            *(e for _ in range(10) for e in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
        )

    def forward(self, x, add):
        query, key = self.both(self.norm(x)).chunk(2, -1)
        keys = add(key)
        x = x + (query @ keys.transpose(1, 2)).softmax(-1) @ keys
        return x + self.feed(x)


class Decoder(nn.Module):
    """`extra(x, keys)` is a test's own work, after each layer."""

    def __init__(self, extra=None, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.extra = extra or (lambda x, keys: x)

    def forward(self, x, cache):
        for at, layer in enumerate(self.layers):
            x = layer(x, lambda key, at=at: cache.add(at, key))
            x = self.extra(x, cache.keys[at])
        cache.seen += x.shape[1]
        return x

    def run(self, tokens):
        cache = Cache(len(self.layers), tokens[0].device)
        return torch.cat([self(each, cache) for each in tokens], 1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        x = x + torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[1]
        for layer in self.layers:
            x = layer(x, lambda key: key)
        return functional.normalize(x.view(x.shape[0], -1, WIDTH).mean(1))


def decoding(rand, model, fast, steps=24):
    """Yields each step's result and cache."""
    cache = Cache(len(model.layers), rand(1).device)
    for _ in range(steps):
        yield fast(rand(1, 1, WIDTH), cache), cache.seen, *cache.keys
