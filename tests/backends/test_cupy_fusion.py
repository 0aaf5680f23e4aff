"""CuPy's ufuncs, fused, against eager. Any NaN equals any other."""

import itertools
import logging
import random

import numpy as np
import pytest

import unigraph as ug
from unigraph.runner.passes import fusion, optimize

cupy = pytest.importorskip("cupy")

from unigraph_cupy.ufuncs import RULES  # noqa: E402

REAL_TIME_RATIO = optimize.time_ratio
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-40, -1e-40, 1e-310, 1.2e-38, 3e38, 1e300, 1e10]
AWKWARD += [np.inf, -np.inf, np.nan]
ARITIES = {"copy": 1, "clip": 3, "where": 3}
CALLS = {"copy": lambda x: x.copy(), "where": lambda c, x, y: cupy.where(c > y, x, y)}


@pytest.fixture(autouse=True)
def fusion_wins(choose, monkeypatch, passes_must_work, caplog):
    """Whatever the times, and with no check of the whole graph to hide a fault behind."""
    choose("cupy")
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 1.0)
    caplog.set_level(logging.INFO, "unigraph")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(fusion, "gives_same_bits", lambda _: True)


def rand(*shape, dtype="float32"):
    return cupy.asarray(np.random.default_rng().normal(0, 2, shape).astype(dtype))


def awkward(dtype, operand, size=20_011):
    """Three operands meet in every combination of awkward values. They are misaligned."""
    generator = np.random.default_rng(operand)
    if np.dtype(dtype).kind == "f":
        special = AWKWARD
        values = generator.normal(0, 1, size) * 10.0 ** generator.integers(-2, 3, size)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        special = [low, high, 0, 1]
        values = generator.integers(low, high, size, endpoint=True)
    combinations = [each[operand] for each in itertools.product(special, repeat=3)]
    values[1 : 1 + len(combinations)] = combinations
    with np.errstate(all="ignore"):
        return cupy.asarray(values.astype(dtype))[1:]


def differences(got, expected, inputs):
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype}{got.shape} for {expected.dtype}{expected.shape}"
    bits = f"u{got.itemsize}"
    differs = (got.view(bits) != expected.view(bits)) & ((got == got) | (expected == expected))
    if not differs.any():
        return ""
    given = [each[differs][:3].tolist() for each in inputs if each.shape == got.shape]
    values = f"{got[differs][:3].tolist()} for {expected[differs][:3].tolist()}"
    return f"{differs.sum()} of {got.size} differ: {values}, from {given}"


def as_eager_when_fused(function, *arrays, labels=(), as_arguments=False):
    """The function gives a list of arrays, and may write to its arguments. Gives it graphed."""
    bases = [each if each.base is None else each.base for each in arrays]
    before, inputs = [each.copy() for each in bases], [each.get() for each in arrays]

    def run(way):
        results = [each.get() for each in (*way(*arrays * as_arguments), *bases)]
        for base, old in zip(bases, before, strict=True):
            base[...] = old
        return results

    plain = function if as_arguments else lambda: function(*arrays)
    fast = ug.graphed(plain, optimize=True, fallback="raise")
    expected, *_ = run(plain), run(fast), run(fast)
    names = itertools.chain(labels, map("result {}".format, itertools.count(len(labels))))
    triples = zip(names, run(fast), expected, strict=False)
    found = [(name, differences(got, right, inputs)) for name, got, right in triples]
    assert not (wrong := [f"{name}: {how}" for name, how in found if how]), "\n".join(wrong)
    assert fast.stats().replays == 2
    assert fast.stats().fused, f"nothing was fused: {unfused(fast)}"
    return fast


def unfused(fast):
    nodes = ug.describe(fast).nodes
    return [each.name or each.kind for each in nodes if not each.name.startswith("fused")]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "int8", "uint8", "bool"])
