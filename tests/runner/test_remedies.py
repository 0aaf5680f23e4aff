"""Each remedy for a function's work, arguments, results and state leads to replays."""

import cmath
import io
import itertools
import math
import random
import re
from collections import deque

import numpy as np
import pytest
import torch

import unigraph as ug
from remedies import calls, remedy
from twins import as_eager, unseen
from unigraph.testing.programs import MIB


def positive_sum(x):
    return torch.masked_select(x, x > 0, out=x.new_empty(0)).sum()


@remedy("Keep the value on the device, as with torch.where")
def test_where(wrap, rand, follows):
    yield calls(wrap((lambda x: torch.where(x > 0, x, 0).sum()) if follows else positive_sum), rand)


@remedy("move this into a ug.eager function")
def test_a_host_read_in_a_break(wrap, rand, follows):
    inner = ug.eager(positive_sum) if follows else positive_sum
    yield calls(wrap(lambda x: inner(x.sin()) + 1), rand)


@remedy("or read it with item(), and only compare, return or store it")
def test_a_read_that_is_not_pinned(wrap, rand, follows):
    yield calls(wrap(lambda x: x.sum().item() if follows else complex(x.sum()).real), rand)


@remedy("Make the generator outside it")
def test_a_generator_made_outside(wrap, rand, follows):
    def make():
        return torch.Generator(device).manual_seed(1)

    device = rand(1).device
    own = make()
    yield calls(wrap(lambda x: x.clone().normal_(generator=own if follows else make())), rand)


@remedy("Seed the generator outside the function")
def test_seeding_outside(wrap, rand, follows):
    def seeded(x):
        torch.manual_seed(3)
        return noisy(x)

    noisy = lambda x: x + torch.rand_like(x)  # noqa: E731
    if follows:
        noisy = wrap(noisy)
    yield calls(seeded if follows else wrap(seeded), rand)


@remedy("Seed the generator outside the function")
def test_seeding_with_no_draw_outside(wrap, rand, follows):
    def seeded(x):
        torch.manual_seed(3)
        return double(x)

    double = wrap(lambda x: x * 2) if follows else lambda x: x * 2
    yield calls(seeded if follows else wrap(seeded), rand)


@remedy("Move that out of the function, or into a ug.eager function")
def test_an_effect_in_a_break(wrap, rand, follows):
    def report():
        print(deque([1]), file=out)

    out, inner = io.StringIO(), ug.eager(report) if follows else report
    yield calls(wrap(lambda x: (inner(), x * 2)[1]), rand, 10)
    yield out.getvalue()


@remedy("Do that outside it")
def test_a_random_state_made_outside(wrap, rand, follows):
    def peek():
        state = random.getstate()
        return random.random(), random.setstate(state)

    if follows:
        fast = wrap(lambda x, scale: x * scale)
        yield calls(lambda x: fast(x, peek()[0]), rand)
    else:
        yield calls(wrap(lambda x: x * peek()[0]), rand)


@remedy("Keep to one")
def test_one_device(wrap, rand, follows):
    def function(x):
        like = x.to(x.device if follows else "meta")
        return x * like.numel()

    yield calls(wrap(function), rand)


@remedy("Move it to the device first, as with ug.asarray")
def test_a_host_argument(wrap, rand, follows):
    fast = wrap(lambda x, y: x * torch.as_tensor(y, device=x.device))
    for _ in range(4):
        x, y = rand(4), np.random.rand(4).astype("float32")
        yield fast(x, ug.asarray(y) if follows else y.view(np.recarray))


def tagged(x):
    x.scale = 2
    return x


@remedy("Pass a plain array")
def test_a_plain_argument(wrap, rand, follows):
    fast = wrap(lambda x: x * 2)
    yield calls(fast if follows else lambda x: fast(tagged(x)), rand)


@remedy("or name the argument in static=", after={"static": "x"})
def test_a_static_argument(wrap, rand, follows):
    fast, x = wrap(lambda x: x * x.scale), tagged(rand(4))
    yield [fast(x) for _ in range(4)]


@remedy("to_dense()")
def test_a_dense_argument(wrap, rand, follows):
    fast = wrap(lambda x: x.to_dense() * 2)
    yield calls(lambda x: fast(x.to_sparse().to_dense() if follows else x.to_sparse()), rand)


