"""Small pieces of portable work, and helpers, for tests."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

import unigraph as ug
from unigraph.backend import Backend, Device

T = TypeVar("T")
MIB = 1 << 20
SIZE = 256

_SOURCE = """
extern "C" __global__ void affine(float* y, const float* x, float a, float b, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + b;
}

// Reads, waits, and then writes: two that overlap lose a count.
extern "C" __global__ void slow_count(float* y, long long cycles) {
    float seen = *(volatile float*)y;
    for (long long start = clock64(); clock64() - start < cycles;) {}
    *(volatile float*)y = seen + 1;
}
"""


def _affine(y: Any, x: Any, a: Any, b: Any, n: Any) -> None:
    y.reshape(-1)[:n] = a * x.reshape(-1)[:n] + b


def _slow_count(y: Any, cycles: Any) -> None:
    seen = y[0]
    time.sleep(cycles / 2e9)
    y[0] = seen + 1


affine_kernel = ug.Kernel(_SOURCE, "affine", reference=_affine)
_slow_count_kernel = ug.Kernel(_SOURCE, "slow_count", reference=_slow_count)


def affine(y: Any, x: Any, a: float = 1, b: float = 0, n: int = SIZE, stream: Any = None) -> Any:
    """`y = a * x + b` on the first `n` elements."""
    affine_kernel(-(-n // 256), 256, y, x, a, b, n, stream=stream)
    return y


def increment(x: Any) -> Any:
    return affine(x, x, 1, 1)


def slow_count(y: Any, milliseconds: float) -> None:
    _slow_count_kernel(1, 1, y, int(milliseconds * 2e6))


def full(value: float, size: int = SIZE) -> Any:
    return ug.asarray(np.full(size, value, "float32"))


def value_of(array: Any) -> float:
    """The one value that the array's first `SIZE` elements all hold."""
    values = np.unique(ug.to_numpy(array).reshape(-1)[:SIZE])
    assert len(values) == 1, f"expected one value, found {values}"
    return float(values[0])


def captured(work: Callable[[], object], **options: Any) -> ug.CUDAGraph:
    with ug.graph(ug.CUDAGraph(**options)) as graph:
        work()
    return graph


def check_capture_works(graph: ug.CUDAGraph | None = None) -> None:
    """Eager work, a capture that allocates, and its replay are all healthy."""
    x = increment(full(1))
    with ug.graph(graph or ug.CUDAGraph()) as graph:
        y = affine(ug.empty(like=x), x, 2)
    graph.replay()
    assert (value_of(x), value_of(y)) == (2, 4)


def device_of(backend: Backend) -> Device:
    return backend.device(backend.current_device())


def new_stream(backend: Backend) -> ug.Stream:
    return backend.create_stream(backend.current_device())


def on_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(timeout=60)


def run_program(backend: Backend, code: str) -> subprocess.CompletedProcess[str]:
    """Run code in a process of its own, with `ug` and this module's names imported."""
    prelude = f"import unigraph as ug\nfrom {__name__} import *\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env=os.environ | {"UNIGRAPH_BACKEND": backend.name},
        capture_output=True,
        text=True,
        timeout=120,
    )
