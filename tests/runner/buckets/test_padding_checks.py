"""A padded call is served only as far as comparisons with unpadded calls vouch for it."""

import copy
import functools
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import unigraph as ug
from twins import as_eager, exactly, freeze, unseen
from unigraph.testing.programs import affine, full, increment, value_of

pytestmark = pytest.mark.paths("native")
LENGTHS = (5, 6, 7) * 4


def buckets(*sizes, dim=1, **options):
    return ug.Buckets(sizes or [8, 16], dim=dim, **options)


def whole(rand, *shape):
    """Small whole numbers other than 0, which add up alike in any order."""
    return (rand(*shape) * 8).round().abs() + 1


def over(rand, function, lengths=LENGTHS):
    def program(wrap):
        fast = wrap(function)
        yield from (exactly(fast(whole(rand, 2, length))) for length in lengths)

    return program


def is_padded(program, replays=11, **options):
    """One graph serves all of the program's lengths."""
    stats = as_eager(program, replays=replays, **{"buckets": buckets()} | options)
    assert (stats.graphs, stats.reasons) == (1, {})


def is_not_padded(program, cause="does not ignore padding", replays=6, **options):
    """One warning gives the cause, and the real sizes replay."""
    with pytest.warns(ug.UnigraphWarning, match=f"is not padded.*{cause}") as caught:
        as_eager(program, replays=replays, **{"buckets": buckets()} | options)
    assert len(caught) == 1


def python_runs(capsys, function, arguments, **options):
    """For each call, the lengths that Python was given. Every result must be eager's."""
    note = unseen(print)
    fast = ug.graphed(lambda x: note(x.shape[1]) or function(x), buckets=buckets(), **options)
    runs = []
    for x in arguments:
        assert exactly(fast(x)) == exactly(function(x))
        runs.append(list(map(int, capsys.readouterr().out.split())))
    return runs


# Axes


@pytest.mark.parametrize(("width", "lengths"), [(384, (302, 303, 350)), (32, (20, 25, 30))])
def test_an_embedding_as_wide_as_the_bucket_stays_whole(device, rand, width, lengths):
    def program(wrap):
        table = whole(rand, 50, width)
        table[0] = 0
        fast = wrap(lambda ids: F.embedding(ids, table).sum(1))
        for length in lengths * 4:
            yield fast(torch.randint(1, 50, (1, length), device=device))

    is_padded(program, buckets=buckets(16, width))


def test_a_class_vector_as_long_as_the_bucket_stays_whole(rand):
    def program(wrap):
        w = whole(rand, 4, 8)
        fast = wrap(lambda x: (x @ w).sum(0))
        yield from (fast(whole(rand, rows, 4)) for rows in LENGTHS)

    is_padded(program, buckets=buckets(4, 8, dim=0))


