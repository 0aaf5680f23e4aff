"""What the native launcher must tell apart, and what it must copy."""

import collections
import gc
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import unigraph as ug
from twins import as_eager

Pair = collections.namedtuple("Pair", "left right")


def check_native(stats, path, least):
    assert stats.native_replays == 0 if path == "python" else stats.native_replays >= least


def with_scale(x):
    x.scale = 3
    return x


OTHERS = {
    "shape": lambda x: ((x[:2],), {}),
    "strides": lambda x: ((x.t(),), {}),
    "dtype": lambda x: ((x.view(torch.int32),), {}),
    "alignment": lambda x: ((torch.cat([x.view(-1)] * 2)[1:17].view(4, 4),), {}),
    "negation bit": lambda x: ((torch._neg_view(x),), {}),
    "attribute": lambda x: ((with_scale(x),), {}),
    "parameter": lambda x: ((torch.nn.Parameter(x),), {}),
    "sparse": lambda x: ((x.to_sparse(),), {}),
    "no memory": lambda x: ((torch._efficientzerotensor(4, 4, device=x.device),), {}),
    "list": lambda x: (([x],), {}),
    "number": lambda x: ((2.0,), {}),
    "keyword": lambda x: ((), {"x": x}),
    "one more": lambda x: ((x, 5), {}),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_another_argument_misses(rand, path, other):
    def function(x, factor=2):
        if not isinstance(x, torch.Tensor):
            return x * factor
        offset = 0 if x.is_sparse else x.data_ptr() % 16
        return x.to_dense() * factor * getattr(x, "scale", 1) + offset

    def program(wrap):
        fast = wrap(function)
        for _ in range(2):
            yield [fast(rand(4, 4)) for _ in range(3)]
            args, kwargs = other(rand(4, 4))
            yield fast(*args, **kwargs)

    check_native(as_eager(program, replays=5, fallback="silent"), path, 3)


def test_containers_keywords_and_values(rand, path):
    def function(items, *, named, text):
        (pair, number), table = items
        return pair.left * number + table["a"] + named * len(text), pair.right

    def program(wrap):
        fast = wrap(function)
        for number in (1000, 1000.0, 1001, -0.0, 0.0):
            for _ in range(3):
                x = rand(3)
                items = [(Pair(x, x), number + 0), {"a": rand(3)}]
                yield fast(items, named=rand(3), text="a" * 3)

    check_native(as_eager(program, replays=10), path, 5)


@pytest.mark.parametrize("count", [1, 3, 17, 200])
def test_many_inputs_of_odd_sizes(device, path, count):
    def program(wrap):
        fast = wrap(lambda *xs: [x.add_(1) * 2 for x in xs])
        sizes = [(3 << 20, 70_001, 0)[n] if n < 3 else n for n in range(count)]
        for _ in range(4):
            bases = [torch.randint(99, (n + 40,), dtype=torch.uint8, device=device) for n in sizes]
            yield (
                fast(
                    *(
                        base[at % 19 :][:n]
                        for at, (base, n) in enumerate(zip(bases, sizes, strict=True))
                    )
                ),
                bases,
            )

    check_native(as_eager(program, replays=3), path, 2)


def test_borrowed_results_fed_back(rand, path):
    def program(wrap):
        fast, x = wrap(lambda x, y: (x + y).sin()), rand(8)
        for _ in range(5):
            yield (x := fast(x, rand(8)))

    check_native(as_eager(program, replays=4, outputs="borrowed"), path, 3)


def test_calls_leak_nothing(rand, path):
    weight, x = rand(3), rand(3)
    fast = ug.graphed(lambda x, n: {"y": x * weight, "x": x})
    for _ in range(3):
        fast(x, 1)
    counts = sys.getrefcount(x), sys.getrefcount(weight)
    results = [weakref.ref(fast(x, 1)["y"]) for _ in range(50)]
    assert (sys.getrefcount(x), sys.getrefcount(weight)) == counts
    assert [each() for each in results] == [None] * 50
    check_native(fast.stats(), path, 50)


def test_a_wrapper_in_a_cycle_is_collected(device, rand):
    layer = torch.nn.Linear(3, 3).to(device)
    layer.forward = ug.graphed(layer.forward)
    for _ in range(3):
        layer(rand(3))
    assert layer.forward.stats().replays == 2
    held = weakref.ref(layer)
    del layer
    gc.collect()
    assert held() is None


def test_a_library_switch_is_noticed(rand, path):
    fast, x = ug.graphed(lambda x: x @ x), rand(64, 64)
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            assert all(torch.equal(fast(x), x @ x) for _ in range(3))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert fast.stats().captures == 2
    check_native(fast.stats(), path, 2)


def test_modes_that_only_the_function_looks_at(device, rand, path):
    def inner_autocast(x):
        with torch.autocast(device.type):
            return x @ x

    def program(wrap):
        casts = wrap(inner_autocast)
        asks = wrap(lambda x: x * (1 + torch.backends.cuda.flash_sdp_enabled()))
        for dtype, kernel in ((torch.bfloat16, "FLASH_ATTENTION"), (torch.float16, "MATH")):
            with (
                torch.autocast(device.type, dtype, enabled=False),
                sdpa_kernel(getattr(SDPBackend, kernel)),
            ):
                yield [(casts(rand(2, 2)), asks(rand(2))) for _ in range(3)]

    check_native(as_eager(program, replays=4), path, 2)


def test_forward_mode_gradients_survive(rand):
    fast, x = ug.graphed(lambda x: x * 2), rand(3)
    fast(x), fast(x), fast(x)
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(fast(forward_ad.make_dual(x, x))).tangent, x * 2)
    assert fast.stats().replays == 2


