"""Containers and objects that an eager function or a backward shares with the graph."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import torch

import unigraph as ug
from twins import batches, calls, exactly, falls_back, replays


class Box:
    def __init__(self, array):
        self.array, self.scale = array, 1.0


@replays(7)
def test_an_eager_function_keeps_a_constant_dict(wrap, rand):
    history = []
    log = ug.eager(lambda row: history.append(row))

    def step(x):
        log({"rate": 1})
        return x * 2

    fast = wrap(step)
    for x in batches(rand):
        fast(x)
    history[-1]["is_last"] = True
    yield exactly(history)


@falls_back("keeps a container")
def test_an_eager_function_keeps_a_dict_that_is_edited_later(wrap, rand):
    state, history = SimpleNamespace(calls=0), []
    log = ug.eager(lambda row: history.append(row))

    def step(x):
        state.calls += 1
        log(row := {"step": state.calls})
        row["is_done"] = True
        return x * 2

    yield from calls(wrap(step), batches(rand), history)


@falls_back("keeps a container")
def test_an_eager_function_keeps_the_dict_that_it_returns(wrap, rand):
    history = []

    @ug.eager
    def new_row():
        history.append({"rate": 1})
        return history[-1]

    def step(x):
        new_row()["is_done"] = True
        return x * 2

    yield from calls(wrap(step), batches(rand), history)


@falls_back("could use meanwhile")
def test_an_eager_function_keeps_the_list_that_it_stores(wrap, rand):
    state, history = SimpleNamespace(calls=0, row=[0]), []

    @ug.eager
    def new_row():
        state.row = [state.calls]
        history.append(state.row)

    def step(x):
        state.calls += 1
        new_row()
        state.row[0] += 1
        return x * state.row[0]

    yield from calls(wrap(step), batches(rand), history)


@falls_back("is also read")
def test_an_eager_function_edits_what_was_just_appended(wrap, rand):
    state = SimpleNamespace(calls=0, scales=[])

    @ug.eager
    def double():
        state.scales[-1] *= 2

    def step(x):
        state.calls += 1
        state.scales.append(state.calls)
        double()
        return x * state.scales[-1]

    yield from calls(wrap(step), batches(rand), state)


@falls_back("could use meanwhile")
def test_an_eager_function_edits_a_list_in_a_carried_tuple(wrap, rand):
    state = SimpleNamespace(calls=0, scales=([0],))

    @ug.eager
    def double():
        state.scales[0][0] *= 2

    def step(x):
        state.calls += 1
        state.scales = ([state.calls],)
        double()
        return x * state.scales[0][0]

    yield from calls(wrap(step), batches(rand), state)


@replays(7)
def test_an_eager_function_writes_an_argument_through_its_own_state(wrap, rand):
    trainer = SimpleNamespace(batch=None)

    @ug.eager
    def augment():
        trainer.batch.add_(1)

    def step(x):
        augment()
        return x * 2

    fast = wrap(step)
    for trainer.batch in batches(rand):
        yield fast(trainer.batch)


@replays(7)
def test_an_eager_function_reads_a_new_object_through_its_own_state(wrap, rand):
    trainer, seen = SimpleNamespace(box=None), []
    report = ug.eager(lambda: seen.append(trainer.box.array.tolist()))

    def step(x, box):
        box.array.add_(x)
        report()
        return x * 2

    fast = wrap(step)
    for x in batches(rand, 10):
        trainer.box = Box(rand(4))
        fast(x, trainer.box)
        yield exactly(seen)


@replays(0)
def test_an_eager_function_is_given_a_new_object_itself(wrap, rand):
    names, seen = weakref.WeakKeyDictionary(), []
    report = ug.eager(lambda box: seen.append(names.get(box)))

    def step(x, box):
        report(box)
        return x * box.array

    fast = wrap(step)
    for at, x in enumerate(batches(rand, 10)):
        names[box := Box(rand(4))] = at
        yield exactly((fast(x, box), seen))


@falls_back("a hook or a backward")
def test_a_hook_stores_a_gradient_in_an_argument(wrap, rand):
    weight = rand(4).requires_grad_()

    def forward(x, saved):
        y = x * weight
        y.register_hook(lambda gradient: saved.update(gradient=gradient * 1))
        return y

    fast = wrap(forward)
    for x in batches(rand):
        fast(x, saved := {}).sum().backward()
        yield exactly(saved)


@falls_back("a hook or a backward")
def test_a_hook_reads_a_new_object_after_the_call(wrap, rand):
    weight = rand(4).requires_grad_()

    def forward(x, box):
        y = x * weight
        y.register_hook(lambda gradient: gradient * box.scale)
        return y

    fast = wrap(forward)
    for x in batches(rand, 10):
        y = fast(x, box := Box(rand(4)))
        box.scale = 3.0
        y.sum().backward()
        yield weight.grad


@falls_back("a hook or a backward")
def test_a_hook_fills_a_list_that_is_returned(wrap, rand):
    weight = rand(4).requires_grad_()

    def forward(x):
        y, gradients = x * weight, []
        y.register_hook(lambda gradient: gradients.append(gradient * 1))
        return y, gradients

    fast = wrap(forward)
    for y, gradients in map(fast, batches(rand)):
        y.sum().backward()
        yield exactly(gradients)


@falls_back("a hook or a backward")
def test_a_hook_reads_a_stored_array_that_is_written_later(wrap, rand):
    weight, state = rand(4).requires_grad_(), SimpleNamespace(mask=rand(4))

    def forward(x):
        y = x * weight
        state.mask = mask = x * 2
        y.register_hook(lambda gradient: gradient * mask)
        return y

    for y in map(wrap(forward), batches(rand)):
        state.mask.mul_(2)
        y.sum().backward()
        yield weight.grad


@falls_back("computes a result from that")
def test_the_gradient_of_stored_features(wrap, rand):
    weight, state = rand(4).requires_grad_(), SimpleNamespace(features=rand(4))

    def forward(x):
        state.features = (x * weight).tanh()
        return state.features.pow(2).sum()

    fast = wrap(forward)
    for x in batches(rand):
        yield exactly(torch.autograd.grad(fast(x), state.features, allow_unused=True))


@falls_back("was given a gradient")
def test_an_argument_is_given_a_gradient(wrap, rand):
    def step(x):
        x.grad = x * 2

    fast = wrap(step)
    for x in batches(rand):
        fast(x)
        yield exactly(x.grad)


@falls_back("__dict__")
def test_the_namespace_of_a_new_object_is_returned(wrap, rand):
    fast = wrap(lambda x, box: (x * box.array, vars(box)))
    for x in batches(rand, 10):
        yield exactly(fast(x, box := Box(rand(4)))[1] is vars(box))


@falls_back("among its arguments")
def test_a_new_object_changes_its_class(wrap, rand):
    class Used(Box):
        pass

    def step(x, box):
        box.__class__ = Used
        return x * box.array

    fast = wrap(step)
    for x in batches(rand, 10):
        yield exactly((fast(x, box := Box(rand(4))), type(box) is Used))


@replays(5)
def test_an_edit_keeps_the_order_of_attributes(wrap, rand):
    def step(x, box):
        del box.array
        box.array = x * 2

    fast = wrap(step)
    for x in batches(rand, 10):
        fast(x, box := Box(rand(4)))
        yield exactly(vars(box))


@replays(5)
def test_a_legacy_type_beside_a_host_array(wrap, rand):
    def step(x, data):
        return x + torch.from_numpy(data).to(x.device), isinstance(x, torch.LongTensor)

    yield from calls(wrap(step), ((x, np.random.rand(4)) for x in batches(rand)))


def test_the_arrays_of_dead_objects_are_freed(rand):
    def step(x, box):
        box.array = box.array + x

    fast, arrays = ug.graphed(step), []
    for _ in range(8):
        box = Box(rand(4))
        for x in batches(rand):
            fast(x, box)
        arrays.append(weakref.ref(box.array))
    gc.collect()
    assert [each() for each in arrays[:-1]] == [None] * 7 and fast.stats().replays >= 40
