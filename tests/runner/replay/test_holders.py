"""Who holds the arrays that a break takes and gives, and the histories of buffers."""

import copy
import io
import pickle

import pytest
import torch
from torch import Tensor, nn

import unigraph as ug
from twins import as_eager
from unigraph_torch import fx

PARTS = {"itself": lambda y: y, "a view": lambda y: y[:2], "a view's view": lambda y: y[1:][:2]}
BOXES = {"bare": lambda y: y, "in a tuple": lambda y: (y,)}


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize("returned", PARTS)
@pytest.mark.parametrize("kept", [None, *PARTS])
def test_a_result_that_the_break_keeps_is_noticed(rand, kept, returned, box):
    def program(wrap):
        log = []

        @ug.eager
        def double(x):
            y = x * 2
            if kept:
                log.append(PARTS[kept](y))
            return BOXES[box](PARTS[returned](y))

        def function(x):
            y = double(x)
            return (y if box == "bare" else y[0]).add_(1) * 3

        fast = wrap(function)
        yield [fast(rand(4)) for _ in range(4)], log

    stats = as_eager(program, replays=0 if kept else 3, fallback="silent")
    assert ("returns an array that it keeps" in str(stats.reasons)) == bool(kept)


def slope(x: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad((leaf @ leaf).float().sin().sum(), leaf)[0]


def functional_slope(x: Tensor) -> Tensor:
    return torch.func.grad(lambda leaf: (leaf @ leaf).float().sin().sum())(x)


SLOPES = {
    "eager": ug.eager(slope),
    "custom": torch.library.custom_op("unigraph_test::slope", functional_slope, mutates_args=()),
}
for key in ("CompositeImplicitAutograd", "CompositeExplicitAutograd"):
    torch.library.define(f"unigraph_test::{key}", "(Tensor x) -> Tensor")
    torch.library.impl(f"unigraph_test::{key}", key, slope)
    SLOPES[key] = getattr(torch.ops.unigraph_test, key).default


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("autocast", ["around", "inside"])
@pytest.mark.parametrize("kind", SLOPES)
def test_a_break_takes_a_gradient_under_autocast(device, rand, kind, autocast, gradients):
    operator = SLOPES[kind]

    def program(wrap):
        def function(x):
            with torch.autocast(device.type, enabled=True):
                return operator(x * 2) + 1

        fast = wrap(function if autocast == "inside" else lambda x: operator(x * 2) + 1)
        around = torch.autocast(device.type, enabled=autocast == "around")
        with around, torch.set_grad_enabled(gradients):
            yield [fast(rand(8, 8)) for _ in range(5)]

    as_eager(program, replays=4, split_ops=[] if kind == "eager" else [operator])


class Offset(nn.Module):
    def __init__(self, device, has_history=True, accumulates=False):
        super().__init__()
        self.linear, self.accumulates = nn.Linear(4, 4, device=device), accumulates
        with torch.set_grad_enabled(has_history):
            self.register_buffer("offset", self.linear.bias + 1)

    def forward(self, x):
        y = self.linear(x)
        if self.accumulates:
            self.offset.add_(y.mean(0))
        return (y + self.offset).tanh() * 2


def trained(fast, model, rand):
    for _ in range(5):
        with torch.enable_grad():
            fast(rand(3, 4)).sum().backward(retain_graph=model.accumulates)
        yield model.offset.detach(), [each.grad for each in model.parameters()]


@pytest.mark.parametrize("warmup", [0, 1])
def test_gradients_pass_through_a_buffers_history(device, rand, warmup):
    def program(wrap):
        model = Offset(device)
        yield from trained(wrap(model), model, rand)

    as_eager(program, replays=4, warmup=warmup)


@pytest.mark.paths("native")
@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("has_history", [False, True])
def test_no_capture_adds_to_a_buffers_history(device, rand, has_history, warmup):
    def program(wrap):
        model = Offset(device, has_history, accumulates=True)
        yield from trained(wrap(model), model, rand)

    with pytest.warns(ug.UnigraphWarning, match="adds to the history"):
        as_eager(program, replays=0, warmup=warmup)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_break_takes_and_returns_a_buffer_with_a_history(device, rand, gradients):
    def program(wrap):
        model = Offset(device)
        peak = ug.eager(lambda offset: offset.detach() * offset.max().item())
        own = ug.eager(lambda: model.offset)
        fast = wrap(lambda x: x * peak(model.offset) + own().detach())
        with torch.set_grad_enabled(gradients):
            yield [fast(rand(4)) for _ in range(5)]

    as_eager(program, replays=4)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("tracer", ["trace", "export"])
def test_a_partitioned_buffer_with_a_history(device, rand, tracer, gradients):
    model, x = Offset(device), rand(3, 4)
    is_traced = tracer == "trace"
    traced = torch.fx.symbolic_trace(model) if is_traced else torch.export.export(model, (x,))
    fast = fx.partition(traced, ["aten::tanh"])
    with torch.set_grad_enabled(gradients):
        assert all(torch.equal(fast(x), model(x)) for _ in range(4))
    assert fast.splits and fast.stats().replays == (6 if gradients else 3)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def doubled(module, args, result):
    return result * 2


def all_but_tanh(node):
    return "tanh" not in node.name


@pytest.mark.parametrize(
    "way", [lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded, copy.copy]
)
@pytest.mark.parametrize("split", ["none", "name", "operator", "can_capture"])
def test_a_partitioned_module_is_pickled(device, rand, split, way):
    options = {
        "none": {},
        "name": {"split_ops": ["aten::tanh"], "pool": ug.graph_pool_handle()},
        "operator": {"split_ops": [torch.ops.aten.tanh.default], "backend": ug.get_backend()},
        "can_capture": {"can_capture": all_but_tanh},
    }[split]
    model, x = Offset(device, has_history=False), rand(3, 4)
    fast = fx.partition(torch.fx.symbolic_trace(model), **options).eval()
    fast.register_forward_hook(doubled)
    assert all(torch.equal(fast(x), model(x) * 2) for _ in range(3))
    loaded = way(fast)
    assert all(torch.equal(loaded(x), model(x) * 2) for _ in range(4))
    assert loaded.stats().replays == 3 and not loaded.training
    assert len(loaded.splits) == (split != "none")
    loaded.module.linear.bias.add_(1)
    assert torch.equal(loaded(x), loaded.module(x) * 2)
