"""unigraph on PyTorch."""

from unigraph_torch.backend import TorchBackend

__all__ = ["TorchBackend"]
