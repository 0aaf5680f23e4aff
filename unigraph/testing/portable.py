"""Arrays and kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import Array, Backend
from unigraph.testing.base import BackendTests
from unigraph.testing.programs import (
    SIZE,
    affine_kernel,
    captured,
    full,
    increment,
    value_of,
)

_SCALARS = """
typedef double real;
__global__ void scalars(double* out, bool a, char b, unsigned c, long long d, float e, real f) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f;
}
"""
_REVERSE = """
template <typename T> __global__ void reverse(T* x, int n) {
    extern __shared__ char room[];
    T* copy = (T*)room;
    for (int i = threadIdx.x; i < n; i += blockDim.x) copy[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = copy[n - 1 - i];
}
"""
reverse = ug.Kernel(_REVERSE, "reverse<float>", reference=lambda x, n: np.copyto(x, x[::-1].copy()))


def _sliceable(backend: Backend, array: Any) -> Array:
    """A view that can be sliced without the framework's operators."""
    return Array(backend, backend.layout(array), backend.storage(array))


class PortableTests(BackendTests):
    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
    @pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 5)])
    def test_round_trip(self, backend: Backend, dtype: str, shape: tuple[int, ...]) -> None:
        host = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
        array = ug.asarray(host)
        twin = ug.zeros(like=array)
        assert ug.backend_of(array) is backend
        np.testing.assert_array_equal(ug.to_numpy(twin), np.zeros_like(host), strict=True)
        ug.copy(twin, array)
        np.testing.assert_array_equal(ug.to_numpy(twin), host, strict=True)

    def test_host_data_is_copied_and_device_data_shared(self) -> None:
        host = np.arange(12, dtype=">f4").reshape(3, 4).T
        array = ug.asarray(host)
        ug.to_numpy(array)[:] = 0
        assert ug.to_numpy(array).tolist() == host.tolist()
        assert ug.asarray(array) is array
        assert ug.to_numpy(ug.asarray([[1, 2]], "float64")).dtype == np.float64

    def test_from_pointer_shares_memory(self, backend: Backend) -> None:
        base = full(1)
        address = backend.layout(base).address
        if backend.capabilities.foreign_memory:
            increment(ug.from_pointer(address, (16, 16), "float32", owner=base))
            assert value_of(base) == 2
        else:
            with pytest.raises(ug.UnsupportedError):
                ug.from_pointer(address, (16, 16), "float32")

    def test_zeros_in_a_capture_are_zero_at_each_replay(self) -> None:
        with ug.graph(ug.CUDAGraph()) as graph:
            total = increment(ug.zeros(SIZE))
        graph.replay()
        graph.replay()
        assert value_of(total) == 1

    @pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
    def test_strided_and_overlapping_copies(self, backend: Backend, dtype: str) -> None:
        host = np.arange(48).astype(dtype).reshape(6, 8)
        array = ug.asarray(host)
        view = _sliceable(backend, array)
        with ug.graph(ug.CUDAGraph()) as graph:
            ug.copy(view[:2, ::2], view[2:, 1:3].T)
            ug.copy(view[1:], view[:-1, ::-1])
        graph.replay()
        ug.copy(view[:, 0], np.ones(6, dtype))
        host[:2, ::2] = host[2:, 1:3].T
        host[1:] = host[:-1, ::-1].copy()
        host[:, 0] = 1
        np.testing.assert_array_equal(ug.to_numpy(array), host)
        np.testing.assert_array_equal(ug.to_numpy(view[::-2, 1::3]), host[::-2, 1::3])

    def test_copy_refuses_a_mismatch(self) -> None:
        x = full(1)
        for source in (ug.zeros(SIZE - 1), ug.zeros(SIZE, "int32"), np.zeros(SIZE)):
            with pytest.raises(ValueError, match="match"):
                ug.copy(x, source)
        assert value_of(x) == 1

    def test_numbers_take_the_kernels_types(self) -> None:
        kernel = ug.Kernel(_SCALARS, "scalars", reference=lambda out, *rest: np.copyto(out, rest))
        out = ug.zeros(6, "float64")
        kernel(1, 1, out, True, -3, 2**32 - 1, 2**40, 2, np.float64(0.1))
        assert ug.to_numpy(out).tolist() == [1, -3, 2**32 - 1, 2**40, 2, 0.1]
        with pytest.raises(TypeError, match="NumPy scalar"):
            kernel(1, 1, out, True, 0, 0, 0, 0, 0.1)

    def test_bad_kernel_arguments_launch_nothing(self) -> None:
        x = full(1)
        bad: list[tuple[Any, ...]] = [
            (1, 256, x, x, 2, 0),
            (1, 256, x, x, 2, 0, 1.5),
            (1, 256, x, x, 2, 0, 2**31),
            (1, 256, x, 4096, 2, 0, SIZE),
            (1, 256, x, x, x, 0, SIZE),
            (1, 256, x, np.ones(SIZE, "float32"), 2, 0, SIZE),
            (1, 256, x, ug.zeros(SIZE, "float64"), 2, 0, SIZE),
            (1, 2048, x, x, 2, 0, SIZE),
            (-1, 256, x, x, 2, 0, SIZE),
        ]
        for arguments in bad:
            with pytest.raises((TypeError, ValueError)):
                affine_kernel(*arguments)
        assert value_of(x) == 1

    def test_a_template_with_much_shared_memory(self) -> None:
        host = np.arange(16384, dtype="float32")
        x = ug.asarray(host)
        captured(lambda: reverse(1, 256, x, host.size, shared_bytes=host.nbytes)).replay()
        np.testing.assert_array_equal(ug.to_numpy(x), host[::-1])
