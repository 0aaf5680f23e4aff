"""Tells the core what PyTorch's operators compute, so that it can fuse them."""

from unigraph_torch.fusion.operators import call

__all__ = ["call"]
