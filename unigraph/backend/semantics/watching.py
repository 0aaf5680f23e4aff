"""How the core watches a framework's operators, in a warm-up and in a capture."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from unigraph.backend.host import Host
    from unigraph.backend.semantics.public_calls import Audit
    from unigraph.driver.protocol import KernelCall
    from unigraph.fusion.expression import Fusion
    from unigraph.fusion.operation import Operation


class Observer(Protocol):
    """The core's side of watching a call's operators."""

    capturing: bool
    needs_casts: bool
    """Whether autocast's cache has to stay on: the call may run compiled code, or write weights."""
    uses_libraries: bool
    """Set it for an operator that a library's switches, such as TF32, might affect."""

    uses_collectives: bool
    uses_extensions: bool
    """Set it for an operator whose kernel may be anyone's, also in a warm-up."""
    uses_wrappers: bool
    """Set it for an operator that is given a wrapper array. Report those that it runs in turn."""
    cast: set[int]
    """The memory of arrays that need gradients, and were cast where autocast would cache it."""
    tracks_gradients: bool
    """Set it for an operator that autograd records."""
    spent: set[Hashable]
    """Add each step of a history that a backward pass uses up."""
    is_blind: bool
    """Set it if memory is used or allocated that `operator` is not told of."""

    dispatched: int
    """Add 1 for each operator."""
    written: set[int]
    """Outside a capture, add the `memory_of` each array that an operator writes in place."""
    audit: Callable[[Audit], None] | None
    """If there is one, call it ahead of each operator that is no mere view."""

    host: Host | None
    """If there is one, hand it the reads and uploads that would otherwise be refused."""

    unmonitored: Callable[[], AbstractContextManager[object]]
    """Surround a trusted operator with it, to spare the core from watching the code inside."""

    @property
    def fusion(self) -> Fusion | None:
        """If there is one, tell it what trusted operators compute. It may do their work."""

    @property
    def is_in_body(self) -> bool:
        """Whether a loop's or a branch's body is being captured."""

    @property
    def reveals_capture(self) -> bool:
        """Whether a library that asks if a capture is running gets the truth, not eager's no."""

    def refuse_in_body(self, cause: str, remedy: str) -> None:
        """The operator about to run is right only if it runs exactly once. This raises."""

    def refuse(self, cause: str, remedy: str) -> None:
        """The operator about to run cannot be captured. In a capture, this raises."""

    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> AbstractContextManager[list[Any]]:
        """Surrounds an operator in a capture. Add its results to the list.

        A trusted one touches nothing else, and runs on whichever stream is current.
        """


class Watching:
    """The part of `Semantics` that surrounds a watched call."""

    dispatchers: tuple[str, ...] = ()
    """Those that only lead to `watch`. To save time, no backend is shown their code again."""
    native_packages: tuple[str, ...] = ()
    """Packages whose C code launches on the backend's current stream."""
    read_kernel: Callable[[KernelCall, int], Operation | None] | None = None
    """Lets operators that cannot be watched be fused: tells what a node on a device computes.

    The pool has to be an `ArenaPool`, whose route honours the recording's `lease`.
    """
    compiler_options: tuple[str, ...] = ()
    """Those of NVRTC's that a fused kernel needs, to compute as the framework's own do."""

    uploaders: Collection[CodeType] = ()
    """Its Python functions that upload in compiled code, where no operator can be watched."""

    def watch(self, observer: Observer) -> AbstractContextManager[object]:
        """Surrounds each warm-up call and each capturing call."""
        return self.watch_operators(observer)

    def watch_operators(self, observer: Observer) -> AbstractContextManager[object]:
        """Only watches, and changes nothing about how they run."""
        return nullcontext()

    def watch_host_traffic(
        self, refuse: Callable[[str, str], None]
    ) -> AbstractContextManager[object]:
        """For `explain`: also tell of the reads that no operator shows."""
        return nullcontext()

    def raw_access(self, names: Collection[str], packages: Collection[str]) -> str | None:
        """Say how a call on a host device may reach an array's memory unseen, if it may.

        `names` are those in its code, and `packages` the native libraries that it uses.
        """
        return None

    def uploads_constant(self, frame: FrameType) -> bool:
        """Whether this call of one of `uploaders` only makes a small array from host data."""
        return False

    def drawing_from(self, generators: Sequence[Any]) -> AbstractContextManager[object]:
        """Surrounds a capture, whose replays are to advance these owners of `device_random`."""
        return nullcontext()

    def trim_cache(self, device: int) -> None:
        """Before a function's first capture: free the allocator's cache, if that is large."""

    def emitting(self) -> AbstractContextManager[object]:
        """Surrounds a capture that runs operators again, through their `Target`s."""
        return nullcontext()

    def in_body(self) -> AbstractContextManager[object]:
        """Surrounds the capture of a loop's or a branch's body, which may run often, or never."""
        return nullcontext()

    def unwatched(self) -> AbstractContextManager[object]:
        """Surrounds the core's own look at arrays, in the middle of a watched call."""
        return nullcontext()

    def classify(self, error: BaseException, has_gradients: bool) -> tuple[str, str, bool] | None:
        """For an error in a capture: its cause, its remedy, and whether a retry may succeed."""
        return None

    def forget_errors(self) -> None:
        """Clear an error that another library's failed launch has left for the framework."""

    def uses_tf32(self, operators: Collection[str]) -> bool:
        """Return whether any of these operators, by name, would now round float32 to TF32."""
        return False

    def is_compiled(self, function: Any) -> bool:
        """Whether calling it runs other code than its source, which then cannot be seen to run."""
        return False

    def is_transformed(self) -> bool:
        """Whether the caller is a tracer or the like, which has to see the function run."""
        return False
