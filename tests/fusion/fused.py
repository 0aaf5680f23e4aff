"""Compares what fused kernels give with eager, bit for bit."""

import torch

import unigraph as ug

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(got, expected, label=""):
    """Any NaN equals any other."""
    assert (got.shape, got.dtype, got.stride()) == (
        expected.shape,
        expected.dtype,
        expected.stride(),
    )
    bits = _BITS[got.element_size()]
    differs = (got.view(bits) != expected.view(bits)) & ~(got.isnan() & expected.isnan())
    if count := int(differs.sum()):
        places = differs.nonzero()[:3].tolist()
        values = got[differs][:3].tolist(), expected[differs][:3].tolist()
        raise AssertionError(f"{label}: {count} of {got.numel()} differ, at {places}: {values}")


def operators_of(fast):
    """Of each node but the copies of results: None for a fused kernel."""
    nodes = ug.describe(fast).nodes
    return [
        None if each.name.startswith("fused") else each.operator for each in nodes if each.operator
    ]


def as_eager_when_fused(function, *arrays, label=""):
    """The function gives a list of arrays, and may write to its arguments. Gives it graphed."""

    def run(way):
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in arrays}
        before = {address: each.clone() for address, each in storages.items()}
        results = [each.clone(memory_format=torch.contiguous_format) for each in (*way(), *arrays)]
        for address, storage in storages.items():
            storage.copy_(before[address])
        return results

    fast = ug.graphed(lambda: function(*arrays), optimize=True, fallback="raise")
    expected, *_ = run(lambda: function(*arrays)), run(fast), run(fast)
    for at, pair in enumerate(zip(run(fast), expected, strict=True)):
        assert_same_bits(*pair, f"{label} result {at}")
    assert fast.stats().replays == 2
    return fast
