"""What `graphed` has to know about a framework. The defaults suit one that has only arrays.

A backend subclasses `Semantics`, and overrides what its framework has. One with a global precision
switch needs only this, for a call under another precision to get a graph of its own:

    class MySemantics(Semantics):
        def modes(self):
            return my_framework.get_precision()

Each file here holds the methods for one concern.

Guards pass every object that a call can reach to methods such as `cells_of` and `host_view`. Those
have to test `type(value)`. `isinstance` reads `__class__`, and so runs an object's own
`__getattribute__`, which eager code would not.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from unigraph.backend.semantics.arrays import Arrays, Question
from unigraph.backend.semantics.gradients import Gradients
from unigraph.backend.semantics.host_values import HostValues
from unigraph.backend.semantics.native import Native
from unigraph.backend.semantics.public_calls import Audit, CallKind, PublicCall, PublicCalls
from unigraph.backend.semantics.state import Cell, Needs
from unigraph.backend.semantics.watching import Observer

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend

__all__ = ["Audit", "CallKind", "Cell", "Needs", "Observer", "PublicCall", "Question", "Semantics"]


class Semantics(Native, HostValues, Arrays, Gradients, PublicCalls):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
