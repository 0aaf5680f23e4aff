"""Results that are more than their arrays."""

import copy

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import falls_back, gradients, replays


@replays(3)
def test_data_of_a_result_written_before_the_backward(wrap, rand):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).to(rand(1).device)
    fast = wrap(model)

    def loss(x):
        y = fast(x)
        y.data.clamp_(0.45, 0.55)
        return y.sum()

    yield from gradients(rand, loss, model)


@falls_back("result is a function")
def test_returned_function_holds_a_tensor_in_a_default(wrap, rand):
    fast = wrap(lambda x: lambda z, h=x.sin(): z * h)  # noqa: B008
    yield from (each(1) for each in [fast(rand(4)) for _ in range(4)])


@replays(3)
def test_returned_attrdict(wrap, rand):
    class AttrDict(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    fast = wrap(lambda x: AttrDict(loss=x * 2))
    for _ in range(4):
        result = fast(rand(4))
        result.loss = result.loss + 1
        yield result["loss"]


@replays(3)
def test_view_of_a_bucketed_result(wrap, rand):
    model = nn.Embedding(9, 4, device=rand(1).device).requires_grad_(False)
    fast = wrap(model, buckets=ug.Buckets([8, 16], dim=1))
    ids = torch.ones(2, 5, dtype=torch.long, device=rand(1).device)
    yield from (fast(ids).view(-1, 4) for _ in range(4))


@replays(3)
def test_shallow_copy_of_a_graphed_module(wrap, rand):
    layer = wrap(nn.Dropout(0.5))
    copy.copy(layer).p = 0.1
    yield layer.p
    yield from (layer(rand(4)) for _ in range(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: torch.LongTensor([n]).to(x.device) + x,
        lambda x, n: x.tensor_split(n.cpu()[None])[0].sum(),
    ],
    ids=["legacy_constructor", "tensor_split"],
)
def test_a_host_read_that_is_not_dispatched(rand, function):
    fast, x = ug.graphed(function, fallback="silent"), rand(8)
    for n in range(1, 5):
        n = torch.tensor(n, device=rand(1).device)
        assert torch.equal(fast(x, n), function(x, n))
    assert fast.stats().reasons and not fast.stats().replays


@replays(3)
def test_a_tuple_that_is_passed_through_is_the_callers_own(wrap, rand):
    fast = wrap(lambda x, state, seen: (seen.append(state), (x + state[0],), state[1], state))
    for _ in range(4):
        state, seen = (rand(4), (rand(4), 2, ())), []
        _, new, inner, outer = fast(rand(4), state, seen)
        yield new, inner is state[1], outer is state, seen[0] is state


def test_a_tuple_beside_a_padded_argument_is_the_callers_own(rand):
    fast = ug.graphed(lambda x, state: (state, x * 2 + state[0]), buckets=ug.Buckets([8], args="x"))
    for size in (3, 4, 5, 6, 5, 4, 7):
        same, y = fast(x := rand(size), state := (rand(1), 2))
        assert same is state and torch.equal(y, x * 2 + state[0])
    assert fast.stats().replays >= 3


@falls_back("attribute of a tuple")
def test_an_attribute_is_set_on_a_tuple(wrap, rand):
    class Batch(tuple):
        pass

    def score(batch):
        batch.loss = batch[0].sum()
        return batch

    fast = wrap(score)
    yield from (fast(Batch([rand(4)])).loss for _ in range(6))


@falls_back("returns a tuple or a container that it is given")
def test_a_tuple_that_an_eager_function_returns_is_compared(wrap, rand):
    hook = ug.eager(lambda state: state)
    fast = wrap(lambda x, state: x + 1 if hook(state) is state else x - 1)
    yield from (fast(rand(4), (rand(1), 2)) for _ in range(4))


@falls_back("returns a tuple or a container that it is given")
def test_the_callers_tuple_comes_back_through_an_eager_function(wrap, rand):
    hook = ug.eager(lambda state: state)
    fast = wrap(lambda x, state: (x + 1, hook(state)))
    yield from (fast(rand(4), state := (rand(1), 2))[1] is state for _ in range(4))


@replays(3)
def test_an_eager_function_makes_a_tuple_like_the_one_it_is_given(wrap, rand):
    cell, unset = ug.eager(lambda state: (state[0] + 1, state[1] * 2)), object()
    scaled = lambda x, by=unset: x if by is unset else x * by  # noqa: E731
    fast = wrap(lambda x: cell((scaled(x), x + 1)))
    yield from (fast(rand(4)) for _ in range(4))


@replays(4)
def test_state_that_is_conjugated_lazily(wrap, rand):
    weight = torch.view_as_complex(rand(4, 2)).clone()
    fast = wrap(lambda x: x * weight)
    for turn in range(12):
        weight.data = weight.data.conj() if turn in (4, 8) else weight.data
        yield fast(rand(4))
