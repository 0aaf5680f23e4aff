"""Gradients: carried through a whole step, or replayed after a forward pass."""
