"""`optimize=True` beside a hand-written graph: python benchmarks/fusion.py [--peer] [WORK ...]

With --proofs, it measures what proving Llama's rules costs, and a release that it has never seen.
"""

import argparse
import logging
import logging.handlers
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

import models
import unigraph as ug
from peers import by_hand, ours
from timing import compare, turn, verdict


def tokens(*shape):
    return torch.randint(1000, shape, device="cuda")


def llama(*shape):
    return models.llama()[0], [tokens(*shape)]


def llama_training():
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=6, vocab_size=1000, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().bfloat16()

    @torch.enable_grad()
    def gradient(ids):
        loss = model(ids, use_cache=False).logits.float().pow(2).mean()
        return torch.autograd.grad(loss, list(model.parameters()))[1]

    return gradient, [tokens(4, 64)]


def gpt2():
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).bfloat16().eval()
    return lambda ids: model(ids, use_cache=False).logits, [tokens(1, 16)]


def lstm():
    w, u = (torch.randn(256, 1024, device="cuda") / 16 for _ in range(2))

    def run(xs):
        h = c = torch.zeros(8, 256, device="cuda")
        for x in xs:
            i, f, g, o = (x @ w + h @ u).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h

    return run, [torch.randn(32, 8, 256, device="cuda")]


def stencil():
    start = torch.randn(2048, 2048, device="cuda")

    def run():
        u = start
        for _ in range(8):
            inner = u[1:-1, 1:-1]
            u = inner + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
        return u

    return run, []


def lorenz():
    start = [torch.randn(4096, device="cuda") for _ in range(3)]

    def slope(x, y, z):
        return 10 * (y - x), x * (28 - z) - y, x * y - 2.6667 * z

    def moved(state, slopes, step):
        return [each + step * rate for each, rate in zip(state, slopes, strict=True)]

    def run():
        state = start
        for _ in range(10):
            a = slope(*state)
            b = slope(*moved(state, a, 0.005))
            c = slope(*moved(state, b, 0.005))
            d = slope(*moved(state, c, 0.01))
            total = [p + 2 * q + 2 * r + s for p, q, r, s in zip(a, b, c, d, strict=True)]
            state = moved(state, total, 0.01 / 6)
        return torch.stack(state)

    return run, []


WORKS = {
    "llama": ("Llama 135M, one token", lambda: llama(1, 1), 0.46),
    "llama_batch": ("Llama 135M, 8 x 256 tokens", lambda: llama(8, 256), 0.65),
    "llama_training": ("Llama, forward and backward", llama_training, 0.62),
    "gpt2": ("GPT-2, 16 tokens", gpt2, 0.82),
    "lstm": ("LSTM cell, 32 steps", lstm, 0.40),
    "stencil": ("Heat stencil, 8 steps", stencil, None),  # within 1.1 of reduce-overhead
    "lorenz": ("Lorenz, 10 steps of RK4", lorenz, 0.02),
}


def until_fast(way, sample):
    start = time.perf_counter()
    for _ in range(3):
        way(*sample)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(name, with_peer):
    title, build, target = WORKS[name]
    torch.manual_seed(0)
    function, sample = build()
    # The results stay where the graph leaves them, as they do by hand.
    ways = {"hand": by_hand(function, sample, foreach=False)}
    ways["ours"] = fast = ours(function, optimize=True, outputs="borrowed")
    if with_peer:
        # It gets a model of its own, since it keeps a history that no later capture could use.
        torch.manual_seed(0)
        ways["peer"] = torch.compile(build()[0], mode="reduce-overhead")
    ready = {each: until_fast(way, sample) for each, way in ways.items()}
    expected = ways["hand"](*sample)
    is_equal = {each: torch.equal(way(*sample), expected) for each, way in ways.items()}
    calls = {each: lambda way=way: way(*sample) for each, way in ways.items()}
    times = {k: t[0] for k, t in compare(calls, torch.cuda.synchronize, calls=20, rounds=9).items()}
    ratio, stats = times["ours"] / times["hand"], fast.stats()
    goal = f", target {target}: {verdict(ratio <= target)}" if target else ""
    print(
        f"{title}: by hand {times['hand']:.0f} us; optimize {times['ours']:.1f} us, "
        f"{ratio:.3f}{goal}; same bits: {is_equal['ours']}; ready in {ready['ours']:.1f} s; "
        f"{len(ug.describe(fast).nodes)} nodes, {sum(stats.fused.values())} fused; "
        f"{stats.parallel_bytes >> 20} MiB more"
    )
    if with_peer:
        print(
            f"  reduce-overhead {times['peer']:.1f} us, {times['peer'] / times['hand']:.3f}; "
            f"same bits: {is_equal['peer']}; ready in {ready['peer']:.1f} s"
        )


@torch.no_grad()
def proofs_in_process(with_unknown_version):
    """Returns the rules proven, the seconds that took, and the unknown version's ratio of time."""
    log, records = logging.getLogger("unigraph"), logging.handlers.BufferingHandler(1000)
    log.setLevel(logging.INFO)
    log.addHandler(records)
    function, sample = llama(1, 1)
    ways = {"real": ours(function, optimize=True, outputs="borrowed")}
    with turn():
        until_fast(ways["real"], sample)
    proofs = [each.args for each in records.buffer if each.msg.startswith("Proving")]
    rules, seconds = (sum(each[at] for each in proofs) for at in (0, 1))
    if not with_unknown_version:
        return rules, seconds, None
    torch.__version__ = type(torch.__version__)("9.99.0")
    ways["unknown"] = ours(function, optimize=True, outputs="borrowed")
    until_fast(ways["unknown"], sample)
    assert all(torch.equal(way(*sample), function(*sample)) for way in ways.values())
    assert not [each.getMessage() for each in records.buffer if each.levelno > logging.INFO]
    calls = {each: lambda way=way: way(*sample) for each, way in ways.items()}
    times = compare(calls, torch.cuda.synchronize, calls=20, rounds=21)
    return rules, seconds, times["unknown"][0] / times["real"][0]


def measure_proofs():
    """Runs two processes, one after the other, on a cache that starts empty."""
    context = multiprocessing.get_context("spawn")

    def in_new_process(with_unknown_version):
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(proofs_in_process, with_unknown_version).result()

    with tempfile.TemporaryDirectory() as os.environ["UNIGRAPH_CACHE_DIR"]:
        rules, seconds, _ = in_new_process(False)
        print(f"first process: {rules} rules in {seconds:.2f} s, target 2: {verdict(seconds < 2)}")
        again, _, ratio = in_new_process(True)
    print(f"second process: {again} rules, target 0: {verdict(not again)}")
    print(f"unknown version: {ratio:.3f} of the time, target 1.02: {verdict(ratio <= 1.02)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--peer", action="store_true", help="add torch.compile's reduce-overhead")
    parser.add_argument("--proofs", action="store_true", help="measure the proofs of rules instead")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    if arguments.proofs:
        raise SystemExit(measure_proofs())
    with torch.no_grad():
        for each in arguments.works or WORKS:
            measure(each, arguments.peer)
