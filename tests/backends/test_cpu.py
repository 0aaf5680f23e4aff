"""unigraph's own array and pool, which the cuda backend shares."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import ArenaPool, Extent, dlpack
from unigraph.testing.programs import MIB, captured, full, increment, value_of


@pytest.fixture(autouse=True)
def backend(choose):
    return choose("cpu")


def test_views_follow_numpy():
    host = np.arange(24, dtype="int16").reshape(2, 3, 4)
    array = ug.asarray(host)
    for key in (1, (0, 1, 2), (..., slice(None, None, -2)), (None, slice(0, 0))):
        np.testing.assert_array_equal(np.asarray(array[key].T), host[key].T, strict=True)
    with pytest.raises(TypeError, match="slices"):
        array[[0, 1]]


def test_dlpack_shares_and_holds_the_memory():
    array = full(3)[::2]
    assert dlpack.read(array.__dlpack__()) == array.layout
    view, held = np.from_dlpack(array), weakref.ref(array)
    del array
    assert (view[0], held() is not None) == (3, True)
    del view
    assert held() is None


def test_reading_an_array_in_a_capture_fails():
    x = full(0)
    with pytest.raises(ug.CaptureError, match="test_cpu"):
        captured(lambda: np.asarray(increment(x)))


def test_an_array_that_dies_in_a_cycle_is_reused_safely(backend):
    cycle = [full(1, MIB)]
    cycle.append(cycle)
    gc.disable()
    before = backend.device(0).used_memory()
    address = cycle[0].ptr
    del cycle
    gc.enable()
    gc.collect()
    again = full(2, MIB)
    assert (again.ptr, value_of(again)) == (address, 2)
    assert backend.device(0).used_memory() >= min(before, 4 * MIB)


def test_the_arena_never_overlaps_and_merges_what_is_freed(backend):
    pool, chance, live = ArenaPool(backend.device(0), backend.route), random.Random(0), []
    pool.allocate(64 * MIB, None)
    for _ in range(500):
        live.append(pool.allocate(chance.choice([1, 700, 70_000, 2 * MIB, 3 * MIB]), None))
        if len(live) > 8:
            live.pop(chance.randrange(len(live)))
        extents = [Extent(block.address, block.address + block.nbytes) for block in live]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))
    live.clear()
    pool.allocate(64 * MIB, None)
    assert pool.reserved_bytes() == 66 * MIB


def test_a_capture_knows_what_it_reads_and_writes():
    kernel = ug.Kernel("__global__ void k(const float* a, float* b, P c) {}", "k", reference=print)
    a, b, c = (full(0) for _ in range(3))
    (op,) = captured(lambda: kernel(1, 1, a, b, c))._program.ops
    assert [each.layout for each in op.reads] == [a.layout]
    assert [each.layout for each in op.writes] == [b.layout, c.layout]
