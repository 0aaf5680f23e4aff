import gc
import importlib
import sys
from types import SimpleNamespace

import pytest

import unigraph as ug
from unigraph.runner.guards import hold
from unigraph.runner.guards.threads import entry_of, other_frames
from unigraph.runner.passes import fusion, optimize
from unigraph.runner.signature.placement import Placement
from unigraph.testing import require_backend


@pytest.fixture(scope="session", autouse=True)
def empty_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIGRAPH_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.delenv("UNIGRAPH_CACHE", raising=False)
        yield


def _outermost_frames():
    return {each: entry_of(frame) for each, frame in other_frames().items()}


def _hide_present_threads(patch):
    """A new thread may get the id of one that has ended, so they are told apart by their frames."""
    older = _outermost_frames()

    def others():
        return {each for each, frame in _outermost_frames().items() if older.get(each) is not frame}

    # It passes for the module's own. In the tests' code a thread would seem to have left its lock.
    on_trap = eval(
        "lambda self, thread, frame: "
        "older.get(thread) is not entry_of(frame) and original(self, thread, frame)",
        vars(hold) | {"older": older, "original": hold.Hold._on_trap},
    )
    patch.setattr(hold, "_others", others)
    patch.setattr(hold.Hold, "_on_trap", on_trap)


@pytest.fixture(scope="session", autouse=True)
def no_threads_of_the_runner():
    """Hide xdist's own thread, or no test would cover a program that has only one."""
    with pytest.MonkeyPatch.context() as patch:
        _hide_present_threads(patch)
        yield


@pytest.fixture
def no_older_threads(monkeypatch):
    """Hide the threads that earlier tests have left."""
    _hide_present_threads(monkeypatch)


_frozen_modules = 0


def pytest_runtest_setup():
    """Hide what imports have made from the collector, which would walk it at each run."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def modelled_costs(monkeypatch):
    """No test is timed, so on a GPU too the policy decides by fixed costs."""
    monkeypatch.setattr(Placement, "has_modelled_costs", True)


@pytest.fixture
def choose():
    """Choose a backend for the test, or skip it."""

    def choose(name):
        backend = require_backend(name)
        ug.set_backend(backend)
        return backend

    yield choose
    ug.set_backend(None)


@pytest.fixture
def passes_must_work(monkeypatch):
    """A pass that fails only logs that, and the graph before it would then pass any test."""

    def fail(message, *values, **_):
        pytest.fail(message % values)

    for module in (optimize, fusion):
        monkeypatch.setattr(module, "log", SimpleNamespace(warning=fail))


@pytest.fixture(params=["cpu", "torch"])
def torch_device(request, choose):
    """Where PyTorch's tensors go: recorded on the host, or on the GPU."""
    choose(request.param)
    torch = pytest.importorskip("torch")
    # PyTorch imports this in its first seeded backward, which would cost one test a warm-up.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    importlib.import_module("torch.nested._internal.nested_tensor")  # likewise, in 2.16
    torch.manual_seed(0)
    return torch.device("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture
def device(torch_device):
    """Inference, with new tensors made on the device under test."""
    with pytest.importorskip("torch").no_grad():
        yield torch_device


@pytest.fixture
def rand(device):
    torch = pytest.importorskip("torch")
    return lambda *shape: torch.randn(shape, device=device)
