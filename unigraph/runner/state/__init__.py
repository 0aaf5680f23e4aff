"""The Python state that a call changes, and that a replay has to change in the same way.

After `self.h = cell(x, self.h)`, no guard on `self.h` would ever hold twice. So that slot is
carried: its value is one more argument of each call, and one more result, which the replay stores.
Gradients, counters and lists that grow are carried likewise, and edits to arguments are repeated.
"""
