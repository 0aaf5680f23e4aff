"""Calls that read the device: to branch, for a shape, or for a result."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

import unigraph as ug
from remedies import remedy
from twins import as_eager, batches, calls, exactly, freeze, replays, signed

pytestmark = pytest.mark.paths("native")

FLIPS = "+++--+-+--++-"


def either(x):
    return x * 2 if x.sum() > 0 else x - 1


# Branches


@pytest.mark.paths("native", "python", "parallel")
@pytest.mark.parametrize(
    "options",
    [{}, {"verify": 1}, {"outputs": "borrowed"}, {"fallback": "raise"}, {"warmup": 0}],
    ids=str,
)
def test_each_path_gets_a_graph(rand, options):
    def program(wrap):
        return calls(wrap(either), signed(rand, FLIPS))

    assert as_eager(program, replays=10, **options).graphs == 2


def test_a_path_that_comes_once_is_not_captured(rand):
    stats = as_eager(lambda wrap: calls(wrap(either), signed(rand, "+++-+++")), replays=5)
    assert stats.captures == 1


@replays(8)
def test_a_short_loop(wrap, rand):
    def halve(x):
        rounds = 0
        while x.max() > 1:
            x, rounds = x / 2, rounds + 1
        return x + 1, rounds

    yield from calls(wrap(halve), (rand(4).sign().abs() * top for top in [1, 2, 8] * 4))


@replays(8)
def test_each_path_has_its_own_guards(wrap, rand):
    config = SimpleNamespace(gain=2.0)
    fast = wrap(lambda x: x + 1 if x.sum() > 0 else x * config.gain)
    yield from calls(fast, signed(rand, "++--+-"))
    config.gain = 3.0
    yield from calls(fast, signed(rand, "+--+--+"))


@replays(9)
def test_freezing_keeps_the_outcomes_guarded(wrap, rand):
    fast = wrap(either)
    yield from calls(fast, signed(rand, "+++---"))
    freeze(fast)
    yield from calls(fast, signed(rand, "+-+--+"))


@replays(4)
def test_a_new_path_after_freezing(wrap, rand):
    fast = wrap(either, fallback="silent")
    yield from calls(fast, signed(rand, "+++"))
    freeze(fast)
    yield from calls(fast, signed(rand, "-+--+"))


@replays(9)
def test_a_borrowed_result_is_passed_back_and_takes_the_other_path(wrap, rand):
    fast, x = wrap(lambda x: x * -2 if x[0] > 0 else x * -3, outputs="borrowed"), rand(4)
    for _ in range(12):
        yield (x := fast(x))


@replays(9)
def test_a_branch_on_a_padded_batch(wrap, rand):
    fast = wrap(either, buckets=ug.Buckets([4]))
    yield from calls(fast, (x[: 2 + at % 3] for at, x in enumerate(signed(rand, FLIPS))))


@replays(9)
def test_a_branch_in_a_graphed_function_that_is_called_inline(wrap, rand):
    outer, inner = wrap(lambda x: inner(x * 2) + 1), wrap(either)
    yield from calls(outer, signed(rand, FLIPS))


@replays(4)
def test_a_float_that_is_asked_for_as_such(wrap, rand):
    yield from calls(wrap(lambda x: x * float(x.sum())), batches(rand))


@pytest.mark.paths("native")
def test_a_branch_that_keeps_turning_after_an_eager_call(rand):
    def program(wrap):
        seen = []
        note = ug.eager(lambda x: seen.append(1) or x + 0)
        yield from calls(wrap(lambda x: either(note(x))), signed(rand, "++++" + FLIPS), seen)

    with pytest.warns(ug.UnigraphWarning, match="cannot be undone, the call went another way"):
        as_eager(program, replays=2)


# What comes before the read happens once


@replays(10)
def test_writes_to_state_and_to_an_argument(wrap, rand):
    total = rand(8)

    def step(x):
        total[::2].add_(x.mul_(2))
        torch._foreach_mul_([total], 0.5)
        return either(x) + total[:4]

    yield from calls(wrap(step), signed(rand, FLIPS), total)


@replays(10)
def test_a_write_to_a_static_argument(wrap, rand):
    fast, x = wrap(lambda x: either(x.mul_(2)), static="x"), rand(4)
    yield from calls(fast, map(x.copy_, signed(rand, FLIPS)))


@replays(10)
def test_draws(wrap, rand):
    yield from calls(wrap(lambda x: torch.rand_like(x) + either(x)), signed(rand, FLIPS))
    yield rand(4)


@replays(10)
def test_draws_from_a_generator_of_its_own(wrap, rand):
    generator = torch.Generator(rand(1).device).manual_seed(1)
    fast = wrap(lambda x: torch.rand(4, generator=generator, device=x.device) + either(x))
    yield from calls(fast, signed(rand, FLIPS))
    yield generator.get_state()


@replays(10)
def test_running_statistics(wrap, rand):
    norm = nn.BatchNorm1d(1, affine=False).to(rand(1).device)
    fast = wrap(lambda x: norm(x[:, None]).flatten() + either(x))
    yield from calls(fast, signed(rand, FLIPS), norm.state_dict())


@replays(9)
def test_gradients_and_their_hooks(wrap, rand):
    weight, runs = nn.Parameter(rand(4)), rand(1)
    weight.register_hook(lambda gradient: gradient * runs.add_(1))

    def step(x):
        (x * weight).sum().backward()
        return either(x)

    yield from calls(wrap(step), signed(rand, FLIPS), weight, runs)


@replays(9)
def test_the_part_before_the_read_stays_differentiable(wrap, rand):
    weight = nn.Parameter(rand(4))

    def forward(x):
        y = nn.functional.dropout(x * weight).sin()
        return y.exp() if x.sum() > 0 else y * y

    fast = wrap(forward)
    for x in signed(rand, FLIPS):
        fast(x).sum().backward()
        yield weight.grad


@replays(8)
def test_a_branch_that_a_checkpoint_takes_again(wrap, rand):
    weight = nn.Parameter(rand(4).abs())

    def step(x):
        y = checkpoint(lambda x: either(x * weight).sin(), x, use_reentrant=False)
        y.sum().backward()

    yield from calls(wrap(step), signed(rand, FLIPS), weight)


# Errors


@replays(6)
def test_an_assertion_that_fails_in_mid_call(wrap, rand):
    before, after = rand(4), rand(4)

    def step(x):
        before.add_(x.mul_(2))
        if not (x > 0).all():
            raise ValueError("negative")
        return after.add_(x) * 2

    yield from calls(wrap(step), signed(rand, "+++-++--++"), before, after)


@replays(6)
def test_a_categorical_with_its_checks(wrap, rand):
    # Any earlier use of torch.compile has turned the checks off by default.
    fast = wrap(lambda logits: Categorical(logits=logits, validate_args=True).sample())
    yield from calls(fast, (rand(4) * (torch.nan if at == 4 else 1) for at in range(8)))


@replays(6)
def test_solving_with_a_singular_matrix(wrap, rand):
    count, b = rand(1), rand(2)
    fast = wrap(lambda a: torch.linalg.solve(a + count.add_(1) * 0, b))
    yield from calls(fast, (rand(2, 2) * (at != 4) for at in range(8)), count)


@replays(6)
def test_an_error_that_the_function_catches(wrap, rand):
    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return a * 0

    yield from calls(wrap(factor), map(torch.diag, signed(rand, "++++-+++")))


# Shapes from data


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0] * 2,
        lambda x: (x > 0).nonzero() + 1,
        lambda x: torch.bincount((x > 0).long()),
        lambda x: x.sign().unique(return_counts=True),
        lambda x: x.repeat_interleave((x > 0).long() + 1),
        lambda x: x.masked_select(x > 0).sum(),
    ],
)
def test_a_shape_from_data(rand, function):
    def program(wrap):
        pairs = zip(signed(rand, FLIPS), signed(rand, "-" * len(FLIPS)), strict=True)
        return calls(wrap(function), map(torch.cat, pairs))

    assert as_eager(program, replays=9).graphs == 2


@replays(9)
def test_gradients_through_a_mask(wrap, rand):
    weight = nn.Parameter(rand(4))
    fast = wrap(lambda x: (x * weight)[x > 0].sin())
    for x in signed(rand, FLIPS):
        fast(x).sum().backward()
        yield weight.grad


# Values that are only passed on


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: {"top": x.argmax().item(), "mean": x.sum().item() / len(x)},
        lambda x: (x * 2).view(2, 2).tolist(),
        lambda x: (x * 2).cpu(),
        lambda x: x / x.abs().max().item(),
        lambda x: x * 2 if x.sum().item() < 1e9 else x,
    ],
)
def test_a_value_that_is_read_needs_one_graph(rand, function):
    def program(wrap):
        return [exactly(list(map(wrap(function), batches(rand))))]

    assert as_eager(program, replays=7).captures == 1


@remedy("Detach the parameters", replays=7)
def test_functional_gradients_of_a_module(wrap, rand, follows):
    model = nn.Linear(4, 2).to(rand(1).device)

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, (x,)).square().sum()

    given = {name: each.detach() if follows else each for name, each in model.named_parameters()}
    fast = wrap(lambda x: torch.func.grad(loss)(given, x))
    with torch.enable_grad():
        yield from calls(fast, batches(rand))


@replays(9)
def test_normal_checks_its_deviations_on_the_host(wrap, rand):
    fast = wrap(lambda x: (torch.normal(x.view(4, 1), x), torch.normal(0.5, x.expand(8, 4))))
    yield from calls(fast, signed(rand, "++++++-+++++"))


# Labels

LOOKUPS = {
    "dict": lambda labels, at: labels[at],
    "list": lambda labels, at: list(labels.values())[at],
    "get": lambda labels, at: labels.get(at + 1, "other"),
}


@pytest.mark.parametrize("way", LOOKUPS)
def test_labels_and_rounded_scores_need_one_graph(rand, way):
    look_up = LOOKUPS[way]

    def program(wrap):
        labels = dict(enumerate("abcde"))

        @wrap
        def classify(x):
            scores, indices = x.softmax(-1).max(-1)
            pairs = zip(indices.tolist(), scores.tolist(), strict=True)
            return [{"label": look_up(labels, at), "score": round(each, 3)} for at, each in pairs]

        yield from (exactly(classify(rand(3, 5))) for _ in range(12))

    assert as_eager(program, replays=10).captures == 1


@replays(12)
def test_labels_that_are_missing_or_edited(wrap, rand):
    labels = dict(enumerate("abc"))
    fast = wrap(lambda x: labels.get(x.argmax().item()))
    for at in range(40):
        if at == 20:
            labels.update({0: "z", 3: "d"})
        yield exactly(fast(rand(4)))


def test_math_takes_a_large_integer_for_a_float(rand):
    def program(wrap):
        fast = wrap(lambda count: (math.floor(count + 1), math.ceil(count - 1)))
        for low in (5, 900, 3, 700, 1, 300, 9, 500, 2, 800, 4, 600):
            yield str(fast(torch.tensor(2**60 + low, device=rand(1).device)))

    as_eager(program, replays=4)


def test_a_cast_to_the_type_of_another_tensor_is_no_read(rand):
    def program(wrap):
        like = rand(2).double()
        fast = wrap(lambda x, scale: x.to(like) * scale)
        yield from (fast(rand(4), call / 8) for call in range(12))

    as_eager(program, replays=6)
