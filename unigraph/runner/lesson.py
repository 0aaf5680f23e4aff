"""What a warm-up call shows of its eager calls and gradients, which a capture then relies on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Backend
from unigraph.capture.breaks import EagerCall, name_of
from unigraph.capture.outcome import Given, New, Outcome, Value
from unigraph.location import is_library
from unigraph.runner import cells
from unigraph.runner.breaks import is_kept
from unigraph.runner.records import Change
from unigraph.runner.report import Blocker
from unigraph.runner.state import Snapshot
from unigraph.values import is_plain_type, same

MOVING_REMEDY = "Update device arrays in place, and keep counters and host random numbers outside"


class Foreseen(NamedTuple):
    name: str
    outcome: Outcome
    held: list[int]
    """The result's new arrays that something else holds too, by position."""


@dataclass
class Lesson:
    breaks: list[Foreseen] = field(default_factory=list)
    is_differentiable: bool = False


def with_history(
    backend: Backend, leaves: Collection[Any], older: Collection[int], spent: set[Hashable]
) -> tuple[list[Any], list[Any]]:
    """A result's new arrays that have a history: those still usable, and those used up."""
    autograd = backend.semantics.autograd
    live: dict[int, Any] = {}
    dead: dict[int, Any] = {}
    for leaf in leaves:
        if autograd and id(leaf) not in older and autograd.has_history(leaf):
            is_spent = spent and not spent.isdisjoint(autograd.history(leaf))
            (dead if is_spent else live)[id(leaf)] = leaf
    return list(live.values()), list(dead.values())


