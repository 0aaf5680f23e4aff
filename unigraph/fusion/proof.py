"""Compares a fused kernel with its operators, at the sizes and strides of the user's arrays.

The prover has tried each rule on its own. This checks how the rules were put together, and that the
framework has no other kernel for these layouts.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unigraph.driver.layout import ITEM_SIZES
from unigraph.fusion.kernel import FusedKernel, buffer_sizes
from unigraph.fusion.samples import INFINITY, ORDINARY_COUNT, bits_of

_AWKWARD = (0.0, -0.0, 1.0, -1.0, 1e-40, 6e-8, np.inf, -np.inf, np.nan)
_FIRST_AWKWARD = 4_099  # a NaN among a few values could hide all the others


def gives_same_bits(kernel: FusedKernel) -> bool:
    backend, device, sizes = kernel.backend, kernel.device, buffer_sizes(kernel.group)
    stream = backend.stream_handle(device.index)
    dtypes = dict(kernel.group.lowered.pointers)
    stored, results = {view.buffer for view in kernel.stored}, []
    for is_fused in (False, True):
        arrays = {each: backend.empty((sizes[each],), "uint8", device.index) for each in dtypes}
        layouts = {buffer: backend.layout(array) for buffer, array in arrays.items()}
        addresses = {buffer: layout.address for buffer, layout in layouts.items()}
        for buffer, dtype in dtypes.items():
            values = np.resize(_samples(dtype, buffer % 8), sizes[buffer])
            device.upload(addresses[buffer], values, stream)
        if is_fused:
            kernel.launch(addresses, stream)
        else:
            kernel.operators(*kernel.arguments(addresses))
        results.append({each: device.download(layouts[each].extent, stream) for each in stored})
    return all(are_same_bits(results[0][each], results[1][each], dtypes[each]) for each in stored)


def are_same_bits(one: np.ndarray[Any, Any], other: np.ndarray[Any, Any], dtype: str) -> bool:
    """For the bytes of two arrays. Any NaN equals any other."""
    if (is_equal := np.array_equal(one, other)) or dtype not in INFINITY:
        return is_equal
    size = ITEM_SIZES[dtype]
    one, other = (each[: each.size // size * size].view(f"u{size}") for each in (one, other))
    differing, magnitude = one != other, one.dtype.type((1 << 8 * size - 1) - 1)
    return all(np.all(each[differing] & magnitude > INFINITY[dtype]) for each in (one, other))


@functools.lru_cache(maxsize=32)
def _samples(dtype: str, seed: int) -> np.ndarray[Any, Any]:
    generator = np.random.default_rng(seed)
    values: np.ndarray[Any, Any]
    if dtype not in INFINITY:
        values = generator.integers(0, 2 if dtype == "bool" else 100, ORDINARY_COUNT).astype(dtype)
        return values.view(np.uint8)
    values = generator.normal(0, 2, ORDINARY_COUNT)
    values[0] = abs(values[0])  # a single value is often under a root
    values[_FIRST_AWKWARD + seed :][: len(_AWKWARD)] = _AWKWARD
    return bits_of(values, dtype).view(np.uint8)