SHAPES = {
    "attention map": lambda x: x[:, :, None] * x[:, None, :],
    "transposed": lambda x: (x * 2).t(),
    "as wide as a real length": lambda x: x[:, :, None] + x.new_ones(5),
    "as wide as the bucket": lambda x: x[:, :, None] + x.new_ones(8),
    "shifted": lambda x: (x * 2)[:, :-1],
    "with a prefix": lambda x: torch.cat([x[:, :1], x], 1),
    "flattened": lambda x: (x * 2).t().flatten(),
    "strided": lambda x: x[:, ::2] * 2,
    "rounded down to even": lambda x: x[:, : x.shape[1] // 2 * 2] * 2,
    "capped": lambda x: x[:, :4] * 2,
    "triangle": lambda x: x[0, :1].repeat(x.shape[1] ** 2),
    "on the host": lambda x: ((x * 2).cpu(), x.sum(1).cpu().numpy(), (x * 3).t().cpu().numpy()),
    "number that stays": lambda x: (x * 2, x.shape[0], x.sum().item()),
}


@pytest.mark.parametrize("lengths", [LENGTHS, (6, 6, 7, 4, 5, 2, 3, 1, 7, 5, 3, 1)], ids=str)
@pytest.mark.parametrize("kind", SHAPES)
def test_axes_are_cut_as_real_shapes_show(rand, kind, lengths):
    is_padded(over(rand, SHAPES[kind], lengths))


# Functions that do not ignore padding

LEAKS = {
    "last position": lambda x: x.cumsum(1)[:, -1] + x[:, -1],
    "length": lambda x: (x.sin(), x.shape[1]),
    "shape": lambda x: (x.sin(), x.shape),
    "mean": lambda x: x.mean(1),
    "mean as a float": lambda x: x.mean().item(),
    "softmax": lambda x: (x / 99).softmax(1),
    "flip": lambda x: x.flip(1),
    "rows flattened": lambda x: (x * 2).flatten(),
    "one result for each position": lambda x: (x * 2).unbind(1),
    "beside a mask's constants": lambda x: torch.cat([x.mean(1), x.new_full([9], -1e30)]),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_function_that_sees_the_padding_replays_its_real_sizes(rand, kind):
    is_not_padded(over(rand, LEAKS[kind]))


@pytest.mark.parametrize(
    "options", [{"warmup": 0}, {"warmup": 2}, {"verify": 1}, {"fallback": "raise"}], ids=str
)
def test_no_option_lets_a_padded_result_through(rand, options):
    is_not_padded(over(rand, LEAKS["mean"]), replays=3, **options)


def test_the_warning_gives_cause_and_remedy_until_clear(rand):
    fast = ug.graphed(LEAKS["length"], buckets=buckets())
    for _ in range(2):
        text = r"from 5 to 8, result\[1\] is 8 in the replay and 5 in eager.*Mask the padding"
        with pytest.warns(ug.UnigraphWarning, match=text):
            assert [fast(rand(2, 5))[1] for _ in range(3)] == [5] * 3
        fast.clear()
    assert any("does not ignore padding" in each for each in fast.stats().reasons)


@pytest.mark.parametrize("frozen", [False, True])
def test_buckets_that_were_captured_ahead_are_checked(rand, frozen):
    def program(wrap):
        fast, example = wrap(LEAKS["last position"]), whole(rand, 2, 5)
        getattr(fast, "capture_buckets", id)(example)
        if frozen:
            freeze(fast)
        yield from (fast(whole(rand, 2, length)) for length in (*LENGTHS, 8, 11))

    as_eager(program, replays=3 if frozen else 9, buckets=buckets(), fallback="silent")


def test_a_function_that_cannot_be_graphed_is_not_padded(rand):
    def program(wrap):
        seen = []
        fast = wrap(lambda x: seen.append(x.shape[1]) or x.mean(1))
        yield [fast(rand(2, length)) for length in LENGTHS], seen

    as_eager(program, replays=0, buckets=buckets(), fallback="silent")


def test_a_capture_that_only_padding_fails(rand):
    def function(x):
        return (x * 2).view(2, 3, -1)

    is_not_padded(over(rand, function, (3, 6) * 6), "at its bucket's size", replays=6)


def test_an_error_that_only_padding_raises(rand):
    def program(wrap):
        total = whole(rand, 1)

        def function(x):
            total.add_(x.shape[1])
            if x.shape[1] > 7:
                raise ValueError("too long")
            return x * 2

        fast = wrap(function)
        yield from ((fast(rand(2, length)), total) for length in LENGTHS * 2)

    is_not_padded(program, "at its bucket's size", replays=12)


def test_a_search_for_an_algorithm_fails_the_padded_capture(gpu):
    def program(wrap):
        fast = wrap(nn.Conv1d(16, 16, 3, padding=1).to(gpu))
        yield from (fast(torch.randn(2, 16, 33, device=gpu)) for _ in range(8))

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        is_not_padded(program, "capture_buckets", replays=3, buckets=buckets(64, dim=2))


@pytest.mark.parametrize("change", ["signature", "attribute", "weights"])
def test_what_changes_later_is_checked_again(device, rand, change):
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", torch.zeros(1, device=device))

        def forward(self, x, averages=False):
            return x.mean(1) if averages or self.training else (x + self.bias).sum(1)

    def program(wrap):
        fast = wrap(model := Pooling().eval())
        yield from (fast(whole(rand, 2, length)) for length in LENGTHS)
        model.train(change == "attribute")
        model.bias += change == "weights"
        yield from (
            fast(whole(rand, 2, length), *[1][: change == "signature"]) for length in LENGTHS
        )

    is_not_padded(program, replays=17)


def test_a_shorter_call_is_checked_again(rand):
    def function(x):
        return x * (2 if x.shape[1] > 4 else 3)

    is_not_padded(over(rand, function, (7, 7, 7, 5, 3, 3, 3, 3)), replays=5)


def test_a_change_to_state_that_only_real_lengths_make(rand):
    def program(wrap):
        odd = []
        fast = wrap(lambda x: (x.shape[1] % 2 and odd.append(1)) or x * 2)
        fast(rand(2, 8)), fast(rand(2, 8)), freeze(fast)
        yield [fast(rand(2, 5)) for _ in range(4)], odd

    as_eager(program, replays=1, buckets=buckets(), fallback="silent")


# Data that hide the difference


@pytest.mark.parametrize("masked", [False, True])
def test_dummy_inputs_prove_nothing(rand, masked):
    def program(wrap):
        fast = wrap(lambda x, mask: (x + 1).amax(1) + x[:, -1])
        for at, length in enumerate((1, 2, 3, 4, 5, 6, 7) * 2 + LENGTHS):
            x = whole(rand, 2, length) * (at >= 14)
            yield fast(x, torch.ones_like(x) if masked else None)

    is_not_padded(program, replays=19)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.argmax(1), lambda x: x * 2 if x.amax() >= 0 else x * 3],
    ids=["argmax", "branch"],
)
def test_a_choice_has_to_agree_on_several_inputs(rand, function):
    def program(wrap):
        fast, same = wrap(function), whole(rand, 2, 5)
        yield from (fast(same) for _ in range(12))
        yield from (fast(whole(rand, 2, 5) * sign) for sign in (1, 1, 1, -1, -1, -1, -1, -1))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not padded")
        as_eager(program, replays=14, buckets=buckets())


