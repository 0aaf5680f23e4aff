"""Each remedy for a call that needs gradients leads to replays."""

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import unigraph as ug
from remedies import remedy


@pytest.fixture
def device(torch_device):
    return torch_device


def layers(rand, *more):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *more).to(rand(1).device)


def steps(step, model, rand):
    for _ in range(7):
        model.zero_grad()
        step(rand(3, 4))
        yield [each.grad for each in model.parameters()]


def trained(forward, model, rand):
    return steps(lambda x: forward(x).sum().backward(), model, rand)


@remedy("Graph a function that includes the checkpoint")
def test_the_checkpoint_is_included(wrap, rand, follows):
    model = layers(rand)
    inner = model if follows else wrap(model)
    forward = lambda x: checkpoint(inner, x, use_reentrant=False)  # noqa: E731
    yield from trained(wrap(forward) if follows else forward, model, rand)


@remedy("Keep dropout out of checkpointed parts")
def test_dropout_after_the_checkpoint(wrap, rand, follows):
    model, dropout = layers(rand), nn.Dropout()

    def step(x):
        if follows:
            y = dropout(checkpoint(model, x, use_reentrant=False))
        else:
            y = checkpoint(lambda x: dropout(model(x)), x, use_reentrant=False)
        y.sum().backward()

    yield from steps(wrap(step), model, rand)


@remedy("Graph the whole training step, from zero_grad to the optimizer's step")
def test_the_whole_step(wrap, rand, follows):
    model = layers(rand)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def forward(x):
        return checkpoint(model[1], model[0](x), use_reentrant=True)

    def step(x):
        optimizer.zero_grad()
        forward(x).sum().backward()
        optimizer.step()

    step, forward = (wrap(step), forward) if follows else (step, wrap(forward))
    yield from steps(step, model, rand)


@remedy("Graph the whole training step, and return detached results")
def test_detached_results(wrap, rand, follows):
    model = layers(rand)

    def step(x):
        model(x).sum().backward()
        return model(x).detach() if follows else model(x)

    yield from steps(wrap(step), model, rand)


@remedy("Compute that argument inside the function")
def test_the_argument_is_computed_inside(wrap, rand, follows):
    model = layers(rand, nn.Linear(4, 4))
    early, late = model[:2], model[2]
    fast = wrap(lambda x: late(early(x) if follows else x).sum().backward())
    yield from steps(fast if follows else lambda x: fast(early(x)), model, rand)


@remedy("or detach it")
def test_the_argument_is_detached(wrap, rand, follows):
    early, late = layers(rand), layers(rand)
    fast = wrap(lambda x: late(x).sum().backward())
    yield from steps(lambda x: fast(early(x).detach() if follows else early(x)), late, rand)


@remedy("Write to a new array")
def test_a_new_array(wrap, rand, follows):
    model = layers(rand)
    fast = wrap(lambda y: y * 2 if follows else y.mul_(2) + 0)
    yield from trained(lambda x: fast(model[0](x)), model[0], rand)


@remedy("Take the view outside the function")
def test_a_view_outside(wrap, rand, follows):
    model = layers(rand)
    fast = wrap(lambda x: (y := model(x), None if follows else y[0]))

    def forward(x):
        y, row = fast(x)
        return y + (y[0] if follows else row)

    yield from trained(forward, model, rand)


@remedy("Make it outside the call")
def test_a_leaf_outside(wrap, rand, follows):
    fast = wrap(lambda x: (x * 2).requires_grad_(not follows))
    yield [fast(rand(4)).requires_grad_() for _ in range(4)]


@remedy("Detach what it writes there")
def test_a_detached_total(wrap, rand, follows):
    model, total = layers(rand), rand(3, 4)

    def forward(x):
        y = model(x)
        total.add_(y.detach() if follows else y)
        return y

    yield from trained(wrap(forward), model, rand)
    yield total.detach()


@remedy("or return that and add it outside")
def test_a_total_outside(wrap, rand, follows):
    model, total = layers(rand), rand(3, 4)
    fast = wrap(model if follows else lambda x: total.add_(model(x)) * 1)
    for _ in range(6):
        y = fast(rand(3, 4))
        if follows:
            total.add_(y)
    total.sum().backward()
    yield total.detach(), model[0].bias.grad


@remedy("Graph the function that makes them all")
def test_all_calls_in_one(wrap, rand, follows):
    model = layers(rand)
    cell = model if follows else wrap(model)

    def unrolled(x):
        for _ in range(12):
            x = cell(x)
        return x

    yield from trained(wrap(unrolled) if follows else unrolled, model, rand)


@remedy("or call it under no_grad()")
def test_calls_under_no_grad(wrap, rand, follows):
    fast = wrap(layers(rand))
    with torch.set_grad_enabled(not follows):
        results = [fast(rand(4)) for _ in range(24)]
    yield [each.detach() for each in results]


@remedy(
    "say so with Buckets(masked=True)",
    before={"buckets": ug.Buckets([4])},
    after={"buckets": ug.Buckets([4], masked=True)},
)
def test_masked_buckets(wrap, rand, follows):
    scale = nn.ParameterList([rand(4)])
    fast = wrap(lambda x: x * scale[0])
    for _ in range(5):
        fast(rand(3, 4).round()).sum().backward()  # whole numbers add up alike in any order
        yield scale[0].grad


def cube(x: Tensor) -> Tensor:
    return x * x * x


for name in ("bare_cube", "cube"):
    torch.library.define(f"unigraph_test::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"unigraph_test::{name}", "CompositeExplicitAutograd", cube)
torch.library.register_autograd(
    "unigraph_test::cube",
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@remedy("Give it one, with register_autograd")
def test_a_registered_backward(wrap, rand, follows):
    model = layers(rand)
    operator = torch.ops.unigraph_test.cube if follows else torch.ops.unigraph_test.bare_cube
    yield from trained(wrap(lambda x: operator(model(x))), model, rand)
