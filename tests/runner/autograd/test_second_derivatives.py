"""The first second derivative of a module that has been replayed has eager's bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import grad

import unigraph as ug
from twins import Attention, as_eager

pytestmark = pytest.mark.paths("native", "python")


def deep():
    return nn.Sequential(
        nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)
    )


def squashed():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(32, 32)

    def forward(self, x):
        for _ in range(3):
            x = x + self.cell(x).tanh()
        return x


class Features(Residual):
    def forward(self, x):
        h = self.cell(x).tanh()
        return h, self.cell(h).sigmoid()


def late(rand, make, use, dtype=None):
    """Return a program that takes three first derivatives, and then calls `use`."""

    def program(wrap):
        model = make().to(device := rand(1).device)
        fast = wrap(model)
        # On autograd's own thread, eager's order would depend on how many nodes that has made.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for step in range(4):
                x = rand(16, 32).requires_grad_() * 2
                with torch.autocast(device.type, torch.bfloat16, dtype is not None):
                    y = fast(x)
                    y = model.q(y) if dtype == "shared" else y
                y = y[0] * y[1] if type(y) is tuple else y
                inputs = [x, *model.parameters()]
                yield [
                    e if e is None else e.detach() for e in (use if step == 3 else first)(y, inputs)
                ]

    return program


def first(y, inputs):
    return grad(y.sin().sum(), inputs)


def penalty_of(loss, inputs):
    slopes = grad(loss, inputs, create_graph=True, allow_unused=True)
    return sum(each.sin().sum() for each in slopes if each is not None)


def alone(y, inputs):
    return grad(penalty_of(y.sum(), inputs[:1]), inputs, allow_unused=True)


def with_the_loss(y, inputs):
    loss = y.sin().sum()
    (loss + penalty_of(loss, inputs[:1]) + inputs[1].square().sum()).backward()
    return [each.grad for each in inputs[1:]]


def by_parameters(y, inputs):
    return grad(penalty_of(y.sin().sum(), inputs[1:]), inputs)


def twice(y, inputs):
    return grad(penalty_of(y.sin().sum(), inputs[:1]) * penalty_of(y.sum(), inputs[:1]), inputs)


def third(y, inputs):
    return grad(penalty_of(penalty_of(y.sin().sum(), inputs[:1]), inputs[:1]), inputs)


def by_the_result(y, inputs):
    return grad(penalty_of(y.sum(), inputs[:1]), [y, inputs[1]], allow_unused=True)


def with_a_hook(y, inputs):
    y.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return alone(y, inputs)


USES = [alone, with_the_loss, by_parameters, twice, third, by_the_result, with_a_hook]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [deep, squashed, Attention, Residual, Features])
def test_a_second_derivative_after_replays(rand, make, use):
    as_eager(late(rand, make, use), replays=3, fallback="silent")


@pytest.mark.parametrize("casts", ["own", "shared"])
def test_a_second_derivative_through_autocast(rand, casts):
    as_eager(late(rand, Attention, with_the_loss, casts), replays=3, fallback="silent")


@pytest.mark.parametrize("use", [alone, with_the_loss])
def test_a_hook_in_the_module_sees_the_whole_gradient_once(rand, use):
    class Clipped(Residual):
        def forward(self, x):
            h = self.cell(x).tanh()
            h.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
            return self.cell(h).tanh()

    as_eager(late(rand, Clipped, use), replays=3, fallback="silent")


def test_batched_second_derivatives(rand):
    def use(y, inputs):
        (slope,) = grad(y.sin().sum(), inputs[0], create_graph=True)
        return grad(slope, inputs[1], rand(2, 16, 32), is_grads_batched=True)

    as_eager(late(rand, deep, use), replays=3, fallback="silent")


@pytest.mark.parametrize("make", [deep, Residual])
def test_the_derivative_of_a_batch_of_slopes(rand, make):
    def use(y, inputs):
        seeds, options = rand(2, 16, 32), {"create_graph": True, "is_grads_batched": True}
        (slopes,) = grad((y + inputs[0]).sin(), inputs[0], seeds, **options)
        return grad(slopes.sin().sum(), inputs)

    as_eager(late(rand, make, use), replays=3, fallback="silent")


def test_a_sparse_gradient_that_keeps_its_history(rand):
    def program(wrap):
        table = nn.Embedding(9, 4, sparse=True).to(device := rand(1).device)
        fast, rows = wrap(lambda at: (table(at) * table(at)).tanh()), torch.arange(3, device=device)
        with torch.enable_grad():
            for step in range(4):
                total = fast(rows).sum() + table(rows).sin().sum()
                yield grad(total, table.weight, create_graph=step == 3)[0].to_dense()

    as_eager(program, replays=3, fallback="silent")


def test_a_second_derivative_of_a_result_that_was_written(rand):
    def use(y, inputs):
        return with_the_loss(y.mul_(2), inputs)

    as_eager(late(rand, deep, use), replays=3, fallback="silent")


@pytest.mark.parametrize("use", [alone, with_the_loss, third])
@pytest.mark.parametrize("make", [deep, squashed, Features])
def test_a_second_derivative_whose_nodes_another_thread_numbers(rand, make, use):
    """A new thread starts from 0, so autograd prefers the forward's nodes, as it does on a GPU."""
    model = make().to(rand(1).device).double()
    fast, x = ug.graphed(model, fallback="silent"), rand(16, 32).double().requires_grad_()

    def outcome(function, use):
        model.zero_grad()
        y = y[0] * y[1] if type(y := function(x)) is tuple else y
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(use, y, [x, *model.parameters()]).result()

    with torch.enable_grad():
        for each in (first, first, first, use):
            torch.testing.assert_close(outcome(fast, each), outcome(model, each))
    assert fast.stats().replays == 3


