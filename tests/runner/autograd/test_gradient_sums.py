"""A tensor that is used several times, inside and outside a graphed module, gets eager's bits."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import Attention, as_eager
from unigraph_torch import shares

pytestmark = pytest.mark.paths("native", "python")
WATCHES = sys.version_info >= (3, 12)
monitored = pytest.mark.skipif(not WATCHES, reason="needs sys.monitoring")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(32, 32)

    def forward(self, x):
        for _ in range(4):
            x = self.cell(x).tanh()
        return x


def training(rand, make, loss, steps=6):
    def program(wrap):
        model = make().to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad():
            for step in range(steps):
                model.zero_grad()
                loss(fast, model, (x := rand(16, 32).requires_grad_()) * 2, step).backward()
                yield x.grad, [each.grad for each in model.parameters()]

    return program


LOSSES = {
    "alone": lambda fast, model, x, step: fast(x).sin().sum(),
    "a residual": lambda fast, model, x, step: (x + fast(x)).sin().sum(),
    "an earlier use": lambda fast, model, x, step: (x.cos() * fast(x)).sum(),
    "two calls": lambda fast, model, x, step: (fast(x) * fast(x.flip(0))).sum(),
    "a penalty": lambda fast, model, x, step: (
        fast(x).sum() + sum(each.square().sum() for each in model.parameters())
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("make", [Attention, Recurrent])
def test_uses_inside_and_outside(rand, make, name):
    assert as_eager(training(rand, make, LOSSES[name]), replays=4).backward_replays >= 3


def test_an_outside_use_that_comes_and_goes(rand):
    def loss(fast, model, x, step):
        return (fast(x) + x if step % 2 else fast(x)).sin().sum()

    assert as_eager(training(rand, Attention, loss), replays=5).backward_replays >= 3


@pytest.mark.parametrize("order", [1, -1])
def test_results_that_share_only_their_argument(rand, order):
    def program(wrap):
        fast = wrap(lambda x: torch.gradient(x, edge_order=2)[::order])
        with torch.enable_grad():
            for _ in range(5):
                rows, columns = fast(x := rand(9, 9).requires_grad_())
                yield torch.autograd.grad((rows.sin() * columns).sum(), x)

    assert as_eager(program, replays=4).backward_replays >= 3


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES", 3 * 64), ("_MOST_SHARES", 5)])
def test_shares_beyond_a_limit_are_summed(rand, monkeypatch, limit, value):
    monkeypatch.setattr(shares, limit, value)
    with torch.enable_grad():
        small, large = rand(16).requires_grad_(), rand(17).requires_grad_()
        node = torch.cat([small, large] * 3).grad_fn
    assert shares.Uses.of([node], [small, large]).long([small, large]) == [1]


class Towers(nn.Module):
    """Two results with separate histories, which take turns at the same weights."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(32, 32)

    def forward(self, x):
        left, right = x.sin(), x.cos()
        for _ in range(3):
            left, right = self.cell(left).tanh() * x, self.cell(right).tanh() * x
        return left, right, left.exp() * x


@pytest.mark.parametrize("used", [(0, 1, 2), (0, 1), (1,)])
def test_results_whose_uses_alternate(rand, used):
    def loss(fast, model, x, step):
        results = fast(x)
        return sum((results[at] + x).sin().sum() for at in used)

    assert as_eager(training(rand, Towers, loss), replays=5).backward_replays >= 3


@pytest.mark.parametrize("make", [Attention, Recurrent])
def test_a_gradient_that_keeps_its_history(rand, make):
    def program(wrap):
        model = make().to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad():
            for call in range(3):
                x = rand(16, 32).requires_grad_()
                loss = (fast(x) + x).sin().sum() + sum(p.square().sum() for p in model.parameters())
                yield from torch.autograd.grad(
                    loss, [x, *model.parameters()], create_graph=call == 2
                )

    as_eager(program, replays=2, fallback="silent")


class Long(Recurrent):
    def forward(self, x):
        h = x
        for _ in range(70):
            h = self.cell(h).tanh() + x
        return h


@pytest.mark.parametrize("name", ["alone", "a residual", "two calls", "a penalty"])
def test_more_uses_than_are_always_kept_apart(rand, name):
    stats = as_eager(training(rand, Long, LOSSES[name]), replays=5)
    assert stats.backward_replays >= 3 and not stats.reasons


@pytest.mark.parametrize("is_asked", [False, True])
def test_many_uses_are_summed_in_the_graph_if_there_are_no_others(rand, is_asked):
    def program(wrap):
        model = Long().to(rand(1).device)
        fast, weight = wrap(model), model.cell.weight
        with torch.enable_grad():
            for step in range(5):
                y, sent = fast(rand(16, 32)), []
                y.grad_fn.register_hook(lambda gradients, _, sent=sent: sent.extend(gradients))
                yield torch.autograd.grad(y.sum(), weight) if is_asked else y.sum().backward()
                yield weight.grad
                count = sum(each is not None for each in sent)
                assert fast is model or not step or count == (2 if WATCHES else 140)

    assert as_eager(program, replays=4).captures == 1


