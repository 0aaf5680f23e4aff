"""`generate` with its default cache, through a wrapper: python benchmarks/generate.py [MODEL ...]

Each way generates from four prompts of different lengths, after eager has met every length. The
first prompt includes all set-up. `--peer` adds transformers' static cache, compiled, which has an
untimed round first. `--long` measures the memory of a long answer, and `--static` times a static
cache on ever longer prompts.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import torch
import transformers

import models
import unigraph as ug
from timing import turn

TOKENS = 128
CONFIGS = {
    "llama": models.llama_config,
    "qwen": lambda: transformers.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
    ),
}


def build(name):
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).bfloat16().eval()


def generate(model, ids, tokens=TOKENS, **options):
    """Return the seconds that a prompt takes, and its logits."""
    counts = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **counts, **outputs, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.stack(out.logits)


def compare(name, with_peer):
    model = build(name)
    prompts = [torch.randint(3, 999, (1, length), device="cuda") for length in (20, 31, 25, 22)]
    generate(model, prompts[0], TOKENS + 12)
    generate(model, prompts[1], 1), generate(model, prompts[2], 1), generate(model, prompts[3], 1)
    with turn():
        eager = [generate(model, ids) for ids in prompts]
    baseline = statistics.median(seconds for seconds, _ in eager)
    print(f"{name}: eager {1e3 * baseline / TOKENS:.2f} ms a token", flush=True)
    ways = {"graphed": (ug.graphed(model), {}), "optimize": (ug.graphed(model, optimize=True), {})}
    if with_peer:
        ways["static cache, compiled"] = model, {"cache_implementation": "static"}
    for way, (wrapped, options) in ways.items():
        ready = ""
        if options:  # outside a turn, which would keep others waiting for the compiler
            seconds = sum(generate(wrapped, ids, **options)[0] for ids in prompts)
            ready = f", after {seconds:.0f} s for a first round"
        with turn():
            runs = [generate(wrapped, ids, **options) for ids in prompts]
        is_same = all(torch.equal(a[1], b[1]) for a, b in zip(runs, eager, strict=True))
        gains = ", ".join(f"{baseline / seconds:.2f}" for seconds, _ in runs)
        bits = "eager's bits" if is_same else "other bits"
        print(f"  {name}, {way}: {gains} times eager{ready}; {bits}", flush=True)
        assert is_same or options, wrapped.stats()


def long_answer(name, tokens=2000):
    """Print the peak of allocated memory, as a ratio to eager's plus the pool."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan for each of the lengths
    model, ids = build(name), torch.randint(3, 999, (1, 20), device="cuda")
    fast, counts = ug.graphed(model), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    generate(fast, ids)
    captures, peaks, answers = fast.stats().captures, [], []
    for each in (model, fast):
        torch.cuda.reset_peak_memory_stats()
        answers.append(each.generate(ids, pad_token_id=0, **counts))
        peaks.append(torch.cuda.max_memory_allocated() / 2**20)
    assert torch.equal(*answers)
    pool, new = fast.stats().bytes / 2**20, fast.stats().captures - captures
    print(
        f"{name}, {tokens} tokens: eager {peaks[0]:.0f} MiB, graphed {peaks[1]:.0f} and a pool of "
        f"{pool:.0f}, so {(peaks[1] + pool) / (peaks[0] + pool):.2f}; {new} new captures"
    )


def static_cache(name, tokens=32):
    model, static = build(name), {"cache_implementation": "static", "disable_compile": True}
    prompts = [torch.randint(3, 999, (1, length), device="cuda") for length in range(20, 26)]
    runs = []
    for each in (model, model, fast := ug.graphed(model)):  # the first round meets each length
        vars(model).pop("_previous_max_cache_length", None)  # or each would get the longest cache
        with turn() if runs else nullcontext():
            runs.append([generate(each, ids, tokens, **static) for ids in prompts])
    pairs = list(zip(*runs[1:], strict=True))
    assert all(torch.equal(a[1], b[1]) for a, b in pairs)
    gains = ", ".join(f"{a[0] / b[0]:.2f}" for a, b in pairs)
    print(f"{name}, static cache: {gains} times eager, after {fast.stats().captures} captures")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CONFIGS), metavar="MODEL")
    for flag in ("--peer", "--long", "--static"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    for name in arguments.models:
        if arguments.long:
            long_answer(name)
        elif arguments.static:
            static_cache(name)
        else:
            compare(name, arguments.peer)


if __name__ == "__main__":
    main()
