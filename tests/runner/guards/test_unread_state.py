"""State that a call does not read is no reason to fail, to leak or to run eagerly."""

import copy
import dataclasses
import gc
import itertools
import threading
import warnings
import weakref
from types import SimpleNamespace

import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations

import unigraph as ug
from twins import around, replays
from unigraph.runner.api import dispatcher_of

# Errors and leaks


@replays(7)
def test_plain_class_with_a_list_called_modules(wrap, rand):
    class Pipeline:
        def __init__(self):
            self._modules, self.config = [torch.tanh], SimpleNamespace(gain_0=1.0)

        def run(self, x, stage=0):
            return self._modules[stage](x) * getattr(self.config, f"gain_{stage}")

    yield from around(rand, wrap(Pipeline().run))


def test_parametrized_module_dies_with_its_wrapper(rand):
    model = parametrizations.weight_norm(nn.Linear(4, 4)).to(rand(1).device)
    fast, alive = ug.graphed(model), weakref.ref(model)
    for _ in range(4):
        fast(rand(4))
    del model, fast
    gc.collect(), gc.collect()
    assert alive() is None


# What is no reason to run eagerly


@replays(7)
def test_asking_whether_setattr_is_overridden_reads_no_attribute(wrap, rand):
    layer, log = nn.Tanh(), SimpleNamespace(calls=0, gain=2.0)

    inherited = type(layer).__setattr__

    def function(x):
        return layer(x) * log.gain if inherited is nn.Module.__setattr__ else x

    fast = wrap(function)
    for call in range(8):
        log.calls = str(call)
        yield fast(rand(4))


@replays(7)
def test_users_method_is_called_set_state(wrap, rand):
    class Cell:
        def __init__(self):
            self.hidden = rand(4)

        def set_state(self, hidden):
            self.hidden.copy_(hidden)

        def step(self, x):
            self.set_state(torch.tanh(self.hidden + x))
            return self.hidden * 2

    yield from around(rand, wrap(Cell().step))


@replays(7)
def test_counter_with_the_name_of_the_function(wrap, rand):
    state = SimpleNamespace(gain=1.0, step=0)

    def step(x):
        return x * state.gain

    fast = wrap(step)
    for state.step in range(8):
        yield fast(rand(4))


@replays(7)
def test_unread_counter_in_a_slot(wrap, rand):
    @dataclasses.dataclass(slots=True)
    class State:
        gain: float = 1.0
        seen: int = 0

    state = State()
    fast = wrap(lambda x: x * state.gain)
    for state.seen in range(8):
        yield fast(rand(4))


@replays(7)
def test_unread_counter_in_a_thread_local(wrap, rand):
    local = threading.local()
    local.gain = 1.0
    fast = wrap(lambda x: x * local.gain)
    for local.request in range(8):
        yield fast(rand(4))


@replays(7)
def test_unread_counter_beside_a_copy(wrap, rand):
    state = SimpleNamespace(config=SimpleNamespace(gain=1.0), iteration=0)
    fast = wrap(lambda x: x * copy.copy(state.config).gain)
    for state.iteration in range(8):
        yield fast(rand(4))


@replays(7)
def test_cycle_on_a_branch_that_is_not_taken(wrap, rand):
    batches = itertools.cycle([rand(4)])
    yield from around(rand, wrap(lambda x=None: (next(batches) if x is None else x) * 2))


@replays(7)
def test_sparse_tensor_on_a_branch_that_is_not_taken(wrap, rand):
    graph = SimpleNamespace(edges=rand(4, 4).to_sparse(), is_used=False)
    yield from around(rand, wrap(lambda x: graph.edges @ x if graph.is_used else x * 2))


@replays(7)
def test_what_the_collector_runs_in_the_middle(wrap, rand):
    phases = []
    gc.callbacks.append(note := lambda phase, _: phases.append(phase))
    try:
        yield from around(rand, wrap(lambda x: (gc.collect(0), x * 2)[1]))
    finally:
        gc.callbacks.remove(note)


def test_a_training_step_reaches_little_besides_its_model(rand):
    model = nn.Linear(4, 4, device=rand(1).device)
    optimizer = torch.optim.SGD(model.parameters())
    fast = ug.graphed(lambda x: (model(x).sum().backward(), optimizer.step(), model.zero_grad()))
    with torch.enable_grad():
        for _ in range(4):
            fast(rand(4))
    ((_, entry, _),) = dispatcher_of(fast).builder.cache.graphs()
    assert not (entry.guards.foreign or entry.guards.usage.opens_all)


# Objects that notice being looked at


@replays(3)
def test_no_code_runs_of_an_object_that_is_only_reached(wrap, rand):
    asked = []

    class Noting:
        def __getattribute__(self, name):
            asked.append(name)
            return object.__getattribute__(self, name)

        def __call__(self):
            pass

    held = [Noting()]
    fast = wrap(lambda x: x * len(held))
    yield [fast(rand(4)) for _ in range(4)]
    assert asked == []


@replays(3)
def test_a_deprecated_object_that_is_only_reached_gives_no_warning(wrap, rand):
    fast = wrap(lambda x: x * hasattr(distributed, "reduce_op"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fast(rand(4)) for _ in range(4)]
    assert [str(each.message) for each in caught] == []
    yield results