def test_a_kept_node_of_very_many_uses_harms_no_later_backward(rand):
    def program(wrap):
        fast = wrap(Long().to(rand(1).device))
        with torch.enable_grad():
            for _ in range(5):
                fast(rand(16, 32)).sum().backward()
            node = fast(rand(16, 32)).grad_fn
            (x := rand(4).requires_grad_()).square().sum().backward()
            yield x.grad, node is None

    as_eager(program, replays=5)


def from_step(first, name):
    return lambda fast, model, x, step: LOSSES[name if step >= first else "alone"](
        fast, model, x, step
    )


@pytest.mark.parametrize("name", ["a residual", "two calls", "a penalty"])
def test_a_use_beside_very_many_that_comes_late(rand, name):
    program = training(rand, Long, from_step(4, name), steps=9)
    stats = as_eager(program, replays=8, fallback="silent")
    assert stats.backward_replays >= 4 and all("first call" in each for each in stats.reasons)


def test_a_use_beside_very_many_of_a_hooked_module_with_separate_results(rand):
    class Two(Long):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(32))
            self.scale.register_hook(lambda gradient: gradient * 2)

        def forward(self, x):
            return super().forward(x), self.scale * 3

    def loss(fast, model, x, step):
        y, scale = fast(x)
        return ((y + x) * scale).sin().sum()

    as_eager(training(rand, Two, loss, steps=4), replays=3)


@pytest.mark.parametrize("name", ["alone", "a penalty"])
def test_very_many_uses_by_each_of_two_results_that_alternate(rand, name):
    class Pair(Recurrent):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(32, 32)

        def forward(self, x):
            left, right = x.sin(), x.cos()
            for _ in range(70):
                left, right = self.cell(left).tanh(), self.other(right).tanh()
            return left, right

    def loss(fast, model, x, step):
        left, right = fast(x)
        if name == "alone" and fast is not model and step:
            left.grad_fn.register_hook(
                lambda sent, _: counts.append(sum(map(torch.is_tensor, sent)))
            )
        return LOSSES[name](lambda _: left * right, model, x, step)

    counts = []
    assert as_eager(training(rand, Pair, loss, steps=4), replays=3).backward_replays >= 2
    assert set(counts) <= {3 if WATCHES else 141}


def as_a_root(y, x, weight):
    torch.autograd.backward([y.sum(), x, weight], [None, y.detach().cos(), weight.detach().sin()])


def as_a_root_beside_a_use(y, x, weight):
    torch.autograd.backward([(y + x).sin().sum(), x], [None, y.detach().cos()])


def through_the_engine(y, x, weight):
    loss = (y + x).sin().sum() + weight.square().sum()
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)


def through_the_engine_after_a_search(y, x, weight):
    torch.autograd.grad(y.sum(), y)
    through_the_engine(y, x, weight)


def on_another_thread(y, x, weight):
    def finish():
        return (y + x).sin().sum() + (y[:1] * weight).sum()

    with ThreadPoolExecutor(1) as thread:  # whose nodes get lower numbers than the replay's
        loss = thread.submit(finish).result()
    (loss + y.cos().sum()).backward()


@pytest.mark.parametrize("has_room", [True, pytest.param(False, marks=monitored)])
@pytest.mark.parametrize(
    "use",
    [
        as_a_root,
        as_a_root_beside_a_use,
        through_the_engine,
        through_the_engine_after_a_search,
        on_another_thread,
    ],
)
def test_a_late_use_that_is_no_later_node_of_a_usual_backward(rand, monkeypatch, use, has_room):
    def program(wrap):
        model = Long().to(rand(1).device)
        fast, weight = wrap(model), model.cell.weight
        with torch.enable_grad():
            for step in range(7):
                y = fast(x := (leaf := rand(16, 32).requires_grad_()) * 2)
                use(y, x, weight) if step in (4, 5) else y.sum().backward()
                yield leaf.grad, weight.grad

    if not has_room:
        monkeypatch.setattr(shares, "_MOST_BYTES", 0)
    assert as_eager(program, replays=6, fallback="silent").backward_replays >= 3


@monitored
@pytest.mark.parametrize("name", ["a residual", "two calls", "a penalty"])
@pytest.mark.parametrize("make", [Attention, Recurrent])
def test_shares_that_there_is_no_room_for(rand, monkeypatch, make, name):
    monkeypatch.setattr(shares, "_MOST_BYTES", 0)
    stats = as_eager(training(rand, make, from_step(4, name), 7), replays=6, fallback="silent")
    assert stats.backward_replays >= 2


def test_alternating_shares_that_there_is_no_room_for(rand, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_BYTES", 0)
    program = training(rand, Towers, lambda fast, model, x, step: sum(fast(x)).sin().sum())
    with pytest.warns(ug.UnigraphWarning, match="terms of its gradients' sums"):
        as_eager(program, replays=0)


def test_there_is_always_room_for_a_tied_weight(rand, monkeypatch):
    class Tied(Recurrent):
        def forward(self, x):
            return self.cell(self.cell(x).tanh())

    monkeypatch.setattr(shares, "_MOST_BYTES", 0)
    stats = as_eager(training(rand, Tied, LOSSES["a penalty"]), replays=5)
    assert stats.backward_replays >= 3 and not stats.reasons