class Stages(Residual):
    """The slope of the last result depends on the others, but not on that result itself."""

    def __init__(self, is_saved):
        super().__init__()
        self.is_saved = is_saved

    def forward(self, x):
        first = self.cell(x)
        second = self.cell(first.tanh())
        return first, second, self.cell(second.sin() * first if self.is_saved else second.tanh())


def clip(result, penalty, x):
    result.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return grad(penalty, x)


def retain(result, penalty, x):
    result.retain_grad()
    penalty.backward()
    return result.grad


def ask_alone(result, penalty, x):
    return grad(penalty, result)


def ask_with_a_leaf(result, penalty, x):
    return grad(penalty, [result, x])


@pytest.mark.parametrize("use", [clip, retain, ask_alone, ask_with_a_leaf])
@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("at", [0, 1])
def test_an_inner_result_gets_the_shares_of_a_penalty_alone(rand, at, is_saved, use):
    def program(wrap):
        fast = wrap(Stages(is_saved).to(rand(1).device))
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for step in range(4):
                results = fast(x := rand(16, 32).requires_grad_())
                loss = results[-1].sum()
                yield use(results[at], penalty_of(loss, [x]), x) if step == 3 else grad(loss, x)

    as_eager(program, replays=3, fallback="silent")


class Block(Residual):
    def forward(self, x):
        return x + self.cell(x).tanh() * self.cell(x).sigmoid()


class Shortcut(Residual):
    """Its argument has only one use, which passes the gradient on as it is."""

    def forward(self, x):
        return x + self.cell.weight[:16].sin() * self.cell.bias.cos()


class Towers(Residual):
    """Two results with separate histories, which take turns at the same weights."""

    def forward(self, x):
        left, right = x.sin(), x.cos()
        for _ in range(3):
            left = self.cell(left).tanh() * self.cell.bias
            right = self.cell(right).tanh() * self.cell.bias
        return left, right


class Branches(Residual):
    """Two results with separate histories, each with a residual connection."""

    def forward(self, x):
        return x + self.cell(x).tanh(), x + self.cell(x.sin()).sigmoid()


def three_ways(y, other, x):
    return (y + x + other).sin() * x * y


AROUND = {
    "alone": lambda fast, x: fast(x),
    "a residual": lambda fast, x: fast(x) + x,
    "a product": lambda fast, x: fast(x) * x,
    "two later uses": lambda fast, x: (fast(x) + x).sin() * x,
    "a result that is used twice": lambda fast, x: ((y := fast(x)) + x).sin() * x * y,
    "a gradient that goes three ways": lambda fast, x: three_ways(fast(x), x.cos(), x),
    "uses on both sides": lambda fast, x: x.cos() * (fast(x) + x),
    "two calls": lambda fast, x: fast(x) + fast(x),
}


def around(rand, make, name, use, dtype=None, has_threads=False):
    def program(wrap):
        model = make().to(rand(1).device)
        graphed = wrap(model)

        def fast(x):
            return y[0] * y[1] if type(y := graphed(x)) is tuple else y

        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(has_threads):
            for step in range(4):
                x = rand(16, 32).requires_grad_()
                x = x if dtype else x * 2  # autocast keeps only a leaf's cast
                with torch.autocast(x.device.type, torch.bfloat16, dtype is not None):
                    y = AROUND[name](fast, x).sin()
                found = (use if step == 3 else first)(y, [x, *model.parameters()])
                yield [each if each is None else each.detach() for each in found]

    return program


@pytest.mark.parametrize("use", [with_the_loss, third])
@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("make", [Block, Shortcut, Branches])
def test_a_residual_connection_and_other_code_use_the_argument(rand, make, name, use):
    as_eager(around(rand, make, name, use), replays=3, fallback="silent")


def at_a_root(y, inputs):
    roots, seeds = [y.sum(), inputs[0]], [None, y.cos()]
    return grad(grad(roots, inputs[0], seeds, create_graph=True)[0].sin().sum(), inputs)


def unreported(y, inputs):
    engine, loss = torch.autograd.Variable._execution_engine, y.sum()
    seeds = (torch.ones_like(loss),)
    (slope,) = engine.run_backward((loss,), seeds, True, True, (inputs[0],), False, False)
    return grad(slope.sin().sum() + loss, inputs)


def with_a_hooked_argument(y, inputs):
    inputs[0].register_hook(lambda gradient: inputs[-1] * gradient)
    return with_the_loss(y, inputs)


