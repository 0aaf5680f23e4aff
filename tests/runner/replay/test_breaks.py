"""Eager calls among PyTorch's operators."""

import random

import pytest
import torch
from torch import nn

import unigraph as ug
from attention import TwoBlocks, attention, calls
from twins import as_eager


def calling(function, rand, times=5):
    """A program for `as_eager`. `function()` makes what is graphed."""

    def program(wrap):
        fast = wrap(function())
        for _ in range(times):
            yield fast(rand(3, 4))

    return program


@pytest.mark.parametrize("way", ["tag", "name", "decorator", "composite"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operator_becomes_a_break(device, rand, way, mode):
    named = {"name": "unigraph_test::plain_attention", "composite": "aten::layer_norm"}

    def program(wrap):
        operator = torch.ops.unigraph_test.plain_attention if way == "name" else attention
        fast = wrap(TwoBlocks(ug.eager(operator) if way == "decorator" else operator).to(device))
        calls.clear()
        for _ in range(5):
            with mode():
                y = fast(rand(2, 5, 8))
            yield y.clone(), len(calls)

    stats = as_eager(program, replays=4, split_ops=[named[way]] if way in named else [])
    assert stats.captures == 1


def test_verify_refuses_breaks(device, rand):
    softmax = ug.graphed(lambda x: torch.softmax(x + 1, 0) * 2, split_ops="aten::softmax")
    for _ in range(3):
        x = rand(4)
        assert torch.equal(softmax(x), torch.softmax(x + 1, 0) * 2)
    with pytest.raises(ug.UnsupportedError, match="eager functions"):
        checked = ug.graphed(softmax.__wrapped__, split_ops="aten::softmax", verify=1)
        checked(x), checked(x)
    assert softmax.stats().replays == 2


def test_a_name_that_is_no_operator_gets_a_warning(device, rand):
    with pytest.warns(ug.UnigraphWarning, match="ns::nothing"):
        as_eager(calling(lambda: torch.sin, rand), replays=4, split_ops=["ns::nothing"])
    with pytest.raises(ValueError, match="split_ops"):
        ug.graphed(torch.sin, split_ops=[3])


def test_split_operators_of_an_inline_function_break_the_outer_capture(device, rand):
    model = TwoBlocks(torch.ops.unigraph_test.plain_attention).to(device)
    inner, x = ug.graphed(model, split_ops=["unigraph_test::plain_attention"]), rand(2, 5, 8)
    outer = ug.graphed(lambda x: inner(x) + 1)
    model(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = inner(x)
    for _ in range(3):
        x.copy_(rand(2, 5, 8))
        graph.replay()
        assert torch.equal(y, model(x)) and torch.equal(outer(x), model(x) + 1)
    assert outer.stats().replays == 2


def test_state_that_only_eager_functions_touch_is_exempt(device, rand):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.visits, self.scale_now = nn.Linear(4, 4), [], 0

        @ug.eager
        def scaled(self, x):
            self.visits.append(random.random())
            return x * self.scale_now + self.visits[-1]

        def forward(self, x):
            return self.linear(self.scaled(self.linear(x)))

    def program(wrap):
        fast = wrap(Layer().to(device))
        for call in range(6):
            fast.scale_now = call
            yield fast(rand(3, 4)), fast.visits

    assert as_eager(program, replays=5).captures == 1


def test_random_numbers_follow_eager_across_breaks(device, rand):
    noisy = ug.eager(lambda x: x + torch.rand_like(x))
    as_eager(
        calling(lambda: lambda x: noisy(x * torch.rand_like(x)) * torch.rand_like(x), rand),
        replays=4,
    )


def test_a_break_runs_under_the_modes_of_its_call(device, rand):
    product = ug.eager(lambda x: x @ x.T)

    def function(x):
        with torch.autocast(device.type, torch.bfloat16):
            return product(x + 1) + 1

    as_eager(calling(lambda: function, rand), replays=4)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[1:].T,
        lambda x: (x * 2).chunk(2, dim=1),
        lambda x: x.sum(0).expand(3, 4),
        lambda x: [x.mul_(2), x.max(0), None, "text"],
        lambda x: (x.new_empty(0), (y := x + 1), y),
    ],
)
def test_results_keep_their_layout_and_aliasing(device, rand, body):
    def function(x):
        given = x + 1
        result = ug.eager(body)(given)
        given += 1
        return [each for each in result if not isinstance(each, str)]

    as_eager(calling(lambda: function, rand), replays=4)


def test_a_changing_shape_is_finished_eagerly_with_every_effect_once(device, rand):
    def program(wrap):
        seen, norm = [], nn.BatchNorm1d(4).to(device)

        @ug.eager
        def above(x):
            seen.append(x.sum().item())
            return x[: 2 + (len(seen) > 3)].clone(), x[0]

        def function(x):
            h = nn.functional.dropout(norm(x.add_(1)))
            rows, first = above(h)
            h *= 2
            return rows.sum(0) + first + torch.rand_like(first), h

        fast = wrap(function)
        for _ in range(6):
            yield fast(x := rand(3, 4)), x, norm.running_mean, seen

    with pytest.warns(ug.UnigraphWarning, match=r"above.*shape \(3, 4\).*test_breaks.py"):
        assert as_eager(program, replays=2).replays == 2


def test_a_result_with_other_strides_is_finished_eagerly(device, rand):
    def program(wrap):
        seen = []
        turned = ug.eager(
            lambda x: seen.append(0) or (x.T.contiguous().T if len(seen) > 3 else x + 0)
        )

        def function(x):
            y = turned(x + 1)
            y.reshape(-1).add_(1)  # a view of one layout, and a copy of the other
            return y.sum()

        yield from calling(lambda: function, rand)(wrap)

    with pytest.warns(ug.UnigraphWarning, match="strides"):
        assert as_eager(program, replays=2).replays == 2


def keeps_its_argument():
    kept = []
    keep = ug.eager(lambda x: kept.append(x.detach()) or sum(kept))
    return lambda x: keep(x + 1) * 2


def encloses_a_temporary():
    def function(x):
        for _ in range(2):
            x = ug.eager(lambda: x + 1)() * 2  # noqa: B023
        return x

    return function


def returns_its_own_state():
    totals = {}
    total = ug.eager(lambda x: totals.setdefault(0, torch.zeros_like(x)))
    return lambda x: total(x).add_(x) + 1


def fills_a_list():
    fill = ug.eager(lambda out, x: out.append(x + 1))

    def function(x):
        fill(out := [], x)
        return out[0] * 2

    return function


def sets_state_for_the_call():
    context = {"scale": 1}
    scaled = ug.eager(lambda x: x * context["scale"])

    def function(x):
        context["scale"] = 3
        y = scaled(x + 1)
        context["scale"] = 1
        return y

    return function


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (keeps_its_argument, "keeps an array"),
        (encloses_a_temporary, "encloses"),
        (returns_its_own_state, "returns an array that it keeps"),
        (fills_a_list, "changes a container"),
        (sets_state_for_the_call, "context"),
    ],
)
def test_what_a_replay_would_get_wrong_runs_eagerly(device, rand, function, reason):
    with pytest.warns(ug.UnigraphWarning, match=reason):
        as_eager(calling(function, rand), replays=0)


