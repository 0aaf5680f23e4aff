"""What it costs to need the host: a guarded read, a call that stays eager, and `generate`."""

import itertools
import statistics
import time

import torch
import transformers

import unigraph as ug
from programs import PROGRAMS
from timing import compare, verdict


def guarded_read():
    def plain(x):
        y = x.sin()
        y.abs().max().le(1)
        return y.cos()

    def guarded(x):
        y = x.sin()
        return y.cos() if y.abs().max().le(1) else y

    x = torch.randn(1024, device="cuda")
    fast = [ug.graphed(each, fallback="raise") for each in (plain, guarded)]
    guarded(x)
    whole, head, tail = (torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(whole):
        plain(x)
    with torch.cuda.graph(head):
        y = x.sin()
        test = y.abs().max().le(1)
    with torch.cuda.graph(tail):
        y.cos()
    ways = {
        "plain": lambda: fast[0](x),
        "guarded": lambda: fast[1](x),
        "eager": lambda: guarded(x),
        "whole": whole.replay,
        "split": lambda: (head.replay(), test.item(), tail.replay()),
    }
    times = compare(ways, torch.cuda.synchronize, calls=200, sync_each=True)
    plain_us, guarded_us, eager_us, whole_us, split_us = (times[name][0] for name in ways)
    print(
        f"A guarded read, synced: {guarded_us:.1f} us, {plain_us:.1f} without it, and eager "
        f"{eager_us:.1f} {verdict(guarded_us - plain_us <= 20)}; "
        f"by hand, with no copies, it adds {split_us - whole_us:.1f}"
    )


def staying_eager():
    layer, x = torch.nn.Linear(16, 16, device="cuda"), torch.randn(4, 16, device="cuda")

    factors = itertools.count()

    def noisy(x):
        return layer(x).tanh() * next(factors)  # no replay can advance an iterator

    fast = ug.graphed(noisy, fallback="silent")
    ways = {"graphed": lambda: fast(x), "eager": lambda: noisy(x)}
    ours, eager = (each[0] for each in compare(ways, torch.cuda.synchronize, calls=400).values())
    assert not fast.stats().replays
    met = verdict(ours <= 1.05 * eager + 10)
    print(f"A call that stays eager: {ours:.1f} us, and eager's own {eager:.1f} {met}")


def eager_program():
    """Turn by turn, since programs.py times eager first and the host's speed drifts."""
    name = "ode_adaptive"
    wraps = {"eager": lambda f: f, "graphed": lambda f: ug.graphed(f, fallback="silent")}
    times = {way: [] for way in wraps}
    for _ in range(3):
        runs = {way: seconds_of_turns(PROGRAMS[name], wrap) for way, wrap in wraps.items()}
        turns = list(zip(*runs.values(), strict=True))
        for way, column in zip(wraps, zip(*turns[len(turns) // 2 :], strict=True), strict=True):
            times[way] += column
    eager, ours = (statistics.median(each) * 1e3 for each in times.values())
    print(f"{name}: {ours:.1f} ms a turn, and eager {eager:.1f}; {ours / eager:.3f}")


def seconds_of_turns(program, wrap):
    turns = program(wrap)
    for seed in itertools.count():
        torch.manual_seed(seed)
        start = time.perf_counter()
        if next(turns, None) is None:
            return
        torch.cuda.synchronize()
        yield time.perf_counter() - start


def generate():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = transformers.LlamaConfig(
        num_hidden_layers=30, num_key_value_heads=3, vocab_size=49152, pad_token_id=0, **sizes
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    cache = transformers.StaticCache(config, max_cache_len=160)
    prompts = [torch.randint(3, 1000, (1, length), device="cuda") for length in (8, 12, 16)]

    def seconds(ids, tokens=128):
        cache.reset()
        start = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        text = model.generate(ids, past_key_values=cache, disable_compile=True, **lengths).tolist()
        return time.perf_counter() - start, text

    seconds(prompts[0], 2)
    eager, expected = seconds(prompts[-1])
    model.forward = ug.graphed(model.forward)
    (first, _), (second, _), (third, text) = map(seconds, prompts)
    print(
        f"generate, 128 tokens: eager {eager:.2f} s; graphed {first:.2f}, {second:.2f} and "
        f"{third:.2f} s for three prompts, {eager / second:.1f} times as fast on the second "
        f"{verdict(eager >= 5 * second)}; the same tokens: {text == expected}"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    eager_program()
    with torch.no_grad():
        guarded_read()
        staying_eager()
        generate()