class Scout:
    """Makes the eager calls of a warm-up, and notes what a replay of them would get wrong."""

    def __init__(self, state: Snapshot, backend: Backend, in_place: Collection[Any]) -> None:
        self.lesson = Lesson()
        self.mark = state.mark()
        self.moved: Change | None = None
        self._blocker: Blocker | None = None
        self._state, self._backend = state, backend
        self._modes = backend.semantics.fixed_modes()
        semantics, arrays = backend.semantics, (*in_place, *(each.array for each in state.arrays))
        autograd = semantics.autograd
        self._histories = [
            (each, semantics.version(each))
            for each in arrays
            if autograd and semantics.gradients_enabled() and autograd.has_history(each)
        ]
        self._enclosed: list[tuple[str, Callable[[], Any], Any]] = []

    def blocker(self) -> Blocker | None:
        """Once the call has ended."""
        for name, get, value in self._enclosed:
            if not same(value, get()):
                self._object(name, "encloses a variable that is rebound", "Pass it as an argument")
        if any(self._backend.semantics.version(each) != old for each, old in self._histories):
            return Blocker(
                "it adds to the history of an array that outlives the call",
                "Detach what it writes there, or return that and add it outside",
            )
        return self._blocker

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        backend, state = self._backend, self._state
        try:
            call = EagerCall(function, args, kwargs, backend, state.ids, opens_objects=True)
        except (TypeError, RuntimeError):
            self._object(name_of(function), "takes an array with no plain layout", "Make it dense")
            return function(*args, **kwargs)
        self._before(call)
        mark, counts = state.mark(), self._count_holders(call)
        box = [call()]  # whether a variable adds to a reference count varies with the interpreter
        # It may draw host random numbers, since it runs at every replay.
        drawn = {each.cell: each for each in state.mark() if each.cell.kind == "host_random"}
        self.mark = [drawn.get(each.cell, each) for each in self.mark]
        if any(each.change() for each in mark if each.cell.kind == "gradient"):
            self._object(call.name, "sets gradients", "Do that outside it")
        try:
            outcome = Outcome(backend, box[0], call.arrays, state.ids)
        except (TypeError, RuntimeError):
            self._object(call.name, "returns an array with no plain layout", "Make it dense")
        else:
            self._after(call, outcome, box, counts)
        return box[0]

    def _count_holders(self, call: EagerCall) -> list[int]:
        """State may be kept freely, since replays do not overwrite it."""
        is_state, holders = self._state.memory.overlaps, self._backend.semantics.holders
        return [holders(each.array) for each in call.operands if not is_state(each.layout.extent)]

    def _object(self, name: str, cause: str, remedy: str) -> None:
        self._blocker = self._blocker or Blocker(f"the eager function {name} {cause}", remedy)

    def _before(self, call: EagerCall) -> None:
        state = self._state
        if not self.moved:  # a replay would not set what the function has set for this call
            self.moved = state.drawn_since(self.mark) if state.holds() else state.change()
        if self._backend.semantics.fixed_modes() != self._modes:
            self._object(call.name, "runs under other library switches", "Set them inside it")
        if not self._is_lasting(call.function, call.name):
            self._object(call.name, "encloses values of this call", "Pass them as arguments")
        for leaf in call.leaves:
            if not (self._backend.owns(leaf) or self._is_lasting(leaf, call.name)):
                self._object(
                    call.name,
                    f"takes a {type(leaf).__name__} that is made at each call",
                    "Pass device arrays, plain values and objects that outlive the call",
                )

    def _after(self, call: EagerCall, outcome: Outcome, box: list[Any], counts: list[int]) -> None:
        backend, state, name = self._backend, self._state, call.name
        semantics = backend.semantics
        if call.changed_containers() or call.moved_arrays():
            self._object(name, "reshapes an argument, or changes a container", "Return new arrays")
        returns_argument = any(isinstance(source, Given) for source in outcome.sources)
        if not returns_argument and is_kept(partial(self._count_holders, call), counts, semantics):
            self._object(name, "keeps an array that it is given", "Keep a copy of it")
        leaves = outcome.take_apart(box[0])[1]
        if semantics.gradients_enabled() and any(
            backend.owns(each) and id(each) not in state.ids and semantics.requires_gradient(each)
            for each in (*call.arrays, *leaves)
        ):
            self._object(name, "takes or returns an array that needs gradients", "Detach it")
        held = []
        for at, source in enumerate(outcome.sources):
            if isinstance(source, Value) and not self._is_lasting(source.value, name):
                kind = type(source.value).__name__
                self._object(name, f"returns a {kind}", "Return device arrays and plain values")
            elif isinstance(source, New) and source.layout.nbytes:
                alone = [backend.empty((1,), "uint8", source.layout.device, leaves[at])]
                ours = 1  # the box, or the result's container
                if semantics.holders(leaves[at]) > semantics.holders(alone[0]) + ours:
                    held.append(at)
        self.lesson.breaks.append(Foreseen(name, outcome, held))

    def _is_lasting(self, value: Any, name: str) -> bool:
        """Whether a replay may use this very object, where its call would make another."""
        kind: type = type(value)
        if id(value) in self._state.ids or id(value) in self._state.eager_functions:
            return True
        if is_plain_type(kind) or issubclass(kind, type | ModuleType):
            return True
        if self._backend.semantics.is_operator(value if callable(value) else ""):
            return True
        parts: list[Any]
        if kind is tuple:
            parts = list(value)
        elif kind is partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif kind in (MethodType, BuiltinFunctionType):
            parts = [value.__self__]
        elif kind is FunctionType and is_library(value.__globals__.get("__name__")):
            parts = [vars(value).get("__wrapped__")]
        elif kind is FunctionType:
            getters = [cells.closure("", cell).get for cell in value.__closure__ or ()]
            self._enclosed += ((name, get, get()) for get in getters)
            parts = [get() for get in getters if get() is not value]
            parts += (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        else:
            return (
                callable(value) and is_library(kind.__module__) and not hasattr(value, "__dict__")
            )
        return all(self._is_lasting(part, name) for part in parts)


def without_spent_history(backend: Backend, result: Any, state: Snapshot, dead: list[Any]) -> Any:
    """As a replay gives it. The history would also tie the next capture to this call's stream."""
    autograd = backend.semantics.autograd
    assert autograd
    flattener = trees.Flattener(closed=state.ids, objects=True)
    form = flattener.add(result)
    detached = {id(array): autograd.detached(array) for array in dead}
    return trees.rebuild(form, [detached.get(id(leaf), leaf) for leaf in flattener.leaves])
