"""What `graphed` needs of a framework to replay a forward pass and its backward."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Link(NamedTuple):
    """What ties one replayed forward pass to its backward."""

    inputs: Sequence[Any]
    """The caller's arrays, for the leaves that `Tape.close` chose."""
    saved: Sequence[Any]
    """Arrays that the backward reads in place, and that must not change before it."""
    copies: Sequence[tuple[Any, Any]]
    """The tape's own copy of each argument that the backward reads, and that argument."""
    backward: Callable[..., Sequence[Any]]
    """`Tape.differentiate`, graphed. A tape may wrap it for its own nodes."""
    eagerly: Callable[[str], AbstractContextManager[object]]
    """Surrounds any other use of the tape, as for a double backward. It takes the reason."""
    lease: list[object]
    """Keeps the tape's values from being overwritten. Empty it when no backward can follow."""


class Tape(Protocol):
    """The history of one captured forward pass. After a replay, it holds that call's values."""

    def recording(self, stand_ins: Sequence[Any]) -> AbstractContextManager[object]:
        """Surround the call, which sees these in place of the arrays that need gradients."""

    def close(self, outputs: Sequence[Any], leaves: Sequence[Any], names: Set[str]) -> list[int]:
        """Return which leaves the outputs depend on. `names` are those that the call's code uses.

        Raise `UnsupportedError` if the tape cannot be reused.
        """

    def saves(self, array: Any) -> bool: ...

    def differentiate(self, gradients: tuple[Any, ...], *options: Any) -> tuple[Any, ...]:
        """Run the backward, and keep the tape. None stands for no gradient, on both sides.

        Only the tape itself reads the results, so each may be any nest of arrays. `options` are
        the plain values, if any, that it has passed to `Link.backward`.
        """

    def attach(self, outputs: Sequence[Any], link: Link) -> Sequence[Any]:
        """A replay's outputs, with a history."""


class Autograd(Protocol):
    """A leaf's gradient is its `grad` attribute."""

    def tape(self) -> Tape: ...

    def kind(self, array: Any) -> Hashable:
        """Return what, besides its values, decides how an array's gradient is computed."""

    def leaf(self, array: Any, like: Any) -> Any:
        """Return an array over the same memory that needs gradients, and has no history or hooks.

        It is of the kind of `like`, unless that has a history.
        """

    def with_history(self, leaf: Any) -> Any:
        """An array over the same memory that is no leaf, and passes its gradient on to `leaf`."""

    def retains_gradient(self, array: Any) -> bool:
        """Whether an array that is no leaf has been told to keep its gradient."""

    def retain_gradient(self, array: Any) -> None:
        """Tell it so. For a leaf this does nothing."""

    def detached(self, array: Any) -> Any: ...

    def family(self, array: Any) -> int:
        """The same for arrays that are views to autograd, so that a write to one joins them all."""

    def has_history(self, array: Any) -> bool: ...

    def history(self, array: Any) -> Iterable[Hashable]:
        """The steps that led to an array, as `Observer.spent` has them."""

    def before_backward(self, array: Any, callback: Callable[[], None]) -> None:
        """Have each backward call back as it gets to an array that has a history."""

    def note_borrowed(self, array: Any) -> None:
        """Keep tapes from reading an array again after their forward: a replay may overwrite it."""

    def obstacle(self) -> str | None:
        """Why autograd's operators cannot be replayed for this caller, if they cannot."""
