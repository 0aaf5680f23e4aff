"""Rules out the graph of a forward pass whose backward is itself differentiated.

A second derivative goes through the forward's history together with the first derivative's own
backward. A replayed node would take the two apart, and so round their sums differently. Both
backwards have to run eagerly in any case, so a replayed forward saves little.
"""

from __future__ import annotations

from unigraph.backend import Semantics
from unigraph.runner.fallback import Code, Fallback

FALLBACK = Fallback(
    Code.GRADIENTS,
    "its backward is itself differentiated (create_graph=True)",
    "Graph a function that takes both derivatives",
)


class SecondOrder:
    """Whether any backward of a warm-up, or of one graph's replays, has been differentiated."""

    def __init__(self, semantics: Semantics) -> None:
        self.is_seen, self._semantics = False, semantics

    def note_backward(self) -> None:
        """Note whether the running backward is differentiated, which it is if gradients are on."""
        self.is_seen |= self._semantics.gradients_enabled()
