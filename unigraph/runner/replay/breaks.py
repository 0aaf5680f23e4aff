"""Eager calls in a graphed function.

Its capture makes none of them: a warm-up has shown what each returns. So a capture has no effect,
and may fail at any point.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, Protocol

from unigraph import trees
from unigraph.backend import Layout, Stream
from unigraph.capture.breaks import Diverged, EagerCall
from unigraph.capture.session import Capture
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.slot import Slot
from unigraph.runner.hooks.site import Site
from unigraph.runner.host.script import Frame, Script, types_in
from unigraph.runner.host.steps import HostStep
from unigraph.runner.replay.echoes import echoes_in, may_echo, parts_in
from unigraph.runner.replay.holders import is_kept, with_containers, with_references
from unigraph.runner.replay.host_calls import Edited, HostCall
from unigraph.runner.replay.kept_containers import containers_in
from unigraph.runner.replay.races import Store
from unigraph.runner.replay.swapping import Check, SwappingBreak
from unigraph.runner.state import gradients
from unigraph.runner.state.edits import Edit
from unigraph.runner.state.rebinding import replaced
from unigraph.values import is_plain_type, same

_CHANGED_CONTAINER = "it changed a container that it was given"
_CHANGED_ARGUMENT = "it changed a container among the arguments of the graphed function"
_ECHOED = "it returned a tuple or a container that it was given"
_KEPT = "it kept an array or a container of the graph's, which replays reuse; keep a copy"
_KEPT_RESULT = "it kept an array that it returned, which the call goes on to write"


class ReplayDiverged(Exception):
    """A replay cannot go on after a step, which gave `result` or raised `error`."""

    def __init__(
        self,
        step: CheckedBreak | HostStep,
        cause: str,
        result: Any = None,
        error: BaseException | None = None,
        can_resume: bool = True,
    ) -> None:
        self.step, self.cause, self.result, self.error = step, cause, result, error
        self.can_resume = can_resume
        self.is_check = False
        """Whether the step itself went as planned, and a check of its value did not."""
        self.contested: Site | None = None
        """The site of a host call during which a carried value has changed unforeseen."""
        self.given = step.arrays if isinstance(step, CheckedBreak) else []
        """The arrays that the eager call got."""
        self.move_kept: Callable[[Mapping[int, Any]], None] | None = None
        """Moves those that it still holds out of the pool. See `Semantics.mover`."""
        self.gradients: dict[int, Any] = {}
        """Those that the eager call has set, by register."""
        self.moved: list[tuple[Slot, Any, Any]] = []
        """The slots that it has changed, each with its old and its new value."""
        self.edited: dict[int | str, Any] = {}
        """Its arguments that it has changed, which were made for this call."""
        self.changed: list[tuple[Edit, Edit]] = []
        """The graphed function's containers that it has changed, as they were and as they are."""
        self.containers: list[Any] = []
        """The containers that the eager call got, if it may still hold one."""
        self.parts: list[int] = []
        """The ids of the containers and tuples that it got, any of which `result` may hold."""
        self.frame: Frame = []
        self.saved: Any = None
        """What the executable has saved for the rest of the call."""


class _GradientsSet(Exception):
    """Its arguments are the eager call's result, and the gradients that it set."""


class ListedStep(ABC):
    """Base class of a listing's steps, which hold only calls of the framework's."""

    __slots__ = ()

    @abstractmethod
    def __call__(self, *given: Any) -> Any: ...


class BreakListener(Protocol):
    def calling(self, step: CheckedBreak) -> None:
        """Called before a replay makes the step's eager call."""

    def returned(self, step: CheckedBreak, new_arrays: list[Any]) -> None:
        """Called once the result is where the next segment reads it. See `Outcome.new_arrays`."""


