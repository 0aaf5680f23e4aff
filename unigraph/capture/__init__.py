"""Graphs, pools, streams, and the capture in progress.

A capture is a `Program`: `Segment`s with `Break`s between them. A break does not own its arrays, so
later segments reuse their memory. The backend hands over raw graphs, and the core instantiates and
launches them.

- A capture is found by stream as well as by thread, since autograd has its own thread. Each pool
  owns a capture stream, since allocators reuse memory only within a stream.
- The core aborts. A framework that ends a dead capture leaks or crashes, so the core ends it with
  the driver, and lets the framework end an empty one.
- One capture runs at a time, under `capture_lock`; a pool's lock is taken first. What dies
  meanwhile is released afterwards, and the garbage collector is paused. Ctrl-C is held back while
  unigraph's own code runs.
- One replay runs at a time in a pool. Its `Fence` costs nothing on a single stream. Dropping a
  graph waits for its running replays.
- A guest is on the captured stream for the whole capture, on the capturing thread only. It pays a
  `Visit` to each segment, which routes its allocations to memory that lives as long as the pool.
"""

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
