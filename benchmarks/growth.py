"""What warm-up and capture cost, and how that grows: python benchmarks/growth.py [PART ...]"""

import gc
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import psutil
import torch
import transformers
from torch import nn

import models
import unigraph as ug
from peers import by_hand, ours
from timing import compare, turn, verdict


def seconds_to_replay(fast, calls):
    """Until each of the calls has replayed once."""
    gc.collect()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        replays = fast.stats().replays
        for _ in range(6):
            call(fast)
            if fast.stats().replays > replays:
                break
        assert fast.stats().replays > replays, fast.stats().reasons
    torch.cuda.synchronize()
    return time.perf_counter() - start


def stack(layers):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers))).cuda()


def trained_layers(count):
    model, x = stack(count), torch.randn(4, 16, device="cuda")

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    return seconds_to_replay(ug.graphed(step), [lambda fast: fast(x)])


@torch.no_grad()
def results(count):
    arrays = [torch.randn(16, device="cuda") for _ in range(count)]
    fast = ug.graphed(lambda xs: [x + 1 for x in xs])
    return seconds_to_replay(fast, [lambda fast: fast(arrays)])


def resident_mib():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def model_and_shapes(count):
    model = stack(300)
    inputs = [torch.randn(rows + 1, 16, device="cuda") for rows in range(count)]
    for x in inputs:  # so that the libraries' own kernels and caches are not counted
        model(x)
    return model, inputs


@torch.no_grad()
def shapes(count):
    model, inputs = model_and_shapes(count)
    before, fast = resident_mib(), ours(model, max_graphs=count)
    seconds = seconds_to_replay(fast, [lambda fast, x=x: fast(x) for x in inputs])
    if count == 200:
        held = resident_mib() - before
        print(f"200 shapes of 300 modules: {held:.0f} MiB on the host {verdict(held <= 100)}")
    return seconds


@torch.no_grad()
def shapes_by_hand():
    """The driver's share. Run it alone, or it reuses the memory that other parts have freed."""
    with torch.cuda.stream(torch.cuda.Stream()):
        model, inputs = model_and_shapes(200)
        before, pool = resident_mib(), torch.cuda.graph_pool_handle()
        graphs = [torch.cuda.CUDAGraph(keep_graph=True) for _ in inputs]
        for graph, x in zip(graphs, inputs, strict=True):
            graph.capture_begin(pool)
            model(x)
            graph.capture_end()
    captured = resident_mib()
    for graph in graphs:
        graph.instantiate()
    print(
        f"PyTorch's own graphs of those shapes: {captured - before:.0f} MiB, and "
        f"{resident_mib() - captured:.0f} more to instantiate them"
    )


@torch.no_grad()
def lora():
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    ids = torch.randint(1000, (1, 16), device="cuda")
    for layers in (4, 30):
        config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=3, **widths)
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(config)
        adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapters).eval()
        model(input_ids=ids, use_cache=False)
        call = lambda fast: fast(input_ids=ids, use_cache=False)  # noqa: E731
        seconds = seconds_to_replay(ug.graphed(model), [call])
        print(f"LoRA on a Llama of {layers} layers: {seconds:.2f} s {verdict(seconds < 1)}")


