"""What selects a cache line: a call's arguments, taken apart, and the device that they are on.

In `step(x, lr=0.1)`, `x` is copied into the graph, so the signature holds only its shape, strides
and dtype. `lr` is in it by value. Once `lr` has had three values in a row it is traced instead, and
the signature holds only its type. A model among the arguments is in it by identity.
"""
