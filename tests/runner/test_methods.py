"""A method that is reached through a wrapper calls the wrapper, where it calls its own module."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import unigraph as ug

pytestmark = pytest.mark.paths("native")


class Model(nn.Linear):
    def repeat(self, x, between=lambda model: None):
        for _ in range(4):
            x = self(x)
            between(self)
        return x

    def __getstate__(self):
        return dict(vars(self))


@pytest.fixture
def model(device):
    return Model(4, 4).to(device)


def test_it_replays_and_leaves_nothing_behind(model, rand):
    fast, x, names = ug.graphed(model), rand(4), set(vars(model))
    assert torch.equal(fast.repeat(x), model.repeat(x)) and set(vars(model)) == names
    fast(x)
    assert (fast.stats().replays, fast.stats().captures) == (4, 1)
    model.register_forward_hook(lambda module, args, result: result + 1)
    assert torch.equal(fast.repeat(x), model.repeat(x))


def test_an_error_leaves_nothing_behind(model, rand):
    fast, names = ug.graphed(model), set(vars(model))
    with pytest.raises(ZeroDivisionError):
        fast.repeat(rand(4), lambda _: 1 / 0)
    model(rand(4))
    assert set(vars(model)) == names and fast.stats().calls == 1


def test_other_threads_call_the_module_itself(model, rand):
    fast, x, results = ug.graphed(model), rand(4), []

    def on_another_thread(model):
        thread = threading.Thread(target=lambda: results.append(model(x)))
        thread.start(), thread.join()

    fast.repeat(x, on_another_thread)
    assert fast.stats().calls == 4 and len(results) == 4
    assert all(torch.equal(each, model(x)) for each in results)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_a_copy_that_is_made_meanwhile_is_its_own_module(model, rand, clone):
    fast, x, copies = ug.graphed(model), rand(4), []
    fast.repeat(x, lambda model: copies.append(clone(model)))
    copies[0].forward = lambda x: x * 0
    assert not copies[0](x).any() and fast.stats().replays == 3


def test_a_method_inside_another_graphed_function(model, rand):
    inner, x = ug.graphed(model), rand(4)
    outer = ug.graphed(lambda x: inner.repeat(x))
    assert all(torch.equal(outer(x), model.repeat(x)) for _ in range(4))
    assert outer.stats().replays == 3


def test_a_modules_own_call_runs_once(device, rand):
    class Doubling(Model):
        def __call__(self, x):
            return super().__call__(x * 2)

    model, x = Doubling(4, 4).to(device), rand(4)
    assert torch.equal(ug.graphed(model).repeat(x), model.repeat(x))
