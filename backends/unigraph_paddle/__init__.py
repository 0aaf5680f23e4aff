"""unigraph on PaddlePaddle."""

from unigraph_paddle.backend import PaddleBackend

__all__ = ["PaddleBackend"]
