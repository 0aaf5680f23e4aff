"""`graphed` on the cuda and cupy backends, beside copy-and-launch code written for each."""

import itertools

import numpy as np

import unigraph as ug
from facade import OWN_CLASS
from timing import compare
from unigraph.testing.programs import device_of

LENGTH = 1024
add = ug.Kernel(
    """__global__ void add(float* y, const float* a, const float* b, const float* c) {
        y[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x] + c[threadIdx.x];
    }""",
    "add",
)


def two_kernels(a, b, c, d, y=None):
    y = ug.empty(like=a) if y is None else y
    add(1, LENGTH, y, a, b, c)
    add(1, LENGTH, y, y, d, d)
    return y


def quickest_copy(name):
    if name == "cupy":
        return lambda to, source: to.data.copy_from_device_async(source.data, 4 * LENGTH)
    from cuda.bindings import driver

    stream = driver.CUstream(0)
    return lambda to, source: driver.cuMemcpyDtoDAsync(to.ptr, source.ptr, 4 * LENGTH, stream)


def own_code_race(name):
    with ug.use_backend(name):
        random = np.random.default_rng(0)
        samples = [
            [ug.asarray(random.random(LENGTH, "float32")) for _ in range(4)] for _ in range(4)
        ]
        *inputs, output = (ug.zeros(LENGTH) for _ in range(5))
        two_kernels(*inputs)
        launch, copy = OWN_CLASS[name](lambda: two_kernels(*inputs, output)), quickest_copy(name)

        def own(*given):
            for buffer, each in zip(inputs, given, strict=False):
                copy(buffer, each)
            launch()
            return output

        def own_with_copy(*given):
            own(*given)
            if name == "cupy":
                return output.copy()
            copy(fresh := ug.empty(like=output), output)
            return fresh

        ways = {
            "own code": own,
            "own code, and a copy": own_with_copy,
            "graphed, borrowed": ug.graphed(two_kernels, outputs="borrowed", fallback="raise"),
            "graphed": ug.graphed(two_kernels, fallback="raise"),
        }
        timed = {}
        for label, way in ways.items():
            for sample in samples:
                assert np.array_equal(ug.to_numpy(way(*sample)), ug.to_numpy(two_kernels(*sample)))
            timed[label] = lambda way=way, turn=itertools.cycle(samples): way(*next(turn))  # noqa: B008
        synchronize = device_of(ug.get_backend()).synchronize
        return {
            how: compare(timed, synchronize, calls=300, sync_each=how == "synced")
            for how in ("queued", "synced")
        }
