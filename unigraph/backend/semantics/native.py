"""What the native launcher calls at each replay. Builtins are much the quickest here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from unigraph.backend.semantics.state import State
from unigraph.backend.semantics.watching import Watching
from unigraph.driver.layout import Extent, Layout

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend


class Native(Watching, State):
    """The part of `Semantics` that recognises a call without running Python."""

    backend: Backend

    def mode_probes(
        self, uses_libraries: bool, names: Collection[str]
    ) -> Sequence[Callable[[], object]]:
        """Together they tell what `modes` and `is_transformed` do.

        Switches may be left out that neither the graph's operators nor the code's `names` concern.
        """
        return self.modes, self.is_transformed

    def layout_getter(self) -> Callable[[Any], tuple[Any, ...]] | None:
        """Gives an array's address, then the rest of its layout. None to use DLPack's C table."""
        return self.backend.layout

    def array_probes(self, array: Any, is_argument: bool) -> Sequence[Any]:
        """Callables or descriptors for what matters about an array besides its layout."""
        return ()

    def flag_offsets(self, array: Any) -> Sequence[int]:
        """Of a pointer in the object, and then of some words behind that pointer.

        An array of its type that has the same words gives the same answers to the probes.
        """
        return ()

    def footprint(self, array: Any) -> Sequence[Extent]:
        """Host memory, in whole words: while that is as it was, so is the array's fingerprint.

        The ranges are compared in order, so one may hold the pointer to a later one.
        """
        return ()

    def allocator(self, like: Any, layout: Layout) -> Callable[[], Any] | None:
        """A quick way to make arrays of a dense layout."""
        return None
