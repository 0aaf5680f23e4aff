"""A capture that fails, what `explain` says of it, and the graph after the fix."""

import torch

import unigraph as ug

device = "cuda" if torch.cuda.is_available() else "cpu"
ug.set_backend("torch" if device == "cuda" else "cpu")
weight = torch.randn(512, 512, device=device)


def step(x, history, limit=4.0):
    h = x @ weight
    if h.abs().max() > limit:
        h = h / 2
    history[0] = h[h > 0].mean()
    return h.sin() + h.cos()


def fixed(x, history, limit=4.0):
    h = x @ weight
    h = torch.where(h.abs().max() > limit, h / 2, h)
    history[0] = h.relu().sum() / (h > 0).sum()
    return h.sin() + h.cos()


x, history = torch.randn(64, 512, device=device), torch.zeros(8, device=device)
expected = step(x, history)
try:
    with ug.graph(ug.CUDAGraph()):
        step(x, history)
except ug.CaptureError as error:
    print(error, end="\n\n")
print(ug.explain(step, x, history, limit=4.0), end="\n\n")
print(ug.explain(fixed, x, history).costs, end="\n\n")

g = ug.CUDAGraph()
g.enable_debug_mode()
with ug.graph(g):
    y = fixed(x, history)
print(g.profile())
assert torch.equal(y, expected)