@remedy("resolve_conj()")
def test_a_resolved_argument(wrap, rand, follows):
    fast = wrap(lambda x: x * 2)
    yield calls(
        lambda x: fast((x * 1j).conj().resolve_conj() if follows else (x * 1j).conj()), rand
    )


@remedy("Make it dense")
def test_dense_state(wrap, rand, follows):
    table = rand(4) if follows else rand(4).to_sparse()
    yield calls(wrap(lambda x: x + table.to_dense()), rand)


@remedy("Make it immutable with np.frombuffer(array.tobytes(), array.dtype)")
def test_a_read_only_table(wrap, rand, follows):
    table = np.ones(64 * MIB, "uint8")
    if follows:
        table = np.frombuffer(table.tobytes(), table.dtype)
    yield calls(wrap(lambda x: x * int(table[0])), rand)


@remedy("Take the next item outside the function, and pass it in")
def test_the_next_item(wrap, rand, follows):
    source = iter([rand(4) for _ in range(6)])
    if follows:
        fast = wrap(lambda x, item: x + item)
        yield calls(lambda x: fast(x, next(source)), rand)
    else:
        yield calls(wrap(lambda x: x + next(source)), rand)


@remedy("Update device arrays in place")
def test_state_in_place(wrap, rand, follows):
    state = deque([rand(4)])

    def function(x):
        state[0] = state[0].add_(x) if follows else state[0] + x
        return state[0] * 2

    yield calls(wrap(function), rand), list(state)


@remedy("Keep changing values in device arrays and update those in place")
def test_a_changing_value_in_an_array(wrap, rand, follows):
    state = {"scale": rand(1).fill_(1) if follows else np.ones(1)}
    fast = wrap(lambda x: x * state["scale"][0])
    for _ in range(80):
        state["scale"] += 1
        yield fast(rand(4))


@remedy("Pad sizes with buckets=", after={"buckets": ug.Buckets([32, 96])})
def test_buckets(wrap, rand, follows):
    fast = wrap(lambda x: x * 2)
    yield [fast(rand(length)) for length in range(1, 90)]


@remedy("pass changing numbers as device arrays")
def test_numbers_as_arrays(wrap, rand, follows):
    fast = wrap(lambda x, scale: x * scale)
    yield [fast(rand(4), rand(1).fill_(n) if follows else n * 1j) for n in range(90)]


@remedy("Keep to arithmetic and comparisons with it")
def test_arithmetic_with_a_number(wrap, rand, follows):
    fast = wrap(lambda x, scale: x * (scale**0.5 if follows else cmath.sqrt(scale).real))
    yield [fast(rand(4), n / 7) for n in range(1, 9)]


@remedy("or pass it as a device array")
def test_a_pinned_number_as_an_array(wrap, rand, follows):
    fast = wrap(lambda x, scale: x * (torch.sqrt if follows else math.sqrt)(scale))
    yield [fast(rand(4), rand(1).fill_(n) if follows else n / 7) for n in range(8)]


@remedy("reuse static arguments and objects", before={"static": "x"})
def test_a_reused_static_argument(wrap, rand, follows):
    fast, batches, buffer = wrap(lambda x: x * 2), [rand(4) for _ in range(90)], rand(4)
    yield [fast(buffer.copy_(x) if follows else x) for x in batches]


@remedy("or raise max_graphs", before={"max_graphs": 2}, after={"max_graphs": 24})
def test_more_graphs(wrap, rand, follows):
    fast = wrap(lambda x: x * 2)
    yield [fast(rand(length)) for _ in range(15) for length in range(1, 13)]


@remedy("Add a larger bucket", {"buckets": ug.Buckets([2])}, {"buckets": ug.Buckets([2, 8])})
def test_a_larger_bucket(wrap, rand, follows):
    yield calls(wrap(lambda x: x * 2), rand)


@remedy("Pass separate arrays", before={"buckets": ug.Buckets([8])})
def test_separate_arrays_to_pad(wrap, rand, follows):
    fast = wrap(lambda x, y: x * y)
    yield calls(lambda x: fast(x[:3], x[1:].clone() if follows else x[1:]), rand)


@remedy("Pass a copy of it", before={"buckets": ug.Buckets([8])})
def test_a_copy_of_state_to_pad(wrap, rand, follows):
    total = rand(4)

    def function(x):
        result = x * 2
        total.add_(1)
        return result

    fast = wrap(function)
    yield [fast(total.clone() if follows else total) for _ in range(5)], total


