"""Eager breaks: the modes that they run under, and who holds their arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from unigraph.backend.semantics.state import State

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend

Mover = Callable[[Mapping[int, Any]], None]
"""Takes, by the id of each lent array, the array whose memory it is to share from now on."""


class Breaks(State):
    """The part of `Semantics` for calls that run between two segments."""

    backend: Backend

    def local_modes(self) -> Hashable:
        """The modes that a function may switch around an eager call, and `under` can restore."""
        return ()

    def under(self, modes: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def fixed_modes(self) -> Hashable:
        """The modes that `under` cannot restore."""
        return self.modes()

    def unowned(self, array: Any) -> Any:
        """An array like this one that does not keep the memory allocated, where there can be."""
        from unigraph.backend.array import Array

        backend = self.backend
        if not backend.capabilities.foreign_memory:
            return array
        storage = backend.storage(array)._replace(owner=None)
        return backend.adopt(Array(backend, backend.layout(array), storage))

    def holders(self, array: Any) -> int:
        """A count that rises while something holds the array or a view of it."""
        return sys.getrefcount(array) + sys.getrefcount(self.backend.storage(array))

    def holder_counter(self, arrays: Sequence[Any]) -> Callable[[], list[int]]:
        """Such counts for results of `unowned`. Every replay asks: be quick."""
        return lambda: list(map(self.holders, arrays))

    def mover(self, lent: Sequence[Any], is_thorough: bool) -> Mover | None:
        """Return what moves these results of `unowned`, and all their views, to other memory.

        Return None if anything would go on using the old address. Unless `is_thorough`, leave out
        any search that takes as long as a garbage collection.
        """
        return None

    def drop_caches(self) -> None:
        """Let go of arrays that the framework holds only to save work."""

    def takes_workspace(self, operator: str) -> bool:
        """Whether an operator, by its name, makes each stream that it runs on hold much memory."""
        return False

    def is_operator(self, name: Any) -> bool:
        """Whether one of `split_ops` stands for anything."""
        return False

    def is_custom_operator(self, name: Any) -> bool:
        """Whether it stands for an operator whose kernel may be anyone's code, with any state."""
        return False

    def uses_only_arguments(self, function: Callable[..., Any]) -> bool:
        """Return whether an eager function is the library's, and reaches no array but its own.

        The caller's arrays then need no copying around it.
        """
        return False

    def splitting(
        self, names: Collection[Any], call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    ) -> AbstractContextManager[object]:
        """Hand `call` the operators that are named, and those that declare themselves eager."""
        return nullcontext()

    def wants_call(self, error: BaseException) -> bool:
        """Whether a capture's error may not come again, if `in_place_of` is asked for that call."""
        return False

    def in_place_of(self, callee: Any) -> Callable[..., Any] | None:
        """Return what a watched call is to call at a place where it has had such an error."""
        return None

    def is_split(self, value: object, names: Collection[Any]) -> bool:
        """Whether a value is, or defines, such an operator."""
        return False
