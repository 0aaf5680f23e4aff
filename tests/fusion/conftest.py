import pytest

from unigraph.runner.passes import fusion, optimize

torch = pytest.importorskip("torch")


@pytest.fixture
def device(torch_device):
    with torch.no_grad():
        yield torch_device


@pytest.fixture
def rand(device):
    return lambda *shape: torch.randn(shape, device=device)


@pytest.fixture(autouse=True)
def fusion_wins(monkeypatch, passes_must_work):
    """Whatever the times, and with no check of the whole graph to hide a fault behind."""
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 1.0)
    monkeypatch.setattr(optimize.Optimizer, "_parallel", lambda _, serial: serial)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(fusion, "gives_same_bits", lambda _: True)
