"""A graphed forward pass, and its backward."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager
from unigraph.capture.program import Program
from unigraph.runner.probe import last_graph


@pytest.fixture
def device(torch_device):
    return torch_device


class Net(nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.GELU()
        )
        self.head, self.side, self.unused = nn.Linear(8, 4), nn.Linear(8, 1), nn.Linear(1, 1)
        self.body[0].bias.requires_grad_(False)

    def forward(self, x):
        h = self.body(x)
        return {"y": self.head(h).T.relu_(), "side": self.side(h), "best": h.argmax(1)}


def gradients(model):
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_training_with_micro_batches(device, rand, warmup, autocast, set_to_none):
    def program(wrap):
        model, earlier = Net().to(device), nn.Linear(4, 4).to(device)
        fast, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad(set_to_none)
            for _ in range(2):
                x = earlier(rand(5, 4))
                with torch.autocast(device.type, torch.bfloat16, autocast):
                    out = fast(x)
                loss = out["y"].float().square().sum()
                loss.backward()
                yield loss.detach(), out["best"], gradients(model), gradients(earlier)
            optimizer.step()
        yield model.state_dict()

    stats = as_eager(program, replays=7, warmup=warmup)
    switches = autocast and sys.version_info >= (3, 12)  # to a backward with the casts in it
    assert (stats.captures, stats.backward_replays, stats.reasons) == (1, 6 - switches, {})


def test_kept_gradients_and_other_outputs(device, rand):
    def program(wrap):
        model, kept = Net().to(device), []
        fast = wrap(model)
        for call in range(9):
            model.zero_grad()
            out = fast(x := rand(5, 4).requires_grad_())
            (out["side"].add_(1) if call % 2 else out["y"]).sum().backward()
            kept.append([x.grad, *gradients(model)])
        yield kept

    assert as_eager(program, replays=8).backward_replays == 6


@pytest.mark.parametrize("count", [2, 10])
def test_several_forwards_before_one_backward(device, rand, count):
    def program(wrap):
        cell = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
        fast = wrap(cell)
        for _ in range(3):
            h = rand(2, 4).requires_grad_()
            for _ in range(count):
                h = fast(h)
                with torch.no_grad():
                    yield fast(rand(2, 4))
            yield torch.autograd.grad(h.sum(), list(cell.parameters()))

    stats = as_eager(program, replays=4 * count, fallback="silent")
    assert ("await their backward" in str(stats.reasons)) == (count > 8)


def test_a_retained_graph_is_differentiated_again(device, rand):
    def program(wrap):
        model = Net().to(device)
        fast = wrap(model)
        for _ in range(4):
            y = fast(rand(5, 4))["y"]
            y.sum().backward(retain_graph=True)
            fast(rand(5, 4))
            y.square().sum().backward()
            with pytest.raises(RuntimeError, match="second time"):
                y.sum().backward()
            yield gradients(model)

    assert as_eager(program, replays=6).backward_replays


def test_a_graph_that_saved_nothing_is_differentiated_again(device, rand):
    def program(wrap):
        weight = rand(4).requires_grad_()
        fast = wrap(lambda x: (weight + x).sum())
        for _ in range(4):
            y = fast(rand(4))
            y.backward(), y.backward()
            yield weight.grad

    stats = as_eager(program, replays=3)
    assert (stats.captures, stats.backward_replays) == (1, 5)


def penalty(function, model, x):
    y = function(x).square().sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    return torch.autograd.grad(y + slope.square().sum(), [x, *model.parameters()])


def deep(device):
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(device)


def test_a_double_backward_runs_eagerly(device, rand):
    def program(wrap):
        fast = wrap(model := deep(device))
        # On autograd's own thread, eager's order would depend on how many nodes that has made.
        with torch.autograd.set_multithreading_enabled(False):
            yield [penalty(fast, model, rand(9, 4).requires_grad_()) for _ in range(4)]

    with pytest.warns(ug.UnigraphWarning, match="create_graph"):
        as_eager(program, replays=0)


def test_a_double_backward_after_a_replay_is_the_last(device, rand):
    fast = ug.graphed(model := deep(device).double())
    for _ in range(3):
        fast(rand(3, 4).double().requires_grad_()).sum().backward()
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with one_thread, pytest.warns(ug.UnigraphWarning, match="create_graph"):
        for _ in range(3):
            x = rand(3, 4).double().requires_grad_()
            assert all(map(torch.equal, penalty(fast, model, x), penalty(model, model, x)))
    assert fast.stats().replays == 3


def test_a_derivative_taken_inside_the_function(device, rand):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device).double()

    def force(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    fast = ug.graphed(force)
    for _ in range(4):
        x = rand(3, 4).double().requires_grad_()
        got, want = (
            torch.autograd.grad(f(x).square().sum(), model[0].weight) for f in (fast, force)
        )
        torch.testing.assert_close(got, want)
    assert (fast.stats().replays, fast.stats().backward_replays) == (3, 2)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ug.to_numpy(gradient.abs().max()).item()


def test_a_backward_that_cannot_be_captured_runs_eagerly(device, rand):
    def program(wrap):
        layer = nn.Linear(4, 4).to(device)
        fast = wrap(lambda x: Clipped.apply(layer(x).sin()))
        for _ in range(5):
            fast(rand(3, 4)).square().sum().backward()
            yield gradients(layer)
            with torch.no_grad():
                layer.weight += 1

    with pytest.warns(ug.UnigraphWarning, match=r"backward of.*test_gradients\.py"):
        assert as_eager(program, replays=4).backward_replays == 0


def test_hooks_run_once_and_see_present_state(device, rand):
    def program(wrap):
        layer, seen, scale = nn.Linear(4, 4).to(device), [], [1]
        layer.weight.register_hook(lambda gradient: gradient * 3)

        def function(x):
            h = layer(x)
            h.register_hook(lambda gradient: gradient * scale[0])
            return h.sin()

        fast = wrap(function)
        for call in range(8):
            y = fast(rand(3, 4))
            y.register_hook(seen.append)
            scale[0] = 1 + (call == 5)
            y.sum().backward()
            scale[0] = 1
            yield gradients(layer), len(seen)

    assert as_eager(program, replays=7).backward_replays >= 4


def test_a_weight_that_changes_before_the_backward_is_an_error_as_in_eager(device, rand):
    layer = nn.Linear(4, 4).to(device)
    fast = ug.graphed(layer)
    for _ in range(3):
        y = fast(rand(3, 4).requires_grad_())
        with torch.no_grad():
            layer.bias += 1
        y.sum().backward(retain_graph=True)
        with torch.no_grad():
            layer.weight += 1
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()
        del y
    assert fast.stats().replays == 2


def test_parameters_and_histories_in_state(device, rand):
    def program(wrap):
        weight, pair = nn.Parameter(rand(4, 4)), (nn.Parameter(rand(4)),)
        fast = wrap(
            lambda x, w, memory: (
                w.T * 2,
                x[0] + 1,
                w.detach()[0],
                pair[0],
                x @ w * pair[0] + memory,
            )
        )
        base = rand(4).requires_grad_()
        memory = base * 2
        for _ in range(4):
            outputs = fast(x := rand(3, 4).requires_grad_(), weight, memory)
            assert outputs[3] is pair[0] and not outputs[2].requires_grad
            sum(each.square().sum() for each in outputs).backward(retain_graph=True)
            yield x.grad.round(decimals=2), base.grad
            del outputs

    as_eager(program, replays=3, static="memory")


def test_freezing_a_parameter_later(device, rand):
    def program(wrap):
        model = Net().to(device)
        fast = wrap(model)
        for call in range(8):
            model.head.weight.requires_grad_(call < 4)
            model.zero_grad()
            fast(rand(5, 4))["y"].sum().backward()
            yield gradients(model)

    assert as_eager(program, replays=6).captures == 2


def test_clear_frees_the_graphs_and_spares_a_waiting_backward(device, rand):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    fast = ug.graphed(layer)
    for _ in range(3):
        fast(rand(3, 4)).sum().backward()
    gc.disable()
    try:
        y = fast(x := rand(3, 4))
        pool = weakref.ref(last_graph(fast).program.pool)
        fast.clear()
        got, want = (torch.autograd.grad(each.sum(), layer[0].weight) for each in (y, layer(x)))
        assert torch.equal(*got, *want) and pool() is None
    finally:
        gc.enable()
    assert fast.stats().replays == 3


@pytest.mark.paths("native")
@pytest.mark.parametrize("base", ["result", "argument"])
def test_a_view_that_is_written_later_gets_eagers_gradients(device, rand, base):
    def program(wrap):
        layer = nn.Linear(4, 4).to(device)
        fast = wrap(
            (lambda x: ((h := layer(x)), h[:, 0])) if base == "result" else lambda x: (x, x[0])
        )
        for _ in range(4):
            whole, part = fast(layer(rand(3, 4)))
            part *= 3
            yield torch.autograd.grad(whole.square().sum(), layer.weight)

    with pytest.warns(ug.UnigraphWarning, match="is a view"):
        as_eager(program, replays=0)


def test_independent_results_have_backwards_of_their_own(device, rand):
    def program(wrap):
        actor, critic = nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)
        fast = wrap(lambda x: (actor(actor(x)).sum(), critic(critic(x)).sum()))
        for _ in range(4):
            for loss, model in zip(fast(rand(3, 4)), (actor, critic), strict=True):
                loss.backward()
                yield gradients(model)
                with torch.no_grad():
                    model.weight -= 0.01 * model.weight.grad

    assert as_eager(program, replays=3).backward_replays == 4


@pytest.mark.parametrize("kind", ["lstm", "sparse", "batched"])
def test_unusual_backwards(device, rand, kind):
    def program(wrap):
        model = {"lstm": nn.LSTM(4, 4), "sparse": nn.Embedding(9, 4, sparse=True)}.get(kind)
        model = (model or nn.Linear(4, 4)).to(device)
        fast, weight = wrap(model), next(model.parameters())
        for _ in range(4):
            y = fast(torch.randint(9, (3,), device=device) if kind == "sparse" else rand(3, 4))
            y, batch = y[0] if kind == "lstm" else y, [2] * (kind == "batched")
            found = torch.autograd.grad(y, weight, rand(*batch, 3, 4), is_grads_batched=bool(batch))
            yield found[0].to_dense()

    as_eager(program, replays=3, fallback="silent")


def test_a_sparse_gradient_may_exist_at_the_capture(device, rand):
    def program(wrap):
        model = nn.Embedding(9, 4, sparse=True).to(device)
        fast = wrap(model)
        for _ in range(4):
            fast(torch.randint(9, (3,), device=device)).backward(rand(3, 4))
            yield model.weight.grad.to_dense()

    as_eager(program, replays=3, fallback="silent")


@pytest.mark.paths("native")
def test_a_history_that_grows_in_state_runs_eagerly(device, rand):
    def program(wrap):
        weight, total = nn.Parameter(rand(4)), torch.zeros((), device=device)
        fast = wrap(lambda x: total.add_((x * weight).sum()) is None)
        for _ in range(6):
            fast(rand(4))
        yield torch.autograd.grad(total, weight)

    with pytest.warns(ug.UnigraphWarning, match="history"):
        as_eager(program, replays=0)


def test_a_replay_that_fails_does_not_await_a_backward(device, rand, monkeypatch):
    layer, x = nn.Linear(4, 4).to(device), rand(2, 4)
    fast = ug.graphed(layer)

    def step():
        return torch.autograd.grad(fast(x).sum(), layer.weight)[0]

    def fail(*_):
        raise MemoryError

    for _ in range(3):
        expected = step()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Program, "run", fail)
        step()
    assert all(torch.equal(step(), expected) for _ in range(3))
    assert (fast.stats().captures, fast.stats().replays) == (1, 5)


@pytest.mark.parametrize("by_break", [False, True])
def test_a_detached_result_stays_out_of_later_histories(device, rand, by_break):
    def program(wrap):
        state, detach = rand(4), (ug.eager if by_break else lambda f: f)(torch.detach)
        fast = wrap(lambda x: (x, detach(x), x[1:], state, detach(state), y := x + 1, detach(y)))
        for _ in range(3):
            results = fast(rand(4))
            for at in (0, 5):
                results[at].add_(rand(4).requires_grad_())
            yield [each.requires_grad for each in results]

    as_eager(program, replays=2)


def test_a_written_view_of_a_parameter_can_be_returned(device, rand):
    def program(wrap):
        weight = nn.Parameter(rand(2, 4))
        fast = wrap(lambda x: weight[0].add_(x))
        for _ in range(3):
            with torch.no_grad():
                yield fast(rand(4)).clone(), weight.clone()

    as_eager(program, replays=2)


def test_results_can_be_written_under_gradients(device, rand):
    def function(x):
        z = torch.complex(x, x * 2)
        return z, z.real, torch.view_as_complex(x), x.T + 1, x.detach()

    def program(wrap):
        fast = wrap(function)
        for _ in range(3):
            x, scale = rand(2, 2), rand(1).requires_grad_()
            z, real, pairs, *_ = fast(x)
            real.mul_(scale), pairs.mul_(scale)
            yield torch.autograd.grad(z.real.sum() + x.sum(), scale)
        for _ in range(3):
            with torch.no_grad():
                results = fast(rand(2, 2))
            yield [each.add_(scale).requires_grad for each in results[3:]]

    as_eager(program, replays=4)


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_the_parameters_hooks_are_called_in_eagers_order(rand, method, autocasts):
    def program(wrap):
        shared, called = nn.Linear(4, 4), []
        model = nn.Sequential(nn.Linear(4, 4), shared, nn.LayerNorm(4), shared, nn.Linear(4, 4))
        for name, each in model.to(rand(1).device).named_parameters():
            getattr(each, method)(lambda _, name=name: called.append(name))
        fast = wrap(model)
        with torch.enable_grad():
            for _ in range(4):
                with torch.autocast(rand(1).device.type, torch.bfloat16, enabled=autocasts):
                    result = fast(rand(2, 4))
                result.sum().backward()
        yield " ".join(called)

    as_eager(program, replays=3)
