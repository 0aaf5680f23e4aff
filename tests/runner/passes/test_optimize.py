"""`optimize=True`. The other runner tests also run with fusion and parallel branches forced."""

import pytest
import torch

import unigraph as ug
from twins import as_eager
from unigraph.backend import Extent, Layout
from unigraph.capture.ops import Buffer, Kind, Op, Value
from unigraph.runner.passes import optimize
from unigraph.runner.passes.streams import spread_over_streams
from unigraph.runner.trace.trace import Trace
from unigraph.testing.programs import MIB, affine


def roots_of(fast):
    found = ug.describe(fast)
    return len(found.nodes) - len({later for _, later in found.edges})


def fan(x):
    """Its branches cannot be fused into one."""
    return sum([x.flip(0), x.cumsum(0), x.softmax(0)])


@pytest.mark.parametrize(("ratio", "roots"), [(0.5, 3), (1.0, 1), (None, 1)])
def test_the_faster_graph_is_kept(rand, monkeypatch, ratio, roots):
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: ratio)
    fast, x = ug.graphed(fan, optimize=True), rand(8)
    assert all(torch.equal(fast(x), fan(x)) for _ in range(3))
    assert (roots_of(fast), fast.stats().replays) == (roots, 2)
    assert (fast.stats().parallel_bytes > 0) == (roots > 1)


def test_max_bytes_rules_out_branches(rand, monkeypatch):
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 0.5)
    fast, x = ug.graphed(fan, optimize=True, max_bytes=3 * MIB), rand(8)
    assert all(torch.equal(fast(x), fan(x)) for _ in range(3))
    assert (roots_of(fast), fast.stats().bytes) == (1, 2 * MIB)


def test_timing_leaves_state_alone_and_unseen_work_is_a_barrier(device, rand):
    def program(wrap):
        table, position = rand(6, 256), torch.zeros(1, dtype=torch.long, device=device)

        def step(x):
            left, right = table[position][0] + torch.rand_like(x), x.cos()
            position.add_(1)
            affine(left, right, 2)
            return left.sin() + right.mul_(3)

        fast = wrap(step)
        yield [fast(rand(256)) for _ in range(6)], position

    as_eager(program, replays=5, optimize=True)


@pytest.mark.paths("native", "python")
def test_a_trial_that_fails_keeps_the_plain_graph(rand, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    def program(wrap):
        total = rand(8)
        fast = wrap(lambda x: total.add_(fan(x)).clone())
        yield [fast(rand(8)) for _ in range(3)]

    monkeypatch.setattr(optimize.DryRun, "read", no_memory)
    assert as_eager(program, replays=2, optimize=True).parallel_bytes == 0


def test_a_trial_restores_only_what_the_graph_writes(rand, monkeypatch):
    mine, theirs = rand(2, 8).zero_()
    read, reads = optimize.DryRun.read, []

    def read_beside_a_writer(*given):
        reads.append(theirs.add_(1))  # as another thread might, in the middle of the trial
        return read(*given)

    monkeypatch.setattr(optimize.DryRun, "read", read_beside_a_writer)
    fast = ug.graphed(lambda x: mine.add_(fan(x)) is None, optimize=True)
    fast(rand(8)), fast(rand(8))
    assert (theirs.tolist(), fast.stats().replays) == ([len(reads)] * 8, 1) and reads


def product(number, *needs):
    def value(at):
        return Value(Buffer(Extent(at, at + 1), at), Layout.of_bytes(Extent(at, at + 1), 0))

    return Op(Kind.OPERATOR, "product", None, tuple(map(value, needs)), (), (value(number),))


def streams_of(operators, takes_workspace):
    scheduled = spread_over_streams(Trace(ops=tuple(operators)), lambda _: takes_workspace)
    return len({each.stream for each in scheduled.ops})


@pytest.mark.parametrize(("takes_workspace", "streams"), [(True, 2), (False, 3)])
def test_layers_reuse_their_streams(takes_workspace, streams):
    layers = []
    for at in range(0, 80, 8):
        layers += (product(at + each, at) for each in (1, 2, 3))
        layers.append(product(at + 4, at + 1, at + 2, at + 3))
        layers += (product(at + each, at + each - 1) for each in range(5, 9))
    assert streams_of(layers, takes_workspace) == streams


def test_products_get_more_streams_where_that_pays():
    assert streams_of(map(product, range(32)), takes_workspace=True) == 8


def test_matrix_products_are_known_to_take_a_workspace(rand):
    fast, x = ug.graphed(lambda x: torch.addmm(x, x @ x, x).sin()), rand(4, 4)
    fast(x), fast(x)
    names = {each.operator for each in ug.describe(fast).nodes if each.operator}
    assert set(filter(ug.get_backend().semantics.takes_workspace, names)) == {
        "aten::mm",
        "aten::addmm",
    }


def reading_fan(x):
    y = fan(x)
    return fan(y * 2) if x.abs().sum() > 1e-3 else x


def test_branches_join_at_a_read_of_the_device(rand, monkeypatch):
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 0.5)
    fast = ug.graphed(reading_fan, optimize=True)
    assert all(torch.equal(fast(x), reading_fan(x)) for x in rand(4, 8))
    assert fast.stats().replays == 3 and fast.stats().parallel_bytes > 0


def test_a_capturing_call_that_takes_another_path_is_not_tried(rand, passes_must_work):
    def program(wrap):
        fast = wrap(reading_fan)
        yield [fast(rand(8) * scale) for scale in (1, 0, 1, 1)]

    assert as_eager(program, replays=2, optimize=True).fused
