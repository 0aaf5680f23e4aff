"""`doctor` on broken installs, each made in a process of its own."""

import json
import sysconfig
from importlib import util

import pytest

from processes import NO_GPU, output
from unigraph.runner.replay import native
from unigraph.testing import BackendTests

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
needs_extension = pytest.mark.skipif(not native.load()[0], reason="needs the native launcher")
needs_bindings = pytest.mark.skipif(
    not (util.find_spec("cuda") and util.find_spec("cuda.bindings")), reason="needs cuda-bindings"
)

# The frameworks are slow to import, and have no part in this.
NO_FRAMEWORKS = "sys.modules.update(torch=None, paddle=None, cupy=None)"
BREAK_IMPORT = """
class Broken:
    def find_spec(self, name, *_):
        if name == {!r}:
            raise ImportError("undefined symbol: abc")
sys.meta_path.insert(0, Broken())
"""


def doctor(preparation, *flags, **variables):
    code = f"import sys\n{preparation}\nfrom unigraph.cli import main\nmain(['doctor', *{flags}])"
    printed = output("-c", code, **variables)
    return json.loads(printed) if flags else printed


def on_the_host(preparation, *flags, **variables):
    return doctor(f"{NO_FRAMEWORKS}\n{preparation}", *flags, **NO_GPU, **variables)


@needs_bindings
@pytest.mark.parametrize(
    ("bindings", "driver", "words"),
    [
        (13030, 12080, ["cuda-bindings 13.3 needs a driver for CUDA 13", "CUDA 12.8", ".[cu12]"]),
        (12080, 12020, ["The driver offers CUDA 12.2", "12.4 or later"]),
        (13030, 13000, ["Driver   CUDA 13.0\nBindings 13.3\n"]),
        (12090, 13000, ["Driver   CUDA 13.0\nBindings 12.9\n"]),
    ],
)
def test_the_bindings_are_compared_with_the_driver(bindings, driver, words):
    imitation = f"""
from cuda.bindings import driver
driver.CUDA_VERSION, driver.cuDriverGetVersion = {bindings}, lambda: (0, {driver})
driver.cuInit, driver.cuDeviceGetCount = lambda _: (0,), lambda: (0, 0)
"""
    printed = on_the_host(imitation, UNIGRAPH_BACKEND="cpu")
    assert [each for each in words if each not in printed] == []


@needs_bindings
def test_without_a_gpu_every_rule_is_eligible():
    assert "Fusion   every rule is eligible" in on_the_host("")
    assert on_the_host("", "--json")["fusion"] == {"proven": 0, "off": []}


def test_missing_bindings_are_told_from_broken_ones():
    report = on_the_host("sys.modules['cuda'] = None", "--json")
    assert report["driver"]["reason"] == "NVIDIA's Python bindings are not installed"
    assert ".[cu13]" in report["driver"]["remedy"] and report["driver"]["bindings_version"] is None
    report = on_the_host(BREAK_IMPORT.format("cuda.bindings.driver"), "--json")
    assert "undefined symbol: abc" in report["driver"]["reason"]
    assert "undefined symbol: abc" in report["nvrtc"]["error"]


@needs_bindings
def test_the_cause_of_a_missing_nvrtc_is_given():
    report = on_the_host(BREAK_IMPORT.format("cuda.bindings.nvrtc"), "--json")
    major = report["driver"]["bindings_version"].partition(".")[0]
    assert "undefined symbol: abc" in report["nvrtc"]["error"]
    assert f".[cu{major}]" in report["nvrtc"]["error"] and report["nvrtc"]["version"] is None


@needs_extension
@pytest.mark.parametrize(
    ("preparation", "reason"),
    [
        ("import os; os.environ['UNIGRAPH_NATIVE'] = '0'", "UNIGRAPH_NATIVE"),
        ("import os; os.environ['UNIGRAPH_DISABLE'] = '1'", "UNIGRAPH_DISABLE"),
        ("sys.modules['unigraph.runner.replay.native._native'] = None", "was not built"),
        (BREAK_IMPORT.format("unigraph.runner.replay.native._native"), "undefined symbol: abc"),
    ],
    ids=["off", "disabled", "not_built", "broken"],
)
def test_it_says_why_the_launcher_is_not_native(preparation, reason):
    launcher = on_the_host(preparation, "--json")["launcher"]
    assert launcher["path"] == "python" and reason in launcher["reason"]


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs a free-threaded Python")
def test_free_threaded_python_keeps_the_gil_off():
    trial = """
import atexit, unigraph as ug
fast = ug.graphed(lambda x: ug.zeros(like=x), backend="cpu")
for _ in range(4):
    fast(ug.zeros(2, backend="cpu"))
atexit.register(lambda: print(fast.stats().replays, "replays, GIL", sys._is_gil_enabled()))
"""
    printed = on_the_host(trial)
    assert "Launcher python" in printed and "free-threaded" in printed
    assert printed.endswith("3 replays, GIL False\n")


@needs_extension
class TestOnEachBackend(BackendTests):
    def test_the_launcher_is_the_one_that_runs(self, backend):
        report = doctor("", "--json", UNIGRAPH_BACKEND=backend.name)
        assert report["launcher"]["path"] == ("python" if backend.name == "paddle" else "native")
        assert backend.name == "cpu" or report["nvrtc"]["error"] is None


@needs_extension
def test_without_nvrtc_a_gpu_has_the_python_launcher(choose):
    choose("cuda")
    preparation = NO_FRAMEWORKS + BREAK_IMPORT.format("cuda.bindings.nvrtc")
    launcher = doctor(preparation, "--json", UNIGRAPH_BACKEND="cuda")["launcher"]
    assert launcher["path"] == "python" and "NVRTC" in launcher["reason"]
