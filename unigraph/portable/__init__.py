"""Work that runs, and is captured, on any backend."""

from unigraph.portable.arrays import asarray, copy, empty, from_pointer, to_numpy, zeros
from unigraph.portable.kernel import Kernel

__all__ = ["Kernel", "asarray", "copy", "empty", "from_pointer", "to_numpy", "zeros"]
