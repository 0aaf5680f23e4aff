"""Makes the eager calls of a warm-up, and notes what a replay of them would get wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from unigraph import trees
from unigraph.backend import Backend
from unigraph.backend.memory import Ranges
from unigraph.capture.breaks import EagerCall, name_of
from unigraph.capture.outcome import Given, New, Outcome, Value
from unigraph.location import is_library
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards import cells
from unigraph.runner.guards.eager_reach import EagerReach
from unigraph.runner.guards.guard import Change, ValueGuard
from unigraph.runner.guards.recognition import compares_tuples
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.watch import Watch
from unigraph.runner.record.findings import EagerResult
from unigraph.runner.replay.breaks import ListedStep
from unigraph.runner.replay.echoes import echoes_in
from unigraph.runner.replay.holders import is_kept
from unigraph.runner.state.rebinding import is_within
from unigraph.values import BOUND_TYPES, is_plain_type, same


class BreakTracer:
    def __init__(self, watch: Watch, backend: Backend, device: int, slots: list[Slot]) -> None:
        self.results: list[EagerResult] = []
        self.moves: list[Slot] = []
        """What the eager methods that were called may change."""
        self.touched: set[int] = set()
        """The ids of all that eager methods and host calls could reach by themselves."""
        self.given: set[int] = set()
        """Those of the containers that they were given."""
        self._kept: list[tuple[str, Any, object]] = []
        self._slots = slots
        self.moved: Change | None = None
        """What the function had changed by the time of an eager call."""
        self.reach = EagerReach(watch.walk.guards, backend, device)
        self.early_gradients: int | None = None
        """How many gradients were known of by the first eager call."""
        self._fallback: Fallback | None = None
        self._watch, self._guards, self._backend = watch, watch.walk.guards, backend
        self._modes = backend.semantics.fixed_modes()
        self._enclosed: list[tuple[str, Callable[[], Any], Any]] = []
        self._memory = 0, Ranges()
        self._echoes: dict[int, str] = {}  # the function that returned each echo, by the echo's id

    def fallback(self, arguments: Collection[int], left: Any) -> Fallback | None:
        """Return why the ended call's eager functions rule out a graph, if they do.

        `arguments` has the ids of the call's containers and tuples, and `left` has its result
        and its effects.
        """
        for name, container, contents in self._kept:
            if id(container) in arguments or _ids_in(container) != contents:
                self._object(name, "keeps a container that the call goes on to use", "Keep a copy")
        for name, get, value in self._enclosed:
            if not same(value, get()):
                self._object(name, "encloses a variable that is rebound", "Pass it as an argument")
        repeated = self._repeated_in(left) if self._echoes else ()
        for key, name in self._echoes.items():
            if key in arguments or key in repeated or compares_tuples(self._guards.usage):
                cause = "returns a tuple or a container that it is given, and `is` could tell"
                self._object(name, cause, "Return its items")
        return self._fallback

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # It runs at every replay, so what it reads needs no guard.
        with self._watch.monitor.paused():
            if isinstance(function, ListedStep):
                return self._make_listed(function, args)
            try:
                call = EagerCall(function, args, kwargs, self._backend, self._guards.ids, True)
            except (TypeError, RuntimeError):
                cause = "takes an array with no plain layout"
                self._object(name_of(function), cause, "Make it dense")
                return function(*args, **kwargs)
            return self._make(call)

    def _make_listed(self, step: ListedStep, args: tuple[Any, ...]) -> None:
        """Make a listing's step. It reaches no state and returns nothing, so it needs no checks."""
        step(*args)
        self.results.append(EagerResult(name_of(step), Outcome(self._backend, None, ()), []))

    def _make(self, call: EagerCall) -> Any:
        guards, walk = self._guards, self._watch.walk
        moves = self._watch.eager_methods.moves.get(id(call.function))
        self._before(call, is_method=moves is not None)
        if self.early_gradients is None:
            self.early_gradients = len(walk.gradients)
        with self._backend.semantics.unwatched():
            reach = self.reach.of(call.function, call.leaves)  # as it is before the call
            self.touched.update(() if moves is None else reach.ids)
            slots = self._slots_in_reach(call)
        self.moves += moves or ()
        before = [each.get() for each in self._slots]
        mark, counts = guards.mark(), self._count_holders(call)
        holders = list(map(sys.getrefcount, call.containers))
        box = [call()]  # whether a variable adds to a reference count varies with the interpreter
        pairs = zip(holders, list(map(sys.getrefcount, call.containers)), strict=True)
        for at in (at for at, (before, after) in enumerate(pairs) if after > before):
            if call.containers[at] is not box[0]:
                self._kept.append((call.name, call.containers[at], _ids_in(call.containers[at])))
        self._kept += ((call.name, each, _ids_in(each)) for each in self._held_results(box))
        self.given.update(map(id, call.containers))
        echoes = self._note_echoes(call, box)
        self._excuse_draws()
        if any(each.change() for each in mark if each.cell.kind == "gradient"):
            self._object(call.name, "sets gradients", "Do that outside it")
        try:
            outcome = Outcome(self._backend, box[0], call.arrays, guards.ids)
        except (TypeError, RuntimeError):
            self._object(call.name, "returns an array with no plain layout", "Make it dense")
        else:
            held = self._after(call, outcome, box, counts)
            declared = {each.identity for each in moves or ()}
            moved = frozenset(
                at
                for at, each in enumerate(self._slots)
                if each.identity in declared or not same(before[at], each.get())
            )
            is_method = moves is not None
            result = EagerResult(call.name, outcome, held, moved, slots, is_method, echoes=echoes)
            self.results.append(result)
        return box[0]

    def _note_echoes(self, call: EagerCall, box: list[Any]) -> frozenset[int]:
        """Note the echoes in an eager call's result, and return their positions."""
        echoes = echoes_in(box[0], (*call.args, *call.kwargs.values()), self._guards.ids)
        self._echoes |= dict.fromkeys(map(id, echoes.values()), call.name)
        return frozenset(echoes)

    def _repeated_in(self, value: Any) -> set[int]:
        """Return the ids of the mutable containers that a value has in more than one place."""
        flattener = trees.Flattener(self._guards.ids, objects=True)
        return {id(flattener.containers[at]) for at in trees.repeats_in(flattener.add(value))}

    def _excuse_draws(self) -> None:
        """Forget what an eager call has drawn on the host, or taken from iterators."""
        walk = self._watch.walk
        for at, (cell, _) in enumerate(walk.mark):
            if cell.kind == "host_random":  # it may draw from those
                walk.mark[at] = ValueGuard(cell, cell.get())
        for iterator in walk.iterators.values():
            iterator.refresh()

    def _held_results(self, box: list[Any]) -> list[Any]:
        """The containers in a result that something else holds too."""
        flattener, alone = trees.Flattener(self._guards.ids), [{}]  # type: ignore[var-annotated]
        flattener.add((box[0], alone[0]))
        *counts, least = map(sys.getrefcount, flattener.containers)
        return [flattener.containers[at] for at, count in enumerate(counts) if count > least]

    def _slots_in_reach(self, call: EagerCall) -> frozenset[int]:
        if not self._slots:
            return frozenset()
        reach = self.reach.of(call.function, call.leaves, opens_all=True)
        return frozenset(at for at, each in enumerate(self._slots) if is_within(each, reach))

    def _count_holders(self, call: EagerCall) -> list[int]:
        """State may be kept freely, since replays do not overwrite it."""
        arrays = self._guards.arrays
        if self._memory[0] != len(arrays):
            self._memory = len(arrays), Ranges(each.storage.extent for each in arrays)
        is_state, holders = self._memory[1].overlaps, self._backend.semantics.holders
        return [holders(each.array) for each in call.operands if not is_state(each.layout.extent)]

    def _object(self, name: str, cause: str, remedy: str) -> None:
        reason = f"the eager function {name} {cause}"
        self._fallback = self._fallback or Fallback(Code.BREAK, reason, remedy)

    def _before(self, call: EagerCall, is_method: bool) -> None:
        # A replay would not set what the function has set for this call.
        moved = self._watch.moved()
        if moved and is_method:
            with self._backend.semantics.unwatched():
                shared = self.reach.shared(self.reach.of(call.function, call.leaves, True))
            moved = shared.change() if shared else None
        self.moved = self.moved or moved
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

    def _after(
        self, call: EagerCall, outcome: Outcome, box: list[Any], counts: list[int]
    ) -> list[int]:
        backend, guards, name = self._backend, self._guards, call.name
        semantics = backend.semantics
        if call.changed_containers() or call.moved_arrays():
            self._object(name, "reshapes an argument, or changes a container", "Return new arrays")
        returns_argument = any(isinstance(source, Given) for source in outcome.sources)
        if not returns_argument and is_kept(partial(self._count_holders, call), counts, semantics):
            self._object(name, "keeps an array that it is given", "Keep a copy of it")
        leaves = outcome.flatten(box[0])[1]
        if semantics.gradients_enabled() and any(
            backend.owns(each) and id(each) not in guards.ids and semantics.requires_gradient(each)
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
        return held

    def _is_lasting(self, value: Any, name: str) -> bool:
        """Whether a replay may use this very object, where its call would make another."""
        kind: type = type(value)
        if id(value) in self._guards.ids or id(value) in self._guards.eager_functions:
            return True
        if id(value) in self._watch.eager_methods.moves:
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
        elif kind in BOUND_TYPES:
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


def _ids_in(container: Any) -> object:
    flattener = trees.Flattener(objects=True)
    return flattener.add(container), list(map(id, flattener.leaves))
