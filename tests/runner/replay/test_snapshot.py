"""Saved memory and generators."""

import random

import pytest
import torch

import unigraph as ug
from unigraph.backend import Cell, backend_of
from unigraph.runner.passes.dry_run import DryRun
from unigraph.runner.replay.snapshot import Snapshot

pytestmark = pytest.mark.paths("native")


def layout(array):
    return backend_of(array).layout(array)


def snapshot_beside(array, generators=()):
    return Snapshot(backend_of(array), layout(array).device, generators)


def test_a_strided_region_is_restored_alone_and_as_often_as_asked(rand):
    x = rand(4, 6)
    before, snapshot = x.clone(), snapshot_beside(x)
    snapshot.add([layout(x[:, ::2])])
    for _ in range(2):
        x.zero_()
        snapshot.restore()
        assert torch.equal(x[:, ::2], before[:, ::2]) and not x[:, 1::2].any()


def test_the_older_of_two_copies_counts(rand):
    x = rand(8)
    expected, snapshot = torch.cat([x[:4], x[4:] + 1]), snapshot_beside(x)
    snapshot.add([layout(x[:4]).extent])
    x += 1
    snapshot.add([layout(x).extent])
    x.zero_()
    snapshot.restore()
    assert torch.equal(x, expected)


def test_part_of_an_extent_is_compared_and_copied_elsewhere(rand):
    x, other = rand(8), rand(3)
    before, snapshot = x.clone(), snapshot_beside(x)
    snapshot.add([layout(x[2:]).extent])
    x[0] += 1
    x[5] += 1
    assert snapshot.differs(layout(x[5:6]).extent) and not snapshot.differs(layout(x[:5]).extent)
    snapshot.restore_into(layout(other), layout(x[3::2]))
    assert torch.equal(other, before[3::2])


def test_a_generator_is_set_only_if_it_has_moved(rand):
    states = [0]
    snapshot = snapshot_beside(rand(1), [Cell("", lambda: states[-1], states.append)])
    snapshot.restore()
    assert states == [0] and not snapshot.has_drawn()
    states.append(1)
    assert snapshot.has_drawn()
    snapshot.restore()
    assert states == [0, 1, 0]


def test_a_dry_run_keeps_a_host_number_that_is_drawn_meanwhile(rand, monkeypatch):
    read, drawn = DryRun.read, []

    def read_beside_a_loader(*arguments):
        drawn.append(random.random())
        return read(*arguments)

    monkeypatch.setattr(DryRun, "read", read_beside_a_loader)
    fast = ug.graphed(lambda x: x.sin(), verify=True)
    for _ in range(4):
        assert torch.equal(fast(x := rand(4)), x.sin())
    assert len(set(drawn)) == len(drawn) >= 2
