"""What the native launcher must tell apart, and what it must copy."""

import collections
import gc
import sys
import weakref

import pytest
import torch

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
