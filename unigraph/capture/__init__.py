"""Graphs, pools, streams, and the capture in progress."""

from unigraph.capture.cuda_graph import CUDAGraph, graph
from unigraph.capture.eager_calls import eager
from unigraph.capture.pool import Pool, graph_pool_handle
from unigraph.capture.streams import (
    current_stream,
    is_current_stream_capturing,
    synchronize,
    use_stream,
)

__all__ = [
    "CUDAGraph",
    "Pool",
    "current_stream",
    "eager",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "synchronize",
    "use_stream",
]