@pytest.mark.parametrize("verify", [0, 1])
def test_later_checks_find_what_the_first_data_hid(rand, verify):
    fast = ug.graphed(lambda x: x.amax(1), buckets=buckets(), verify=verify)
    for _ in range(3):
        fast(whole(rand, 2, 5))
    x = -whole(rand, 2, 5)
    is_found = pytest.warns(ug.UnigraphWarning, match="earlier results may be wrong")
    with pytest.raises(ug.VerificationError, match="padded from 5") if verify else is_found:
        for _ in range(64):
            fast(x)
    assert all(torch.equal(fast(x), x.amax(1)) for _ in range(3))


# Effects


@pytest.mark.paths("native", "python", "parallel")
def test_effects_happen_once(rand):
    def program(wrap):
        total, calls, own = whole(rand, 2), whole(rand, 1), whole(rand, 2)

        def function(x, own):
            total.add_(x.sum(1)), calls.add_(1), own.mul_(2)
            return x.mul_(2) + calls

        fast = wrap(function)
        for length in LENGTHS:
            yield fast(x := whole(rand, 2, length), own), x, total, calls, own

    is_padded(program, buckets=buckets(args="x"))


@pytest.mark.parametrize("target", ["state", "large state", "static", "copied", "padded"])
def test_padding_that_reaches_only_a_write(rand, target):
    def program(wrap):
        state, static, copied = (whole(rand, 1) for _ in range(3))
        state += 100_000 * (target == "large state")

        def function(x, static, copied):
            y = x * 2
            {"static": static, "copied": copied, "padded": x}.get(target, state).add_(x.shape[1])
            return y

        fast = wrap(function, static="static")
        for length in LENGTHS:
            yield fast(x := whole(rand, 2, length), static, copied), x, state, static, copied

    is_not_padded(program)


