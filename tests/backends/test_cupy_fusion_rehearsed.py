"""Fusion from a graph's nodes, with imitations of CuPy's launches and of the driver's graphs."""

import importlib
import itertools
import math
import shutil
import struct
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import unigraph as ug
from emulator import emulated
from unigraph.backend import Array, Extent, KernelCall, Launch, Layout, Node, Semantics
from unigraph.driver import chains, nodes, nvrtc
from unigraph.errors import UnsupportedError
from unigraph.fusion.dataflow import View
from unigraph.fusion.expression import Read, Scalar
from unigraph.fusion.lowering import Member, lower
from unigraph.fusion.source import source_of
from unigraph.runner.passes import optimize
from unigraph.runner.record.rewriting import node_fusing
from unigraph.runner.record.rewriting.readback import Life, read_back

F32 = np.dtype("float32")
ADD = "cupy_add__float32_float_float32"
LOOPS = {1: (F32, F32, F32), 2: (np.dtype("float64"),) * 3}
"""By the handle of the kernel."""


@pytest.fixture
def launches(monkeypatch):
    """The module, over a CuPy whose every ufunc has the kernels of `LOOPS`."""
    memo = {
        (0, MagicMock(in_types=types[:-1], out_types=types[-1:]), (), False): MagicMock(ptr=handle)
        for handle, types in LOOPS.items()
    }
    cupy = MagicMock()
    cupy.add._kernel_memo = cupy.subtract._kernel_memo = cupy.multiply._kernel_memo = memo
    names = [each for each in sys.modules if each.startswith("unigraph_cupy")]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        for name in names:
            patch.delitem(sys.modules, name)
        module = importlib.import_module("unigraph_cupy.launches")
        for name in [each for each in sys.modules if each.startswith("unigraph_cupy")]:
            del sys.modules[name]
    return module


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


def array(address, shape, strides):
    return words(address, math.prod(shape), *shape, *strides)


def call(name, arguments, shape, function=1):
    indexer = words(math.prod(shape), *shape, *[-1] * len(shape))
    return KernelCall(name, function, [*arguments, indexer], (1, 1, 1), (128, 1, 1), 0)


GIVEN, TARGET = array(4100, (3, 1, 2), (16, -7, 4)), array(8192, (3, 1, 2), (8, 8, 4))
HALF = struct.pack("f", 0.5)


def test_a_launch_is_read_and_can_be_moved(launches):
    kernel = call(ADD, [GIVEN, HALF, TARGET], (3, 1, 2))
    operation = launches.read_kernel(kernel, 0)
    assert operation.given == (Layout(4100, (3, 2), (16, 4), "float32", 0),)
    assert operation.target == Layout.row_major(8192, (3, 2), "float32", 0)
    operands = [each.operands[0] for each in operation.expression.operands]
    assert operands == [Read(0, "float32"), Scalar(HALF, "float32")]
    moved = operation.arguments_for(operation.given[0], [operation.target])
    assert moved == [words(8192) + GIVEN[8:], HALF, words(4100) + TARGET[8:], kernel.arguments[3]]


def test_the_loop_is_not_taken_from_the_name(launches):
    kernel = call("cupy_add__float32_float32_float32", [GIVEN, GIVEN, TARGET], (3, 1, 2), 2)
    expression = launches.read_kernel(kernel, 0).expression
    assert (expression.dtype, expression.operands[0].dtype) == ("float32", "float64")


@pytest.mark.parametrize(
    ("name", "arguments", "function"),
    [
        (ADD, [GIVEN, HALF, TARGET], 3),
        ("cupy_remainder__float32_float_float32", [GIVEN, HALF, TARGET], 1),
        ("cupy_add__float16_float_float32", [GIVEN, HALF, TARGET], 1),
        (ADD, [GIVEN, HALF * 2, TARGET], 1),
        (ADD, [GIVEN + words(0), HALF, TARGET], 1),
        (ADD, [GIVEN, TARGET], 1),
        (ADD, [array(4100, (3, 1, 2), (16, 4, -4)), HALF, TARGET], 1),
        (ADD, [array(4101, (3, 1, 2), (16, 4, 4)), HALF, TARGET], 1),
        (ADD, [array(4100, (2, 1, 3), (16, 4, 4)), HALF, TARGET], 1),
        (ADD, [GIVEN, HALF, array(8192, (3, 1, 2), (0, 0, 4))], 1),
        ("cupy_fill", [GIVEN, TARGET], 1),
    ],
)
def test_anything_unexpected_is_left_alone(launches, name, arguments, function):
    assert launches.read_kernel(call(name, arguments, (3, 1, 2), function), 0) is None


