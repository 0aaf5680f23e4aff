"""The facade beside each backend's own graph class: python benchmarks/facade.py [BACKEND ...]"""

import subprocess
import sys

import unigraph as ug
from timing import compare, verdict
from unigraph.testing.programs import MIB, affine, captured, device_of, full, increment, value_of


def torch_graph(work):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def paddle_graph(work):
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    return graph.replay


def cupy_graph(work):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        work()
        return stream.end_capture().launch


def driver_graph(work):
    from cuda.bindings import driver

    stream, default = driver.cuStreamCreate(1)[1], driver.CUstream(0)
    driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(1))
    with ug.use_stream(stream):
        work()
    executable = driver.cuGraphInstantiate(driver.cuStreamEndCapture(stream)[1], 0)[1]
    return lambda: driver.cuGraphLaunch(executable, default)


OWN_CLASS = {"torch": torch_graph, "paddle": paddle_graph, "cupy": cupy_graph, "cuda": driver_graph}


def replay_cost(name, synchronize):
    x, y = increment(full(0)), full(0)
    ways = {
        "own": OWN_CLASS[name](lambda: increment(increment(x))),
        "ours": captured(lambda: increment(increment(y))).replay,
    }
    ways["own"](), ways["ours"]()
    assert (value_of(x), value_of(y)) == (3, 2)
    for label, sync_each in (("queued", False), ("synced", True)):
        (own, own_spread), (ours, spread) = compare(ways, synchronize, sync_each=sync_each).values()
        print(
            f"{name:7}replay, {label}: {ours:.2f} (IQR {spread:.2f}) us, own class {own:.2f} "
            f"(IQR {own_spread:.2f}); {ours - own:+.2f} us, target +2: {verdict(ours - own <= 2)}"
        )


def capture_cost(name, synchronize):
    """A capture of two kernels into a new graph, which is then dropped."""
    import torch

    x, tensor = full(0), torch.zeros(256, device="cuda")
    works = {"two ug.Kernel launches": lambda array: increment(increment(array))}
    if name == "torch":
        works["two operators"] = lambda array: torch.relu(array + 1)
    for label, work in works.items():

        def theirs(work=work):
            with ug.use_backend("torch"):
                torch_graph(lambda: work(tensor))

        ways = {"torch": theirs, "ours": lambda work=work: captured(lambda: work(x))}
        (own, _), (ours, spread) = compare(ways, synchronize, calls=20).values()
        print(
            f"{name:7}capture of {label}: {ours:.0f} (IQR {spread:.0f}) us, torch.cuda.graph "
            f"{own:.0f}; {ours / own:.2f}x, target 1.1x: {verdict(ours <= 1.1 * own)}"
        )


def pool_memory(name, device):
    x, pool, graphs, held = full(1), ug.graph_pool_handle(), [], []
    start = device.used_memory()
    for _ in range(8):
        with ug.graph(ug.CUDAGraph(), pool) as graph:
            y = affine(ug.empty(like=x), affine(ug.empty(256 * MIB // 4), x, 2))
        graph.replay()
        assert value_of(y) == 2
        graphs.append((graph, y))
        held.append((device.used_memory() - start) / MIB)
    print(
        f"{name:7}8 graphs in a pool: {held[-1]:.0f} MiB, one {held[0]:.0f}; "
        f"{held[-1] / held[0]:.2f}x, target 1.25x: {verdict(held[-1] <= 1.25 * held[0])}"
    )


def measure(name):
    ug.set_backend(name)
    device = device_of(ug.get_backend())
    print(f"{name:7}on {device.name}")
    replay_cost(name, device.synchronize)
    pool_memory(name, device)
    capture_cost(name, device.synchronize)


if __name__ == "__main__":
    names = sys.argv[1:] or list(OWN_CLASS)
    if len(names) == 1:
        measure(*names)
    else:  # a process each, so that no framework's cache or threads touch another's figures
        sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in names))