def test_a_check_runs_python_once_and_unpadded(rand, capsys):
    lengths = (8, 8, 5, 5, 6, 7, 3, 4, 11, 11, 12)
    runs = python_runs(capsys, torch.neg, (rand(2, length) for length in lengths))
    assert runs == [[8], [8], [5], [], [], [], [3], [], [11], [16, 11], []]  # 16 is the capture


def test_checks_of_a_choice_come_to_an_end(rand, capsys):
    runs = python_runs(capsys, lambda x: x.argmax(1), (whole(rand, 2, 5) for _ in range(14)))
    assert runs[2:] == [[5]] * 7 + [[]] * 5


def test_ever_shorter_calls_are_checked_ever_more_seldom(rand):
    stats = as_eager(over(rand, torch.neg, range(99, 0, -1)), buckets=buckets(100))
    assert 16 < stats.replays < 24


def test_verify_does_not_use_up_the_checks(rand):
    is_padded(over(rand, torch.neg, (7,) * 24 + (5, 3, 1)), replays=26, verify=1)


def test_a_borrowed_result_is_passed_back(rand):
    def program(wrap):
        fast, x, h = wrap(lambda x, h: (x * 2 + h.sum(), h * 2 + 1)), rand(1, 7), whole(rand, 3)
        for length in (7, 7, 7, 7, 5, 5, 3, 3, 1):
            x, h = fast(x[:, :length], h)
            yield x, h

    as_eager(program, replays=5, buckets=buckets(), outputs="borrowed")


def test_random_draws_are_eagers(rand):
    def program(wrap):
        fast = wrap(nn.Dropout(0.5))
        for mode in (True, False):
            fast.train(mode)
            yield from (fast(rand(2, length)) for length in LENGTHS)
        yield rand(4)

    is_not_padded(program, "random numbers", replays=19)


def test_an_eager_break_runs_once_and_unpadded(rand):
    def program(wrap):
        seen = []
        inner = ug.eager(lambda x: seen.append(x.shape[1]) or x + 1)
        fast = wrap(lambda x: inner(x * 2) * 3)
        yield [fast(rand(2, length)) for length in (*LENGTHS, 16, 16, 11, 11, 11)], seen

    is_not_padded(program, "eager break", replays=11)


def test_a_collective_runs_once_and_unpadded(device, rand):
    if device.type != "cpu":
        pytest.skip("NCCL cannot be shut down while this process holds graphs.")

    def function(x):
        dist.all_reduce(y := x * 2)
        return y

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        is_not_padded(over(rand, function), "collective")
    finally:
        dist.destroy_process_group()


def test_more_state_than_can_be_compared(rand, monkeypatch):
    def program(wrap):
        weight, total = whole(rand, 999), whole(rand, 999)
        fast = wrap(
            lambda x, weight, adds: x * (total.add_(1) if adds else weight)[0], static="weight"
        )
        for adds in (False, True):
            yield [fast(rand(2, length), weight, adds) for length in LENGTHS], total

    monkeypatch.setattr("unigraph.runner.buckets.check._MOST_COMPARED", 999)
    is_not_padded(program, "too much to check", replays=19)


def test_a_fill_that_fails_a_replay(device):
    if device.type != "cpu":
        pytest.skip("On a GPU, a bad index ends the process's use of it.")

    def program(wrap):
        table, calls = torch.arange(9.0), torch.zeros(1)
        fast = wrap(lambda ids: table[ids] + calls.add_(1))
        yield from (fast(torch.randint(9, (2, length))) for length in LENGTHS)

    is_not_padded(program, "", buckets=buckets(fill=9))


# Other libraries


@pytest.mark.parametrize("ignores", [False, True])
@pytest.mark.parametrize("name", ["cpu", "torch", "cupy", "cuda", "paddle"])
def test_portable_arrays_are_checked(choose, name, ignores):
    choose(name)

    def function(x):
        increment(calls)
        return affine(ug.empty(like=x), x, 2 if ignores else x.shape[0], n=x.shape[0])

    calls, fast = full(0), ug.graphed(function, buckets=buckets(dim=0))
    with nullcontext() if ignores else pytest.warns(ug.UnigraphWarning, match="not ignore"):
        for length in LENGTHS:
            got = ug.to_numpy(fast(full(3, length))).tolist()
            assert got == [3 * (2 if ignores else length)] * length
    assert value_of(calls) == len(LENGTHS)
    assert (fast.stats().graphs, fast.stats().replays) == ((1, 11) if ignores else (4, 7))


