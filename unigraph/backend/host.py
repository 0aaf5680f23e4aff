"""What a backend may ask of the host in the middle of a watched call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np


class Host(Protocol):
    """The core's side. A warm-up makes each call and notes its result; a capture goes by that.

    Arguments may hold tracers, which stand for values that change from call to call.
    """

    traces_reads: bool
    """In a capture: whether `read_traced` is wanted. Clear it in a warm-up to rule that out."""
    has_tape: bool
    """Whether a backward will run after the call, when its tracers no longer can be fed."""
    draws: bool
    """Set it in a capture if a step draws random numbers, which a side exit has to take back."""

    def read(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: Sequence[Any] = (),
    ) -> Any:
        """An operator that waits for the device. Replays check its value, or its result's shape."""

    def read_traced(
        self, name: str, function: Callable[[Any], Any], array: Any, default: Any = None
    ) -> Any:
        """The same with a tracer for the value. `default` will do if no warm-up has seen one."""

    def saw_other_size(self, name: str, array: Any) -> bool:
        """Return whether the warm-up made this read only at other sizes, as a bucket's does."""

    def upload(self, source: np.ndarray[Any, Any], destination: Any) -> None:
        """Fill a new dense array with bytes that are the same at each call. A warm-up has none."""

    def feed(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_extra: bool = False,
        may_fuse: bool = False,
        may_raise: bool | None = None,
    ) -> Any:
        """An operator that takes tracers, whose values have no bearing on its result's layout.

        One that `is_extra` would not be called for plain values. One that `may_fuse` hands each
        number unchanged to one dispatched operator, and does nothing else with it.
        `may_raise` is whether other values could make it raise. With None, its dtypes decide.
        """

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A pure function of tracers, on the host."""

    def is_traced(self, value: object) -> bool: ...

    def specialized(self, value: Any) -> Any:
        """Arguments with plain values for their tracers, which then hold for every replay."""

    def require_unwritten(self, array: Any) -> None:
        """For an array that shares its memory with a host array, as only a rehearsal's can."""

    def note_scalars(self, scalars: Callable[[], object]) -> None:
        """Describes the next operator's arguments, other than its arrays."""
