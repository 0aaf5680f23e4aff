"""What `explain` needs in order to undo its calls."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from unigraph import portable
from unigraph.backend import Array, Extent, Layout
from unigraph.backend.memory import Ranges
from unigraph.runner.probe import GuardSet, Placement


class Backup:
    """Copies of the blocks that calls write, from before the first write."""

    def __init__(self, place: Placement, arguments: Sequence[Any], guards: GuardSet) -> None:
        backend, self._place, self._guards, self._mark = place.backend, place, guards, guards.mark()
        semantics = backend.semantics
        given = self._own(arguments)
        reached = self._own([each.array for each in guards.arrays])
        owners = [*guards.gradient_owners, *filter(semantics.requires_gradient, given)]
        leaves = [a for a in owners if semantics.autograd and not semantics.autograd.has_history(a)]
        blocks = map(
            backend.storage, (*given, *reached, *self._own([each.grad for each in leaves]))
        )
        self._blocks = {each.extent: each for each in blocks}
        self._memory = Ranges(self._blocks)
        self._copies: dict[Extent, tuple[Array, Array]] = {}
        self._for_state = list(map(semantics.restorer, reached))
        self._for_arguments = list(map(semantics.restorer, given))
        self._for_arguments += (
            partial(np.copyto, each, each.copy())
            for each in arguments
            if isinstance(each, np.ndarray) and each.flags.writeable
        )
        for array in given if backend.capabilities.watches_operators else (*given, *reached):
            self.save(backend.layout(array).extent)

    def _own(self, values: Sequence[Any]) -> list[Any]:
        backend, found = self._place.backend, []
        for value in filter(backend.owns, values):
            with suppress(TypeError, RuntimeError):  # one with no plain layout is a blocker
                found += [value] * (backend.layout(value).device == self._place.device)
        return found

    def save(self, extent: Extent) -> None:
        if not self._memory.overlaps(extent):
            return
        backend, device = self._place
        for block in [each for each in self._blocks if each.overlaps(extent)]:
            original = Array(backend, Layout.of_bytes(block, device), self._blocks.pop(block))
            self._copies[block] = original, portable.empty(like=original)
            portable.copy(self._copies[block][1], original)

    def differs(self, extent: Extent) -> bool:
        for block, arrays in self._copies.items():
            if block.overlaps(extent):
                part = slice(max(extent.start - block.start, 0), extent.stop - block.start)
                now, then = (portable.to_numpy(each)[part] for each in arrays)
                if (now != then).any():
                    return True
        return False

    def restore(self) -> None:
        """Enough for another call. What first use has set up stays."""
        for original, copy in reversed(self._copies.values()):
            portable.copy(original, copy)
        for restore in self._for_arguments:
            restore()

    def restore_all(self) -> None:
        self.restore()
        for restore in self._for_state:
            restore()
        self._guards.restore(self._mark)
