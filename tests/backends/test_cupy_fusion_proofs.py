"""CuPy's rules, and the reading of its launches, are proven on whichever release is installed."""

import logging

import numpy as np
import pytest

import unigraph as ug
from unigraph.fusion import reading, verdicts
from unigraph.runner.passes import optimize

cupy = pytest.importorskip("cupy")

from unigraph_cupy import launches, private  # noqa: E402
from unigraph_cupy.ufuncs import NUMBERS, RULES  # noqa: E402


@pytest.fixture(autouse=True)
def new_process(choose, monkeypatch, tmp_path, caplog):
    """Starts with an empty cache. Call it to forget what a process would not inherit."""

    def forget():
        monkeypatch.setattr(verdicts, "_known", {})
        monkeypatch.setattr(semantics, "_tested", set())
        caplog.clear()

    semantics = choose("cupy").semantics
    monkeypatch.setenv("UNIGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 1.0)
    caplog.set_level(logging.INFO, "unigraph")
    forget()
    return forget


def fused_nodes():
    """Returns whether each node is a fused kernel, once replays have given eager's bits."""
    x = cupy.asarray(np.arange(8, dtype="float32"))

    def function():
        return (-(x * x + x)) * x + x

    fast = ug.graphed(function, optimize=True, fallback="raise")
    assert all(fast().tobytes() == function().tobytes() for _ in range(4))
    assert fast.stats().replays == 3
    names = (each.name for each in ug.describe(fast).nodes)
    return [each.startswith("fused") for each in names if each.startswith(("fused", "cupy"))]


@pytest.mark.parametrize(
    ("code", "evidence"),
    [
        ("{0} == T(123456.7f) ? {0} : -{0}", "for 123456.7 it gives 123456.7, not -123456.7"),
        ("T(0) - {0}", "for 0.0 it gives 0.0, not -0.0"),
    ],
    ids=["one rare value", "a signed zero"],
)
def test_a_wrong_rule_is_off_and_its_neighbours_fuse(monkeypatch, caplog, code, evidence):
    monkeypatch.setitem(RULES, "negative", {NUMBERS: code})
    assert sorted(fused_nodes()) == [False, True, True] and evidence in caplog.text


def test_a_version_never_seen_is_proven_once(monkeypatch, caplog, new_process):
    assert fused_nodes() == [True]
    monkeypatch.setattr(cupy, "__version__", "99.0.0")
    new_process()
    assert fused_nodes() == [True] and "Proving 3 fusion rules" in caplog.text
    new_process()
    monkeypatch.setattr(reading, "_is_read_rightly", None)
    assert fused_nodes() == [True] and "Proving" not in caplog.text


def test_a_damaged_cache_is_only_a_miss(tmp_path, caplog, new_process):
    assert fused_nodes() == [True]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:40])
    new_process()
    assert fused_nodes() == [True] and "Proving 3 fusion rules" in caplog.text


@pytest.mark.parametrize("change", ["strides", "memo"])
def test_launches_that_are_misread_turn_fusion_off(monkeypatch, caplog, change):
    def with_other_strides(*arguments, usual=launches._array):
        layout = usual(*arguments)
        return layout._replace(strides=layout.strides[::-1])

    if change == "strides":
        monkeypatch.setattr(launches, "_array", with_other_strides)
    else:
        monkeypatch.setattr(private, "loop_dtypes", lambda owner, _: owner._renamed_memo)
    assert fused_nodes() == [False] * 5 and "it misreads subtract" in caplog.text
