"""Numbers and host arrays that change from call to call, and share one graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from unigraph.backend.semantics.breaks import Breaks

if TYPE_CHECKING:
    from unigraph.backend.contract import Storage
    from unigraph.backend.host import Host


class HostValues(Breaks):
    """The part of `Semantics` that hands tracers to the framework's operators."""

    def tracer_members(self, host: Host) -> Mapping[str, object]:
        """The methods that a tracer needs, for the framework to hand it its operators."""
        return {}

    def watch_host_values(self, host: Host) -> AbstractContextManager[object]:
        """Surrounds a capture that traces what it reads, or has host arrays among its arguments."""
        return nullcontext()

    def stand_ins(self, host: Host) -> Mapping[int, object]:
        """By id: what to put in the user's globals for functions that would refuse a tracer."""
        return {}

    def with_output(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """A form of a fed operator that takes an array for its result first, and saves a copy."""
        return None

    def may_refuse(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """Whether an operator that runs between segments could raise, given other values."""
        return True

    def reads_item(self, function: Callable[..., Any]) -> bool:
        """Whether it only gives the one element of its array, as a Python number."""
        return False

    def scalar_of(self, array: Any, function: Callable[..., Any]) -> Any:
        """Read the one real number that a function would take of an array, if there is one.

        The function is `float`, `int`, `format`, one of `math`'s, or `getitem` for an index.
        """
        return None

    def copier(self, array: Any) -> Callable[[Any], Any] | None:
        """Return what makes a copy for a host call, which prints as the array does; or None."""
        return None

    def operator_modes(self) -> Hashable:
        """The local modes that matter to one operator on arrays that need no gradients."""
        return self.local_modes()

    def has_moved(self, storage: Storage) -> bool:
        """Whether the owner has let go of that memory, with no operator to show for it."""
        return False
