"""unigraph on PyTorch."""

from unigraph_torch import dynamo
from unigraph_torch.backend import TorchBackend

__all__ = ["TorchBackend"]

dynamo.keep_out()
