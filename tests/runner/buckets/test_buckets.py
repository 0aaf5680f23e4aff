from contextlib import nullcontext

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager, unseen


def test_results_are_cut_back_and_writes_returned(rand):
    def program(wrap):
        fast = wrap(lambda x, bias, count: {"y": x.mul_(2) + bias, "bias": bias * count})
        for rows in (3, 4, 1, 7, 0, 8, 5, 2):
            x = rand(6, rows).t()
            yield fast(x, rand(6), 3), x

    assert as_eager(program, replays=3, buckets=ug.Buckets([8, 4], args="x")).captures >= 1


def test_each_argument_has_its_fill_at_every_call(rand):
    def program(wrap):
        fast = wrap(lambda x, y: (x.amin(-1), y.sum(-1), x + y))
        for length in (4, 4, 1, 4, 3, 2, 1):
            yield fast(rand(2, length) + 9, rand(2, length).round() + 9)

    as_eager(program, replays=6, buckets=ug.Buckets([4], dim=-1, fill={"x": 99}))


@pytest.mark.paths("native")
def test_beyond_the_largest_bucket_is_eager(rand):
    with pytest.warns(ug.UnigraphWarning, match="largest bucket"):
        as_eager(
            lambda wrap: map(wrap(torch.neg), [rand(9)] * 3), replays=0, buckets=ug.Buckets([8])
        )


@pytest.mark.parametrize("masked", [False, True])
def test_padding_does_not_reach_gradients(device, rand, masked):
    def program(wrap):
        layer = nn.Linear(3, 3).to(device)
        fast = wrap(lambda x: layer(x) if masked else layer(x).sum())
        with torch.enable_grad():
            for _ in range(3):
                fast(x := rand(2, 3).requires_grad_()).sum().backward()
                yield layer.bias.grad, x.grad.round(decimals=3)

    with nullcontext() if masked else pytest.warns(ug.UnigraphWarning, match="gradients"):
        as_eager(program, replays=2 * masked, buckets=ug.Buckets([4], masked=masked))


@pytest.mark.parametrize("terminal", [False, True])
def test_capturing_ahead_goes_largest_first(rand, capsys, monkeypatch, terminal):
    note = unseen(print)
    fast = ug.graphed(lambda x: note(len(x)) or x + 1, buckets=ug.Buckets([1, 8, 4]))
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    fast.capture_buckets(rand(3, 2))
    fast.freeze()
    for rows in range(1, 9):
        x = rand(rows, 2)
        assert torch.equal(fast(x), x + 1)
    printed = capsys.readouterr()
    checked = ["2", "3", "5"]  # each bucket's first length, and its first odd one
    assert printed.out.split() == ["8", "8", "4", "4", "1", "1", *checked]
    assert ("3/3" in printed.err) == terminal
    assert (fast.stats().graphs, fast.stats().replays) == (3, 11)


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    "given",
    [
        {"sizes": []},
        {"sizes": [0]},
        {"sizes": 4},
        {"sizes": [1], "dim": "0"},
        {"sizes": [1], "fill": None},
        {"sizes": [1], "args": [0]},
    ],
)
def test_bad_buckets(given):
    with pytest.raises(ValueError, match="Give"):
        ug.Buckets(**given)


@pytest.mark.paths("native")
def test_sizes_that_disagree(rand):
    with pytest.raises(ValueError, match="args="):
        ug.graphed(torch.outer, buckets=ug.Buckets([4]))(rand(2), rand(3))


@pytest.mark.paths("native")
def test_changes_to_containers_reach_the_caller(rand):
    def program(wrap):
        fast = wrap(lambda batch: batch.update(y=batch["x"] * 2))
        for _ in range(5):
            fast(batch := {"x": rand(3)})
            yield batch

    as_eager(program, replays=0, buckets=ug.Buckets([4]), fallback="silent")


@pytest.mark.parametrize("written", [False, True])
def test_an_argument_that_is_part_of_the_state(rand, written):
    def program(wrap):
        state = rand(4)
        fast = wrap(lambda x: (state.add_(1) if written else state).sum() + x)
        yield [fast(state[:3]) for _ in range(4)], state

    as_eager(program, replays=3 * (not written), buckets=ug.Buckets([4]), fallback="silent")


def test_objects_are_cut_and_state_is_not(rand):
    class Result:
        def __init__(self, y):
            self.y = y

    state = rand(4)
    fast = ug.graphed(lambda x: (Result(x[None] + 1), state), buckets=ug.Buckets([4]))
    for _ in range(3):
        result, same = fast(x := rand(3))
        assert torch.equal(result.y, x[None] + 1) and same is state
    assert fast.stats().replays == 2
