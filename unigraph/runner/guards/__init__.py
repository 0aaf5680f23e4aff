"""The Python state that a call depends on: finding it from the code that ran, and checking it."""
