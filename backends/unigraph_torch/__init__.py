"""unigraph on PyTorch.

The backend's uses of private API are in `private`, `private_switches`, `private_wrappers`,
`dispatch` and `footprint`.

Three things in PyTorch would change eager's bits. `formulas` handles operators that take another
formula under a dispatch mode, `capture_query` libraries that take another path in a capture, and
`seeds` the dropout seed of a captured attention.

A graph's pool cannot be released between replays to make room for eager code. Any thread could then
free it, also between a replay's check and its launch, and nothing could be captured into it again.
"""

from unigraph_torch import dynamo
from unigraph_torch.backend import TorchBackend

__all__ = ["TorchBackend"]

dynamo.keep_out()
