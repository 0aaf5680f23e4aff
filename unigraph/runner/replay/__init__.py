"""A captured call, and how it is launched.

A replay of `f(x)` copies `x` into the graph's input, launches each segment with the host's steps
between them, and copies the result out of the pool. If a check fails on the way, what it wrote is
undone, and `GuardFailure` sends the call to another graph, or to eager.
"""
