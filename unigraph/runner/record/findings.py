"""What a warm-up has found out about a call. A capture has no real values, and goes by this."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from unigraph.capture.outcome import New, Outcome
from unigraph.runner.autograd.second_order import SecondOrder
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import Site


class Returned(NamedTuple):
    """What a host call returned."""

    site: Hashable
    example: Any = None
    kind: type | None = None
    """The result's class, if it is an object of which no example is kept, such as a file."""
    lock: Any = None
    """The lock that the call takes or releases, if any."""
    keeps_arguments: bool = False


class EagerResult(NamedTuple):
    """What an eager function returned. A capture makes no such call, and goes by this."""

    name: str
    outcome: Outcome
    held: list[int]
    """The result's new arrays that something else holds too, by position."""
    moved: frozenset[int] = frozenset()
    """The carried slots that the function has changed, or says it may, by position."""
    reached: frozenset[int] = frozenset()
    """Those that it could reach. For an eager method, that is all that it is taken to read."""
    is_method: bool = False
    """Whether its reach is all that it uses, as for an eager method and most host calls."""
    returned: Returned | None = None
    """What a host call returned. None for an eager function."""
    echoes: frozenset[int] = frozenset()
    """The tuples and containers that it was given and returned, as `echoes_in` numbers them."""


class HostFindings(NamedTuple):
    """What a call has read from the device, and uploaded to it."""

    outcomes: Mapping[Site, Sequence[Outcome]] = MappingProxyType({})
    uploads: frozenset[int] = frozenset()
    """A digest of each."""
    reads_numbers: bool = False
    may_be_traced: bool = True

    @property
    def reads(self) -> int:
        return sum(map(len, self.outcomes.values()))

    def shapes(self) -> dict[tuple[Site, int], object]:
        """Return the shapes of each read's new arrays, by its site and its number there."""
        return {
            (site, at): [each.layout.shape for each in outcome.sources if type(each) is New]
            for site, outcomes in self.outcomes.items()
            for at, outcome in enumerate(outcomes)
        }


@dataclass(frozen=True)
class Findings:
    breaks: tuple[EagerResult, ...] = ()
    host: HostFindings = HostFindings()  # noqa: RUF009
    mutations: tuple[Change, ...] = ()
    """What it did to Python's state."""
    rebound: tuple[Slot, ...] = ()
    """The slots that it rebound or added to, if that is all that it did to Python's state."""
    moved_by_methods: tuple[Slot, ...] = ()
    """Those that its eager methods may change at any call, and that are not carried."""
    may_edit: bool = False
    """Whether a replay can repeat changes to the containers among its arguments."""
    is_differentiable: bool = False
    second_order: SecondOrder | None = field(default=None, compare=False)
    tracks_gradients: bool = False
    """Whether autograd recorded any operator, even a mere cast for autocast."""
    needs_gradients: bool = False
    """Whether the call set gradients or used up a history, or its results await a backward."""
    uses_extensions: bool = False
    """Whether it ran operators whose kernels may be anyone's."""
    uses_wrappers: bool = False
    """Whether it can reach a wrapper array, or gave one to an operator."""
    written: Set[int] = field(default=frozenset(), compare=False)
    """The memory that its operators wrote in place. See `Semantics.memory_of`."""
    has_drawn: bool = False
    """Whether it drew random numbers on the device."""
    operators: int = 0
    """How many it ran."""
    hooks: int = 0
    """The generation of the hooks that it was made with."""

    @property
    def host_calls(self) -> list[Returned]:
        return [each.returned for each in self.breaks if each.returned]
