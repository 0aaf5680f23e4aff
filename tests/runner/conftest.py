import pytest

torch = pytest.importorskip("torch")


@pytest.fixture
def device(torch_device):
    """Inference, with new tensors made on the device under test."""
    with torch.no_grad():
        yield torch_device


@pytest.fixture
def rand(device):
    return lambda *shape: torch.randn(shape, device=device)


@pytest.fixture
def gpu(choose):
    choose("torch")
    with torch.no_grad():
        yield torch.device("cuda")
