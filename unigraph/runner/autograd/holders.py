"""What a later backward would find otherwise after a replay than after an eager call."""

from __future__ import annotations

import gc
from types import CellType
from typing import Any

from unigraph import trees
from unigraph.backend import Backend
from unigraph.runner.fallback import Code, Fallback, refusal
from unigraph.runner.guards.guard import namespace_of


class Holdings:
    """A capture's own containers, and the arrays that it stores. Its tape must not hold them."""

    def __init__(
        self, backend: Backend, result: Any, effects: Any, older: set[int], given: list[Any]
    ) -> None:
        flattener = trees.Flattener(older, objects=True)
        flattener.add(result)
        returned = set(map(id, flattener.leaves))
        flattener.add(effects)
        made = {id(e): e for e in flattener.leaves if id(e) not in older and backend.owns(e)}
        self._containers = [*given, *flattener.containers]
        self._stored = [each for key, each in made.items() if key not in returned]
        self._require_no_features(backend, list(made.values()))

    def _require_no_features(self, backend: Backend, made: list[Any]) -> None:
        """A caller may ask for the gradient of a stored array, whose share stays in the graph."""
        if not (autograd := backend.semantics.autograd):
            return
        nodes = {
            next(iter(autograd.history(e))) for e in filter(autograd.has_history, self._stored)
        }
        for each in filter(autograd.has_history, made if nodes else ()):
            _, *earlier = autograd.history(each)
            if not nodes.isdisjoint(earlier):
                reason = "it stores an array that needs gradients, and computes a result from that"
                raise refusal(Code.GRADIENTS, reason, "Store it detached, or return it")

    def release(self) -> Fallback | None:
        """Once nothing else is left of the capture but its tape."""
        if are_held := self._are_held():
            gc.collect()
            are_held = self._are_held()
        self._containers, self._stored = [], []
        if not are_held:
            return None
        reason = "a hook or a backward keeps a container of the call's, or an array that it stores"
        return Fallback(Code.GRADIENTS, reason, "Keep that in an object that outlives the call")

    def _are_held(self) -> bool:
        containers, stored = self._containers, self._stored
        own = {id(each) for each in (*containers, *map(namespace_of, containers), containers)}
        holders = gc.get_referrers(*containers) if containers else []
        if any(id(each) not in own and type(each) is not tuple for each in holders):
            return True
        return bool(stored) and any(type(each) is CellType for each in gc.get_referrers(*stored))
