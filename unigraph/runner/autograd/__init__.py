"""The backward of a graphed forward pass.

For `y = fast(x)` under gradients, the capture keeps the forward's autograd history as a tape. Each
replay fills the tape with that call's values, and gives `y` one node. That node's backward runs the
tape, and is a graphed function itself.
"""
