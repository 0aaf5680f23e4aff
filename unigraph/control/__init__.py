"""Branches and loops that the device decides.

Bodies are captured in line, between marker nodes, so frameworks and passes see one flat graph.
`driver/conditionals.py` cuts that up, and assembles the graph that is launched. Bodies are captured
in the relaxed mode, since no warm-up may have let a library create its handle. To autograd, a write
in a body counts as made, whether or not the body runs.

An `else`, a `switch` and a loop that returns new arrays need a driver for CUDA 12.8.
"""

from unigraph.control.branches import cond, switch
from unigraph.control.loops import while_loop

__all__ = ["cond", "switch", "while_loop"]