def test_the_same_object_twice_misses(rand, path):
    def function(x, cache, first, second):
        first.append(0)
        count = len(second)
        first.pop()
        return x * count + (x is cache)

    def program(wrap):
        fast, cache, shared = wrap(function), rand(3), [1]
        yield [fast(rand(3), cache, [1], [1]) for _ in range(3)]
        yield fast(rand(3), cache, shared, shared)
        yield fast(rand(3), cache, [1], [1]), fast(cache, cache, [1], [1])

    check_native(as_eager(program, replays=3, static="cache"), path, 1)


def test_a_nested_function_stays_inline_under_verify(rand):
    inner, x = ug.graphed(lambda x: x * 2, outputs="borrowed"), rand(3)
    inner(x), inner(x), inner(x)
    outer = ug.graphed(lambda a, b: inner(a) + inner(b), verify=1)
    assert all(torch.equal(outer(x, -x), x * 0) for _ in range(3))
    assert (outer.stats().replays, inner.stats().replays) == (2, 2)


def test_clear_wins_a_race_with_a_frozen_call(rand):
    factor, x = [2], rand(3)
    fast = ug.graphed(lambda x: x * factor[0])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for delay in range(20):
            fast.clear()
            factor[0] = 2
            fast(x), fast(x), fast.freeze()
            (timer := threading.Timer(delay * 5e-5, fast.clear)).start()
            with warnings.catch_warnings(action="ignore"):
                while timer.is_alive():
                    fast(x)
            factor[0] = 3
            assert torch.equal(fast(x), x * 3)
    finally:
        sys.setswitchinterval(interval)
    assert fast.stats().replays >= 20


@pytest.mark.parametrize("flag", ["requires_grad", "grad", "conjugate"])
def test_an_argument_that_differs_only_in_a_flag_misses(rand, path, flag):
    def function(x):
        return (x * 2 if x.grad is None else x + x.grad).detach() + x.requires_grad

    def flagged(x):
        if flag == "conjugate":
            return x.conj()
        setattr(x, flag, True if flag == "requires_grad" else x * 3)
        return x

    def program(wrap):
        fast = wrap(function)
        for change in (None, None, None, None, flagged, None):
            x = torch.complex(rand(4), rand(4))
            yield fast(change(x) if change else x)

    check_native(as_eager(program, replays=3, fallback="silent"), path, 2)


@pytest.mark.parametrize("change", ["hook", "accumulation hook", "gradient"])
def test_a_tensor_in_the_state_gets_a_hook_or_a_gradient(rand, path, change):
    def program(wrap):
        weight, offset = rand(4).requires_grad_(), rand(4)

        def step(x):
            weight.grad = None
            (x * weight).sum().backward()
            return weight.grad + (offset if offset.grad is None else offset.grad)

        def double(weight):
            weight.grad.mul_(2)

        fast = wrap(step)
        with torch.enable_grad():
            yield [fast(rand(4)) for _ in range(6)]
            if change == "hook":
                weight.register_hook(lambda gradient: gradient * 3)
            elif change == "accumulation hook":
                weight.register_post_accumulate_grad_hook(double)
            else:
                offset.grad = rand(4)
            yield [fast(rand(4)) for _ in range(6)]

    check_native(as_eager(program, replays=6, fallback="silent"), path, 4)
