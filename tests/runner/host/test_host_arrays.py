"""NumPy arguments and results, and constants that a call uploads."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager, batches, calls, exactly, replays

pytestmark = pytest.mark.paths("native")


def arrays(count=8):
    return (np.random.randn(4).astype("float32") for _ in range(count))


def upload(array, like):
    return torch.tensor(array, device=like.device)


# Constants


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.tensor(2.0, device=x.device),
        lambda x: x[[0, 2]] * 2,
        lambda x: x * upload(np.arange(4), x),
        lambda x: x * (1 / 100 ** (torch.arange(0, 8, 2).float() / 8)).to(x.device),
        pytest.param(lambda x: upload([1.0, 2.0, 3.0, 4.0], x).add_(x), id="written"),
    ],
)
def test_a_constant(rand, function):
    as_eager(lambda wrap: calls(wrap(function), batches(rand)), replays=7)


@replays(7)
def test_a_constant_that_is_returned_and_then_written(wrap, rand):
    fast = wrap(lambda x: (upload([1.0, 2.0], x), x * 2), outputs="borrowed")
    yield from (fast(x)[0].add_(1) for x in batches(rand))


@replays(5)
def test_a_table_that_the_caller_changes(wrap, rand):
    table = np.ones(4, "float32")
    fast = wrap(lambda x: x * upload(table * 2, x))
    yield from calls(fast, batches(rand, 4))
    table[1] = 3
    yield from calls(fast, batches(rand, 4))


@replays(4)
def test_an_upload_of_fresh_draws(wrap, rand):
    yield from calls(wrap(lambda x: x * upload(np.random.randn(4), x)), batches(rand))


# Arguments


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize(
    "function",
    [
        lambda a, w: torch.as_tensor(a, device=w.device) * w,
        lambda a, w: upload(np.tanh(a * 2 + 1), w) * w,
        lambda a, w: upload(a[None, ::2].astype("float64"), w).add_(1),
        lambda a, w: w * a[0],
        lambda a, w: (w * 2, a.tolist(), a.shape),
    ],
)
def test_a_numpy_argument(rand, function):
    def program(wrap):
        weight = rand(4)
        return calls(wrap(lambda a: function(a, weight)), arrays())

    assert as_eager(program, replays=7).captures == 1


@replays(9)
def test_other_shapes_types_and_strides(wrap, rand):
    weight = rand(1)
    fast = wrap(lambda a: upload(a, weight) * weight)
    for a in arrays(4):
        yield from calls(fast, [a, a[::2], a.astype("float64")])


@replays(5)
def test_one_array_that_the_caller_refills(wrap, rand):
    weight, batch, log = rand(4), np.zeros(4, "float32"), []
    fast = wrap(lambda a: log.append(a.copy()) or upload(a, weight) * weight)
    for batch[:] in arrays(10):
        yield exactly((fast(batch), log))


@replays(6)
def test_gradients(wrap, rand):
    weight = nn.Parameter(rand(4))
    fast = wrap(lambda a: (upload(a, weight) * weight).sin().sum())
    for a in arrays():
        fast(a).backward()
        yield weight.grad


@replays(8)
def test_a_branch_on_an_element(wrap, rand):
    weight = rand(4)
    yield from calls(wrap(lambda a: weight * 2 if a[0] > 0 else weight + 1), arrays(14))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, w: upload(np.sort(a), w) * w,
        lambda a, w: upload(np.cumsum(a), w) * w,
        lambda a, w: a.__setitem__(0, 1) or upload(a, w) * w,
        lambda a, w: upload(a.__iadd__(1), w) * w,
    ],
)
def test_host_work_that_cannot_be_followed(rand, function):
    def program(wrap):
        weight = rand(4)
        return calls(wrap(lambda a: function(a, weight)), arrays())

    with pytest.warns(ug.UnigraphWarning, match="contents of a host array"):
        as_eager(program, replays=0)


@replays(4)
def test_host_work_that_raises(wrap, rand):
    state, weight = SimpleNamespace(calls=0), rand(2)

    def step(text):
        state.calls += 1
        return upload(text.astype("float32"), weight) * weight

    texts = (np.array(["1", last]) for last in "12345678x9")
    yield from calls(wrap(step, fallback="silent"), texts, state)


@replays(4)
def test_the_same_array_twice(wrap, rand):
    weight = rand(4)
    fast = wrap(lambda a, b: upload(a, weight) * weight * (2 if a is b else 3), fallback="silent")
    yield from calls(fast, ((a, a.copy()) for a in arrays()))
    yield from calls(fast, ((a, a) for a in arrays(3)))


@replays(4)
def test_an_argument_that_is_the_functions_own_array(wrap, rand):
    weight, empty = rand(4), np.ones(4, "float32")
    fast = wrap(lambda a: upload(a, weight) * weight * (2 if a is empty else 3), fallback="silent")
    yield from calls(fast, [*arrays(), empty, empty])


@replays(4)
def test_an_argument_that_shares_memory_with_state(wrap, rand):
    """Only on the host; from a GPU it is a copy."""
    total = rand(4)
    fast = wrap(lambda a: total.add_(1) * upload(a * 2, total), fallback="silent")
    yield from calls(fast, arrays(), total)
    yield from calls(fast, (total.cpu().numpy() for _ in range(3)), total)


# Results


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("options", [{}, {"verify": 1}, {"outputs": "borrowed"}], ids=str)
def test_numpy_in_and_out(rand, options):
    def program(wrap):
        weight = rand(4)
        fast = wrap(lambda a: (upload(a, weight) * weight).cpu().numpy()[1:] * 2)
        return [exactly(list(map(fast, arrays())))]

    as_eager(program, replays=7, **options)


@replays(5)
def test_a_log_of_numpy_arrays(wrap, rand):
    log = []
    yield from calls(wrap(lambda x: log.append((x * 2).cpu().numpy())), batches(rand, 10), log)


def test_a_result_that_shares_memory_with_state(rand, device):
    """On the host it does, and a copy would miss the next call's write."""

    def program(wrap):
        total = rand(4)
        return [exactly(list(map(wrap(lambda x: total.add_(x).cpu().numpy()), batches(rand))))]

    as_eager(program, replays=0 if device.type == "cpu" else 7, fallback="silent")


@replays(6)
def test_a_batch_on_the_host_is_told_from_other_values(wrap, rand):
    weight = rand(4)

    def step(batch):
        x, name = (each.to(weight.device) if torch.is_tensor(each) else each for each in batch)
        x = x * weight
        x[x < 0] = 0.5
        return x + torch.tensor([], device=x.device).sum(), name

    fast = wrap(step)
    yield from [fast((torch.randn(4), "name"))[0] for _ in range(8)]


@replays(6)
def test_from_numpy_and_isinstance(wrap, rand):
    weight = rand(4)

    def act(x):
        x = torch.from_numpy(x / x.max()) if isinstance(x, np.ndarray) else x
        return (x.float().unsqueeze(0).to(weight.device) * weight).cpu().numpy()

    fast = wrap(act)
    yield from [fast(np.random.rand(4)) for _ in range(8)]