@pytest.mark.filterwarnings("ignore:.*is not padded")
@pytest.mark.parametrize(
    "options", [{"buckets": buckets(dim=0)}, {"verify": 1}], ids=["pad", "verify"]
)
def test_cupy_draws_once(choose, options):
    choose("cupy")
    cupy = pytest.importorskip("cupy")

    def program(wrap):
        generator = cupy.random.default_rng(0)
        fast = wrap(lambda x: x + generator.random(x.shape))
        yield from (fast(cupy.ones(length)).get() for length in LENGTHS)

    as_eager(program, replays=6, **options)


# Gradients


@pytest.mark.parametrize("ignores", [False, True])
def test_a_masked_step_is_checked_by_its_gradients(rand, ignores):
    def program(wrap):
        w = nn.Parameter(whole(rand, 1))

        def step(x):
            w.grad = None
            (w * (x if ignores else x + 1)).sum().backward()

        fast = wrap(step)
        with torch.enable_grad():
            for length in LENGTHS:
                fast(whole(rand, 2, length))
                yield w.grad

    check = functools.partial(is_padded, replays=10) if ignores else is_not_padded
    check(program, buckets=buckets(masked=True))


@pytest.mark.parametrize("is_finite", [False, True])
def test_a_masked_forward_pass(rand, is_finite):
    def program(wrap):
        w = nn.Parameter(whole(rand, 1))
        fast = wrap(lambda x: w * (x if is_finite else x / x))
        with torch.enable_grad():
            for length in LENGTHS:
                fast(x := whole(rand, 2, length)).backward(x)
                yield w.grad

    check = is_padded if is_finite else functools.partial(is_not_padded, cause="not finite")
    check(program, buckets=buckets(masked=True))


def test_a_step_sets_the_gradient_of_an_argument_to_pad(rand):
    def program(wrap):
        fast = wrap(lambda x: (x * x).sum().backward())
        with torch.enable_grad():
            for length in LENGTHS:
                fast(x := whole(rand, 2, length).requires_grad_())
                yield x.grad

    as_eager(program, replays=None, buckets=buckets(masked=True), fallback="silent")


def test_a_graph_of_the_full_size_does_not_pad_gradients(rand):
    def program(wrap):
        w = nn.Parameter(whole(rand, 1))
        fast = wrap(lambda x: w * x)
        with torch.enable_grad():
            yield from (fast(rand(2, length)).detach() for length in (8, 8, 5, 5))

    with pytest.warns(ug.UnigraphWarning, match="masked=True"):
        assert as_eager(program, buckets=buckets()).replays == 1


# Rounding


@pytest.mark.parametrize("options", [{}, {"rtol": 0, "atol": 0}, {"atol": 1e-2}], ids=str)
def test_rtol_and_atol_replace_the_default_tolerance(rand, options):
    fast = ug.graphed(lambda x: x + 1e-6 * x.shape[1], buckets=buckets(), **options)
    is_exact = options.get("atol") == 0
    with pytest.warns(ug.UnigraphWarning, match="set rtol and atol") if is_exact else nullcontext():
        for length in LENGTHS:
            fast(rand(2, length))
    assert fast.stats().graphs == (4 if is_exact else 1)


def test_the_tolerance_follows_autocast_inside_the_function(device, rand):
    def function(x):
        with torch.autocast(device.type, torch.bfloat16):
            y = (x[..., None] @ x.new_ones(1, 1)).float()
        return y * (1 + 1e-3 * x.shape[1])  # far less than bfloat16's rounding

    fast = ug.graphed(function, buckets=buckets())
    for length in LENGTHS:
        torch.testing.assert_close(fast(x := rand(2, length)), function(x), rtol=4e-3, atol=0)
    assert (fast.stats().graphs, fast.stats().replays) == (1, 11)


