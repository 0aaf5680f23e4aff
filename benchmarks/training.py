"""Training steps and eager breaks, each beside the same work captured by hand."""

import runpy
import statistics
import timeit
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import unigraph as ug
from timing import compare, turn, verdict

gpt = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt.py"))
DEVICE = torch.device("cuda")


def show(title, ways, base, targets):
    for sync_each in (False, True):
        times = compare(ways, torch.cuda.synchronize, calls=15, rounds=11, sync_each=sync_each)
        print(f"{title}, {'synced' if sync_each else 'queued'}")
        for name, (median, spread) in times.items():
            ratio = median / times[base][0]
            goal = f"  {verdict(ratio <= targets[name])} {targets[name]}" if name in targets else ""
            print(f"  {name:32}{median:9.0f} us +-{spread:5.0f}{ratio:8.3f}{goal}", flush=True)


@turn()
def show_apart(ways):
    """The host's time with the GPU idle, and the GPU's with the host kept ahead of it."""
    for name, way in ways.items():
        hosts = timeit.repeat(way, torch.cuda.synchronize, number=1, repeat=31)
        start, stop, gpus = torch.cuda.Event(True), torch.cuda.Event(True), []
        for _ in range(9):
            torch.cuda._sleep(30_000_000)
            start.record(), way(), stop.record(), stop.synchronize()
            gpus.append(start.elapsed_time(stop) * 1e3)
        host, gpu = statistics.median(hosts) * 1e6, statistics.median(gpus)
        print(f"  {name:32}host alone {host:5.0f} us, GPU alone {gpu:5.0f} us")


def on_side_stream(work):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            work()
    torch.cuda.synchronize()


def trainer(size, batch, way, updates):
    torch.manual_seed(0)
    model = gpt["GPT"](size).to(DEVICE)
    optimizer = gpt["adamw"](model, DEVICE)
    forward = model
    if way == "make_graphed_callables":
        forward = torch.cuda.make_graphed_callables(model, tuple(each.clone() for each in batch))
    elif way.startswith("graphed module"):
        forward = ug.graphed(model, fallback="raise", optimize="optimize" in way)

    def step(ids, targets):
        optimizer.zero_grad()
        loss = forward(ids, targets)
        loss.backward()
        if updates:
            optimizer.step()
        return loss.detach()

    if way.startswith("graphed step"):
        return ug.graphed(step, fallback="raise", optimize="optimize" in way)
    if way != "step by hand":
        return step
    buffers, graph = [each.clone() for each in batch], torch.cuda.CUDAGraph()
    on_side_stream(lambda: step(*buffers))
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = step(*buffers)

    def replay(*given):
        torch._foreach_copy_(buffers, given)
        graph.replay()
        return loss

    replay.keep = step
    return replay


def training():
    size = gpt["Size"]()
    batch = gpt["batch_of"](size, DEVICE)
    step_ways = ["step by hand", "graphed step", "graphed step, frozen", "graphed step, optimize"]
    module_ways = ["make_graphed_callables", "graphed module", "graphed module, optimize"]
    groups = [
        ("A GPT's whole step", step_ways, True, 1.05),
        ("Its forward and backward", module_ways, False, 1.0),
        ("The same with an eager AdamW", [*module_ways[:2], "eager"], True, 1.0),
    ]
    for title, names, updates, target in groups:
        steps = {way: trainer(size, batch, way, updates) for way in names}
        losses = torch.stack([[step(*batch) for _ in range(12)][-1] for step in steps.values()])
        assert losses.max() - losses.min() < 0.3 and (losses[0] < 4.5) == updates, losses
        if "graphed step, frozen" in steps:
            steps["graphed step, frozen"].freeze()
        ways = {way: lambda step=step: step(*batch) for way, step in steps.items()}
        show(title, ways, names[0], {names[1]: target})
        show_apart({name: ways[name] for name in names[:2]})


@torch.library.custom_op("benchmark::attention", mutates_args=["out"])
def attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    out.copy_(functional.scaled_dot_product_attention(q, k, v, is_causal=True))


class Layer(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def before(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        return q, k, v, torch.empty_like(q)

    def after(self, x, out):
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        return x + self.feed(x)

    def forward(self, x):
        operands = self.before(x)
        attention(*operands)
        return self.after(x, operands[-1])


def pieces_by_hand(layers, example):
    buffer, pool, steps = example.clone(), torch.cuda.graph_pool_handle(), []
    on_side_stream(lambda: layers(buffer))
    x, operands = buffer, None
    for previous, layer in zip([None, *layers], [*layers, None], strict=True):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            x = previous.after(x, operands[-1]) if previous else x
            operands = layer.before(x) if layer else None
        steps.append((graph, operands))
    operator = torch.ops.benchmark.attention.default

    def replay(given):
        buffer.copy_(given)
        for graph, operands in steps:
            graph.replay()
            if operands:
                operator(*operands)
        return x.clone()

    return replay


@torch.no_grad()
def breaks():
    layers = nn.Sequential(*(Layer() for _ in range(30))).to(DEVICE, torch.bfloat16)
    for tokens in (16, 2048):
        x = torch.randn(1, tokens, 1024, device=DEVICE, dtype=torch.bfloat16)
        whole = ug.graphed(layers, fallback="raise")
        split = ug.graphed(layers, split_ops=["benchmark::attention"], fallback="raise")
        models = {"pieces by hand": pieces_by_hand(layers, x), "split_ops": split}
        models |= {"one whole graph": whole, "eager": layers}
        for name, model in models.items():
            assert all(torch.equal(model(x), layers(x)) for _ in range(3)), name
        ways = {name: lambda model=model, x=x: model(x) for name, model in models.items()}
        show(
            f"30 layers with a break each, {tokens} tokens",
            ways,
            "pieces by hand",
            {"split_ops": 1.1},
        )
        ours, base = split.stats().bytes, whole.stats().bytes
        met = verdict(ours <= 1.3 * base)
        print(f"  memory {ours >> 20} of {base >> 20} MiB: {ours / base:.2f} {met} 1.3")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)  # a peer's doing
    breaks()
    training()
