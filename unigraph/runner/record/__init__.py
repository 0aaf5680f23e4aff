"""The calls that are watched: a warm-up, and then a capture.

Take `y = f(x); return y / y.sum().item()`. The warm-up makes the call for real, and notes in its
`Findings` that it read a number, and which. The capture runs the Python again, with kernels
recorded and not run. At the read it ends a segment, and goes on with a tracer for that number.
"""
