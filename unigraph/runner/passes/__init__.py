"""What is done with a capture once it is made: rewriting it, and checking it.

With `optimize=True`, a graph is captured again with fused kernels, and again on several streams.
Each version replays beside the one before, and stays if it has the same bits and is no slower.
"""
