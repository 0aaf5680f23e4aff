"""Where the host's time goes, in a small `graphed` call and in a small capture, on PyTorch."""

import time
import timeit

import numpy as np
import torch

import unigraph as ug
from unigraph.runner.guards.guard_set import Usage
from unigraph.runner.guards.walk import Roots, Walk
from unigraph.runner.replay import native
from unigraph.runner.replay.native.guards import build_guards
from unigraph_torch import memory, pool


def show(what, work, number=2000):
    print(f"{min(timeit.repeat(work, number=number, repeat=9)) / number * 1e6:7.2f} us  {what}")


def call():
    backend = ug.get_backend()
    tensors = [torch.ones(1024, device="cuda") for _ in range(16)]
    walk = Walk(Roots([("", tensors)], (), (), ()), backend, 0, Usage())
    guards = build_guards(native.load()[0], walk.finish())
    probes = backend.semantics.mode_probes(False, ())
    show("reading PyTorch's modes", lambda: [probe() for probe in probes])
    show("checking 16 tensors' layouts", guards)
    show("allocating one output", lambda: tensors[0].new_empty_strided((1024,), (1,)))


def capture():
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()

    def stand_in(probe):
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        graph.capture_begin()
        x.add_(1)
        graph.capture_end()
        if probe:
            pool._draws_random_numbers(graph)

    with torch.cuda.stream(side):
        show("PyTorch's bare begin, one operator and end", lambda: stand_in(False), 100)
        show("the same, and asking whether it draws random numbers", lambda: stand_in(True), 100)
    handle = torch.cuda.graph_pool_handle()
    show("asking what a pool holds", lambda: memory.segments(handle))
    show("making and dropping a graph and its pool", lambda: ug.CUDAGraph().pool())


def phases():
    """A small capture, step by step, beside the same steps of torch.cuda.graph."""
    x, rows = torch.ones(8, device="cuda"), {"ours": [], "theirs": []}
    ways = {"ours": (ug.CUDAGraph, ug.graph), "theirs": (torch.cuda.CUDAGraph, torch.cuda.graph)}
    for name, (make, capturing) in ways.items():
        for _ in range(200):
            marks = [time.perf_counter()]
            with capturing(graph := make()):
                marks.append(time.perf_counter())
                torch.relu(x + 1)
                marks.append(time.perf_counter())
            marks.append(time.perf_counter())
            del graph
            rows[name].append(np.diff([*marks, time.perf_counter()]) * 1e6)
        print(f"{name:7}begin, two operators, end, drop:", np.median(rows[name], 0).round())


if __name__ == "__main__":
    ug.set_backend("torch")
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        call()
        capture()
        phases()
