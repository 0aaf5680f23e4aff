import pytest

import unigraph as ug
from processes import NO_GPU, output, python


def test_importing_loads_no_framework():
    code = """
import sys, unigraph
print(sorted({"numpy", "torch", "paddle", "cupy", "cuda"} & set(sys.modules)))
from unigraph import *
print(sorted({"torch", "paddle", "cupy", "cuda"} & set(sys.modules)))
"""
    assert output("-c", code) == "[]\n[]\n"


def test_every_export_exists():
    assert [name for name in ug.__all__ if not hasattr(ug, name)] == []
    assert not hasattr(ug, "Fence")


def test_without_a_gpu_the_reason_is_given_once(tmp_path):
    code = """
import sys; sys.modules["torch"] = None
import unigraph as ug
print(ug.available_backends(), [ug.get_backend().name for _ in range(2)])
ug.CUDAGraph()
"""
    result = python("-W", "always", "-c", code, cwd=tmp_path, **NO_GPU)
    assert result.stdout == "['cpu'] ['cpu', 'cpu']\n"
    assert result.stderr.count("UnigraphWarning: No GPU is usable") == 1


def test_auto_takes_the_imported_framework(choose, tmp_path):
    choose("cupy")
    code = "import cupy, unigraph as ug; print(ug.get_backend().name)"
    assert output("-W", "error::UserWarning", "-c", code, cwd=tmp_path) == "cupy\n"
    pytest.importorskip("torch")
    result = python("-c", "import torch;" + code, cwd=tmp_path)
    assert (result.stdout, "took torch" in result.stderr) == ("torch\n", True)


def test_a_backend_is_found_by_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from unigraph_cpu import CpuBackend\nclass Mine(CpuBackend):\n    name = 'mine'\n"
    )
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[unigraph.backends]\nmine = mine:Mine\n")
    assert "Backend  mine" in output(
        "-m", "unigraph", "demo", cwd=tmp_path, UNIGRAPH_BACKEND="Mine"
    )


def test_a_required_backend_that_is_missing_fails(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from unigraph.testing import BackendTests\n"
        "class TestIt(BackendTests):\n    backends = ('cuda',)\n    def test_it(self): pass\n"
    )
    assert "1 skipped" in output("-m", "pytest", cwd=tmp_path, **NO_GPU)
    result = python("-m", "pytest", cwd=tmp_path, UNIGRAPH_TEST_BACKENDS="cuda", **NO_GPU)
    assert result.returncode == 1


def test_other_projects_get_a_rehearsal_fixture(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import numpy as np, pytest, unigraph as ug
pytestmark = pytest.mark.usefixtures("unigraph_rehearsal")

def test_replays():
    fast = ug.graphed(lambda x: ug.zeros(like=x))
    fast(ug.zeros(2)), fast(ug.zeros(2))
    assert fast.stats().replays == 1

def test_would_run_eagerly():
    fast = ug.graphed(ug.to_numpy)
    fast(ug.zeros(2)), fast(ug.zeros(2))

def test_leaves_a_capture_open():
    pytest.graph = ug.CUDAGraph()
    pytest.graph.capture_begin()
""")
    printed = python("-m", "pytest", "-q", cwd=tmp_path).stdout
    assert "1 failed, 2 passed, 1 error" in printed and "cannot be graphed" in printed
