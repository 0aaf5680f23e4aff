"""`optimize=True` beside CuPy's own graph of a heat stencil: python benchmarks/fusion_cupy.py"""

import time

import cupy

import unigraph as ug
from timing import compare, verdict

TARGET = 0.25


def stencil():
    start = cupy.random.default_rng(0).standard_normal((2048, 2048), dtype=cupy.float32)

    def run():
        u = start
        for _ in range(8):
            inner = u[1:-1, 1:-1]
            u = inner + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
        return u

    return run


def by_hand(function, stream, pool):
    """The pool must outlive the graph, and serve nothing else."""
    with cupy.cuda.using_allocator(pool.malloc):
        function()
        stream.begin_capture()
        result = function()
        graph = stream.end_capture()

    def replay():
        graph.launch(stream)
        return result

    return replay


def measure(stream):
    function, pool = stencil(), cupy.cuda.MemoryPool()
    # The result stays where the graph leaves it, as it does by hand.
    fast = ug.graphed(function, optimize=True, outputs="borrowed", fallback="raise")
    ways = {"hand": by_hand(function, stream, pool), "ours": fast}
    start = time.perf_counter()
    for _ in range(3):
        fast()
    stream.synchronize()
    ready = time.perf_counter() - start
    is_equal = fast().get().tobytes() == ways["hand"]().get().tobytes()
    times = {k: t[0] for k, t in compare(ways, stream.synchronize, calls=20, rounds=9).items()}
    ratio = times["ours"] / times["hand"]
    print(
        f"stencil: by hand {times['hand']:.0f} us; optimize {times['ours']:.1f} us, {ratio:.3f}, "
        f"target {TARGET}: {verdict(ratio <= TARGET)}; same bits: {is_equal}; "
        f"ready in {ready:.1f} s; "
        f"{len(ug.describe(fast).nodes)} nodes, {sum(fast.stats().fused.values())} fused"
    )


if __name__ == "__main__":
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    with cupy.cuda.Stream(non_blocking=True) as own:
        measure(own)