@pytest.mark.parametrize("fault", ["kept an array", "scale"])
def test_a_break_that_misbehaves_only_later_is_an_error(device, rand, fault):
    seen, scales = [], [2]

    @ug.eager
    def later(x):
        seen.append(torch.to_dlpack(x) if len(seen) == 3 and fault != "scale" else None)
        scales.extend([3] * (len(seen) == 4 and fault == "scale"))

    fast = ug.graphed(lambda x: later(x + 1) or x * scales[-1], fallback="silent")
    for _ in range(3):
        fast(rand(4))
    with pytest.raises(ug.CaptureError, match=fault):
        fast(rand(4))
    assert torch.equal(fast(x := rand(4)), x * scales[-1])
    assert (len(seen), fast.stats().replays) == (5, 2)


def test_a_break_that_swaps_a_weight_only_later_is_an_error(device, rand):
    layer, seen = nn.Linear(4, 4).to(device), []

    @ug.eager
    def reload():
        seen.append(0)
        if len(seen) == 4:
            layer.weight.data = layer.weight.data * 2

    fast, x = ug.graphed(lambda x: reload() or layer(x), fallback="silent"), rand(4)
    for _ in range(3):
        fast(x)
    with pytest.raises(ug.CaptureError, match="weight was moved"):
        fast(x)
    assert torch.equal(fast(x), layer(x)) and fast.stats().replays == 2


@pytest.mark.parametrize("can_resume", [True, False])
def test_autograd_learns_of_the_writes_of_a_stopped_replay(device, rand, can_resume):
    seen = []

    @ug.eager
    def later(x):
        seen.append(None if can_resume or len(seen) < 3 else torch.to_dlpack(x))
        if can_resume and len(seen) == 4:
            raise KeyError

    fast = ug.graphed(lambda x: later(x.add_(1) * 2), fallback="silent")
    for _ in range(3):
        fast(rand(4))
    x = rand(4)
    with torch.enable_grad():
        loss = (rand(4).requires_grad_() * x).sum()
    with pytest.raises(KeyError if can_resume else ug.CaptureError):
        fast(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert fast.stats().replays == 2


@pytest.mark.paths("native")
def test_gradients_do_not_stop_silently_at_a_break(device, rand):
    layer, halve = nn.Linear(4, 4).to(device), ug.eager(lambda x: x / 2)

    def program(wrap):
        fast = wrap(lambda x: halve(layer(x)).sum())
        for _ in range(3):
            with torch.enable_grad():
                yield torch.autograd.grad(fast(rand(3, 4)), layer.weight)

    with pytest.warns(ug.UnigraphWarning, match="needs gradients"):
        as_eager(program, replays=0)
    x = rand(3, 4)
    with pytest.raises(ug.CaptureError, match="gradients"), torch.enable_grad():  # noqa: SIM117
        with ug.graph(ug.CUDAGraph()):
            halve(layer(x))


@torch.library.custom_op("unigraph_test::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.abs().max().item())
    return x / calls[-1]


scaled.register_autograd(lambda _, gradient: scaled(gradient))


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_split_operator_with_a_backward_trains(device, rand, whole_step):
    def program(wrap):
        layer = nn.Linear(4, 4).to(device)
        forward = lambda x: layer(scaled(layer(x))).square().sum()  # noqa: E731
        forward = forward if whole_step else wrap(forward)
        step = lambda x: layer.zero_grad() or forward(x).backward()  # noqa: E731
        step = wrap(step) if whole_step else step
        calls.clear()
        for _ in range(6):
            with torch.enable_grad():
                step(rand(3, 4))
            yield layer.weight.grad, calls

    stats = as_eager(program, replays=4, split_ops=[scaled])
    assert whole_step or stats.backward_replays == 4
