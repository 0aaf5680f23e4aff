"""How descriptions and dumps grow with a graph, and how well a profile adds up."""

import gc
import sys
import time
from pathlib import Path

import torch

import models
import unigraph as ug
from timing import compare, verdict

FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else "build")


def seconds(work):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def growth():
    gc.freeze()  # or only the larger sizes would pay for a scan of PyTorch's own objects
    x, rows = torch.ones(256, device="cuda"), {}
    for count in (5_000, 15_000, 50_000):
        with ug.graph(ug.CUDAGraph()) as graph:
            for _ in range(count // 2):
                x.add_(1).sin_()
        assert len(graph.describe().nodes) == count
        rows.setdefault("describe", []).append(seconds(graph.describe))
        for suffix in ("json", "dot", "html"):
            path = FOLDER / f"growth.{suffix}"
            rows.setdefault(suffix, []).append(seconds(lambda: graph.debug_dump(path)))  # noqa: B023
            path.unlink()
    print("Seconds at 5,000, 15,000 and 50,000 nodes; a dump includes its description")
    for name, times in rows.items():
        ratio = times[-1] / times[0] / 10
        met = verdict(ratio < 1.5 and (times[-1] < 3 or name in ("describe", "html")))
        print(
            f"  {name:9}", *(f"{each:6.2f}" for each in times), f" a node costs {ratio:.2f}x {met}"
        )


@torch.no_grad()
def profiles():
    for name, make in models.ALL.items():
        model, (inputs, _) = make()
        model(*inputs)
        (graph := ug.CUDAGraph()).enable_debug_mode()
        with ug.graph(graph):
            model(*inputs)
        replay = compare({name: graph.replay}, torch.cuda.synchronize, calls=20, rounds=5)[name][0]
        profile = graph.profile()
        profile.dump(FOLDER / f"{name.split()[0].lower()}.json")
        ratio = profile.total_us / replay
        met = f" {verdict(abs(ratio - 1) <= 0.25)}" * (name == "ResNet-50")
        print(
            f"{name}: {len(profile.nodes)} nodes take {profile.total_us:.0f} us, {ratio:.2f} of "
            f"a replay{met}; gain up to {profile.parallel_gain:.2f}"
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    profiles()
    growth()