class CheckedBreak(SwappingBreak):
    """Each replay checks what the warm-up did, since the function may take another path."""

    def __init__(self, capture: Capture, call: EagerCall, guards: GuardSet) -> None:
        super().__init__(capture, call)
        self.shared: GuardSet | None = None
        """The guarded state that the function could change."""
        self.objects = [leaf for leaf in call.leaves if not capture.backend.owns(leaf)]
        self._state = guards.ids
        self.fed: dict[int | str, Callable[[Frame], Any]] = {}
        """Its arguments that change from call to call, by position or name."""
        self.slots: Sequence[Slot] = ()
        """All that are carried."""
        self.numbers: list[Slot] = []
        """The slots that hold a number, which is up to date by this step."""
        self.script = Script()
        self.stores: list[Store] = []
        """The stores into slots that the call has changed by this step."""
        self.appends: list[tuple[Slot, Callable[[Frame], Any]]] = []
        """The lists that it has added to, and the new items."""
        self.appended: list[tuple[Slot, int]] = []
        """How many items that makes in each, with those before earlier eager calls."""
        self.loads: list[tuple[Slot, int, object]] = []
        """Those that it may change, with the registers that take their values, and their types."""
        self.counts_containers = False
        """Whether the call goes on to change a container that has no array in it."""
        self.written_later: list[int] = []
        """The positions in its result of the new arrays that the graph goes on to write."""
        self.runs_users_code = True
        """Whether it is more than a library's own operator, method or effect."""
        self.uses_only_arguments = self.is_listed or self._backend.semantics.uses_only_arguments(
            self.function
        )
        """Whether it can reach the graphed function's arguments only by being given them."""
        self._least_holders: int | None = None
        self.listener: BreakListener | None = None
        self.allocations_after = self.allocations
        """How many blocks the capture had allocated, with those of the result."""
        self.is_behind = False
        """Whether the call has changed a slot by then, which only a replay's end will set."""
        self.gradients: tuple[trees.TreeSpec, list[Layout | None]] | None = None
        """The gradients that the call has set by then, by position."""
        self.host_call: HostCall | None = None
        self.reach: GuardSet | None = None
        """All that a host call could reach, until `shared` is known."""
        self.rechecked: GuardSet | None = None
        """All the guards, if other threads may have changed the state while it waited."""
        self._echoes: frozenset[int] | None = None  # the warm-up's; None if there can be none
        self._watch_arguments()

    @property
    def is_listed(self) -> bool:
        """Whether it is a step of a listing, which uses only what it is given."""
        return isinstance(self.function, ListedStep)

    def watch_echoes(self, harmless: frozenset[int]) -> None:
        """Have replays stop at any echo but those at the `harmless` positions."""
        assert self.outcome
        self._echoes = harmless if may_echo(self.outcome.spec, self._spec.children) else None

    def _watch_arguments(self) -> None:
        """Prepare to notice a change to the arguments, or a new holder of one."""
        given = EagerCall(self.function, self.args, self.kwargs, self._backend, self._state, True)
        kinds = (kind for spec in given.specs for kind in trees.kinds_in(spec))
        has_attributes = any(each.__dictoffset__ for each in kinds)  # as a tuple's subclass may
        self._given = given if given.containers or has_attributes else None
        self._count_holders: Callable[[], list[int]] | None = with_containers(
            self._backend.semantics.holder_counter(self.borrowed),
            (*self.args, *self.kwargs.values()),
            [*self.borrowed, *self._callers],
            self._state,
        )
        self._counts: list[int] | None = None

    def _give_up_arguments(self, is_thorough: bool) -> Callable[[Mapping[int, Any]], None] | None:
        """Leave the arguments to whatever holds them, and make new ones for later replays.

        Return what moves the old ones out of the pool. If nothing can, do nothing.
        """
        semantics, given = self._backend.semantics, set(map(id, self.arrays))
        self._are_in_place = self._counts = None  # `_are_in_place` holds the old arrays
        old = [each for each in self.borrowed if id(each) in given]
        if move := semantics.mover(old, is_thorough):
            new = {id(each): semantics.unowned(each) for each in old}
            self.borrowed = [new.get(id(each), each) for each in self.borrowed]
            self._set_arguments([new.get(id(each), each) for each in self._leaves])
            self._watch_arguments()
        return move

    def launch(self, stream: Stream) -> None:
        self._call({}, stream, None)

    def run(self, frame: Frame, stream: Stream) -> None:
        """In a program that has a script."""
        for store in self.stores:
            store.make(self.script, frame)
        for slot, get in self.appends:
            slot.get().extend(get(frame))
        fed = {key: get(frame) for key, get in self.fed.items()}
        before = [each.get() for each in self.slots]
        try:
            self._call(fed, stream, partial(self._check, frame, fed, before))
        except ReplayDiverged as stop:
            pairs = zip(self.slots, before, strict=True)
            stop.moved += ((e, old, e.get()) for e, old in pairs if e.get() is not old)
            moved = {each.identity for each, *_ in stop.moved}
            # Another thread may have set one, which the rerun of the call would not.
            stop.moved += ((e, e.get(), e.get()) for e in self.numbers if e.identity not in moved)
            raise

    def _check(self, frame: Frame, fed: dict[Any, Any], before: list[Any], result: Any) -> None:
        given = {key: each for key, each in fed.items() if type(each) in (list, dict, tuple)}
        if edited := {k: e for k, e in given.items() if _parts(e) != _parts(self.fed[k](frame))}:
            is_flat = not any(_parts(each)[2] for each in edited.values())
            stop = ReplayDiverged(self, _CHANGED_CONTAINER, result, can_resume=is_flat)
            stop.edited = edited
            raise stop
        for slot, register, types in self.loads:
            frame[register] = slot.get()
            if types_in(frame[register]) != types:
                raise ReplayDiverged(self, f"{slot.path} has another type", result)
        for slot, old in zip(self.slots, before, strict=True):
            if not same(old, slot.get()) and not any(each is slot for each, *_ in self.loads):
                stop = ReplayDiverged(self, f"{slot.path} changed, which the graph uses", result)
                if self.host_call and is_plain_type(type(old)):
                    stop.contested = self.host_call.site
                raise stop

    def _stop_at_shared_state(self, shared: GuardSet, result: Any) -> ReplayDiverged:
        moved = [(slot, old, slot.get()) for slot, old in replaced(shared)]
        is_all = {each.path for each in shared.changes()} <= {slot.path for slot, *_ in moved}
        cause = f"{shared.change()}, which the graph uses"
        stop = ReplayDiverged(self, cause, result, can_resume=is_all)
        stop.moved = moved
        return stop

    def _forget_counts(self) -> None:
        self._counts = None

    def _forget_arguments(self) -> None:
        self._given, self._count_holders = None, None

    def _call_with(self, fed: dict[Any, Any], stream: Stream, check: Check) -> None:
        """Make the call with some arguments replaced, and see that it keeps nothing lent."""
        args, kwargs = self.args, self.kwargs
        if fed:
            args = tuple([fed.get(at, each) for at, each in enumerate(args)])
            kwargs = {name: fed.get(name, each) for name, each in kwargs.items()}
        if self._count_holders is None:
            self._watch_arguments()
        assert self._count_holders
        if self._counts is None:
            if self.runs_users_code and not self._are_in_place:
                self._describe_borrowed()
            self._counts = self._count_holders()
        count, counts = self._count_holders, self._counts
        if self.counts_containers:
            count = partial(with_references, count, containers_in(args, kwargs, self._state))
            counts = count()
        if self.listener:
            self.listener.calling(self)
        arrays = self.caller_arrays
        try:
            result = self._checked_call(args, kwargs, stream, check)
            if arrays is not None and arrays.changed():
                raise ReplayDiverged(self, _CHANGED_ARGUMENT, result)
        except ReplayDiverged as diverged:
            diverged.changed = arrays.changed() if arrays is not None else []
            if not self.host_call:
                diverged.parts = list(map(id, parts_in((*args, *kwargs.values()), self._state)))
            # The result or the error may hold one. A host call has been given only copies.
            if count() != counts and not self.host_call:
                diverged.containers = containers_in(args, kwargs, self._state)
                diverged.move_kept = self._give_up_arguments(is_thorough=False)
            raise
        if not (self.listener or self.written_later) and count() == counts:
            return
        assert self.outcome
        new_arrays = self.outcome.new_arrays(result)
        del result
        if self.listener:
            self.listener.returned(self, new_arrays)
        if is_kept(count, counts, self._backend.semantics):
            stop = ReplayDiverged(self, _KEPT, self.outcome.rebuilt(new_arrays, self.arrays))
            stop.containers = containers_in(args, kwargs, self._state)
            stop.move_kept = self._give_up_arguments(is_thorough=True)
            stop.can_resume = stop.move_kept is not None
            raise stop
        if self.written_later and self._keeps_result(new_arrays):
            raise ReplayDiverged(self, _KEPT_RESULT, self.outcome.rebuilt(new_arrays, self.arrays))

    def _keeps_result(self, new_arrays: list[Any]) -> bool:
        backend, positions = self._backend, self.written_later
        holders = backend.semantics.holders
        if self._least_holders is None:
            alone = [backend.empty((1,), "uint8", self._device.index, new_arrays[positions[0]])]
            self._least_holders = holders(alone[0])
        least = [self._least_holders] * len(positions)
        return is_kept(
            lambda: [holders(new_arrays[at]) for at in positions], least, backend.semantics
        )

    def _checked_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], stream: Stream, check: Check
    ) -> Any:
        arrays = self.caller_arrays
        try:
            result = self.function(*args, **kwargs)
        except _GradientsSet as changed:
            stop = ReplayDiverged(self, "it set gradients", changed.args[0])
            stop.gradients = changed.args[1]
            raise stop from None
        except Edited as changed:
            stop = ReplayDiverged(self, _CHANGED_CONTAINER)
            stop.containers = list(changed.args)
            raise stop from None
        except BaseException as error:
            if not (self.host_call or isinstance(error, Exception)):
                raise
            raise ReplayDiverged(self, "it raised", error=error) from None
        finally:
            fault = arrays.after(self, stream) if arrays is not None else None
            if self.runs_users_code and not fault and self._has_reshaped():
                fault = "it reshaped or moved an array that it was given"
            if fault and isinstance(raised := sys.exception(), ReplayDiverged):
                raised.can_resume = False  # so the function's own error comes through
        if fault:
            raise ReplayDiverged(self, fault, can_resume=False)
        if self.shared and not self.shared.check():
            raise self._stop_at_shared_state(self.shared, result)
        if self.rechecked and not self.rechecked.check():
            stop = self._stop_at_shared_state(self.rechecked, result)
            stop.can_resume = True  # as if the other thread had written before the call began
            raise stop
        if self._given and self._given.changed_containers():
            raise ReplayDiverged(self, _CHANGED_CONTAINER, can_resume=False)
        if check:
            check(result)
        if not (result is None and self.returns_nothing):
            try:
                self.carry(result, self.arrays, stream)
            except Diverged as diverged:
                raise ReplayDiverged(self, diverged.how, result) from None
            if self._echoes is not None:
                found = set(echoes_in(result, (*args, *kwargs.values()), self._state))
                if found - self._echoes:
                    raise ReplayDiverged(self, _ECHOED, result)
        return result


