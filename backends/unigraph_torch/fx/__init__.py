"""Graphs what can be graphed of a traced, exported or compiled module."""

from unigraph_torch import dynamo
from unigraph_torch.fx.module import (
    Partitioned,
    Split,
    compile_backend,
    compiled_modules,
    partition,
)

__all__ = ["Partitioned", "Split", "compile_backend", "compiled_modules", "partition"]

dynamo.keep_out()
