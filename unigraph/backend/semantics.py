"""What `graphed` has to know about a framework. The defaults suit one that has only arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType, MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from unigraph.driver.layout import Extent, Layout

if TYPE_CHECKING:
    from unigraph.backend.autograd import Autograd
    from unigraph.backend.contract import Backend, Storage
    from unigraph.backend.host import Host
    from unigraph.driver.protocol import KernelCall
    from unigraph.fusion.expression import Fusion
    from unigraph.fusion.operation import Operation


class Cell(NamedTuple):
    """A piece of state that is not an attribute or an item.

    A `value` is guarded. A `gradient`, and what only a `backward` reads, count only if the
    function may use gradients.
    `host_random` must not move during a call. `device_random` moves with each replay.
    """

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object] | None = None
    kind: Literal["value", "gradient", "backward", "host_random", "device_random"] = "value"
    scramble: Callable[[], object] | None = None
    """Gives a random state an unguessable value, against which any reseeding shows."""
    peek: Callable[[], Any] | None = None
    """A quicker `get`, which may raise once the state has changed."""
    footprint: Callable[[], Sequence[Extent]] = tuple
    """Quicker still: as `Semantics.footprint`, for the value."""


class Needs(NamedTuple):
    """What an object within a function's reach asks of `graphed`."""

    advice: str = ""
    """A remedy to add if the function cannot be graphed."""
    eager_calls: int = 0
    """How many must come before the first capture."""
    whole_step: str = ""
    """Why a forward pass cannot be replayed without its backward."""
    never: str = ""
    """Why no capture should even be tried."""
    scratch: frozenset[str] = frozenset()
    """Attributes that it rebuilds at each call, from state that is guarded anyway."""
    eager_methods: tuple[str, ...] = ()
    """Those that cannot be captured. Each call of one becomes an eager break."""
    moves: tuple[tuple[dict[str, Any], str], ...] = ()
    """The dicts and keys of the numbers that those methods may change."""
    spare_methods: tuple[str, ...] = ()
    """Those that become eager breaks only if the function cannot be graphed otherwise."""


class Observer(Protocol):
    """The core's side of watching a call's operators."""

    capturing: bool
    uses_libraries: bool
    """Set it for an operator that a library's switches, such as TF32, might affect."""

    uses_collectives: bool
    uses_extensions: bool
    """Set it for an operator whose kernel may be anyone's, also in a warm-up."""
    tracks_gradients: bool
    """Set it for an operator that autograd records."""
    spent: set[Hashable]
    """Add each step of a history that a backward pass uses up."""
    is_blind: bool
    """Set it if memory is used or allocated that `operator` is not told of."""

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

    def reveals_capture(self) -> bool:
        """Return whether to tell the truth to a library that asks if a capture is running.

        If not, answer as in an eager call, so that the library takes its eager path.
        """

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


class Semantics:
    autograd: Autograd | None = None
    """Without it, calls that need gradients run eagerly."""
    machinery: tuple[str, ...] = ()
    """Prefixes of the framework's modules, such as "cupy.", whose own state changes no result."""
    compilers: tuple[str, ...] = ()
    """Those whose callees guard nothing either."""
    dispatchers: tuple[str, ...] = ()
    """Those that only lead to `watch`. To save time, no backend is shown their code again."""
    native_packages: tuple[str, ...] = ()
    """Packages whose C code launches on the backend's current stream."""
    array_properties: Mapping[str, Callable[[Any], object]] = MappingProxyType({})
    """What is guarded of an array only if the user's code names it, such as a count of writes."""
    read_kernel: Callable[[KernelCall, int], Operation | None] | None = None
    """Lets operators that cannot be watched be fused: tells what a node on a device computes.

    The pool has to be an `ArenaPool`, whose route honours the recording's `lease`.
    """
    compiler_options: tuple[str, ...] = ()
    """Those of NVRTC's that a fused kernel needs, to compute as the framework's own do."""

    uploaders: Collection[CodeType] = ()
    """Its Python functions that upload in compiled code, where no operator can be watched."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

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

    # What a graph depends on

    def modes(self) -> Hashable:
        """The global settings that change what operators do."""
        return ()

    def fingerprint(self, array: Any) -> Hashable:
        """Changes when the array is moved, reshaped or retyped. Every call asks: be quick."""
        return self.backend.layout(array)

    def global_cells(self, device: int) -> list[Cell]:
        return []

    def cells_of(self, value: object) -> list[Cell]:
        """State that an object keeps where attributes do not show it."""
        return []

    def needs_of(self, value: object) -> Needs | None:
        return None

    def host_view(self, value: object) -> np.ndarray[Any, Any] | None:
        """The memory of one of the framework's host arrays."""
        return None

    def is_host_array(self, value: object) -> bool:
        """Whether it is a plain array on the host, which the backend does not own."""
        return type(value) is np.ndarray and not value.dtype.hasobject

    # Values that change from call to call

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

    def reads_item(self, function: Callable[..., Any]) -> bool:
        """Whether it only gives the one element of its array, as a Python number."""
        return False

    def operator_modes(self) -> Hashable:
        """The local modes that matter to one operator on arrays that need no gradients."""
        return self.local_modes()

    def has_moved(self, storage: Storage) -> bool:
        """Whether the owner has let go of that memory, with no operator to show for it."""
        return False

    # Arguments and results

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

    # Eager breaks

    def local_modes(self) -> Hashable:
        """The modes that a function may switch around an eager call, and `under` can restore."""
        return ()

    def under(self, modes: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def fixed_modes(self) -> Hashable:
        """The modes that it cannot."""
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

    def drop_caches(self) -> None:
        """Let go of arrays that the framework holds only to save work."""

    def takes_workspace(self, operator: str) -> bool:
        """Whether an operator, by its name, makes each stream that it runs on hold much memory."""
        return False

    def is_operator(self, name: Any) -> bool:
        """Whether one of `split_ops` stands for anything."""
        return False

    def splitting(
        self, names: Collection[Any], call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    ) -> AbstractContextManager[object]:
        """Hand `call` the operators that are named, and those that declare themselves eager."""
        return nullcontext()

    def is_split(self, value: object, names: Collection[Any]) -> bool:
        """Whether a value is, or defines, such an operator."""
        return False

    # For the native launcher, which calls these at each replay: prefer builtins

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

    # Gradients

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
