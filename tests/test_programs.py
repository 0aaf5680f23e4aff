"""The benchmark's programs, rehearsed: all are right, and these replay."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("torch")

REPLAYED = (
    *("generate_static", "bert_padding", "llama_scoring", "lora_step", "adamw_step"),
    *("scaler_clip_step", "accumulation_step", "host_batches", "numpy_policy", "streaming_rnn"),
    *("pyg_gcn", "ode_fixed", "conjugate_gradient", "own_generator", "changing_float"),
    *("boolean_mask", "tensordict_policy", "generate_dynamic"),
)
OTHERS = ("ode_adaptive",)


@pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
@pytest.mark.parametrize("name", [*REPLAYED, *OTHERS])
def test_a_program_as_people_write_it(choose, monkeypatch, name):
    choose("cpu")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    programs, harness = map(importlib.import_module, ("programs", "harness"))
    for module in (programs, harness):
        monkeypatch.setattr(module, "device", "cpu")
    row = harness.measure(programs.PROGRAMS[name], None)
    if row["status"] == "missing":
        pytest.skip(row["error"])
    assert row["status"] == "right", row
    assert (row["replay_share"] >= 0.6) == (name in REPLAYED), row
