"""A function's entries, and the states that they are in.

A signature selects a line, and guards select an entry in it. `model(x)` in `train()` and in
`eval()` is one line with two entries. Each goes from `Warming` to `Ready`, or to `Eager`.
"""
