"""Autocast casts a leaf once in a block, and its gradient is summed in the lower precision."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import unigraph as ug
from twins import Attention, as_eager

pytestmark = pytest.mark.paths("native", "python")
WATCHES = sys.version_info >= (3, 12)  # before that, a replay always uses the cache's casts


class Tied(nn.Module):
    """A weight that is used as it is, then cast three times, and then used as it is again."""

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(32, 32)

    def forward(self, x):
        x = x * self.q.weight[0]
        for _ in range(3):
            x = self.q(x).tanh()
        return x * self.q.weight[1]


def autocast(rand):
    return torch.autocast(rand(1).device.type, torch.bfloat16)


ARGUMENTS = {
    "a leaf": lambda x: x.requires_grad_(),
    "a history": lambda x: x.requires_grad_() * 2,
    "a leaf that is a view": lambda x: x.view(16, 32).requires_grad_(),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("first", range(3))
def test_only_a_plain_leaf_is_cast_once(rand, first, is_inside):
    def program(wrap):
        model, kinds = Attention().to(rand(1).device), list(ARGUMENTS.values()) * 2
        fast = wrap(autocast(rand)(lambda x: model(x)) if is_inside else model)
        with torch.enable_grad():
            for make in kinds[first : first + 3]:
                for _ in range(4):
                    x = make(rand(16, 32))
                    with torch.enable_grad() if is_inside else autocast(rand):
                        y = fast(x)
                    yield torch.autograd.grad((y + x).sin().sum(), [x, *model.parameters()])

    as_eager(program, replays=8)


def test_state_with_a_history_is_cast_at_each_use(rand):
    def program(wrap):
        model = Attention().to(rand(1).device)
        with torch.enable_grad():
            memory = rand(16, 32).requires_grad_() * 2
            fast = wrap(lambda x: model(memory) * x)
            for _ in range(5):
                with autocast(rand):
                    y = fast(rand(16, 32))
                yield torch.autograd.grad(y.sum(), memory)

    as_eager(program, replays=4)


def training(rand, make, loss, steps=7):
    def program(wrap):
        model = make().to(rand(1).device)
        fast, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.001)
        with torch.enable_grad():
            for step in range(steps):
                optimizer.zero_grad()
                x = rand(16, 32).requires_grad_()
                with autocast(rand):
                    total = loss(fast, model, x, step).float().sin().sum()
                (total + model.q.weight.square().sum()).backward()
                yield x.grad, [each.grad for each in model.parameters()]
                optimizer.step()

    return program


LOSSES = {
    "alone": lambda fast, model, x, step: fast(x),
    "two calls": lambda fast, model, x, step: fast(x) * fast(x.flip(0)),
    "three in a row": lambda fast, model, x, step: fast(fast(fast(x))),
    "an earlier use": lambda fast, model, x, step: model.q(x) * fast(x),
    "a later use": lambda fast, model, x, step: functional.linear(fast(x), model.q.weight),
    "a later use of the argument": lambda fast, model, x, step: fast(x) @ x.T + x.T[0] @ x[:, :16],
    "uses on both sides": lambda fast, model, x, step: model.q(fast(model.q(x))),
    "an earlier use at times": lambda fast, model, x, step: (
        model.q(x) * fast(x) if step > 4 else fast(x)
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("make", [Attention, Tied])
def test_a_cast_is_shared_with_the_rest_of_the_block(rand, make, name):
    stats = as_eager(training(rand, make, LOSSES[name]), replays=6)
    assert stats.backward_replays >= 3 and not stats.reasons


SECOND_CALLS = {
    "a warm-up": lambda fast, other, x: fast(x.flip(0)),
    "a new size": lambda fast, other, x: fast(x[:8]),
    "a replay": lambda fast, other, x: other(x.flip(0)),
}


@pytest.mark.parametrize("name", SECOND_CALLS)
@pytest.mark.parametrize("make", [Attention, Tied])
def test_a_second_call_that_comes_late(rand, make, name):
    def program(wrap):
        model = make().to(rand(1).device)
        fast, other = wrap(model), wrap(model)
        with torch.enable_grad():
            for step in range(12):
                x = rand(16, 32).requires_grad_() * 2
                with autocast(rand):
                    total = (other if step < 3 else fast)(x).float().sin().sum()
                    if step > 6:
                        total = total + SECOND_CALLS[name](fast, other, x).float().cos().sum()
                yield torch.autograd.grad(total, [x, *model.parameters()])

    with (
        pytest.warns(ug.UnigraphWarning, match="same autocast block") if WATCHES else nullcontext()
    ):
        stats = as_eager(program, replays=8)
    is_new_size = name == "a new size"  # whose first call has a reason too
    assert stats.backward_replays >= 4 and sum(stats.reasons.values()) == WATCHES + is_new_size


@pytest.mark.parametrize("name", ["a later use", "two calls"])
@pytest.mark.parametrize("make", [Attention, Tied])
def test_an_eager_use_that_comes_late(rand, make, name):
    def loss(fast, model, x, step):
        return LOSSES[name if step > 3 else "alone"](fast, model, x, step)

    stats = as_eager(training(rand, make, loss, steps=8), replays=7, fallback="silent")
    assert stats.backward_replays >= 3 and sum(stats.reasons.values()) == WATCHES


@pytest.mark.parametrize("then", ["a backward", "a gradient with a history", "a capture"])
def test_what_follows_a_late_use_in_its_block(rand, then):
    def program(wrap):
        model = Attention().to(rand(1).device)
        fast, other = wrap(model), wrap(lambda x: x.sin())
        with torch.enable_grad():
            for step in range(5):
                with autocast(rand):
                    y = fast(rand(16, 32))
                    y = model.q(model.q(y)) if step == 4 else y
                    if then == "a capture" and step > 2:
                        other(rand(4))
                    total, keeps = y.float().sin().sum(), step == 4 and "history" in then
                    (gradient,) = torch.autograd.grad(total, model.q.weight, create_graph=keeps)
                yield gradient

    as_eager(program, replays=4, fallback="silent")


def seven_steps(rand, take):
    """Return a program that yields `take(fast, model, step)` for each step."""

    def program(wrap):
        model = Attention().to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad():
            yield from (take(fast, model, step) for step in range(7))

    return program


def emptying(rand, rest):
    """Return a program whose block goes on with `rest(fast, model, y, step)` after a call."""

    def take(fast, model, step):
        with autocast(rand):
            total = rest(fast, model, fast(rand(16, 32)), step).float().sin().sum()
        with autocast(rand):
            total = total + model.q(rand(16, 32)).float().sum()
        return torch.autograd.grad(total, list(model.parameters()))

    return seven_steps(rand, take)


def cleared(result):
    torch.clear_autocast_cache()
    return result


CLEARS = {
    "from the start": lambda fast, model, y, step: cleared(model.q(y)),
    "before a late use": lambda fast, model, y, step: cleared(model.q(y) if step > 3 else y),
    "late, after no cast": lambda fast, model, y, step: (
        cleared(y * model.q.weight[0]) if step > 3 else y
    ),
    "late, before a use": lambda fast, model, y, step: model.q(cleared(y)) if step > 3 else y,
    "late, between two calls": lambda fast, model, y, step: fast(cleared(y)) if step > 3 else y,
}


@pytest.mark.parametrize("name", CLEARS)
def test_a_cache_that_the_program_empties(rand, name):
    as_eager(emptying(rand, CLEARS[name]), replays=6)


def test_a_cache_that_a_branch_empties_after_a_late_use(rand):
    def rest(fast, model, y, step):
        y = model.q(y) if step > 3 else y
        with torch.no_grad():
            ug.cond(y.sum() > 0, lambda: y + 1, lambda: y - 1)
        return y

    as_eager(emptying(rand, rest), replays=6, fallback="silent")


def test_a_cache_that_another_thread_empties_before_a_late_use(rand):
    def rest(fast, model, y, step):
        if step > 3:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(torch.autocast("cpu")(lambda: None)).result()
        return model.q(y) if step > 3 else y

    as_eager(emptying(rand, rest), replays=6)


@pytest.mark.parametrize("captures", [False, True])
def test_a_late_use_that_a_first_emptying_hides(rand, captures):
    def rest(fast, model, y, step):
        if captures and step > 2 and fast is not model:
            other(y.detach())
        return cleared(model.q(y)) if step > 3 else y

    other = ug.graphed(lambda x: x.sin())
    program = emptying(rand, rest)
    with pytest.raises(ug.UnsupportedError, match="has hidden") if WATCHES else nullcontext():
        as_eager(program, replays=6)


@pytest.mark.parametrize("first_use", [0, 4, 7])
@pytest.mark.parametrize("is_in_block", [False, True])
def test_a_backward_that_python_does_not_report(rand, is_in_block, first_use):
    def backward(y):
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((y,), (y.detach().cos(),), False, False, (), True, True)

    def take(fast, model, step):
        with autocast(rand):
            y = fast(rand(16, 32))
            y = model.q(y) if step >= first_use else y
            if is_in_block:
                backward(y)
        if not is_in_block:
            backward(y)
        return model.q.weight.grad

    is_hidden = WATCHES and is_in_block and first_use == 4
    with pytest.raises(ug.UnsupportedError, match="bypasses") if is_hidden else nullcontext():
        as_eager(seven_steps(rand, take), replays=6, fallback="silent")


def test_calls_in_separate_blocks_share_nothing(rand):
    def program(wrap):
        model = Tied().to(rand(1).device)
        fast = autocast(rand)(wrap(model).__call__)
        with torch.enable_grad():
            for _ in range(6):
                y = fast(rand(16, 32)) * fast(rand(16, 32))
                yield torch.autograd.grad(y.sum(), list(model.parameters()))

    assert not as_eager(program, replays=10).reasons


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_capture_leaves_other_casts_in_the_cache(rand, mode):
    def program(wrap):
        model, other = Attention().to(rand(1).device), nn.Linear(32, 32).to(rand(1).device)
        fast = wrap(model)
        with torch.enable_grad():
            for _ in range(4):
                with autocast(rand):
                    y = other(other(rand(16, 32)))
                    with mode():
                        z = fast(y)
                    y = other(other(y + z))
                yield torch.autograd.grad(y.float().sin().sum(), other.weight)

    as_eager(program, replays=3)


def test_a_module_that_is_alone_casts_only_in_its_graph(rand):
    def loss(fast, model, x, step):
        y = fast(x)
        edges = [node.name() for node, _ in y.grad_fn.next_functions]
        assert fast is model or step < 2 or any("ToCopy" in name for name in edges) != WATCHES
        return y

    as_eager(training(rand, Attention, loss), replays=6)


def test_an_overflow_does_not_hide_a_later_use(rand):
    def take(fast, model, step):
        with autocast(rand):
            y = model.q(fast(rand(16, 32))) * (float("inf") if step < 3 else 1)
        return torch.autograd.grad(y.float().sum(), list(model.parameters()))

    as_eager(seven_steps(rand, take), replays=6)


@pytest.mark.parametrize("is_one_backward", [False, True])
def test_a_stack_of_layers_with_several_batches_in_a_block(rand, is_one_backward):
    def program(wrap):
        layers = [
            nn.TransformerEncoderLayer(16, 2, 32, 0, norm_first=True).to(rand(1).device)
            for _ in range(2)
        ]
        first, second = map(wrap, layers)
        with torch.enable_grad():
            for step in range(8):
                batches = [rand(5, 2, 16) for _ in range(1 if step < 3 else 2)]
                with autocast(rand):
                    losses = (second(first(x)).square().mean() for x in batches)
                    for loss in [sum(losses)] if is_one_backward else losses:
                        loss.backward()
                        del loss
                yield [each.grad for layer in layers for each in layer.parameters()]

    assert as_eager(program, replays=11, fallback="silent").backward_replays >= 6


def test_looking_into_the_cache_imports_nothing_large():
    code = """if True:
        import sys, torch, unigraph as ug
        layer = torch.nn.Linear(4, 4)
        fast = ug.graphed(layer, backend="cpu")
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            for _ in range(4):
                fast(torch.ones(2, 4))
        assert fast.stats().replays and "torch.distributed.tensor" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.tied, self.norm = nn.Linear(32, 32), Tied(), nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(self.tied(self.q(x)).float())