def test_each_rule(dtype):
    names = [name for name, row in RULES.items() if any(dtype in each for each in row)]
    calls = [
        (CALLS.get(name) or getattr(cupy, name), ARITIES.get(name) or getattr(cupy, name).nin)
        for name in names
    ]
    arrays = [awkward(dtype, operand) for operand in range(3)]
    fast = as_eager_when_fused(
        lambda *given: [call(*given[:arity]) for call, arity in calls], *arrays, labels=names
    )
    assert not unfused(fast)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("source", ["float32", "float64", "int32", "int64", "uint8", "bool"])
def test_casts(source):
    targets = ["float32", "float64", "int32", "int64", "bool"]
    pairs = list(itertools.product(targets, [source, "float32"]))
    if source == "uint8":
        pairs = [pair for pair in pairs if not (pair[0].startswith("f") and pair[1] == source)]
    fast = as_eager_when_fused(
        lambda x: [x.astype(first).astype(second) for first, second in pairs],
        awkward(source, 0),
        labels=list(map(str, pairs)),
    )
    assert not unfused(fast)


FORMULAS = {
    "two negations": lambda x, y: cupy.negative(-x),
    "the same operand": lambda x, y: cupy.maximum(x, x),
    "no contraction": lambda x, y: x * y + x,
    "a function, then a sum": lambda x, y: cupy.exp(x) + y,
    "a choice of denormals": lambda x, y: cupy.where(x < y, x, y),
    "a choice of scalars": lambda x, y: cupy.where(x > 0, 1.5, y),
    "bounds": lambda x, y: cupy.clip(x, 0, 1) - x.clip(None, 0),
    "scalars": lambda x, y: 1 / (2 - x) * 1 + 0,
    "a wide scalar": lambda x, y: x * np.float64(0.1),
    "a wide loop": lambda x, y: cupy.add(x, y, dtype="float64"),
    "a wide result": lambda x, y: cupy.add(x, y, out=cupy.empty(x.shape, "float64")),
    "a mask as a number": lambda x, y: (x > y) * x,
    "quick powers": lambda x, y: x**2 + y**0.5,
    "zeros": lambda x, y: cupy.zeros_like(x) + y,
    "a fill": lambda x, y: cupy.full_like(x, 3) * cupy.ones_like(y),
}


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_formulas(dtype):
    formulas = list(FORMULAS.values())
    fast = as_eager_when_fused(
        lambda x, y: [each(x, y) for each in formulas],
        *(awkward(dtype, operand) for operand in range(2)),
        labels=list(FORMULAS),
    )
    assert not unfused(fast)


def heat(u):
    for _ in range(4):
        inner = u[1:-1, 1:-1]
        u = inner + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
    return [u]


@pytest.mark.parametrize("as_arguments", [False, True])
def test_a_stencil_takes_a_kernel_a_step(as_arguments):
    fast = as_eager_when_fused(heat, rand(515, 300), as_arguments=as_arguments)
    nodes = ug.describe(fast).nodes
    assert len(nodes) == sum(fast.stats().fused.values()) == 4
    assert all("add, multiply, subtract (test_cupy_fusion.py" in each.operator for each in nodes)


def test_the_whole_graph_is_tried_without_effect(monkeypatch):
    ratios = []

    def noted(*arguments):
        ratios.append(REAL_TIME_RATIO(*arguments))
        return ratios[-1] and 1.0

    def step(u, v):
        v += 0.1 * (u[:-2] + u[2:] - 2 * u[1:-1])
        u[1:-1] += 0.1 * v
        return []

    monkeypatch.setattr(optimize, "time_ratio", noted)
    as_eager_when_fused(step, rand(1002), rand(1000))
    assert len(ratios) == 1


def test_a_raw_kernel_sees_what_came_before_it(monkeypatch):
    code = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
    twice = cupy.RawKernel(code, "twice")

    def function(x):
        y = x * 3 + 1
        twice((1,), (64,), (y,))
        y = (y - x) * y
        return [(y * y + x).sum() * x + 1]

    monkeypatch.setattr(optimize, "time_ratio", lambda *_: pytest.fail("it may write anywhere"))
    fast = as_eager_when_fused(function, rand(64))
    assert "twice" in unfused(fast)
    assert sum(fast.stats().fused.values()) == 3


