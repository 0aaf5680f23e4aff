"""Generated programs whose sizes grow and shrink give eager's values, layouts and aliasing."""

import random

import pytest
import torch

import unigraph as ug

pytestmark = pytest.mark.paths("native")
WIDTH = 6

# a, b and c have one shape at every size. The rows of p and q depend on n, which is a size.
FIXED = [
    "{a} = ({a} * 0.5 + {b}).tanh()",
    "{a} = {b} @ weight",
    "{a} = {b}.flip(0).mT.contiguous().mT",
    "{a} = {b}[:]",
    "{a} = {b} + 1; {a}[0].mul_({c}[1])",
    "{a} = {b} + {p}.sum(0)",
    "{a} = {b} + {p}[-{k}:].sum() - {q}[{k}:].sum()",
    "{a} = {b} / ({p}.shape[0] + 1) + {q}.numel() % {k}",
    "{a} = {b} + torch.arange(n, device=x.device).sum() / 99",
    "{a} = {b} + {c}[:, : n % {k}].sum()",
    "{a} = {b} * 2; {a}[:, : n % {k}] = 1",
    "{a} = {b} * 2; {a}[n % 2].add_({p}.sum())",
    "{a} = {b} + 1 if n > {k} + 3 else {b}",
    "{a} = {b} + max({p}.size(0), {k})",
    "{a} = {b} + {p}.sum().item() / 9",
    "{a} = torch.cat(({p}, {b}))[-2:]",
]
CHANGING = [
    "{p} = torch.cat(({q}, {a}))",
    "{p} = {q} * {a}[0]",
    "{p} = {q}[-{k}:]",
    "{p} = {q}[{k}:]",
    "{p} = {q}[::2]",
    "{p} = {a}[:1].expand(n, -1)",
    "{p} = {a}.repeat(n, 1)",
    "{p} = {q}.mT.reshape(-1, WIDTH)",
    "{p} = {q}.sin(); {p}[: n // 2].neg_()",
    "{p} = {q} + 1; {p}[-1:] += {a}[1]",
    "{p} = table[:n]",
    "{p} = {q}[{q}[:, 0] > 0]",
]
UNLISTED = ["{a} = {b} + len({p})", "for _ in range(n % 3): {a} = {a} + 1"]


def source_of(rng, is_batch):
    """A step with a cache is mostly work of a fixed size, and one with a batch is not."""
    lines = ["n = past.shape[0]", "a, b, c, p, q = x + 1, x * 2, x, past * 2, past"]
    padding = "{p} = {p} + {p}.sin() * 0.1" if is_batch else "{a} = {a} + {a}.sin() * 0.1"
    kinds = [e for e in FIXED * 2 + CHANGING * 2 if not (is_batch and ("item" in e or "> 0" in e))]
    chosen = rng.choices(kinds, k=8) + [padding] * 22 + rng.sample(UNLISTED, rng.random() < 0.1)
    for each in rng.sample(chosen, len(chosen)):
        names = zip("abcpq", rng.choices("abc", k=3) + rng.choices("pq", k=2), strict=True)
        lines.append(each.format(k=rng.randint(2, 7), **dict(names)))
    lines.append("return a, b, c, p, q, p.shape, n * 2")
    return "def step(x, past):\n" + "".join(f"    {each}\n" for each in lines)


def described(values):
    """Each array's bits and layout, and the first array whose memory it shares."""
    owners = {}
    for at, each in enumerate(values):
        if not torch.is_tensor(each):
            yield type(each), each
            continue
        steps = [step for size, step in zip(each.shape, each.stride(), strict=True) if size > 1]
        owner = owners.setdefault(each.untyped_storage().data_ptr(), at) if each.numel() else None
        yield each.dtype, each.shape, each.numel() and steps, owner, repr(each.tolist())


def replays_of(seed, rand):
    rng, is_batch = random.Random(seed), seed % 3 == 0
    state = {"weight": rand(WIDTH, WIDTH) / 3, "table": rand(9, WIDTH)}
    names = {"__name__": "generated", "torch": torch, "WIDTH": WIDTH, **state}
    exec(source := source_of(rng, is_batch), names)
    step, fast = names["step"], ug.graphed(names["step"], fallback="silent")
    start = rng.randint(3, 9)
    later = [*rng.sample(range(13), 3), 0, 1]
    sizes = [*range(start, start + 8), *later * 3]
    ours, theirs = [], []
    for size in sizes:
        x, past = rand(2, WIDTH), rand(size, WIDTH)
        for results, function in ((ours, fast), (theirs, step)):
            args = x.clone(), past.clone()
            results.append((*args, *state.values(), *function(*args)))
    for size, one, other in zip(sizes, ours, theirs, strict=True):  # after all later replays
        assert list(described(one)) == list(described(other)), f"seed {seed}, at {size}:\n{source}"
    return fast.stats().replays


def test_generated_programs(rand):
    replays = [replays_of(seed, rand) for seed in range(18)]
    assert sum(each >= 6 for each in replays) >= 12, replays
