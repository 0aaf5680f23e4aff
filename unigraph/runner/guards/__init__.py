"""The Python state that a call can read: finding it from the code that ran, and checking it.

For `lambda x: model(x) * scale`, the walk starts at the lambda's code, and guards the names `model`
and `scale`. The monitor then sees `model.forward` start, so the walk adds the attributes that this
names, such as each layer's `weight` and `training`. A replay needs all of those to be as they were.

The same events show what no guard could cover. `effects` finds the calls that `purity` does not
list, such as `print`, and `ground` stops a capture before those, and before any code that is new.
`hold` keeps other threads from the state that a capture has changed.
"""
