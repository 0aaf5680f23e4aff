"""A captured call, and how it is launched.

A replay of `f(x)` copies `x` into the graph's input, launches each segment with the host's steps
between them, and copies the result out of the pool. If a check fails on the way, what it wrote is
undone, and `GuardFailure` sends the call to another graph, or to eager.

That runs the call's prefix twice. In return, gradients, hooks and exceptions need no special care,
and paths need not agree on addresses.

Input and output buffers are allocated inside the capture and freed, so the whole pool reuses them.

An eager function that first breaks a rule after the warm-up stops the replay. That is a
`CaptureError` if it mutates a container made in the call or state that the graph uses, reshapes or
moves an array, or keeps one that is not PyTorch's, or through DLPack or NumPy. The call finishes
eagerly if it keeps a tensor or a container, changes or returns a container among the arguments,
rebinds state, or touches gradients.
"""
