"""Each rule against eager, on awkward values. Only a GPU runs the kernels themselves."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import unigraph as ug
from fused import as_eager_when_fused, operators_of
from unigraph_torch.fusion.rules import RULES

aten = torch.ops.aten
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
NUMBERS, BITS = FLOATS + INTEGERS, (*INTEGERS, torch.bool)
ALL = (*NUMBERS, torch.bool)


def each_of(function, *values):
    return lambda x, y, z: [function(x, value) for value in values]


def unary(name):
    return lambda x, y, z: [getattr(torch, name)(x), getattr(x.clone(), f"{name}_")()]


def binary(name, *numbers):
    function = getattr(torch, name)
    return lambda x, y, z: [function(x, y), *(function(x, each) for each in numbers)]


FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf"
FUNCTIONS += " sqrt rsqrt reciprocal floor ceil trunc round sigmoid relu"
COMPARISONS = "eq ne lt le gt ge".split()  # noqa: SIM905
MIXED = torch.float32, torch.float16, torch.int32, torch.float64
CASES = [
    *((name, FLOATS, unary(name)) for name in FUNCTIONS.split()),
    *((name, NUMBERS, unary(name)) for name in ("neg", "abs", "sign", "sgn")),
    ("sin", (torch.int32, torch.bool), lambda x, y, z: [x.sin(), y.sqrt()]),
    *((name, NUMBERS, binary(name, 3)) for name in ("add", "sub", "mul")),
    *((name, (torch.bool,), binary(name, True)) for name in ("add", "mul")),
    *((name, FLOATS, binary(name, 0.1, -0.0, 7e4, 1e-7)) for name in ("add", "sub", "mul")),
    ("add", NUMBERS, lambda x, y, z: [x.add(y, alpha=3), x.sub(y, alpha=3)]),
    ("add", FLOATS, lambda x, y, z: [x.add(y, alpha=0.3), x.sub(y, alpha=0.3)]),
    ("add", FLOATS, lambda x, y, z: [x.add(0.7, alpha=0.3), x.sub(0.7, alpha=0.3)]),
    ("rsub", FLOATS, lambda x, y, z: [0.1 - x, torch.rsub(x, y), torch.rsub(x, 0.7, alpha=0.3)]),
    ("rsub", INTEGERS, lambda x, y, z: [3 - x, torch.rsub(x, y, alpha=2)]),
    ("add", ALL, lambda x, y, z: [x + y.to(each) for each in MIXED]),
    ("mul", NUMBERS, lambda x, y, z: [x * 0.1, x * y[(0,) * y.ndim].double()]),
    ("mul", FLOATS, lambda x, y, z: [x.clone().mul_(y.float()), x.half().add_(y)]),
    ("add", FLOATS, lambda x, y, z: [torch.add(x, y, out=z.float().clone()), x + y]),
    ("div", NUMBERS, lambda x, y, z: [x / y, x.double() / y]),
    ("div", NUMBERS, each_of(torch.div, 2, 3, 0.1, 0.007, 1.7, 123.456, -2.6667, 9.81)),
    ("pow", FLOATS, each_of(torch.pow, 0, 1, 2, 3, 0.5, -0.5, -1)),
    ("pow", FLOATS, each_of(torch.pow, -2)),
    ("pow", FLOATS[:3], each_of(torch.pow, 4, 1.7, -0.3)),
    *((name, ALL, binary(name, 1)) for name in COMPARISONS),
    *((name, NUMBERS, binary(name, 0.1, -0.0, 7e4, 1e-9)) for name in COMPARISONS),
    ("lt", FLOATS, lambda x, y, z: [x.clone().lt_(y), x < y.double(), x < y.half()]),
    ("isnan", FLOATS, lambda x, y, z: [x.isnan(), y.isnan()]),
    ("logical_not", ALL, unary("logical_not")),
    ("bitwise_not", BITS, unary("bitwise_not")),
    *((f"logical_{name}", ALL, binary(f"logical_{name}")) for name in ("and", "or", "xor")),
    *((f"bitwise_{name}", BITS, binary(f"bitwise_{name}", True)) for name in ("and", "or", "xor")),
    *((name, ALL, binary(name)) for name in ("maximum", "minimum")),
    ("clamp", NUMBERS, lambda x, y, z: [x.clamp(0, 3), x.clamp(max=0), x.clamp(3, 1)]),
    ("clamp", FLOATS, lambda x, y, z: [x.clamp(-0.1, 0.7), x.clamp(-0.0), x.clamp(max=-0.0)]),
    *((name, FLOATS, each_of(getattr(torch, name), 0, 0.1)) for name in ("clamp_min", "clamp_max")),
    ("where", ALL, lambda x, y, z: [torch.where(z.bool(), x, y), torch.where(x < y, x, 1)]),
    ("where", FLOATS, lambda x, y, z: [torch.where(x < y, x, y.float()), x.where(x < y, 0.1)]),
    ("masked_fill", ALL, lambda x, y, z: [x.masked_fill(y < z, 1)]),
    ("masked_fill", FLOATS, lambda x, y, z: [x.masked_fill(y < z, e) for e in (0.1, -math.inf)]),
    ("addcmul", FLOATS, lambda x, y, z: [x.addcmul(y, z), x.addcmul(y, z, value=0.3)]),
    ("addcdiv", FLOATS, lambda x, y, z: [x.addcdiv(y, z), x.addcdiv(y, z, value=0.3)]),
    ("lerp", FLOATS, lambda x, y, z: [x.lerp(y, each) for each in (0.1, 0.5, 0.9)]),
    (
        "threshold_backward",
        FLOATS,
        lambda x, y, z: [aten.threshold_backward(y, x, e) for e in (0, 0.1)],
    ),
    ("leaky_relu", FLOATS, each_of(F.leaky_relu, 0.01, 0.2)),
    ("leaky_relu_backward", FLOATS, lambda x, y, z: [aten.leaky_relu_backward(y, x, 0.2, False)]),
    ("hardtanh", FLOATS, lambda x, y, z: [F.relu6(x), F.hardtanh(x, -0.1, 0.7)]),
    ("hardtanh_backward", FLOATS, lambda x, y, z: [aten.hardtanh_backward(y, x, -0.1, 0.7)]),
    *(
        (name, FLOATS, lambda x, y, z, name=name: [getattr(aten, name)(y, x)])
        for name in ("sigmoid_backward", "tanh_backward", "silu_backward", "gelu_backward")
    ),
    *(
        (name, FLOATS, lambda x, y, z, name=name: [getattr(F, name)(x)])
        for name in ("silu", "gelu", "mish")
    ),
    ("gelu", FLOATS, lambda x, y, z: [F.gelu(x, approximate="tanh")]),
    ("gelu_backward", FLOATS, lambda x, y, z: [aten.gelu_backward(y, x, approximate="tanh")]),
    ("softplus", FLOATS, lambda x, y, z: [F.softplus(x), F.softplus(x, 0.7, 3)]),
    ("softplus_backward", FLOATS, lambda x, y, z: [aten.softplus_backward(y, x, 0.7, 3)]),
    (
        "native_dropout_backward",
        FLOATS,
        lambda x, y, z: [aten.native_dropout_backward(x, y < z, 1 / 0.9)],
    ),
    ("_to_copy", ALL, lambda x, y, z: [x.to(each, copy=True) for each in ALL]),
    ("copy", ALL, lambda x, y, z: [z.to(each, copy=True).copy_(y) for each in MIXED]),
    ("clone", ALL, lambda x, y, z: [x.clone(), y.contiguous()]),
    (
        "zero zeros zeros_like new_zeros",
        ALL,
        lambda x, y, z: [
            x.clone().zero_(),
            torch.zeros(3, device=x.device),
            torch.zeros_like(x),
            x.new_zeros(5),
        ],
    ),
    (
        "ones ones_like new_ones",
        ALL,
        lambda x, y, z: [torch.ones(3, device=x.device), torch.ones_like(x), x.new_ones(5)],
    ),
    (
        "fill full_like new_full",
        FLOATS,
        lambda x, y, z: [
            x.clone().fill_(0.1),
            torch.full_like(x, -0.0),
            x.new_full((5,), 1.00390626),
        ],
    ),
    (
        "full scalar_tensor",
        ALL,
        lambda x, y, z: [
            torch.full((3,), 7, dtype=x.dtype, device=x.device),
            torch.scalar_tensor(1, dtype=x.dtype, device=x.device),
        ],
    ),
    ("cat", ALL, lambda x, y, z: [torch.cat([x, x[1:], x[:1]]), torch.cat([x[..., 2:], x], -1)]),
    ("stack", ALL, lambda x, y, z: [torch.stack([x, z]), torch.stack([x, z], -1)]),
    ("roll", ALL, lambda x, y, z: [x.roll(1, 0), x.roll((-11, 2), (-1, 0))]),
    ("constant_pad_nd", ALL, lambda x, y, z: [F.pad(x, (1, 2), value=1), F.pad(x, (-1, 3))]),
    (
        "slice_backward",
        FLOATS,
        lambda x, y, z: [aten.slice_backward(x[1:-1], x.shape, 0, 1, -1, 1)],
    ),
    ("select_backward", FLOATS, lambda x, y, z: [aten.select_backward(x[0], x.shape, 0, -2)]),
]
REDUCTIONS = ("sum", "mean", "native_layer_norm")


@functools.cache
def values(dtype, count):
    """Three rows: every pair of awkward values, then bits and numbers at random."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (3, count * dtype.itemsize), generator=generator).byte()
    if dtype == torch.bool:
        return noise > 127
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        awkward = [0.0, 0.1, 0.5, 0.7, 1.0, 1.5, 2.5, 3.0, 6.0, 20.0, 88.8, 104.0, math.inf]
        awkward += [info.max, info.tiny, info.tiny / 4, info.tiny * info.eps, math.nan]
        awkward += [-each for each in awkward]
    else:
        info = torch.iinfo(dtype)
        awkward = [0, 1, 2, 3, info.max, info.max - 1, info.min, info.min + 1]
    rows = noise.view(dtype)
    rows[:, count // 2 :] = (torch.randn(3, count // 2, generator=generator).double() * 3.1).to(
        dtype
    )
    pairs = torch.tensor(list(itertools.product(awkward, repeat=2)), dtype=dtype)
    rows[:2, : len(pairs)] = pairs.T
    return rows