def test_every_rule_compiles(launches):
    pytest.importorskip("cuda.bindings.nvrtc")
    members = []
    for name, row in launches.RULES.items():
        for dtype, code in ((each, code) for dtypes, code in row.items() for each in dtypes):
            inputs = (dtype,) * sum(f"{{{at}}}" in code for at in range(3))
            is_test = any(each in name for each in ("equal", "less", "greater", "logical", "is"))
            output = "bool" if is_test and "bitwise" not in name else dtype
            output = "float64" if name == "true_divide" and "int" in dtype else output
            reads = [Read(at, each) for at, each in enumerate(inputs)]
            expression = launches.expression_of(name, launches.Loop(inputs, output), reads, output)
            given = tuple(View(-at - 1, Layout(0, (), (), dtype, 0)) for at in range(len(inputs)))
            target = View(len(members), Layout(0, (), (), output, 0))
            members.append(Member(name, expression, given, target, True))
    source = source_of(lower(members), members)
    flags = ("--fmad=false", *launches.COMPILER_OPTIONS)
    assert nvrtc.compile_afresh(source.text, source.name, (9, 0), flags).cubin


def test_memory_that_no_array_holds_is_refused(launches):
    known = launches.read_kernel(call(ADD, [GIVEN, HALF, TARGET], (3, 1, 2)), 0), None
    with pytest.raises(UnsupportedError, match="no array holds"):
        read_back([known, known], [Life(Extent(8192, 8704), 0, death=1)])


@pytest.mark.parametrize("runs", [[(0, 2), (2, 4)], [(1, 3), (4, 6)], [(0, 6)]])
def test_a_chain_stays_one_when_runs_are_replaced(monkeypatch, runs):
    graph, edges = list(range(6)), set(itertools.pairwise(range(6)))

    def add(_, function, *__):
        graph.insert(0, function)
        return function

    def destroy(_, node):
        graph.remove(node)
        edges.difference_update([each for each in edges if node in each])

    monkeypatch.setattr(chains, "add_kernel", add)
    monkeypatch.setattr(chains, "call", destroy)
    monkeypatch.setattr(nodes, "handles", lambda _: list(graph))
    monkeypatch.setattr(nodes, "add_edges", lambda _, *ends: edges.update(zip(*ends, strict=True)))
    device = SimpleNamespace(context=SimpleNamespace(entered=nullcontext), load=lambda code: code)
    kernels = {range(*run): (10 + run[0], Launch((1,) * 3, (1,) * 3, 0, ())) for run in runs}
    positions = chains.replace_runs(device, MagicMock(), kernels)
    expected = [next((10 + a for a, b in runs if a <= at < b), at) for at in range(6)]
    assert [graph[at] for at in positions] == expected
    assert edges == set(itertools.pairwise(dict.fromkeys(expected)))


# Through `graphed`, on the host


def run_ufunc(kernel):
    *given, target = (
        np.frombuffer(data, F32)[0] if len(data) == 4 else layout_in(data).host_view()
        for data in kernel.arguments[:-1]
    )
    with np.errstate(all="ignore"):
        getattr(np, kernel.name.split("_")[1])(*given, out=target)


def layout_in(data):
    address, _, *rest = struct.unpack(f"{len(data) // 8}q", data)
    half = len(rest) // 2
    return Layout(address, tuple(rest[:half]), tuple(rest[half:]), "float32", 0)


def submit(device, kernel, stream):
    device.submit(stream, Node("kernel", kernel.name), partial(run_ufunc, kernel))


def links(_, graph):
    def link(node, work):
        if node.kind == "memcpy":
            return chains.Copy(*(Layout.of_numpy(each).extent for each in work.args))
        if node.kind == "memset":
            return chains.Zeroing(Extent(work.args[0], work.args[0] + node.nbytes))
        return work.args[0] if node.name.startswith("cupy") else None

    return list(map(link, graph._nodes, graph._work))


def replace_runs(_, graph, runs):
    positions = list(range(len(graph)))
    for run, (kernel, launch) in reversed(runs.items()):
        graph._nodes[run.start : run.stop] = [Node("kernel", kernel.name)]
        graph._work[run.start : run.stop] = [partial(emulated(kernel, launch), *launch.arguments)]
        positions = [min(at, max(run.start, at - len(run) + 1)) for at in positions]
    graph.edges = list(itertools.pairwise(range(len(graph))))
    return positions


def ufunc(name, *operands, out=None):
    """As CuPy launches it: over one axis if all the arrays are contiguous."""
    first = next(each for each in operands if isinstance(each, Array))
    out = ug.empty(first.shape, "float32") if out is None else out
    values = (*operands, out)
    is_flat = all(each.layout.is_row_major for each in values if isinstance(each, Array))
    shape = (math.prod(first.shape),) if is_flat else first.shape
    arguments = [
        array(each.ptr, shape, (4,) if is_flat else each.strides)
        if isinstance(each, Array)
        else struct.pack("f", each)
        for each in values
    ]
    types = "_".join("float32" if isinstance(each, Array) else "float" for each in values)
    kernel = call(f"cupy_{name}__{types}", arguments, shape)
    submit(out.backend.device(0), kernel, out.backend.stream_handle(0))
    return out


