"""`unigraph demo`: a vibrating string, stepped eagerly and by a graph."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import unigraph as ug
from unigraph.backend import selection

_POINTS, _STEPS, _ROUNDS = 4096, 16, 30

_SOURCE = """
extern "C" __global__ void curvature(float* out, const float* height, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = height[(i + n - 1) % n] - 2 * height[i] + height[(i + 1) % n];
}

extern "C" __global__ void advance(float* y, const float* rate, float dt, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += dt * rate[i];
}
"""


def _curvature(out: Any, height: Any, n: int) -> None:
    out[:] = np.roll(height, 1) - 2 * height + np.roll(height, -1)


def _advance(y: Any, rate: Any, dt: float, n: int) -> None:
    y += dt * rate


curvature = ug.Kernel(_SOURCE, "curvature", reference=_curvature)
advance = ug.Kernel(_SOURCE, "advance", reference=_advance)


class _String:
    def __init__(self) -> None:
        position = np.linspace(-40, 40, _POINTS, dtype="float32")
        self.height = ug.asarray(np.exp(-(position**2)))
        self.speed = ug.zeros(like=self.height)

    def vibrate(self) -> None:
        launch = (_POINTS // 256, 256)
        force = ug.empty(like=self.height)
        for _ in range(_STEPS):
            curvature(*launch, force, self.height, _POINTS)
            advance(*launch, self.speed, force, 0.5, _POINTS)
            advance(*launch, self.height, self.speed, 0.5, _POINTS)


def _microseconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        ug.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def run(name: str | None, dot: str) -> int:
    backend = selection.named_backend(name) or selection.automatic_backend()[0]
    device = backend.device(backend.current_device())
    if device.is_host:
        print(
            f"Backend  {backend.name}: no GPU is in use, so this is a rehearsal and gives no speed"
        )
    else:
        print(f"Backend  {backend.name}, on {device.name}")
    with ug.use_backend(backend):
        eager, graphed = _String(), _String()
        with ug.graph(ug.CUDAGraph()) as graph:
            graphed.vibrate()
        eager_time, graph_time = _microseconds(eager.vibrate), _microseconds(graph.replay)
        if not np.array_equal(ug.to_numpy(eager.height), ug.to_numpy(graphed.height)):
            raise ug.VerificationError("The replays differ from eager. Please report this.")
    print(f"Program  a wave on {_POINTS} points, {3 * _STEPS} kernels a call")
    print(f"Check    {_ROUNDS} replays equal {_ROUNDS} eager calls, bit for bit")
    print(f"Eager    {eager_time:.0f} us a call")
    gain = "" if device.is_host else f" ({eager_time / graph_time:.1f}x)"
    print(f"Replay   {graph_time:.0f} us a call{gain}")
    print(f"Dump     {graph.debug_dump(dot)}")
    return 0