class Heads(Mixed):
    """Two results with separate histories, of which one casts a weight and one does not."""

    def forward(self, x):
        return (x * self.q.weight[0]).tanh() * self.q.weight[1], self.norm(self.q(x.sin()).float())


class Alternating(Mixed):
    def forward(self, x):
        left, right = self.q(x.sin()), self.tied(x.cos())
        return self.norm(left.float()), right.sin()


def after_a_cast_with_no_use(fast, model, x):
    with torch.no_grad():
        model.q(x)
    return (x * model.q.weight[0]).sum() + total_of(fast(x))


def total_of(results):
    return sum(each.float().sin().sum() for each in results)


HOOKED = {
    "alone": lambda fast, model, x: total_of(fast(x)),
    "two calls": lambda fast, model, x: total_of(fast(x)) + total_of(fast(x.flip(0))),
    "an earlier use": lambda fast, model, x: (
        (x[:, 0] * model.q.bias[:16]).sum() + (x @ model.q.weight).sum() + total_of(fast(x))
    ),
    "a later use": lambda fast, model, x: total_of(fast(x)) + model.q(x).sum(),
    "an earlier cast with no use": after_a_cast_with_no_use,
}


@pytest.mark.parametrize("name", HOOKED)
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("make", [Attention, Mixed, Heads, Alternating])
def test_hooks_are_called_in_eagers_order_and_change_no_sum(rand, make, is_late, name):
    def program(wrap):
        model, called = make().to(rand(1).device), []

        def hook_all():
            for path, each in model.named_parameters():
                hooks.enter_context(each.register_hook(lambda _, path=path: called.append(path)))

        fast = wrap(model)
        with torch.enable_grad():
            for _ in range(4):
                with ExitStack() as hooks:
                    if not is_late:
                        hook_all()
                    with autocast(rand):
                        total = HOOKED[name](fast, model, rand(16, 32))
                    if is_late:
                        hook_all()
                    (total + model.q.weight.square().sum()).backward()
                yield [each.grad for each in model.parameters()]
        yield " ".join(called)

    as_eager(program, replays=3)


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("rows", [[3] * 8, [*range(2, 12)] * 3], ids=["one size", "many"])
def test_autocast_as_a_decorator_without_gradients(rand, device, rows, in_block):
    """Its one instance notes at each call whether the cache was on, which a capture changes."""

    def program(wrap):
        model = nn.Sequential(*(Attention() for _ in range(6))).to(device)
        fast = wrap(torch.autocast(device.type, torch.bfloat16)(model.forward))
        for count in rows:
            with torch.autocast(device.type, torch.bfloat16) if in_block else nullcontext():
                yield model(rand(2, 32)), fast(rand(count, 32)), model(rand(2, 32))
            for each in model.parameters():
                each.mul_(1.1)
            yield torch.is_autocast_cache_enabled()

    as_eager(program, replays=6)


