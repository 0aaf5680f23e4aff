"""Calls that cannot be replayed, the bounds on the cache, and verification."""

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from processes import NO_GPU, python
from twins import as_eager, unseen
from unigraph.runner.policy import thresholds
from unigraph.testing.programs import MIB, affine


def reads_host(x):
    return x * ug.to_numpy(x).item(0)


@pytest.mark.paths("native")
def test_a_deep_read_is_named_once_and_not_retried(rand, caplog):
    def program(wrap):
        total = rand(8)
        fast = wrap(lambda x: [reads_host(total.add_(x))][0].sum())
        yield [fast(rand(8)) for _ in range(6)], total

    line = rf"test_fallback\.py:{reads_host.__code__.co_firstlineno + 1}\b"
    with pytest.warns(ug.UnigraphWarning, match=line) as caught:
        stats = as_eager(program, replays=0)
    assert (len(caught), len(caplog.records), stats.eager_calls) == (1, 1, 6)
    assert list(stats.reasons.values()) == [5]


@pytest.mark.paths("native")
def test_a_swallowed_host_read_is_still_noticed(rand):
    def function(x):
        try:
            return reads_host(x)
        except Exception:
            return x

    def program(wrap):
        yield [*map(wrap(function), (rand(3) for _ in range(4)))]

    with pytest.warns(ug.UnigraphWarning, match="test_fallback"):
        as_eager(program, replays=0)


def test_a_read_that_is_skipped_in_a_capture_does_not_count(rand):
    def function(x):
        assert ug.is_current_stream_capturing() or x.isfinite().all()
        return x + 1

    as_eager(lambda wrap: map(wrap(function), (rand(3) for _ in range(3))), replays=2)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_uploaded_constant_replays(device, rand, pinned):
    kept = torch.tensor([1.0, 2.0, 3.0], pin_memory=device.type == "cuda")

    def function(x):
        host = kept if pinned else torch.tensor([1.0, 2.0, 3.0])
        return host.to(x.device, non_blocking=True, copy=pinned).add_(x)

    def program(wrap):
        yield [*map(wrap(function), (rand(3) for _ in range(4)))]

    as_eager(program, replays=3)


def test_host_tensors_on_a_gpu(gpu):
    def program(wrap):
        scale = torch.tensor(2.0)
        fast = wrap(lambda x: x * scale * torch.tensor(3.0).sqrt())
        for call in range(6):
            scale += call == 3
            yield fast(torch.ones(3, device=gpu))

    as_eager(program, replays=4)
    xs, ys = [torch.randn(3, device=gpu) for _ in range(5)], [torch.randn(()) for _ in range(5)]
    as_eager(lambda wrap: map(wrap(lambda x, y: x * y), xs, ys), replays=4)
    as_eager(lambda wrap: map(wrap(lambda x: x.cpu()), xs), replays=4)
    with pytest.warns(ug.UnigraphWarning, match="random generator"):
        as_eager(lambda wrap: map(wrap(lambda x: x * torch.rand(())), xs), replays=0)


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    ("reason", "function", "argument"),
    [
        ("host array", lambda x, y: x * float(np.median(y)), lambda: np.random.rand(2)),
        ("cannot make again", lambda x, y: (x + 1, np.ones(2)), lambda: None),
        ("no plain layout", lambda x, y: y.to_dense(), lambda: torch.eye(2).to_sparse()),
    ],
)
def test_what_cannot_be_passed_or_returned(rand, reason, function, argument):
    def program(wrap):
        fast = wrap(function)
        yield [fast(rand(3), argument()) for _ in range(3)]

    with pytest.warns(ug.UnigraphWarning, match=reason):
        as_eager(program, replays=0)


def test_no_grad_inside_the_function_replays(device, rand):
    def program(wrap):
        fast = wrap(torch.no_grad()(nn.Linear(3, 3).to(device).forward))
        with torch.enable_grad():
            yield [fast(rand(2, 3)) for _ in range(3)]

    as_eager(program, replays=2)


@pytest.mark.paths("native")
def test_an_exception_leaves_no_pool_tensor_in_the_state(rand):
    def program(wrap):
        log = []

        def function(x):
            log.append(x.add_(1) * 2)
            raise KeyError

        fast = wrap(function)
        for _ in range(2):
            with pytest.raises(KeyError):
                fast(x := rand(3))
            yield x, log

    as_eager(program, replays=0, warmup=0)


@pytest.mark.paths("native")
def test_fallback_raise_and_its_variable(rand, monkeypatch):
    monkeypatch.setenv("UNIGRAPH_FALLBACK", " Raise")
    fast = ug.graphed(reads_host)
    fast(rand(3))
    for _ in range(2):
        with pytest.raises(ug.CaptureError, match=r"test_fallback\.py"):
            fast(rand(3))
    assert fast.stats().eager_calls == 1
    monkeypatch.setenv("UNIGRAPH_FALLBACK", "rase")
    with pytest.raises(ug.ConfigError, match="Did you mean 'raise'"):
        ug.graphed(reads_host)


@pytest.mark.parametrize(("value", "replays"), [("1", 0), ("True", 0), ("0", 2), ("", 2)])
def test_disable(rand, monkeypatch, value, replays):
    monkeypatch.setenv("UNIGRAPH_DISABLE", value)
    as_eager(lambda wrap: map(wrap(torch.sin), [rand(3)] * 3), replays=replays)