add, subtract, multiply = (partial(ufunc, each) for each in ("add", "subtract", "multiply"))


def viewed(base, change):
    return Array(base.backend, Layout.of_numpy(change(base.layout.host_view())), base.storage)


def unknown(given):
    out = ug.empty(given.shape, "float32")
    work = partial(np.abs, given.layout.host_view(), out.layout.host_view())
    out.backend.device(0).submit(out.backend.stream_handle(0), Node("kernel", "unknown"), work)
    return out


@pytest.fixture
def trials(choose, monkeypatch, launches, passes_must_work):
    """Lists the results of the whole graph's check."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    backend, ratios, time_ratio = choose("cpu"), [], optimize.time_ratio
    semantics, allocate = Semantics(backend), backend.allocate
    semantics.read_kernel = launches.read_kernel

    def leased(nbytes, device):
        storage, lease = allocate(nbytes, device), getattr(backend._recording, "lease", None)
        return storage._replace(owner=lease(storage.owner)) if lease else storage

    def noted(*arguments):
        ratios.append(time_ratio(*arguments))
        return 1.0

    monkeypatch.setattr(type(backend), "semantics", semantics)
    monkeypatch.setattr(backend, "allocate", leased)
    monkeypatch.setattr(node_fusing, "GpuDevice", type(backend.device(0)))
    monkeypatch.setattr(optimize, "time_ratio", noted)
    for name, imitation in (("links", links), ("replace_runs", replace_runs)):
        monkeypatch.setattr(chains, name, imitation)
    monkeypatch.setattr(chains, "launch_again", submit)
    return ratios


def fused_as_eager(function, *shapes):
    """Gives the graph's nodes."""
    fast = ug.graphed(function, optimize=True, fallback="raise")
    for _ in range(4):
        values = [np.random.default_rng().normal(size=each).astype(F32) for each in shapes]
        outcomes = []
        for way in (function, fast):
            arrays = [ug.asarray(each.copy()) for each in values]
            outcomes.append([ug.to_numpy(each).tobytes() for each in (way(*arrays), *arrays)])
        assert outcomes[0] == outcomes[1]
    assert fast.stats().replays == 3 and fast.stats().fused
    return ug.describe(fast).nodes


def test_a_stencil_takes_a_kernel_a_step(trials):
    def heat(u):
        for _ in range(3):
            inner = viewed(u, lambda a: a[1:-1, 1:-1])
            total = add(viewed(u, lambda a: a[:-2, 1:-1]), viewed(u, lambda a: a[2:, 1:-1]))
            total = add(total, viewed(u, lambda a: a[1:-1, :-2]))
            total = add(total, viewed(u, lambda a: a[1:-1, 2:]))
            total = multiply(0.1, subtract(total, multiply(4, inner)))
            u = add(inner, total)
            del total
        return u

    found = fused_as_eager(heat, (300, 270))
    assert len(found) == 3 and all("subtract" in each.operator for each in found)
    assert all("test_cupy_fusion_rehearsed.py" in each.operator for each in found)
    assert len(trials) == 1 and trials[0]


def test_a_block_is_not_reused_before_its_kernel_has_loaded_it(trials):
    def function(x):
        y = unknown(x)
        y = add(viewed(y, np.transpose), 1)
        return multiply(y, 2)

    assert len(fused_as_eager(function, (20, 20))) == 2
    assert not trials


@pytest.mark.parametrize(("death", "is_needed"), [(1, False), (2, True), (None, True)])
def test_an_unknown_node_may_read_what_lives_at_its_launch(launches, death, is_needed):
    known = launches.read_kernel(call(ADD, [GIVEN, HALF, TARGET], (3, 1, 2)), 0), None
    flow = read_back([known, None], [Life(Extent(8192, 8704), 0, death=death)]).flow
    assert flow.is_needed_after(0, 0) == is_needed


def test_copies_and_zeroing_join_a_kernel(trials):
    def function(x, state):
        total = ug.empty(x.shape, "float32")
        device, stream = x.backend.device(0), x.backend.stream_handle(0)
        device.zero(total.layout.extent, stream)
        add(total, multiply(x, state), out=total)
        ug.copy(state, total)
        return subtract(total, 1)

    (node,) = fused_as_eager(function, (6, 5), (6, 5))
    assert "fill" in node.operator and "copy" in node.operator
    assert trials[0]
