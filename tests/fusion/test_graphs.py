"""What is fused, how that shows, and what happens when it cannot be."""

import collections
import inspect
import logging

import pytest
import torch

import unigraph as ug
from fused import as_eager_when_fused, operators_of
from processes import output
from test_rules import CASES, values
from unigraph.driver import nvrtc
from unigraph.errors import UnsupportedError
from unigraph.fusion import kernel
from unigraph.runner.passes import fusion
from unigraph.testing.programs import affine, device_of, new_stream


def cell(x, y):
    gate = (x + y).sigmoid()
    return [gate * y.tanh()]


def test_a_fused_node_tells_its_operators_and_lines(rand, tmp_path):
    fast = as_eager_when_fused(cell, rand(8), rand(8))
    line = inspect.getsourcelines(cell)[1] + 1
    title = (
        f"aten::add.Tensor, aten::sigmoid (test_graphs.py:{line}); "
        f"aten::tanh, aten::mul.Tensor (test_graphs.py:{line + 1})"
    )
    assert fast.stats().fused == {title: 1}
    (node,) = ug.describe(ug.describe(fast).dump(tmp_path / "graph.json")).nodes
    assert node.name.startswith("fused_add_sigmoid_tanh_mul") and node.operator == title


def test_the_layers_of_a_llama_share_their_kernels(device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=6, **sizes)
    model, ids = transformers.LlamaModel(config).to(device).bfloat16(), torch.arange(8).to(device)
    sources, launch = collections.Counter(), kernel.FusedKernel.launch

    def counted(fused, *arguments):
        sources[fused.code.source] += 1
        launch(fused, *arguments)

    monkeypatch.setattr(kernel.FusedKernel, "launch", counted)
    plain, fast = (
        ug.graphed(lambda: model(ids[None], use_cache=False)[0], optimize=each, fallback="raise")
        for each in (False, True)
    )
    assert all(torch.equal(fast(), plain()) for _ in range(4)) and fast.stats().replays >= 2
    # Two norms, the rotation and the gate in each layer.
    assert operators_of(fast).count(None) >= 4 * 6 and len(sources) <= 10
    assert not {"aten::mean.dim", "aten::silu", "aten::neg"}.intersection(operators_of(fast))


def test_a_stencil_is_one_kernel_a_step(rand):
    def steps(u):
        for _ in range(3):
            u = u[1:-1, 1:-1] + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return [u]

    assert operators_of(as_eager_when_fused(steps, rand(300, 300))) == [None] * 3


def test_a_kernel_with_other_bits_leaves_its_own_operators_alone(rand, monkeypatch, caplog):
    monkeypatch.setattr(fusion, "log", logging.getLogger("unigraph"))
    launch = kernel.FusedKernel.launch

    def faulty(fused, *arguments):
        return None if "sin" in fused.title else launch(fused, *arguments)

    monkeypatch.setattr(kernel.FusedKernel, "launch", faulty)
    fast = as_eager_when_fused(lambda x: [-((x.sin() * 2).flip(0) + 1)], rand(8))
    assert operators_of(fast) == ["aten::sin", "aten::mul.Tensor", "aten::flip", None]
    assert "is not fused: its kernel gives other bits" in caplog.text


def test_a_kernel_ends_a_run_and_gets_its_values(rand):
    def function(x):
        y = x * 2 + 1
        return [affine(torch.empty_like(x), y, 3).neg() - y]

    assert len(as_eager_when_fused(function, rand(256)).stats().fused) == 2


def test_a_kernel_on_a_stream_of_its_own_keeps_the_plain_graph(rand):
    backend, out = ug.get_backend(), rand(256)
    device, side = device_of(backend), new_stream(backend)

    def function(x):
        main, y = ug.current_stream().handle, x * 2
        device.order(main, side.handle)  # a fused kernel would make y only after this
        z = y + 1
        affine(out, y, 3, stream=side)
        device.order(side.handle, main)
        return [z * out]

    assert not as_eager_when_fused(function, rand(256)).stats().fused


def test_without_nvrtc_the_plain_graph_is_kept(choose, monkeypatch, caplog):
    def missing():
        raise UnsupportedError("NVRTC did not load")

    choose("torch")
    monkeypatch.setattr(nvrtc, "version", missing)
    with caplog.at_level(logging.INFO, "unigraph"):
        fast = as_eager_when_fused(cell, *torch.randn(2, 8, device="cuda"))
    assert not fast.stats().fused and "fusion not used: NVRTC did not load" in caplog.text


SECOND_PROCESS = """
import torch, unigraph as ug
from cuda.bindings import nvrtc
from unigraph.runner.policy import thresholds
thresholds.FUSED_RATIO = float("inf")  # on a busy GPU the timing could go either way
compiled, compile_program = [], nvrtc.nvrtcCompileProgram
nvrtc.nvrtcCompileProgram = lambda *given: (compiled.append(1), compile_program(*given))[1]
fast, x = ug.graphed(lambda x: (x + 1) * x - 2, optimize=True), torch.ones(1 << 22, device="cuda")
print([fast(x).sum().item() for _ in range(3)], len(fast.stats().fused), bool(compiled))
"""


def test_a_second_process_compiles_nothing(choose, tmp_path):
    choose("torch")
    settings = {"UNIGRAPH_CACHE_DIR": str(tmp_path), "UNIGRAPH_CACHE": "1"}
    runs = [output("-c", SECOND_PROCESS, **settings) for _ in range(2)]
    assert runs == [f"[0.0, 0.0, 0.0] 1 {compiles}\n" for compiles in (True, False)]


@pytest.mark.parametrize(
    ("dtype", "capability", "is_newer"),
    [(torch.bfloat16, (7, 5), True), (torch.float64, (9, 0), False), (torch.int32, (9, 0), False)],
)
def test_nvrtc_takes_every_rule(
    request, choose, unchecked, monkeypatch, dtype, capability, is_newer
):
    choose("cpu")
    if is_newer:
        request.getfixturevalue("last_formulas")
    pytest.importorskip("cuda.bindings")
    codes, launch = set(), kernel.FusedKernel.launch

    def noted(fused, *arguments):
        codes.add((fused.code.source, fused.code.name, capability, fused.code.options))
        launch(fused, *arguments)

    def every_case(x, y, z):
        results = [each for _, kinds, case in CASES if dtype in kinds for each in case(x, y, z)]
        return [*results, x.float() - x.float().mean(-1, True), torch.layer_norm(x.float(), (256,))]

    monkeypatch.setattr(kernel.FusedKernel, "launch", noted)
    as_eager_when_fused(every_case, *values(dtype, 4096)[:, :256])
    assert codes and all(nvrtc.compile_kernel(*each).cubin for each in codes)


@pytest.mark.parametrize(("size", "is_fused"), [(64, True), (1 << 20, False)])
def test_a_lone_operator_is_replaced_if_small_and_dropped_if_unused(rand, size, is_fused):
    def function(x):
        y = x.flip(0)
        y * 3
        return [y.flip(0).neg().flip(0)]

    flip, operators = "aten::flip", operators_of(as_eager_when_fused(function, rand(size)))
    assert operators == [flip, flip, None if is_fused else "aten::neg", flip]