@pytest.mark.paths("native")
def test_without_a_gpu_it_runs_eagerly_and_says_why(tmp_path):
    code = """
import torch, unigraph as ug
fast = ug.graphed(torch.neg)
print([fast(torch.ones(1)).item() for _ in range(3)], fast.stats().eager_calls)
"""
    result = python("-W", "always", "-c", code, cwd=tmp_path, **NO_GPU)
    assert result.stdout == "[-1.0, -1.0, -1.0] 3\n"
    assert result.stderr.count("runs eagerly: there is no GPU") == 1


def test_a_thousand_lengths_stay_bounded(rand):
    fast = ug.graphed(lambda mask, tokens: tokens + mask, max_graphs=8)
    with pytest.warns(ug.UnigraphWarning, match="argument tokens keeps changing") as caught:
        for length in range(1, 1001):
            mask, tokens = rand(1), rand(length)
            assert all(torch.equal(fast(mask, tokens), tokens + mask) for _ in range(2))
    stats = fast.stats()
    assert (len(caught), stats.graphs) == (1, 8)
    assert stats.replays == thresholds.FREE_CAPTURES + 1  # from then on, a size has to come 4 times
    assert stats.bytes <= 4 * MIB


def test_the_least_used_graph_goes_first(rand):
    fast = ug.graphed(torch.neg, max_graphs=2)
    for length in (1, 1, 2, 2, 1, 3, 3, 1):
        x = rand(length)
        assert torch.equal(fast(x), -x)
    assert (fast.stats().captures, fast.stats().graphs, fast.stats().replays) == (3, 2, 5)


def test_max_bytes_holds(rand):
    fast = ug.graphed(torch.neg, max_bytes=70 * MIB)
    with pytest.warns(ug.UnigraphWarning, match="max_bytes"):
        for mebibytes in (16, 32, 64):
            x = rand(mebibytes * MIB // 4)
            for _ in range(4):
                assert torch.equal(fast(x), -x)
                assert fast.stats().bytes <= 70 * MIB
    assert fast.stats().replays >= 5


def test_verify_with_random_numbers_and_statistics(device, rand):
    def program(wrap):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(inplace=True)).to(device).bfloat16()
        fast = wrap(model)
        yield [fast(rand(8, 4).bfloat16()) for _ in range(6)], model.state_dict()

    as_eager(program, replays=5, verify=1)


def test_verify_catches_hidden_state(rand, tmp_path):
    def function(x):
        total.add_(int(read()))
        return x + 1

    total, reports, hidden = rand(3).zero_(), [], tmp_path / "hidden"
    read = unseen(hidden.read_text)
    raising = ug.graphed(function, verify=2)
    reporting = ug.graphed(function, verify=2, on_verify=lambda *given: reports.append(given))
    for fast in (raising, reporting):
        hidden.write_text("1")
        fast(rand(3)), fast(rand(3))
    hidden.write_text("5")
    with pytest.raises(ug.VerificationError, match=r"total differs.*largest error is 4,"):
        raising(rand(3))
    y = reporting(rand(3))
    assert (total.tolist(), len(reports)) == ([14] * 3, 1)
    assert reports[0][0] is reporting and reports[0][1] is y
    with pytest.warns(ug.UnigraphWarning, match="differed"):
        raising(rand(3))
    assert raising.stats().replays == 2


def test_verify_refuses_raw_pointers(gpu):
    x = torch.zeros(256, device=gpu)
    fast = ug.graphed(lambda y: affine(np.uint64(x.data_ptr()), y), verify=1)
    fast(x + 1)
    with pytest.raises(ug.UnsupportedError, match="raw pointer"):
        fast(x + 1)


def test_a_refused_launch_runs_eagerly(rand, monkeypatch):
    from unigraph.capture.program import Segment
    from unigraph.driver.api import DriverError

    def refuse(*_):
        raise DriverError("cuGraphLaunch failed.")

    monkeypatch.setattr(Segment, "launch", refuse)
    with pytest.warns(ug.UnigraphWarning, match="driver refused"):
        as_eager(lambda wrap: map(wrap(lambda x: x.add_(1)), [rand(3)] * 4), replays=0)


@pytest.mark.paths("native")
def test_host_reads_in_inference_mode(rand):
    def program(function):
        return lambda wrap: map(wrap(function), (rand(3).abs() * (-1) ** n for n in range(8)))

    with torch.inference_mode():
        assert as_eager(program(lambda x: x * 2 if x.sum() > 0 else x), replays=5).captures == 2
        with pytest.warns(ug.UnigraphWarning):
            as_eager(program(lambda x: torch.tensor([x.sum(), x.max()])), replays=0)


@pytest.mark.paths("native")
@pytest.mark.parametrize("where", ["given", "argument", "result"])
def test_attributes_on_tensors_are_not_lost(rand, where):
    def function(x):
        y = x * getattr(x, "scale", 1)
        if where != "given":
            (x if where == "argument" else y).scale = 5
        return y

    def program(wrap):
        fast = wrap(function)
        for call in range(5):
            x = rand(3)
            if where == "given":
                x.scale = call
            y = fast(x)
            yield y, getattr(x, "scale", 0), getattr(y, "scale", 0)

    with pytest.warns(ug.UnigraphWarning, match="attribute"):
        as_eager(program, replays=0)


@pytest.mark.paths("native")
@pytest.mark.parametrize("name", ["eigh", "svd", "pinv"])
def test_an_iterative_solver_runs_between_segments(device, rand, name):
    def program(wrap):
        fast = wrap(lambda x: list(getattr(torch.linalg, name)(x @ x.T)))
        for _ in range(3):
            yield fast(rand(4, 4))

    as_eager(program, replays=2)
