"""A function cannot tell that it is being captured: identity, hooks and `.grad`."""

import collections
import contextvars
import os
import select
import threading
import time

import torch
from torch.profiler import ProfilerActivity

import unigraph as ug
from twins import falls_back, gradients, mlp, replays


@replays(3)
def test_parameters_in_a_no_decay_set(wrap, rand):
    model = mlp(rand)
    no_decay = {model[0].bias, model[2].bias}

    def loss(x):
        return model(x).sum() + sum(
            p.square().sum() for p in model.parameters() if p not in no_decay
        )

    yield from gradients(rand, wrap(loss), model)


@replays(3)
def test_parameters_by_id(wrap, rand):
    model = mlp(rand)
    skip = {id(model[0].bias)}

    def loss(x):
        return model(x).sum() + sum(
            p.square().sum() for p in model.parameters() if id(p) not in skip
        )

    yield from gradients(rand, wrap(loss), model)


@replays(3)
def test_parameters_as_dict_keys(wrap, rand):
    model = mlp(rand)
    scale = {p: float(n) for n, p in enumerate(model.parameters())}
    fast = wrap(lambda x: model(x).sum() + sum(scale[p] * p.sum() for p in model.parameters()))
    yield from gradients(rand, fast, model)


@replays(2)
def test_argument_tensor_as_dict_key(wrap, rand):
    field = rand(4)
    velocity = {field: torch.zeros(4, device=rand(1).device)}
    fast = wrap(lambda p: velocity[p].add_(p) * 1)
    yield from (fast(field) for _ in range(4))


@falls_back("puts a hook on an argument")
def test_hook_on_an_argument(wrap, rand):
    model = mlp(rand)

    def reverse(h):
        h.register_hook(lambda gradient: -gradient)
        return h.sin()

    fast = wrap(reverse)
    yield from gradients(rand, lambda x: (fast(h := model(x)) + h).sum(), model)


@falls_back("backward reaches an argument")
def test_gradient_norm_of_a_loss_argument(wrap, rand):
    model = mlp(rand)

    def norm(loss):
        found = torch.autograd.grad(
            loss, [*model.parameters()], retain_graph=True, materialize_grads=True
        )
        return torch.stack([each.norm() for each in found])

    fast = wrap(norm)
    yield from (fast(model(rand(3, 4)).sum()) for _ in range(4))


def test_a_fallback_waits_for_another_threads_capture(rand):
    model, x = mlp(rand), rand(3, 4)
    inside, outside = os.pipe(), os.pipe()  # as files, which are no state

    def loss(x, log):
        if not log and select.select(outside[:1], [], [], 0)[0]:
            os.write(inside[1], b".")
            time.sleep(0.3)
        y = model(x).sum()
        return y + 0 * y.item() if log else y

    with torch.enable_grad():
        expected = torch.autograd.grad(loss(x, True), list(model.parameters()))
        fast = ug.graphed(loss, fallback="silent")
        for log in (True, True, True, False):  # the first kind falls back; the second is warm
            fast(x, log)
        os.write(outside[1], b".")
        slow = threading.Thread(target=contextvars.copy_context().run, args=(fast, x, False))
        slow.start()
        os.read(inside[0], 1)
        fast(x, True).backward()
        slow.join()
    assert all(map(torch.equal, (each.grad for each in model.parameters()), expected))
    assert fast.stats().captures or "cuda" in str(x.device)  # a new thread may have to warm up


@replays(3)
def test_parameters_in_a_tuple_and_a_frozenset(wrap, rand):
    model = mlp(rand)
    Pair = collections.namedtuple("Pair", "first rest")
    pair = Pair(model[0].weight, frozenset([model[2].bias]))

    def loss(x):
        chosen = [p for p in model.parameters() if p is pair.first or p in pair.rest]
        return model(x).sum() + sum(p.square().sum() for p in chosen)

    yield from gradients(rand, wrap(loss), model)


@replays(6)
def test_an_argument_that_is_sometimes_state(wrap, rand):
    special, other = rand(4), rand(4)
    fast = wrap(lambda x: x * 2 if x is special else x * 3)
    yield from (fast(x) for x in (other, other, other, special, special, other) * 2)


