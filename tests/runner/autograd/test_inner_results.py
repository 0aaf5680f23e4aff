"""The gradient of a result that other results are computed from, as the caller sees it."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad

import unigraph as ug
from twins import as_eager

pytestmark = pytest.mark.paths("native", "python")


class Stack(nn.Module):
    """Two feature maps, with a skip past them and a tied layer; two heads; and a result apart."""

    def __init__(self):
        super().__init__()
        self.tied, self.head, self.apart = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        stem = self.tied(x).sin()
        low = self.tied(stem).tanh()
        high = (self.tied(low) * low).T.cos()
        score = (self.head(high.T + stem) * low).sum()
        return self.apart(x).exp(), score, high, low, low.square().mean()


def using(rand, use, **options):
    """Compare `use(model, results)`, and the gradients that it leaves, over six calls."""

    def program(wrap):
        model = Stack().to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad():
            for _ in range(6):
                model.zero_grad()
                found = use(model, list(fast(rand(8, 16))))
                yield [None if e is None else (e.detach().clone(), e.stride()) for e in found]
                yield [each.grad for each in model.parameters()]

    return as_eager(program, replays=5, **options)


def outside(results):
    apart, score, high, low, side = results
    return score + high.sum() + (low.cos() * low).sum() + side + apart.mean()


def retained(model, results):
    _, score, high, low, _ = results
    high.retain_grad(), low.retain_grad()
    outside(results).backward(retain_graph=True)
    first = low.grad
    score.backward()
    return first, low.grad, high.grad


def as_inputs(model, results):
    outside(results).backward(inputs=results[2:4])
    return results[2].grad, results[3].grad


def in_two_halves(model, results):
    side, low = results[4], results[3]
    (gradient,) = grad(side, low)
    low.backward(gradient)
    return [gradient]


def by_an_edge(model, results):
    loss, edge = outside(results), torch.autograd.graph.get_gradient_edge(results[3])
    results.clear()
    return grad(loss, [edge, model.tied.weight])


def retained_and_asked(model, results):
    results[2].retain_grad(), results[3].retain_grad()
    return *grad(outside(results), results[3]), results[2].grad, results[3].grad


ASKED = {
    "the nearest": lambda model, r: grad(r[1], r[2]),
    "the lowest": lambda model, r: grad(r[1], r[3]),
    "both": lambda model, r: grad(r[1], r[2:4]),
    "one by another": lambda model, r: grad(r[2], r[3], r[2].detach()),
    "with uses outside": lambda model, r: grad(outside(r), r[2:4]),
    "with the parameters": lambda model, r: grad(outside(r), [*r[2:4], *model.parameters()]),
    "only the parameters": lambda model, r: grad(outside(r), list(model.parameters())),
    "one that is unused": lambda model, r: grad(r[4], r[2:4], allow_unused=True),
    "by an edge": by_an_edge,
    "retained": retained,
    "retained and asked": retained_and_asked,
    "as inputs": as_inputs,
    "in two halves": in_two_halves,
}


@pytest.mark.parametrize("name", ASKED)
def test_asking_for_an_inner_gradient_replays(rand, name):
    stats = using(rand, ASKED[name])
    assert stats.backward_replays >= 3 and not stats.reasons


def hooked(results, seen):
    for at in (2, 3):
        results[at].register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        results[at].register_hook(seen.append)


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("way", ["backward", "parameters", "result"])
def test_a_hook_sees_and_changes_the_whole_gradient_once(rand, way, is_dropped):
    def use(model, results):
        hooked(results, seen := [])
        loss, asked = outside(results), results[3] if way == "result" else model.tied.weight
        if is_dropped:
            results.clear()
        return [*((loss.backward() or ()) if way == "backward" else grad(loss, asked)), *seen]

    with pytest.warns(ug.UnigraphWarning, match="has a hook"):
        using(rand, use)


def test_a_hook_that_misses_nothing_costs_no_replay(rand):
    def use(model, results):
        results[2].register_hook(lambda _: 1 / 0).remove()
        results[3].register_hook((seen := []).append)
        results[3].sin().sum().backward()
        return seen

    assert using(rand, use).backward_replays == 4


@pytest.mark.parametrize("mode", ["all", "any"])
def test_a_multi_grad_hook_on_an_inner_result_is_an_error(rand, mode):
    fast = ug.graphed(Stack().to(rand(1).device))
    with torch.enable_grad():
        fast(rand(8, 16))
        results = fast(rand(8, 16))
        torch.autograd.graph.register_multi_grad_hook(results[1:3], lambda _: None, mode=mode)
        with pytest.raises(ug.UnsupportedError, match="multi-grad hook"):
            outside(results).backward()
    assert fast.stats().replays == 1


def test_a_hook_from_before_a_write_sees_the_gradient_from_before_it(rand):
    def program(wrap):
        layer = nn.Linear(4, 4).to(rand(1).device)
        fast = wrap(lambda x: ((h := layer(x)), (h * 3).sum()))
        with torch.enable_grad():
            for _ in range(4):
                (h, score), seen = fast(rand(3, 4)), []
                h.register_hook(seen.append), h.retain_grad()
                h.mul_(2).register_hook(seen.append)
                (score + h.sin().sum()).backward()
                yield seen, h.grad, layer.weight.grad

    as_eager(program, replays=3, fallback="silent")


def test_hooks_from_inside_run_once_and_first(rand):
    def program(wrap):
        layer, seen = nn.Linear(4, 4).to(rand(1).device), rand(3, 4)

        def function(x):
            (h := layer(x)).register_hook(lambda gradient: gradient + 1)
            (later := h.sin()).register_hook(lambda gradient: seen.add_(gradient) * 2)
            return h, later.square().sum()

        fast = wrap(function)
        with torch.enable_grad():
            for call in range(6):
                h, score = fast(rand(3, 4))
                if call % 2:
                    h.register_hook(lambda gradient: gradient * 3)
                yield grad(score, [h, layer.weight]), seen.clone()

    as_eager(program, replays=5, fallback="silent")


@pytest.mark.parametrize("loss", [outside, lambda results: results[1]])
@pytest.mark.parametrize("with_leaves", [False, True])
def test_a_penalty_on_an_inner_gradient(rand, with_leaves, loss):
    model = Stack().to(rand(1).device).double()
    fast, parameters = ug.graphed(model, fallback="silent"), list(model.parameters())

    def penalty(function, x):
        results = function(x)
        asked = [*results[2:4], *parameters[:3] * with_leaves]
        slopes = grad(loss(results), asked, create_graph=True)
        total = sum(each.square().sum() for each in slopes)
        return [each.detach() for each in slopes], grad(total, parameters[:3])

    with torch.enable_grad():
        fast(x := rand(8, 16).double())
        got, expected = penalty(fast, x), penalty(model, x)
    assert all(map(torch.equal, got[0], expected[0]))
    torch.testing.assert_close(got[1], expected[1])
    assert fast.stats().replays == 1


def test_batched_gradients_pass_inner_results(rand):
    def use(model, results):
        return grad(results[2], model.tied.weight, rand(2, 16, 8), is_grads_batched=True)

    using(rand, use, fallback="silent")


def test_dropped_results_free_the_graph_without_a_collection(rand):
    fast = ug.graphed(Stack().to(rand(1).device))
    gc.disable()
    try:
        # Autograd's own thread lets go of a finished backward a moment after its caller goes on.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for _ in range(5):
                results = fast(rand(8, 16))
                results[2].retain_grad()
                grad(outside(results), results[3])
                grad(results[3].sin().sum(), results[3], create_graph=True)
                result = weakref.ref(results[3])
                del results
        assert result() is None
    finally:
        gc.enable()
    assert (fast.stats().captures, fast.stats().replays) == (1, 4)


def test_a_retained_gradient_is_the_one_that_a_hook_leaves(rand):
    def program(wrap):
        fast = wrap(Stack().to(rand(1).device))
        with torch.enable_grad():
            for _ in range(4):
                _, score, _, low, _ = fast(rand(8, 16))
                low.register_hook(lambda gradient: gradient * 3)
                low.retain_grad()
                score.backward()
                yield low.grad

    with pytest.warns(ug.UnigraphWarning, match="a result has a hook"):
        as_eager(program, replays=3)


BATCHED = {
    "the nearest": lambda model, r: (r[1], r[2:3]),
    "both": lambda model, r: (r[1], r[2:4]),
    "with uses outside": lambda model, r: (outside(r), r[2:4]),
    "with a parameter": lambda model, r: (outside(r), [r[3], model.tied.weight]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_batched_gradients_of_inner_results(rand, name):
    def use(model, results):
        return grad(*BATCHED[name](model, results), rand(2), is_grads_batched=True)

    using(rand, use, fallback="silent")


@pytest.mark.parametrize("way", ["backward", "result"])
@pytest.mark.parametrize("kind", ["register_prehook", "register_hook"])
def test_a_hook_on_the_node_of_an_inner_result(rand, kind, way):
    def program(wrap):
        layer = nn.Linear(4, 4).to(rand(1).device)
        fast = wrap(lambda x: (h := layer(x).sin(), g := h.cos(), (g * h).sum()))
        with torch.enable_grad():
            for _ in range(4):
                (h, g, score), seen = fast(rand(3, 4)), []

                def hook(*gradients, seen=seen):
                    seen.append(gradients)
                    return (gradients[0][0].clamp(-0.5, 0.5),)

                for each in (h, g):
                    getattr(each.grad_fn, kind)(lambda *_: 1 / 0).remove()
                    getattr(each.grad_fn, kind)(hook)
                loss = score + (h * g).sum()
                yield loss.backward() if way == "backward" else grad(loss, h)
                yield seen, layer.weight.grad

    with pytest.warns(ug.UnigraphWarning, match="has a hook"):
        as_eager(program, replays=2)


def test_a_hook_on_a_node_that_stands_for_several_is_an_error(rand):
    fast = ug.graphed(lambda x: (a := x.sin(), b := x.cos(), (a * b).sum()))
    with torch.enable_grad():
        fast(rand(4).requires_grad_())
        a, _, score = fast(rand(4).requires_grad_())
        with a.grad_fn.register_prehook(lambda _: None):
            a.sum().backward(retain_graph=True)
            with pytest.raises(ug.UnsupportedError, match="grad_fn"):
                score.backward(retain_graph=True)
        score.backward()
    assert fast.stats().replays == 1
