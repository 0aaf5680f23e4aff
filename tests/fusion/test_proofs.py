"""Rules are proven at first use. On the host, g++ runs the formulas and NumPy the tools."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from fused import as_eager_when_fused, operators_of
from processes import output
from unigraph.cli import rules as doctor
from unigraph.driver import nvrtc
from unigraph.driver.layout import Extent, Layout
from unigraph.driver.protocol import CaptureStatus, KernelSource
from unigraph.errors import UnsupportedError
from unigraph.fusion import prover, samples, trial, verdicts
from unigraph.fusion.expression import Apply, OneOf
from unigraph.runner.passes import fusion
from unigraph_cpu.device import HostDevice
from unigraph_torch.fusion.arguments import computed
from unigraph_torch.fusion.rules import RULES


def memory(where, nbytes):
    address = where.address if isinstance(where, Layout) else int(where)
    return Layout.of_bytes(Extent(address, address + int(nbytes)), 0).host_view()


def tile(out, count, pattern, period):
    whole = memory(pattern, min(count, period))
    memory(out, count)[:] = np.tile(whole, -(-int(count) // len(whole)))[:count]


def compare(found, one, other, count, size, top, first):
    one, other = (memory(each, int(count) * size).view(f"u{size}") for each in (one, other))
    magnitude, least = np.iinfo(one.dtype).max >> 1, memory(found, 8).view(np.uint64)
    is_nan = [(each & magnitude) > top for each in (one, other)]
    for index in np.flatnonzero((one != other) & ~(is_nan[0] & is_nan[1]))[:1]:
        least[0] = min(int(least[0]), int(first) + index)


@pytest.fixture
def host_tools(request, monkeypatch, device):
    """Has the `cpu` backend prove rules too, on fewer samples and with no exhaustive trial."""
    if device.type == "cuda":
        return
    request.getfixturevalue("emulation")
    emulated = HostDevice.launch
    tools = {"tile": tile, "compare": compare}

    def launch(self, kernel, arguments, stream):
        if kernel.source:
            return emulated(self, kernel, arguments, stream)
        return kernel.reference(*arguments.arguments)

    def proving(flow):
        backend = ug.get_backend()
        return fusion._proven(flow, backend, backend.device(0), lambda: None)

    monkeypatch.setattr(HostDevice, "launch", launch)
    monkeypatch.setattr(trial, "tool", lambda name: KernelSource("", name, tools[name]))
    monkeypatch.setattr(trial.Trial, "on_every_value", lambda _: None)
    monkeypatch.setattr(samples, "RANDOM_COUNT", 256)
    monkeypatch.setattr(samples, "at_random", samples.at_random.__wrapped__)
    monkeypatch.setattr(verdicts, "toolchain", lambda: "g++")
    monkeypatch.setattr(fusion, "assume_rules", proving)


@pytest.fixture
def proofs(monkeypatch, tmp_path, caplog, unchecked, host_tools):
    """Starts with no verdict. Lists the warnings, and counts the rules that are proven."""
    seen = SimpleNamespace(warnings=[], forget=lambda: verdicts._known.clear())
    seen.count = lambda: sum(e.args[0] for e in caplog.records if e.msg.startswith("Proving"))
    log = SimpleNamespace(warning=lambda text, *values: seen.warnings.append(text % values))
    caplog.set_level(logging.INFO, "unigraph")
    monkeypatch.setenv("UNIGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(fusion, "log", log)
    return seen


@pytest.fixture
def plant(monkeypatch):
    """Replaces a rule of one operand by some formulas."""

    def plant(name, *codes):
        def rule(given):
            operand = given.wide("self", given.dtype)
            return OneOf(tuple(computed(each, given.dtype, operand) for each in codes))

        monkeypatch.setitem(RULES, name, rule)

    return plant


def around_neg(x):
    return [(-(x * x + x)) * x + x]


def nodes_around_neg(x):
    return operators_of(as_eager_when_fused(around_neg, x))


def test_a_formula_that_is_wrong_for_one_float_is_off(proofs, plant, rand):
    if (x := rand(8)).is_cpu:
        pytest.skip("Only a GPU tries all 2**32 values.")
    plant("neg", "{0} == T(123456.7f) ? {0} : -{0}")
    assert nodes_around_neg(x) == [None, "aten::neg", None]
    (warning,) = proofs.warnings
    assert "aten::neg(float32)" in warning and "for 123456.7 it gives 123456.7, not -" in warning


def test_a_rule_is_off_only_for_the_types_on_which_it_fails(proofs, plant, rand):
    plant("neg", "{0} == T(1 + 1 / 256.0) ? {0} : -{0}")  # no bfloat16 has that value
    assert nodes_around_neg(rand(8).half()) == [None, "aten::neg", None]
    assert nodes_around_neg(rand(8).bfloat16()) == [None]
    assert len(proofs.warnings) == 1 and "it gives 1.0039062, not -" in proofs.warnings[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_wrong_signed_zero_is_found_for_an_array_of_one_element(proofs, plant, device, dtype):
    plant("neg", "T(0) - {0}")
    assert nodes_around_neg(torch.zeros((), dtype=dtype, device=device))[1] == "aten::neg"
    assert "for 0.0 it gives 0.0, not -0.0" in proofs.warnings[0]


@pytest.mark.parametrize(
    ("other", "wrong_when"),
    [
        (lambda x: x.flip(0), "{0} == 0 && 1 / {0} < 0 && 1 / {1} == 0"),
        (lambda x: 0.37, "{0} == {1}"),
        (lambda x: x[0].float(), "{0} == 0.5 && {1} == -1"),
    ],
    ids=["a pairing", "its own scalar", "an array with no axes"],
)
def test_operands_meet_in_awkward_ways(proofs, monkeypatch, rand, other, wrong_when):
    right = RULES["mul"]

    def wrong(given):
        product = right(given)
        return Apply(f"{wrong_when} ? 7 : {product.code}", product.dtype, product.operands)

    monkeypatch.setitem(RULES, "mul", wrong)
    fast = as_eager_when_fused(lambda x: [(x + x) * other(x) + x], rand(3).double())
    assert "aten::mul.Tensor" in operators_of(fast) and "it gives 7.0" in proofs.warnings[0]


def test_the_formula_that_matches_is_taken(proofs, plant, device):
    plant("neg", "T(0) - {0}", "-{0}", "{0}")
    fast = as_eager_when_fused(lambda x: [-(x * x)], torch.zeros(4, device=device))
    assert operators_of(fast) == [None] and not proofs.warnings


def test_clamps_keep_the_zero_that_this_build_keeps(proofs, device):
    """On the host, and on a GPU since PyTorch 2.14, that takes their second formula."""

    def function(x):
        return [x.relu(), x.clamp(0, 1), torch.nn.functional.relu6(x)]

    fast = as_eager_when_fused(function, torch.tensor([-0.0, 0.0, -1, 7] * 16, device=device))
    assert operators_of(fast) == [None] and not proofs.warnings


def test_rules_in_place_and_of_fixed_shapes_are_proven(proofs, rand):
    def function(x):
        y = torch.cat([x, torch.zeros(2, 4, device=x.device)]).mul_(3)
        return [torch.add(y, y.roll(1, 0), out=torch.ones_like(y))]

    assert operators_of(as_eager_when_fused(function, rand(3, 4))) == [None]
    assert proofs.count() == 6 and not proofs.warnings


def test_a_wrong_rule_of_fixed_shape_is_off(proofs, monkeypatch, rand):
    right = RULES["roll"]
    monkeypatch.setitem(RULES, "roll", lambda e: Apply("{0} + 0.0f", e.dtype, (right(e),)))
    fast = as_eager_when_fused(lambda x: [(x * x).roll(1) * x], rand(2))
    assert "aten::roll" in operators_of(fast) and "0.0, not -0.0" in proofs.warnings[0]


def test_a_verdict_is_kept_and_a_damaged_one_is_only_a_miss(proofs, plant, rand, tmp_path):
    plant("neg", "T(0) - {0}")
    counts = []
    for damage in (None, None, lambda e: e[:-9], lambda e: e.replace(b"null", b"0   "), None):
        for path in tmp_path.glob("*.verdict") if damage else ():
            path.write_bytes(damage(path.read_bytes()))
        proofs.forget()
        assert nodes_around_neg(rand(8)) == [None, "aten::neg", None]
        counts.append(proofs.count() - sum(counts))
    assert counts == [3, 0, 3, 1, 0]


def test_another_formula_is_proven_anew(proofs, plant, rand):
    assert nodes_around_neg(rand(8)) == [None]
    plant("neg", "T(0) - {0}")
    assert nodes_around_neg(rand(8)) == [None, "aten::neg", None] and proofs.count() == 4


def test_a_version_never_seen_is_proven_and_fused(proofs, monkeypatch, rand):
    assert nodes_around_neg(rand(8)) == [None] and proofs.count() == 3
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.99.0+cu990"))
    assert nodes_around_neg(rand(8)) == [None] and proofs.count() == 6


def test_a_proof_that_cannot_run_is_not_remembered(proofs, monkeypatch, rand):
    def no_memory(*_):
        raise MemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(trial.Trial, "_allocate", no_memory)
        assert None not in nodes_around_neg(rand(8)) and "no room" in proofs.warnings[0]
    assert nodes_around_neg(rand(8)) == [None]


def test_a_proof_draws_no_number_and_is_in_no_capture(proofs, monkeypatch, rand, device):
    def states():
        generators = [torch, torch.cuda] if device.type == "cuda" else [torch]
        return [each.get_rng_state().tolist() for each in generators], str(np.random.get_state())

    def run(self, *arguments):
        statuses.add(self._device.capture_status(self._stream))
        return usual(self, *arguments)

    x, usual, statuses = rand(8), trial.Trial._run, set()
    monkeypatch.setattr(trial.Trial, "_run", run)
    before = states()
    assert nodes_around_neg(x) == [None]
    assert states() == before and statuses == {CaptureStatus.NONE}


def test_a_capturing_stream_is_refused():
    device = SimpleNamespace(index=0, capture_status=lambda _: CaptureStatus.ACTIVE)
    with pytest.raises(UnsupportedError, match="being captured"):
        prover._Prover(SimpleNamespace(stream_handle=int), device, ()).prove({}, lambda: None)


def test_doctor_lists_what_is_off_on_this_build(proofs, plant, rand):
    plant("neg", "T(0) - {0}")
    nodes_around_neg(rand(8))
    cards, version = [ug.get_backend().device(0).name], str(torch.__version__)
    found = doctor.report({"torch": version}, cards)
    summary, line = doctor.lines(found, has_compiler=True)
    assert "1 off" in summary and "2 so far" in summary
    assert "torch: aten::neg(float32) -> float32" in line and "not -0.0" in line
    assert not doctor.report({"torch": "9.99"}, cards)["off"]
    assert not doctor.report({"torch": version}, ["another card"])["off"]


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_the_tools_compile(capability):
    pytest.importorskip("cuda.bindings")
    tools = map(trial.tool, trial.TOOLS)
    assert all(nvrtc.compile_afresh(each.source, each.name, capability).cubin for each in tools)


PROCESS = """
import logging, sys, torch, unigraph as ug
from unigraph_torch.fusion import rules
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
rules.RULES["neg"] = rules._row("T(0) - {0}")
fast, x = ug.graphed(lambda x: (-x.exp()).sin(), optimize=True), torch.ones(4, device="cuda")
assert all(torch.equal(fast(x), (-x.exp()).sin()) for _ in range(4)) and fast.stats().replays
"""


def test_a_second_process_proves_nothing(choose, monkeypatch, tmp_path):
    choose("torch")
    monkeypatch.setenv("UNIGRAPH_CACHE_DIR", str(tmp_path))
    first, second = (output("-c", PROCESS) for _ in range(2))
    assert "Proving 3 fusion rules" in first and "Proving" not in second
    assert "aten::neg(float32) -> float32 is off" in second
    found = json.loads(output("-m", "unigraph", "doctor", "--json"))["fusion"]
    assert [each["rule"] for each in found["off"]] == ["aten::neg(float32) -> float32"]
    assert found["proven"] == 2
