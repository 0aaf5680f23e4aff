"""What `explain` needs in order to undo its calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.backend import Extent, backend_of
from unigraph.backend.memory import Ranges
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.backend.wrappers import is_wrapper, unwrap
from unigraph.runner.probe import GuardSet, Placement, Snapshot


def _restorer(array: Any) -> Callable[[], None]:
    return backend_of(array).semantics.restorer(array)


class Backup:
    """Copies of the blocks that calls write, from before the first write."""

    def __init__(self, place: Placement, arguments: Sequence[Any], guards: GuardSet) -> None:
        backend, self._place, self._guards, self._mark = place.backend, place, guards, guards.mark()
        semantics = backend.semantics
        given = self._own(arguments)
        reached = self._own([each.array for each in guards.arrays])
        owners = [
            *guards.gradient_owners,
            *filter(semantics.requires_gradient, filter(backend.owns, given)),
        ]
        leaves = [a for a in owners if semantics.autograd and not semantics.autograd.has_history(a)]
        arrays = (*given, *reached, *self._own([each.grad for each in leaves]))
        blocks = (Operand.of(each).storage for each in arrays)
        self._blocks = {each.extent: each for each in blocks}  # held, so that none is reused
        self._memory, self._unsaved = Ranges(self._blocks), set(self._blocks)
        self.snapshot = Snapshot(*place)
        self._for_state = list(map(_restorer, reached))
        self._for_arguments = list(map(_restorer, given))
        self._for_arguments += (
            partial(np.copyto, each, each.copy())
            for each in arguments
            if isinstance(each, np.ndarray) and each.flags.writeable
        )
        is_seen = backend.capabilities.watches_operators and not guards.usage.guests
        for array in given if is_seen else (*given, *reached):
            self.save(Operand.of(array).layout.extent)

    def _own(self, values: Sequence[Any]) -> list[Any]:
        found, flattener = [], trees.Flattener(unwrap=unwrap)
        for value in filter(find_owner, values):
            flattener.add(value)
        for value in filterfalse(is_wrapper, flattener.leaves):
            with suppress(TypeError, RuntimeError):  # one with no plain layout is a blocker
                _, owner, layout = Operand.of(value)
                found += [value] * self._place.admits(Placement(owner, layout.device))
        return found

    def save(self, extent: Extent) -> None:
        """Save each block that an extent overlaps, unless that has been done."""
        if self._memory.overlaps(extent):
            blocks = [each for each in self._unsaved if each.overlaps(extent)]
            self._unsaved.difference_update(blocks)
            self.snapshot.add(blocks)

    def restore(self) -> None:
        """Enough for another call. What first use has set up stays."""
        self.snapshot.restore()
        for restore in self._for_arguments:
            restore()

    def restore_all(self) -> None:
        self.restore()
        for restore in self._for_state:
            restore()
        self._guards.restore(self._mark)