@functools.cache
def transformer(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    torch.manual_seed(0)
    if kind == "bert":
        config = transformers.BertConfig(**sizes, intermediate_size=128, initializer_range=0.1)
        return transformers.BertModel(config).eval()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


USES = {
    "masked bert": lambda model, ids, mask: model(ids, mask[:, None, None]).to_tuple(),
    "causal gpt": lambda model, ids, mask: model(ids, use_cache=False).logits,
    "unmasked bert": lambda model, ids, mask: model(ids).to_tuple(),
    "last token of gpt": lambda model, ids, mask: model(ids, use_cache=False).logits[:, -1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("use", USES)
def test_transformers_are_padded_only_where_that_is_sound(device, use, dtype):
    model = copy.deepcopy(transformer(use.split()[-1])).to(device, dtype)
    function, is_sound = functools.partial(USES[use], model), use in ("masked bert", "causal gpt")
    fast = ug.graphed(function, buckets=buckets(64))
    limit = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.2}[dtype]
    with nullcontext() if is_sound else pytest.warns(ug.UnigraphWarning, match="not ignore"):
        for length in (33, 33, 33, 33, 33, 50):
            ids = torch.randint(1, 99, (2, length), device=device)
            got, want = fast(ids, ids > 0), function(ids, ids > 0)
            torch.testing.assert_close(got, want, rtol=0, atol=limit)
    assert fast.stats().replays >= (4 if is_sound else 1)
    assert fast.stats().graphs == (1 if is_sound else 2)


@pytest.mark.parametrize("rows", [110, 122])
@pytest.mark.parametrize("has_autocast", [False, True])
def test_a_mean_over_the_padding_is_not_taken_for_bfloat16s_rounding(rand, rows, has_autocast):
    def program(wrap):
        weight = rand(16, 16)

        def pooled(x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return (x @ weight).float().mean(0) if has_autocast else x.bfloat16().mean(0)

        fast = wrap(pooled)
        yield from (fast(rand(rows, 16) + 1) for _ in range(8))

    is_not_padded(program, "does not ignore padding", replays=4, buckets=buckets(128, dim=0))


# Aliases


@pytest.mark.parametrize("view", [lambda x: x[:, 1:], lambda x: x[0], torch.Tensor.detach])
def test_a_write_to_a_returned_view_reaches_the_argument(rand, view):
    def program(wrap):
        fast = wrap(lambda x: (x * 2, view(x)))
        for length in LENGTHS:
            fast(x := whole(rand, 2, length))[1].add_(1)
            yield x

    is_not_padded(program, "shares memory with an argument")


def sliced_later(rand, function):
    def program(wrap):
        fast = wrap(function)
        for at, length in enumerate(LENGTHS):
            x = whole(rand, 2, length) if at < 4 else whole(rand, 2, 9)[:, :length]
            yield from (fast(x).add_(1), x)

    return program


def test_a_sliced_argument_is_padded(rand):
    is_padded(sliced_later(rand, lambda x: x.contiguous() * 2))


def test_a_write_to_the_copy_of_a_sliced_argument_stays_there(rand):
    is_not_padded(sliced_later(rand, lambda x: x.contiguous().mul_(2) + 1))


def test_the_copy_of_a_sliced_argument_is_not_that_argument(rand):
    program = sliced_later(rand, lambda x: (x + 1, x.contiguous())[1])
    is_not_padded(program, "shares memory with an argument")


def test_an_argument_that_is_told_to_retain_its_gradient(rand):
    def program(wrap):
        fast = wrap(lambda x: x.retain_grad() or x * 2)
        with torch.enable_grad():
            for _ in range(6):
                fast(x := whole(rand, 2, 5).requires_grad_() * 3).sum().backward()
                yield x.grad

    is_not_padded(program, "retains the gradient", replays=3, buckets=buckets(masked=True))
