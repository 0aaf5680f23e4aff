"""The state of a framework that a graph depends on, and that guards have to check."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from unigraph.driver.layout import Extent

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend, Storage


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
    peek: Callable[[], Any] | None = None
    """A quicker `get`, which may raise once the state has changed."""
    footprint: Callable[[], Sequence[Extent]] = tuple
    """Quicker still: as `Semantics.footprint`, for the value."""
    needs_name: str = ""
    """For a `value` of `cells_of` that is dear to check: it counts only if some code names this."""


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
    names: tuple[str, ...] = ()
    """The names of the object and its code. If set, `advice` needs a fallback that has one."""


class State:
    """The part of `Semantics` that finds modes, generators and other hidden state."""

    backend: Backend

    machinery: tuple[str, ...] = ()
    """Prefixes of the framework's modules, such as "cupy.", whose own state changes no result."""
    compilers: tuple[str, ...] = ()
    """Those whose callees guard nothing either."""
    patchable: tuple[type, ...] = ()
    """Classes of the machinery whose methods are guarded all the same, as programs replace them."""
    effectful: Mapping[str, Cell | None] = MappingProxyType({})
    """Prefixes of its Python functions that have effects, such as "torch.serialization.".

    With a cell, they have them only while that is true. The rest of the framework counts as pure.
    A class in C may be listed too, by its whole name.
    """
    array_properties: Mapping[str, Callable[[Any], object]] = MappingProxyType({})
    """What is guarded of an array only if the user's code names it, such as a count of writes."""

    def modes(self) -> Hashable:
        """The global settings that change what operators do."""
        return ()

    def mode_restorer(self) -> Callable[[], None]:
        """Return a function that sets the `local_modes` back to what they are now."""
        return lambda: None

    def is_distributed(self) -> bool:
        """Return whether this process is one of several ranks, which have to capture alike."""
        return False

    def fingerprint(self, array: Any) -> Hashable:
        """Changes when the array is moved, reshaped or retyped. Every call asks: be quick."""
        return self.backend.layout(array)

    def restore_flags(self, array: Any, fingerprint: Any) -> None:
        """Set an array's flags, such as the need for gradients, as in an earlier fingerprint."""

    def vacate(self, storage: Storage) -> None:
        """Free the memory that a discarded capture has given to a storage which had none."""

    def global_cells(self, device: int) -> list[Cell]:
        return []

    def cells_of(self, value: object) -> list[Cell]:
        """State that an object keeps where attributes do not show it."""
        return []

    def class_cells(self, kind: type) -> list[Cell]:
        """The settings that matter only to a call which can reach this class."""
        return []

    def needs_of(self, value: object) -> Needs | None:
        return None

    def host_view(self, value: object) -> np.ndarray[Any, Any] | None:
        """The memory of one of the framework's host arrays."""
        return None

    def is_host_array(self, value: object) -> bool:
        """Whether it is a plain array on the host, which the backend does not own."""
        return type(value) is np.ndarray and not value.dtype.hasobject