def _updating(rand, wrap, is_step):
    """Return a function that trains a model once, with the whole step or only the model wrapped."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).to(rand(1).device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    forward = model if is_step else wrap(model)

    def step(x):
        optimizer.zero_grad()
        (loss := forward(x).float().square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return wrap(step) if is_step else step


@pytest.mark.parametrize("is_step", [False, True])
@pytest.mark.parametrize("steps_a_block", [1, 2, 3, 12])
def test_an_update_inside_a_block_stays_unseen_until_its_end(rand, is_step, steps_a_block):
    def program(wrap):
        step = _updating(rand, wrap, is_step)
        for _ in range(12 // steps_a_block):
            with torch.enable_grad(), autocast(rand):
                yield [step(rand(16, 32)) for _ in range(steps_a_block)]

    if steps_a_block == 1:
        as_eager(program, replays=8)
    else:
        with pytest.warns(ug.UnigraphWarning, match="updated inside an autocast block"):
            as_eager(program, replays=0)


def test_weights_that_a_server_loads_inside_its_one_block(rand):
    def program(wrap):
        model = Attention().to(rand(1).device)
        fast = wrap(model)
        with autocast(rand):
            for call in range(16):
                if call == 10:
                    model.load_state_dict(Attention().state_dict())
                yield fast(rand(16, 32))

    with pytest.warns(ug.UnigraphWarning, match="updated inside an autocast block"):
        as_eager(program, replays=6)


def test_a_call_without_gradients_that_updates_a_weight_between_two_uses(rand):
    def program(wrap):
        layer = nn.Linear(32, 32).to(rand(1).device)

        def probe(x):
            with autocast(rand):
                before = layer(x)
                layer.weight.add_(0.1)
                return layer(x) - before

        fast = wrap(probe)
        for _ in range(8):
            yield fast(rand(16, 32))

    as_eager(program, replays=5)
