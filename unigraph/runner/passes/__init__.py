"""What is done with a capture once it is made: rewriting it, and checking it.

With `optimize=True`, a graph is captured again with fused kernels, and again on several streams.
Each version replays beside the one before, and stays if it has the same bits and is no slower.

A closed trace is captured by `emit`. An open one has unseen kernels, uploads, host steps other than
`item()`, or a separate backward. Its Python runs again, in a capture that follows the pass's plan,
and that is discarded if its dataflow differs.

To add a pass, write a function from a `Trace` to a `Trace`, as `streams` does, and list it in
`Optimizer.best`, which captures the result, compares its bits and times it. To serve open traces
too, `record/rewriting` has to follow its plan.
"""