@remedy("Make such a call before freeze()")
def test_a_call_before_freezing(wrap, rand, follows):
    fast = wrap(lambda x: x * 2)
    yield calls(fast, rand, 2 * follows)
    getattr(fast, "freeze", list)()
    yield calls(fast, rand)


@remedy("Return device arrays and plain values, in containers or dataclasses")
def test_a_plain_result(wrap, rand, follows):
    yield calls(wrap(lambda x: (x + 1, [1.0, 1.0] if follows else np.ones(2))), rand)


class Special(torch.Tensor):
    pass


@remedy("Return plain arrays on the arguments' device")
def test_a_result_of_no_subclass(wrap, rand, follows):
    fast = wrap(lambda x: x + 1 if follows else (x + 1).as_subclass(Special))
    yield [each.as_subclass(torch.Tensor) for each in calls(fast, rand)]


@remedy("Move that line out of the function")
def test_a_line_that_raises_in_a_capture(wrap, rand, follows):
    def check(x):
        if ug.is_current_stream_capturing():
            raise RuntimeError("CUDA would not allow this")
        return x

    fast = wrap(lambda x: x * 2) if follows else wrap(lambda x: check(x) * 2)
    yield calls(lambda x: fast(check(x)), rand)


@remedy("Graph a function that reaches only what it needs")
def test_less_in_reach(wrap, rand, follows):
    rows = list(itertools.repeat(2, 3_000_000))
    first = rows[0]
    yield calls(wrap((lambda x: x * first) if follows else lambda x: x * rows[0]), rand)


def test_the_max_bytes_that_it_names(rand):
    def program(wrap):
        fast, x = wrap(torch.neg), rand(MIB)
        yield [fast(x) for _ in range(4)]

    with pytest.warns(ug.UnigraphWarning, match="Raise max_bytes") as caught:
        as_eager(program, replays=0, max_bytes=MIB)
    enough = int(re.search(r"Raise max_bytes to (\d+)", str(caught[0].message))[1])
    as_eager(program, replays=3, max_bytes=enough)


def test_a_larger_warmup(rand):
    def program(wrap):
        layer = torch.nn.LazyLinear(4, device=rand(1).device)
        yield calls(wrap(layer), rand)

    with pytest.raises(ug.CaptureError, match="larger warmup="):
        as_eager(program, warmup=0)
    as_eager(program, replays=4, warmup=1)


def test_looser_tolerances(rand, tmp_path):
    noise = tmp_path / "noise"
    read = unseen(noise.read_text)

    def check(**options):
        fast = ug.graphed(lambda x: x + float(read()), verify=1, **options)
        for call in range(4):
            noise.write_text(str(call / 100))
            assert torch.equal(fast(x := rand(4)), x + call / 100)
        return fast.stats().replays

    with pytest.raises(ug.VerificationError, match="loosen rtol and atol"):
        check()
    assert check(rtol=0.0, atol=0.1) == 3


def test_one_backend(gpu):
    def program(device):
        def calls(wrap):
            fast = wrap(lambda x, y: x * y)
            scale = torch.tensor(2.0, device=device, requires_grad=True)  # so it is not uploaded
            yield [fast(torch.randn(4, device=gpu), scale) for _ in range(4)]

        return calls

    with pytest.warns(ug.UnigraphWarning, match="on one device"):
        as_eager(program("cpu"), replays=0)
    as_eager(program(gpu), replays=3)


def test_large_host_tensors_made_outside(gpu):
    def program(wrap, follows):
        if follows:
            fast, steps = wrap(lambda x, steps: x + steps), torch.arange(4).to(gpu)
        else:
            fast, steps = wrap(lambda x, _: x + torch.arange(3 * MIB).to(x.device)[:4]), None
        yield [fast(torch.randn(4, device=gpu), steps) for _ in range(4)]

    with pytest.warns(ug.UnigraphWarning, match="Make host tensors outside the function"):
        as_eager(lambda wrap: program(wrap, False), replays=0)
    as_eager(lambda wrap: program(wrap, True), replays=3)


def test_host_tensors_moved_or_rehearsed(gpu):
    def program(device):
        return lambda wrap: map(wrap(torch.neg), torch.randn(4, 4, device=device))

    with pytest.warns(ug.UnigraphWarning, match="Move them to the GPU; or, to rehearse"):
        as_eager(program("cpu"), replays=0)
    as_eager(program(gpu), replays=3)
    as_eager(program("cpu"), replays=3, backend="cpu")