def test_a_block_is_not_reused_before_its_kernel_has_loaded_it():
    def function(x):
        y = cupy.cumsum(x).reshape(300, 300)
        y = y.T + 1
        return [y * 2]  # a plain capture puts this where the sums were

    as_eager_when_fused(function, cupy.arange(90_000) % 7)


def test_results_may_be_aliased_or_kept_in_state():
    def function(x, state):
        y = x * 2
        z = y + 1
        state[...] = z * state
        state[0] = 7
        y += z
        return [y, y[1:], z.T, y, state[1:]]

    for as_arguments in (False, True):
        as_eager_when_fused(function, rand(9, 7), rand(9, 7), as_arguments=as_arguments)


def test_rebound_state_advances_as_in_eager():
    class Model:
        def __init__(self):
            self.x, self.v = cupy.linspace(0, 1, 999), cupy.zeros(999)

        def step(self):
            self.v = self.v - 0.1 * cupy.sin(self.x)
            self.x = self.x + 0.1 * self.v

    eager, model = Model(), Model()
    fast = ug.graphed(model.step, optimize=True)
    for _ in range(8):
        eager.step()
        fast()
    assert fast.stats().replays and fast.stats().fused
    assert (model.x.tolist(), model.v.tolist()) == (eager.x.tolist(), eager.v.tolist())


def test_what_has_no_rule_is_left_alone():
    def function(x):
        y = x[::-1] + 1
        cupy.copyto(y, x, where=x > 0)
        return [(y % 3 * 2 + x).astype("float16") * 2]

    left = " ".join(unfused(as_eager_when_fused(function, rand(100))))
    assert all(each in left for each in ("cupy_add", "cupy_copy_where", "remainder", "float16"))


def test_a_graph_with_branches_is_left_alone(caplog):
    x, side = rand(100), cupy.cuda.Stream(non_blocking=True)

    def function():
        main = cupy.cuda.get_current_stream()
        side.wait_event(main.record())
        with side:
            y = x * 2 + 1
        z = x * 3 + 1
        main.wait_event(side.record())
        return y + z

    fast = ug.graphed(function, optimize=True, fallback="raise")
    assert [fast().tolist() for _ in range(3)] == [function().tolist()] * 3
    assert fast.stats().replays and not fast.stats().fused
    assert "its graph has branches" in caplog.text


VIEWS = ["{}", "{}", "{}.T", "{}[:1]", "{}[:, 2:3]", "{}[3]", "{}[1, 1]"]
STATEMENTS = [
    "{n} = {a} + {v}",
    "{n} = {v} * {a}",
    "{n} = 0.5 - {a}",
    "{n} = cupy.where({a} > {v}, {b}, 0.25)",
    "{n} = cupy.maximum(cupy.sin({a}), {v})",
    "{n} = {a}.T.copy()",
    "{n} = cupy.zeros_like({a})",
    "{n} = {a} - {b}.max(axis=0)",
    "{n} = {a}",
    "{a} += {v}",
    "{a}[1:] -= {b}[:-1]",
    "{a}[:, ::2] *= 0.5",
    "{a}[...] = {v}",
    "{a}[2] = 1.5",
    "{a}[0] = 0",
    "cupy.multiply({b}, 0.75, out={a})",
]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("seed", range(16))
def test_generated_programs(seed):
    choice, lines = random.Random(seed).choice, ["p = x * y + 1", "q = p - z", "q.sum()"]
    for _ in range(14):
        a, b, c = (choice("xyzpq") for _ in range(3))
        view = choice(VIEWS).format(c)
        lines.append(choice(STATEMENTS).format(n=choice("xyzpq"), a=a, b=b, v=view))
    source = "\n    ".join(["def program(x, y, z):", *lines, "return [p, x]"])
    print(source)
    exec(source, scope := {"cupy": cupy})
    side = choice([5, 32, 259])
    arrays = rand(side, side), rand(side + 1, side + 2)[1:, 2:], rand(side, side)
    as_eager_when_fused(scope["program"], *arrays)