@replays(6)
def test_an_argument_whose_id_is_known(wrap, rand):
    special, other = rand(4), rand(4)
    scales = {id(special): 2}
    fast = wrap(lambda x: x * scales.get(id(x), 3))
    yield from (fast(x) for x in (other, other, other, special, special, other) * 2)


@replays(3)
def test_a_profiler_that_holds_the_parameters(wrap, rand):
    model = mlp(rand)
    fast = wrap(lambda x: model(x).sum())
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True):
        yield from gradients(rand, fast, model)


@falls_back("puts a hook on an argument or a parameter|each call changes state")
def test_a_hook_that_is_put_on_a_parameter(wrap, rand):
    model = mlp(rand)

    def loss(x):
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        return model(x).sum()

    yield from gradients(rand, wrap(loss), model)


@replays(4)
def test_optimizer_on_a_tensor_with_hand_set_gradients(wrap, rand):
    weight = rand(4)
    step = wrap(torch.optim.SGD([weight], lr=0.1).step)
    for _ in range(5):
        weight.grad = rand(4)
        step()
        yield weight


@replays(4)
def test_retained_gradient_of_state(wrap, rand):
    hidden = rand(4).requires_grad_() * 2
    hidden.retain_grad()
    fast = wrap(lambda: hidden.grad.abs())
    for _ in range(5):
        (hidden * rand(4)).sum().backward(retain_graph=True)
        yield fast()


@falls_back("reads the gradient of an argument that is new at each call")
def test_retained_gradient_of_an_argument(wrap, rand):
    model, fast = mlp(rand), wrap(torch.no_grad()(lambda h: h * h.grad))
    for _ in range(5):
        (h := model(rand(4))).retain_grad()
        h.square().sum().backward()
        yield fast(h)


def retaining(wrap, rand, function, is_leaf=lambda at: False):
    """The gradients of an argument that the function is to retain, and of what it came from."""
    model, fast = mlp(rand), wrap(function)
    for at in range(6):
        h = rand(4).requires_grad_() if is_leaf(at) else model(rand(4))
        (fast(h) * h).sum().backward()
        yield h.retains_grad, h.grad if h.is_leaf or h.retains_grad else None, model[0].weight.grad


@replays(5)
def test_retain_grad_on_an_argument(wrap, rand):
    head = mlp(rand)
    yield from retaining(wrap, rand, lambda h: (h.retain_grad(), head(h))[1])


@replays(4)
def test_retain_grad_on_an_argument_that_is_a_leaf_at_first(wrap, rand):
    function = lambda h: (torch.Tensor.retain_grad(h), h.sin())[1]  # noqa: E731
    yield from retaining(wrap, rand, function, is_leaf=lambda at: at < 3)


@replays(5)
def test_retain_grad_on_an_argument_that_no_result_needs(wrap, rand):
    yield from retaining(wrap, rand, lambda h: (h.retain_grad(), h.detach().sin())[1])


@replays(5)
def test_retain_grad_on_something_else(wrap, rand):
    yield from retaining(wrap, rand, lambda h: ((y := h.sin()).retain_grad(), y * 2)[1])


@replays(3)
def test_retain_grad_unless_it_is_a_leaf(wrap, rand):
    function = lambda h: (h.is_leaf or h.retain_grad(), h.sin())[1]  # noqa: E731
    yield from retaining(wrap, rand, function, is_leaf=lambda at: at < 3)


@falls_back("puts a hook on an argument")
def test_a_hook_on_the_node_of_an_argument(wrap, rand):
    function = lambda h: (h.grad_fn.register_prehook(lambda g: (g[0] * 2,)), h.sin())[1]  # noqa: E731
    fast = wrap(function)
    for _ in range(4):
        x = rand(4).requires_grad_()
        yield torch.autograd.grad((fast(h := x * 3) + h).sum(), x)


@falls_back("its backward reaches an argument")
def test_retain_grad_on_an_argument_that_is_differentiated_by(wrap, rand):
    def slope(h):
        h.retain_grad()
        return torch.autograd.grad(h.sin().sum(), h)[0]

    yield from retaining(wrap, rand, slope)
