"""The ways that a PyTorch user has to replay a function, and the race between them."""

import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

import unigraph as ug
from timing import compare


def by_hand(function, sample, *, foreach=True, clone=False):
    inputs = [each.clone() for each in sample]
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(*inputs)

    def with_foreach(*given):
        torch._foreach_copy_(inputs, given)
        graph.replay()
        return output.clone() if clone else output

    def with_copies(*given):
        for buffer, each in zip(inputs, given, strict=False):
            buffer.copy_(each)
        graph.replay()
        return output.clone() if clone else output

    return with_foreach if foreach else with_copies


def ours(function, optimize=False, **options):
    """A graph that is optimized only if asked, so that a race compares the same kernels."""
    return ug.graphed(function, fallback="raise", optimize=optimize, **options)


def from_tensordict(function):
    try:
        from tensordict.nn import CudaGraphModule
    except ImportError:
        return None
    return CudaGraphModule(function)


@functools.cache
def _floor_library():
    library = Path(tempfile.mkdtemp(), "floor.so")
    source = Path(__file__).with_name("floor.cu")
    subprocess.check_call(
        ["nvcc", "-O2", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library]
    )
    return ctypes.CDLL(library)


class Floor:
    """Loops in C, so `timing.compare` hands it the number of calls."""

    def __init__(self, function, samples):
        self._library = _floor_library()
        self._inputs = inputs = [each.clone() for each in samples[0]]
        sources, targets = self._pointers(samples[0] + samples[1]), self._pointers(inputs)
        self._job = (len(inputs), sources, targets, inputs[0].numel())
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self._graph):
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            assert not self._library.record_gather(*self._job, stream)
            output = function(*inputs)
        self._graph.instantiate()
        self.loop(2, False)
        assert torch.equal(output, function(*samples[1]))

    @staticmethod
    def _pointers(tensors):
        return (ctypes.c_void_p * len(tensors))(*(each.data_ptr() for each in tensors))

    def loop(self, calls, sync_each):
        handles = (self._graph.raw_cuda_graph(), self._graph.raw_cuda_graph_exec())
        assert not self._library.replay(
            calls, sync_each, *map(ctypes.c_void_p, handles), *self._job
        )


def floor(function, samples):
    return Floor(function, samples) if shutil.which("nvcc") else None


def race(ways, samples, eager, *, calls, rounds=11, tolerance=0.0):
    """Each way's (median, IQR), queued and synced. Calls take the samples in turn."""
    timed = {}
    for name, way in ways.items():
        if isinstance(way, Floor):
            timed[name] = way
        elif way is not None:
            for sample in samples * 3:
                torch.testing.assert_close(
                    way(*sample), eager(*sample), rtol=tolerance, atol=tolerance
                )
            timed[name] = lambda way=way, turn=itertools.cycle(samples): way(*next(turn))  # noqa: B008
    synchronize = torch.cuda.current_stream().synchronize
    return {
        how: compare(timed, synchronize, calls=calls, rounds=rounds, sync_each=how == "synced")
        for how in ("queued", "synced")
    }
