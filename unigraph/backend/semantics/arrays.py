"""How arguments and results are copied, viewed and padded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unigraph.driver.layout import Layout

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend


class Arrays:
    """The part of `Semantics` that makes arrays like the user's."""

    backend: Backend

    def restorer(self, array: Any) -> Callable[[], None]:
        """For `explain`: puts back all that can change about an array, but for its contents."""
        return lambda: None

    def is_parameter(self, array: Any) -> bool:
        return False

    def can_copy(self, array: Any) -> bool:
        """Whether `empty` and a copy of its memory make an array that behaves the same."""
        return True

    def view(self, base: Any, layout: Layout) -> Any:
        """Another array over `base`'s storage."""
        from unigraph.backend.array import Array

        return self.backend.adopt(Array(self.backend, layout, self.backend.storage(base)))

    def padded(self, array: Any, shape: tuple[int, ...], fill: float) -> Any:
        """A larger array that starts with this one; None to let the core make it."""
        return None

    def compact(self, array: Any) -> Any:
        """A copy without gaps, with its axes in the same order; None to let the core make one."""
        return None

    def row_major_copy(self, array: Any) -> Any:
        """One that gradients pass through; None to let the core make one that they do not."""
        return None