def _parts(container: Any) -> tuple[object, list[int], bool]:
    """Its structure, its leaves, and whether a list or dict lies within it."""
    flattener = trees.Flattener()
    spec = flattener.add(container)
    is_nested = any(each is not container for each in flattener.containers)
    return spec, list(map(id, flattener.leaves)), is_nested


def eager_call(
    capture: Capture,
    guards: GuardSet,
    carried: gradients.Carried,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> EagerCall:
    """In a training step, the gradients so far are passed as well, to be put in place."""
    is_blind = isinstance(function, HostCall) and not function.sees_gradients
    if carried.has_gradients and not (is_blind or capture.backend.semantics.is_operator(function)):
        spec, leaves = gradients.taken_apart(gradients.read(carried.owners()))
        kwargs = kwargs | {"unigraph_gradients": tuple(leaves)}
        with_gradients = partial(_with_gradients, carried, trees.builder(spec), function)
        function = update_wrapper(with_gradients, function, updated=())
    return EagerCall(function, args, kwargs, capture.backend, guards.ids, opens_objects=True)


def _with_gradients(
    carried: gradients.Carried,
    build: Callable[[list[Any]], list[Any]],
    function: Callable[..., Any],
    /,
    *args: Any,
    unigraph_gradients: tuple[Any, ...],
    **kwargs: Any,
) -> Any:
    owners, given = carried.owners(), build(list(unigraph_gradients))
    with gradients.swapped(owners, given):
        result = function(*args, **kwargs)
        after = enumerate(gradients.read(owners))
    if changed := {at: each for at, each in after if each is not given[at]}:
        raise _GradientsSet(result, changed)
    return result
