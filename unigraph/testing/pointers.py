"""`replace_input_ptrs`."""

from __future__ import annotations

import gc
import struct

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Array, Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    SIZE,
    affine,
    captured,
    full,
    increment,
    value_of,
)

_HIDDEN = """
struct __attribute__((packed)) Packed { int tag; float* x; int end; };
struct Map { unsigned long long words[16]; };
__global__ void packed(Packed p) { p.x[threadIdx.x] += 1; }
__global__ void mapped(Map m) { ((float*)(m.words[0] << 4))[threadIdx.x] += 1; }
"""


class PointerTests(BackendTests):
    @pytest.fixture
    def raw_graphs(self, backend: Backend) -> None:
        if not backend.capabilities.raw_graphs:
            x = full(0)
            with pytest.raises(ug.UnsupportedError):
                captured(lambda: increment(x)).replace_input_ptrs(x, full(0))
            pytest.skip("declared unsupported")

    @pytest.mark.usefixtures("raw_graphs")
    @pytest.mark.parametrize("by_address", [False, True])
    def test_kernels_and_copies_use_the_new_array(self, backend: Backend, by_address: bool) -> None:
        first, second, y, z = full(1), full(2), full(0), full(0)
        with ug.graph(ug.CUDAGraph()) as graph:
            affine(y, first, 10)
            ug.copy(z, first)
        for old, new, value in ((first, second, 2), (second, first, 1)):
            pair = [backend.layout(each).address if by_address else each for each in (old, new)]
            graph.replace_input_ptrs(pair[:1], pair[1:])
            graph.replay()
            assert (value_of(y), value_of(z)) == (10 * value, value)

    @pytest.mark.usefixtures("raw_graphs")
    def test_arrays_can_swap_and_new_ones_stay_alive(self) -> None:
        a, b = full(1), full(0)
        graph = captured(lambda: affine(b, a, 1, 1))
        graph.replay()
        graph.replace_input_ptrs([a, b], [b, a])
        graph.replay()
        assert (value_of(a), value_of(b)) == (3, 2)
        graph.replace_input_ptrs(a, full(0))
        gc.collect()
        canaries = [full(7) for _ in range(8)]
        graph.replay()
        assert {value_of(canary) for canary in canaries} == {7}

    @pytest.mark.usefixtures("raw_graphs")
    @pytest.mark.parametrize("hidden", ["view", "raw view", "packed", "tensor map"])
    def test_a_hidden_use_changes_nothing(self, backend: Backend, hidden: str) -> None:
        old, new = full(0), full(0)
        address = backend.layout(old).address
        with ug.graph(ug.CUDAGraph()) as graph:
            increment(old)
            if hidden == "packed":
                ug.Kernel(_HIDDEN, "packed")(1, 8, np.void(struct.pack("=iQi", 0, address, 0)))
            elif hidden == "tensor map":
                ug.Kernel(_HIDDEN, "mapped")(1, 8, np.void(struct.pack("Q120x", address >> 4)))
            else:
                view = Array(backend, backend.layout(old), backend.storage(old))[8:16]
                tail = view if hidden == "view" else np.uint64(view.ptr)
                affine(tail, tail, 1, 1, n=8)
        with pytest.raises(ug.UnsupportedError, match="unchanged"):
            graph.replace_input_ptrs(old, new)
        graph.replay()
        assert (ug.to_numpy(old).sum(), value_of(new)) == (SIZE + 8, 0)

    @pytest.mark.usefixtures("raw_graphs")
    def test_bad_replacements_change_nothing(self) -> None:
        x = full(0)
        graph = captured(lambda: increment(x))
        for old, new in (([x], []), (x, full(0, 8)), ([x, x], [full(0), full(0)]), (x, 4096)):
            with pytest.raises(ValueError, match=r"\. "):
                graph.replace_input_ptrs(old, new)
        with pytest.raises(ug.UnsupportedError, match="no node"):
            graph.replace_input_ptrs([x, full(0)], [full(0), full(0)])
        graph.replay()
        assert value_of(x) == 1