def in_layouts(function, rows):
    """Aligned; misaligned and odd; transposed, with one operand broadcast."""
    x, y, z = rows
    results = function(x, y, z) + function(x[1:1400], y[1:1400], z[2:1401])
    return results + function(x[-35:].view(5, 7).T, y[-5:], z[-70::2].view(7, 5))


def test_every_rule_has_a_case():
    names = {name for names, *_ in CASES for name in names.split()}
    assert names | set(REDUCTIONS) == RULES.keys()


@pytest.mark.parametrize(("name", "dtypes", "function"), CASES, ids=[each[0] for each in CASES])
def test_a_rule(device, unchecked, name, dtypes, function):
    count, failures = 1 << (18 if device.type == "cuda" else 12), []
    for dtype in dtypes if device.type == "cuda" else dtypes[:2]:
        rows = values(dtype, count).to(device)
        try:
            fast = as_eager_when_fused(functools.partial(in_layouts, function), rows)
            unfused = {str(each).partition(".")[0].rstrip("_") for each in operators_of(fast)}
            assert unfused.isdisjoint(f"aten::{each}" for each in name.split()), unfused
        except AssertionError as failure:
            failures.append(f"{dtype}: {failure}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("columns", [2, 7, 31, 64, 100, 127, 128, 132, 576, 1000, 2048, 4096, 8192])
def test_sums_over_rows(device, unchecked, rand, columns):
    for rows in (1, 2, 3, 5, 8, 17, 600) if device.type == "cuda" else (1, 5):
        x = rand(rows, columns) * rand(rows, columns).exp()
        x[2:3], x[3:4, 1], x[4:5, 0] = -0.0, math.inf, math.nan
        fast = as_eager_when_fused(
            lambda x: [x.sum(-1), x - x.mean(-1, True)], x, label=f"{rows} rows"
        )
        assert operators_of(fast) == [None]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("columns", [4, 36, 128, 260, 768, 1028, 4096, 8192])
def test_layer_norm(device, unchecked, rand, columns, dtype):

    def function(x, weight, bias):
        parts = (weight, bias), (weight, None), (None, None)
        return [F.layer_norm(x, (columns,), *each, eps=1e-3) * 2 for each in parts]

    for rows in (1, 7, 600) if device.type == "cuda" else (7,):
        x = (rand(rows, columns) * rand(rows, columns).exp() + rand(rows, 1) * 3).to(dtype)
        x[2:3], x[3:4, 1], x[4:5, 0], x[5:6] = -0.0, math.inf, math.nan, x[5:6] * 1e-39
        weight, bias = rand(2, columns).to(dtype)
        fast = as_eager_when_fused(function, x, weight, bias, label=f"{rows} rows")
        assert operators_of(fast) == [None]


@pytest.mark.parametrize(
    ("view", "is_fused"),
    [
        (lambda x: x[:512].view(64, 8).T, True),
        (lambda x: x[1:1025].view(8, 128)[:, ::2], True),
        (lambda x: x[1:513].view(8, 64), False),
        (lambda x: x[:504].view(8, 63), False),
        (lambda x: x[:512].view(8, 64).double(), False),
    ],
    ids=["transposed", "strided", "misaligned", "odd", "float64"],
)
def test_layer_norm_follows_pytorchs_choice_of_kernel(device, unchecked, rand, view, is_fused):
    fast = as_eager_when_fused(
        lambda x: [F.layer_norm(x, x.shape[-1:]).sin() * 2], view(rand(1100))
    )
    assert ("aten::native_layer_norm" not in operators_of(fast)) == is_fused


@pytest.mark.parametrize(
    "use",
    [
        lambda y, mean, scale: [y * 2, mean],
        lambda y, mean, scale: [y * scale],
        lambda y, mean, scale: [y * 2, scale.T @ y],
    ],
    ids=["returned", "read in the run", "read later"],
)
def test_layer_norm_stays_when_its_statistics_are_needed(device, unchecked, rand, use):
    fast = as_eager_when_fused(
        lambda x: use(*aten.native_layer_norm(x.sin() + 1, (64,), None, None, 1e-5)), rand(8, 64)
    )
    assert {None, "aten::native_layer_norm"} <= set(operators_of(fast))


def test_layer_norm_with_a_bias_alone_stays(device, unchecked, rand):
    fast = as_eager_when_fused(lambda x: [F.layer_norm(x + 1, (64,), None, x[0])], rand(8, 64))
    assert "aten::native_layer_norm" in operators_of(fast)


def test_layer_norm_that_is_read_in_another_order(device, unchecked, rand):
    def function(x):
        y = F.layer_norm(x + 1, (64,))
        return [y.T + y, y[1:] * 2, F.layer_norm(y, (64,)).mean(-1), y.roll(1, 0)]

    assert None in operators_of(as_eager_when_fused(function, rand(64, 64)))


@pytest.mark.parametrize(
    ("shape", "is_newer"),
    [((3, 36), False), ((2, 768), False), ((90, 768), False), ((3, 260), True)],
)
def test_layer_norms_kernel_on_the_host(request, choose, emulation, shape, is_newer):
    """Only a GPU has the same order, so this shows that no element is missed."""
    choose("cpu")
    if is_newer:
        request.getfixturevalue("last_formulas")
    x, (weight, bias) = torch.randn(shape, device="cpu"), torch.randn(2, shape[1], device="cpu")

    def function(x):
        return F.layer_norm(x + 1, shape[1:], weight, bias)

    fast = ug.graphed(function, optimize=True, fallback="raise")
    torch.testing.assert_close([fast(x) for _ in range(3)][-1], function(x))
    assert operators_of(fast) == [None]


def test_indices_beyond_32_bits(choose, unchecked):
    choose("torch")
    x = torch.randint(100, (65_537, 65_540), dtype=torch.uint8, device="cuda")

    def function():
        return (x[1:] + x[:-1]) * 3, x[-2:, ::2] + 1

    fast = ug.graphed(function, optimize=True, fallback="raise")
    fast(), fast()
    assert all(map(torch.equal, fast(), function())) and operators_of(fast) == [None]
