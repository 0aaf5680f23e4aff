"""What the core asks about gradients. `unigraph.backend.autograd` is how it replays them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from unigraph.backend.autograd import Autograd


class Gradients:
    """The part of `Semantics` for a framework with automatic differentiation."""

    autograd: Autograd | None = None
    """Without it, calls that need gradients run eagerly."""
    worker_tests: ClassVar[list[Callable[[FrameType, int], bool]]] = []
    """Add one if the framework calls Python on threads of its own, which a capture may wait for.

    It takes the calling thread's outermost frame, and the native id of the thread that captures. It
    returns whether the first may work for the second.
    """

    def gradients_enabled(self) -> bool:
        return False

    def requires_gradient(self, array: Any) -> bool:
        return False

    def uses_gradients(self, value: object) -> bool:
        """Whether an object, such as an optimizer, reads its arrays' gradients."""
        return False

    def exchanged(self, pairs: Sequence[tuple[Any, Any]]) -> AbstractContextManager[object] | None:
        """For a while, gives each array the insides of its stand-in. None if it cannot."""
        return None

    def keeping_sums(self) -> AbstractContextManager[object]:
        """Surround captures, so that they do not change how other code's gradients are summed."""
        return nullcontext()

    def with_stale_cast(self, weights: Sequence[Any]) -> Any:
        """Return a weight that has changed since autocast cached its cast, or None."""
        return None

    def cast_hazard(self, weights: Sequence[Any]) -> Callable[[], str | None] | None:
        """Return a cheap check that no cached cast has become stale, if any of these has one."""
        return None

    def has_hooks(self, array: Any) -> bool:
        """Whether anything is to happen when the array's gradient is computed."""
        return False

    def watch_backward(self, arrays: Sequence[Any]) -> AbstractContextManager[list[Any]]:
        """Gives a list, which grows if a backward reaches a leaf, or goes on past another array."""
        return nullcontext([])

    def version(self, array: Any) -> int:
        """The count of writes, by which autograd notices that a saved array has changed."""
        return 0

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Raise the arrays' versions."""