def seconds_of(function, *args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*args)
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def sizes():
    """BERT-base on 40 lengths, in eager calls. Each size is called twice, and so replays once."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for each new size, in eager too
    forward, _ = models.bert()
    batches = [torch.randint(999, (2, length), device="cuda") for length in range(8, 48)]
    eager = [statistics.median(seconds_of(forward, ids) for ids in batches) for _ in range(2)][-1]
    firsts = []
    for _ in range(3):
        fast = ours(forward)
        firsts.append(seconds_to_replay(fast, [lambda fast: fast(batches[0])]) / eager)
    new = [(seconds_of(fast, ids) + seconds_of(fast, ids)) / eager for ids in batches[1:]]
    assert fast.stats().graphs == len(batches), fast.stats()
    assert all(torch.equal(fast(ids), forward(ids)) for ids in batches)
    first, later = statistics.median(firsts), statistics.median(new)
    print(
        f"BERT-base: an eager call takes {eager * 1e3:.1f} ms. The first size takes {first:.0f} of "
        f"those {verdict(first <= 25)}, and a new size {later:.1f} {verdict(later <= 8)}"
    )


@torch.no_grad()
def many_sizes(count=500):
    """What each of many lengths of BERT-base costs, once a few have come: time, and memory."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    forward, _ = models.bert()
    batches = [torch.randint(999, (2, 512 - at), device="cuda") for at in range(count + 8)]
    fast, start, batches = ours(forward), batches[:8], batches[8:]
    eager = [statistics.median(seconds_of(forward, ids) for ids in batches) for _ in range(2)][-1]
    for ids in start * 2:
        fast(ids)
    memory = lambda: psutil.Process().memory_info().rss - torch.cuda.mem_get_info()[0]  # noqa: E731
    before = memory()
    second = statistics.median([seconds_of(fast, ids) for _ in range(2)][1] for ids in batches)
    print(f"BERT-base, {count} sizes: a capturing call takes {second / eager:.2f} eager calls")
    for calls in range(2, 6):
        each = (memory() - before) / count / 2**20
        assert fast.stats().graphs >= count, fast.stats()
        later = statistics.median(seconds_of(fast, ids) for ids in batches) / eager
        print(f"  after {calls} calls each: {each:.2f} MiB a size; the next takes {later:.2f}")
    assert all(torch.equal(fast(ids), forward(ids)) for ids in batches)


@torch.no_grad()
def optimized():
    """From wrapping to an optimised replay. The first round compiles the kernels."""
    forward, ((ids,), _) = models.llama()
    forward(ids)
    rounds = [
        seconds_to_replay(ours(forward, optimize=True), [lambda fast: fast(ids)]) for _ in range(3)
    ]
    seconds = statistics.mean(rounds[1:])
    print(f"Llama 135M with optimize=True: {seconds:.2f} s {verdict(seconds <= 1.2)}")


@torch.no_grad()
def unasked(calls=1500):
    """Llama's token with no option, over a hand-written graph. The first round has no kernels."""
    forward, ((ids,), _) = models.llama()
    expected, theirs = forward(ids), by_hand(forward, [ids])
    with tempfile.TemporaryDirectory() as os.environ["UNIGRAPH_CACHE_DIR"]:
        for cache in ("empty", "filled"):
            fast = ug.graphed(forward)
            times = [seconds_of(fast, ids) for _ in range(calls)]
            ways = {"ours": partial(fast, ids), "hand": partial(theirs, ids)}
            medians = compare(ways, torch.cuda.synchronize, calls=20, rounds=9)
            ratio, stats = medians["ours"][0] / medians["hand"][0], fast.stats()
            pauses = [f"{e:.2f} s at {at}" for at, e in enumerate(times) if at > 9 and e > 0.1]
            print(
                f"Llama 135M after {calls} calls, kernel cache {cache}: {ratio:.2f} of a "
                f"hand-written graph {verdict(ratio <= 0.45)}; pauses: {', '.join(pauses)}; "
                f"{stats.seconds_saved:.1f} s saved; {stats.parallel_bytes >> 20} MiB more"
            )
            assert torch.equal(fast(ids), expected) and stats.captures == 1


def growth(work, count):
    small, large = min(work(count), work(count)), work(10 * count)
    print(
        f"{work.__name__}: {count} in {small:.2f} s, {10 * count} in {large:.2f} s, "
        f"{large / small:.1f} times {verdict(large <= 12 * small)}"
    )


PARTS = {
    "sizes": sizes,
    "many_sizes": many_sizes,
    "optimized": optimized,
    "unasked": unasked,
    "lora": lora,
    "layers": lambda: growth(trained_layers, 120),
    "results": lambda: growth(results, 200),
    "shapes": lambda: growth(shapes, 20),
    "shapes_by_hand": shapes_by_hand,
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    trained_layers(2)  # imports
    for name in sys.argv[1:] or PARTS:
        with turn():
            PARTS[name]()