def again(y, inputs):
    penalty = penalty_of(y.sum(), inputs[:1])
    return [*grad(penalty, inputs[1], retain_graph=True), *grad(penalty, inputs)]


class Crossed(Residual):
    """Two results with separate histories, whose residual connections are among each other's."""

    def forward(self, x):
        left, right = self.cell(x).tanh(), self.cell(x.sin())
        left, right = left + x, right.sigmoid() + x
        return left * self.cell.bias + x, right + x


class Doubled(Residual):
    def forward(self, x):
        return self.cell(x).tanh() * x + x + x


@pytest.mark.parametrize("use", [at_a_root, unreported, with_a_hooked_argument, again])
@pytest.mark.parametrize("name", ["alone", "a residual", "a gradient that goes three ways"])
@pytest.mark.parametrize("make", [Block, Crossed, Doubled])
def test_a_residual_connection_in_any_backward(rand, make, name, use):
    as_eager(around(rand, make, name, use), replays=3, fallback="silent")


@pytest.mark.parametrize("name", ["alone", "a residual"])
def test_a_residual_connection_beside_a_cast_of_the_argument(rand, name):
    class Late(Residual):
        def forward(self, x):
            scale = self.cell.weight[:16].sin() * self.cell.weight[16:].cos()
            return scale.tanh() * scale + self.cell(x) + x

    as_eager(around(rand, Late, name, by_all, "own"), replays=3, fallback="silent")


def by_all(y, inputs):
    return grad(penalty_of(y.sin().sum(), inputs), inputs)


def test_the_gradient_of_a_slope_that_is_also_a_term_of_another(rand):
    def program(wrap):
        fast = wrap(lambda x, z: (x + z).tanh())
        with torch.enable_grad():
            for step in range(4):
                x, z = (rand(8).requires_grad_() for _ in range(2))
                slopes = grad((fast(x, z) * x).sum(), [x, z], create_graph=step == 3)
            yield grad((slopes[0] * slopes[1]).sum(), slopes[1])

    as_eager(program, replays=3, fallback="silent")


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_parameter_that_is_frozen_before_the_backward(rand):
    def use(y, inputs):
        inputs[1].requires_grad_(False)
        y.sum().backward(create_graph=True)
        return [each.grad for each in inputs[1:]]

    as_eager(around(rand, Block, "a residual", use), replays=3, fallback="silent")


@pytest.mark.parametrize("use", [alone, with_the_loss, by_parameters, third])
@pytest.mark.parametrize("name", ["alone", "a product", "two calls"])
def test_results_that_take_turns_at_a_weight(rand, name, use):
    as_eager(around(rand, Towers, name, use), replays=3, fallback="silent")


@pytest.mark.parametrize("use", [with_the_loss, third])
@pytest.mark.parametrize("name", AROUND)
def test_autograds_own_thread_loses_no_term(rand, name, use):
    """There eager's own order of sums varies, so only the last bits may differ."""
    program, runs, wrapped = around(rand, Block, name, use, has_threads=True), [], []
    for wrap in (
        lambda e: e,
        lambda e: wrapped.append(ug.graphed(e, fallback="silent")) or wrapped[0],
    ):
        torch.manual_seed(0)
        runs.append(list(program(wrap))[-1])
    for eager, ours in zip(*runs, strict=True):
        assert eager is ours is None or (ours - eager).norm() <= 1e-3 * eager.norm()
    assert wrapped[0].stats().replays >= 3


class Summing(nn.Module):
    """The slope by `z` is computed from the one by `x`."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(32, 32)

    def forward(self, x, z):
        return self.cell((x + z.sin()).tanh()).sin()


def by_the_earlier_slope(by_x, by_z, weight):
    return grad(by_z.cos().sum(), by_x)


def by_that_and_a_weight(by_x, by_z, weight):
    return grad((by_x * by_z).sin().sum(), (by_x, weight))


def by_that_once_more(by_x, by_z, weight):
    (slope,) = grad((by_x * by_z).sin().sum(), by_x, create_graph=True)
    return slope, *grad(slope.cos().sum(), weight)


def with_a_hook_on_it(by_x, by_z, weight):
    seen = []
    by_x.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    (by_x * by_z).sin().sum().backward(inputs=weight)
    return *seen, weight.grad


def with_its_gradient_retained(by_x, by_z, weight):
    by_x.retain_grad()
    (by_x * by_z).sin().sum().backward()
    return by_x.grad, weight.grad


@pytest.mark.parametrize(
    "use",
    [
        by_the_earlier_slope,
        by_that_and_a_weight,
        by_that_once_more,
        with_a_hook_on_it,
        with_its_gradient_retained,
    ],
)
def test_a_slope_that_another_is_computed_from(rand, use):
    def program(wrap):
        model = Summing().to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for step in range(4):
                x, z = (rand(4, 32).requires_grad_() for _ in range(2))
                slopes = grad(fast(x, z).sum(), (x, z), create_graph=step == 3)
            yield from use(*slopes, model.cell.weight)

    as_eager(program, replays=3, fallback="silent")
