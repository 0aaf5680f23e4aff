"""Makes the host calls of a warm-up, and records those of a capture."""

from __future__ import annotations

import copy
import logging
import random
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Container
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from unigraph import trees
from unigraph.backend import Backend
from unigraph.backend.registry import find_owner
from unigraph.capture.ops import Kind, buffers_of
from unigraph.capture.outcome import Outcome
from unigraph.capture.program import Program
from unigraph.runner.autograd.leaves import with_grad_fn
from unigraph.runner.fallback import Refusal
from unigraph.runner.guards.eager_reach import EagerReach
from unigraph.runner.guards.ground import Following
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.watch import Watch
from unigraph.runner.hooks.hooks import Hooks
from unigraph.runner.hooks.site import Site
from unigraph.runner.host.tracing import example_of, identity
from unigraph.runner.record import failures
from unigraph.runner.record.breaks import BreakTracer
from unigraph.runner.record.eager_calls import BreakRecorder
from unigraph.runner.record.findings import EagerResult, Returned
from unigraph.runner.record.interception import Interceptor
from unigraph.runner.record.kept_arrays import KeptArray, share_with_result
from unigraph.runner.record.reads import arrays_in
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.caller_arrays import CallerArrays
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.host_calls import Bracket, HostCall, InReplay
from unigraph.runner.replay.kept_containers import Contents
from unigraph.runner.state.rebinding import is_within
from unigraph.values import C_FUNCTIONS, is_plain_type, same, token

# They give a float whatever they are given, so a replay need not check the type.
_GIVING_FLOATS = (time.time, time.perf_counter, time.monotonic, random.Random.random)
_MOST_COPIED = 64 << 20  # bytes of the arrays that one call is given
# A warm-up may not show that these write to an argument, since they may leave it as it was.
_WRITING = frozenset(("shuffle", "readinto", "recv_into"))


def _takes(hooks: Hooks, watch: Watch, site: Site, callee: Any) -> bool:
    if not hooks.makes_host_calls or site.key in hooks.declined:
        return False
    return callee is True or site.key in hooks.calls or watch.effects.is_native_effect(callee)


def _reach_of(reach: EagerReach, call: HostCall, opens_all: bool = False) -> GuardSet:
    return reach.of(call.function, call.leaves, opens_all)


class HostCallTracer(BreakTracer):
    """Makes a warm-up's host calls, and notes what they return.

    It declines one that writes to its arguments, to gradients or to modes, or returns device data.
    """

    def __init__(
        self, watch: Watch, backend: Backend, device: int, slots: list[Slot], hooks: Hooks
    ) -> None:
        super().__init__(watch, backend, device, slots)
        self.interceptor = Interceptor(backend, self._guards.ids, partial(_takes, hooks, watch))
        self._hooks = hooks
        self._handed: list[tuple[Site, Any, Callable[[], bool]]] = []

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not isinstance(function, HostCall):
            return super().__call__(function, args, kwargs)
        with self._watch.monitor.paused():
            return self._make_host_call(function)

    def _make_host_call(self, call: HostCall) -> Any:
        semantics = self._backend.semantics
        if call.function is warnings.warn:
            self._watch.effects.guard_filters()
        self.moved = self.moved or self._watch.moved()  # a replay writes such state only as it ends
        with semantics.unwatched():
            self.touched.update(_reach_of(self.reach, call).ids)
            reach = _reach_of(self.reach, call, opens_all=True) if self._slots else None
        reached = frozenset(at for at, e in enumerate(self._slots) if reach and is_within(e, reach))
        before, inspect = [each.get() for each in self._slots], self._inspector(call)
        arrays = list(filter(self._backend.owns, call.leaves))
        holders = list(map(semantics.holders, arrays))
        box = [self._call_noting_holders(call)]
        keeps_arrays = call.is_signal or holders != list(map(semantics.holders, arrays))
        self._excuse_draws()
        moved = frozenset(
            at
            for at, (slot, old) in enumerate(zip(self._slots, before, strict=True))
            if (at in reached and not same(old, slot.get()))
            or (call.listens and is_plain_type(type(old)))  # another thread may have set it
        )
        returned = (
            Returned(call.site.key, lock=call.lock)
            if call.is_discarded
            else self._returned(call, box)
        )
        if cause := inspect() or (not returned and "it returns a device array"):
            self._hooks.decline(call.site, cause)
        returned = returned and returned._replace(keeps_arrays=keeps_arrays)
        nothing = Outcome(self._backend, None, ())
        name, is_contained = call.__qualname__, not call.is_signal
        self.results.append(EagerResult(name, nothing, [], moved, reached, is_contained, returned))
        return box[0]

    def _call_noting_holders(self, call: HostCall) -> Any:
        made = (each for each in call.leaves if id(each) not in self._guards.ids)
        given = [*call.containers, *(each for each in made if type(each) is np.ndarray)]
        checks, counts = list(map(_change_check, given)), list(map(sys.getrefcount, given))
        result = call()
        for at, count in enumerate(list(map(sys.getrefcount, given))):
            if call.is_signal or count > counts[at]:  # another thread may be done with it already
                self._handed.append((call.site, given[at], checks[at]))
        return result

    def decline_sharing(self, left: Any) -> None:
        """Decline the host calls that keep what the call goes on to use, since they get copies.

        `left` is all that the call leaves behind, such as its result.
        """
        flattener = trees.Flattener(self._guards.ids, objects=True)
        flattener.add(left if self._handed else None)
        used = set(map(id, (*flattener.containers, *flattener.leaves)))
        for site, value, is_changed in self._handed:
            if id(value) in used or is_changed():
                self._hooks.decline(site, "it keeps an object that the function goes on to use")
            used.add(id(value))
        self._handed.clear()

    def _inspector(self, call: HostCall) -> Callable[[], str | None]:
        """Return a function that gives, after the call, the reason to decline it, if any."""
        backend, semantics = self._backend, self._backend.semantics
        made = [each for each in call.leaves if id(each) not in self._guards.ids]
        arrays = [(each, semantics.version(each)) for each in made if backend.owns(each)]
        on_host = [(each, each.tobytes()) for each in made if type(each) is np.ndarray]
        containers = [(each, Contents.of(each)) for each in call.containers]
        mark = [each for each in self._guards.mark() if each.cell.kind != "host_random"]
        modes, weak_references = semantics.modes(), list(map(weakref.getweakrefcount, made))

        def inspect() -> str | None:
            is_intact = (
                all(semantics.version(each) == old for each, old in arrays)
                and all(each.tobytes() == old for each, old in on_host)
                and all(contents.are_in(each) for each, contents in containers)
            )
            if not is_intact or call.method in _WRITING:
                return "it writes to what it is given"
            if weak_references != list(map(weakref.getweakrefcount, made)):
                return "it follows the life of what it is given, and a replay would give a copy"
            if any(each.change() for each in mark) or semantics.modes() != modes:
                return "it sets gradients or modes, or draws on the device"
            return None

        return inspect

    def _returned(self, call: HostCall, box: list[Any]) -> Returned | None:
        """Describe the result in `box`, which keeps its reference count comparable.

        Return None if it holds a device array.
        """
        key, kind, lock = call.site.key, type(box[0]), call.lock
        if id(box[0]) in self._guards.ids or is_plain_type(kind):
            return Returned(key, box[0], lock=lock)
        is_shared = bool(self._held_results(box))
        flattener = trees.Flattener(self._guards.ids, objects=True)
        flattener.add(box[0])
        is_shared |= any(type(each) in (list, dict) for each in flattener.leaves)  # of the state
        if any(find_owner(each) for each in flattener.leaves):
            return None
        if _is_data(box[0]) and not is_shared:
            return Returned(key, copy.deepcopy(box[0]), lock=lock)
        self.interceptor.given.add((id(box[0]), kind))
        return Returned(key, kind=kind, lock=lock)


def _change_check(value: Any) -> Callable[[], bool]:
    """Return what tells whether a container or a host array has changed since."""
    if type(value) is np.ndarray:
        old = value.tobytes()
        return lambda: bool(value.tobytes() != old)
    contents = Contents.of(value)
    return lambda: not contents.are_in(value)


def _is_data(value: Any) -> bool:
    kind: type = type(value)
    if kind is dict:
        return all(map(is_plain_type, map(type, value))) and all(map(_is_data, value.values()))
    if kind is list or kind is tuple:
        return all(map(_is_data, value))
    return is_plain_type(kind) or (kind is np.ndarray and not value.dtype.hasobject)


class HostCallRecorder(BreakRecorder):
    """Records a capture's host calls as steps for replays to make, and makes none itself."""

    interceptor: Interceptor

    def intercept(self, hooks: Hooks, watch: Watch, footing: Following) -> None:
        """Create `interceptor`. This has to be called before the function runs."""
        backend, device = self._capture.backend, self._capture.device.index
        self.interceptor = Interceptor(backend, self._guards.ids, partial(_takes, hooks, watch))
        self._hooks, self._footing, self._unmonitored = hooks, footing, watch.monitor.paused
        self._reach = EagerReach(self._guards, backend, device)
        self._outer_error = sys.exception()
        self._handles: dict[int, weakref.ref[Any]] = {}  # by register
        self._containers: list[tuple[Site, Any, Contents]] = []
        self._kept: list[tuple[Site, KeptArray]] = []
        self._versions: list[tuple[int, int]] | None = None

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not isinstance(function, HostCall):
            return super().__call__(function, args, kwargs)
        if self._footing.cause:
            raise Stop
        if (error := sys.exception()) and error is not self._outer_error:
            # The call may look at the exception, which no replay will have.
            self._capture.first_error = self._capture.first_error or error
            raise error
        with self._unmonitored():
            return self._record(function)

    def _record(self, call: HostCall) -> Any:
        capture, tracing, at = self._capture, self._host.tracing, len(self.steps)
        seen = self._foreseen[at].returned if at < len(self._foreseen) else None
        if not seen or seen.site != call.site.key:
            self._miss(call.__qualname__)
        if capture.memory_tracker.is_in_op or capture.flow.construct:
            self._decline(call.site, "it is made inside an operator, a loop or a branch")
        if call.lock and self._carried.has_gradients:
            self._decline(call.site, "a replay sets gradients only as it ends, outside the lock")
        with capture.backend.semantics.unwatched():
            reach, arrays = _reach_of(self._reach, call), self._take_apart(call)
        is_shown = reach.gradient_owners or len(arrays) < sum(
            map(capture.backend.owns, call.leaves)
        )
        call.sees_gradients = bool(call.is_signal or is_shown)
        plain = [token(e) for e in map(example_of, call.leaves) if is_plain_type(type(e))]
        self._host.note_scalars(lambda: plain)
        self._containers += (
            (call.site, each, Contents.of(each))
            for each in call.containers
            if not arrays_in(capture.backend, each)
        )
        super().__call__(call, (None, *arrays), {})
        step, ops = self.steps[-1], capture.program.ops
        ops[-1] = ops[-1]._replace(kind=Kind.HOST_CALL, writes=())
        step.host_call, step.fed[0], step.reach = call, InReplay, reach
        if arrays and seen.keeps_arrays:
            call.leaves_register = register = tracing.result_of_step()
            for value, array, (leaf, _) in zip(ops[-1].reads, arrays, call.copied, strict=False):
                self._kept.append((call.site, KeptArray(value, id(array), register, leaf)))
        call.forget_arguments()
        call.dropped = [register for register, each in self._handles.items() if each() is None]
        self._handles = {at: each for at, each in self._handles.items() if each() is not None}
        call.entered = tracing.entered() if call.bracket else None
        if call.is_signal and call.bracket is not Bracket.LEAVES:
            step.rechecked = self._guards
            self._check_arguments()
        return None if call.is_discarded else self._stand_in(call, seen)

    def _take_apart(self, call: HostCall) -> list[Any]:
        """Tell the call how each replay makes its leaves. Return the arrays that it copies."""
        backend, arrays = self._capture.backend, []
        for at, leaf in enumerate(call.leaves):
            kind: type = type(leaf)
            if self._host.tracing.owns(leaf):
                call.fed.append((at, itemgetter(leaf.register)))
            elif _is_lasting(leaf, self._guards.ids):
                continue
            elif kind is np.ndarray and not leaf.dtype.hasobject:
                call.fed.append((at, partial(_copy_of, leaf.copy(order="K"))))
            elif backend.owns(leaf):
                call.copied.append((at, self._copier(call, leaf)))
                arrays.append(leaf)
            else:
                self._decline(
                    call.site,
                    f"it takes a {leaf.__class__.__name__} that each call makes or changes",
                )
        if sum(backend.layout(each).nbytes for each in arrays) > _MOST_COPIED:
            self._decline(call.site, "it takes large arrays, which each replay would have to copy")
        return arrays

    def _copier(self, call: HostCall, array: Any) -> Callable[[Any], Any]:
        backend, capture = self._capture.backend, self._capture
        if not (copier := backend.semantics.copier(array)):
            self._decline(call.site, "it takes an array that cannot be copied")
        layout, block = backend.layout(array), backend.storage(array).extent
        if block in capture.program.kept and layout.nbytes > layout.itemsize:
            self._decline(call.site, "it takes a view of the state, for which no copy would do")
        is_live, _ = with_grad_fn(backend, [array], (), self._observer.spent)
        if is_live and (call.is_signal or self._host.has_tape):
            self._decline(call.site, "it takes an array whose backward is yet to run")
        return copier

    def _check_arguments(self) -> None:
        """Have replays notice if another thread has written an argument since it was copied."""
        tracing, version = self._host.tracing, self._capture.backend.semantics.version
        if self._versions is None:
            leaves = map(tracing.leaf, self._given.copied_leaves())
            self._versions = [(each, tracing.emit(version, (each,))) for each in leaves]
        if self._versions:
            operands = (tracing.result_of_step(), *chain(*self._versions))
            tracing.emit(partial(_are_unwritten, version), operands, True, is_rare=True)

    def _stand_in(self, call: HostCall, seen: Returned) -> Any:
        tracing, value = self._host.tracing, seen.example
        call.register = register = tracing.result_of_step()
        if seen.kind:
            tracing.emit(
                partial(_is_new, seen.kind, self._guards.ids), (register,), True, is_rare=True
            )
            handle, call.gives = tracing.handle(register, seen.kind), seen.kind
            self._handles[register] = weakref.ref(handle)
            return handle
        if id(value) in self._guards.ids and not is_plain_type(type(value)):
            tracing.expect(register, identity, value)
            return value
        if not any(call.function is each for each in _GIVING_FLOATS):
            tracing.expect_types(register, value)
        return self._host.result(register, copy.deepcopy(value))

    def _decline(self, site: Site, cause: str) -> NoReturn:
        self._hooks.decline(site, cause)
        self._miss(cause)

    def finish(self, program: Program, executable: Executable) -> CallerArrays | None:
        """Also decline the host calls that the rest of the call has shown to be unrepeatable."""
        causes = [
            (site, "the function goes on to change a container that it has given it")
            for site, container, contents in self._containers
            if not contents.are_in(container)
        ]
        self._containers.clear()
        causes += (
            (site, "it keeps an array that the caller has too")
            for site, kept in self._kept
            if not share_with_result(kept, program, executable)
        )
        for step in self.steps:
            if (call := step.host_call) and (cause := _objection(step, call, program, executable)):
                causes.append((call.site, cause))
        for site, cause in causes:
            self._hooks.decline(site, cause)
        if causes:
            raise Refusal(failures.needs_warm_up(causes[0][1]))
        return super().finish(program, executable)


def _objection(
    step: CheckedBreak, call: HostCall, program: Program, executable: Executable
) -> str | None:
    given = buffers_of(program.ops[step.next_op - 1].reads[: len(call.copied)])
    later = (op for op in program.ops[step.next_op :] if op.kind is not Kind.EAGER_CALL)
    if any(given & buffers_of(op.writes) for op in later):
        return "the function goes on to write an array that it has given it"
    if call.is_signal and executable.writes_inputs:
        return "a replay writes a copy of the argument, which other threads would miss"
    if executable.allocations is None and (call.is_signal or call.is_guarded or step.is_behind):
        return "among kernels that cannot be seen into, a replay could not go on if it failed"
    return None


def _is_lasting(value: Any, state: Container[int]) -> bool:
    """Return whether a replay may use this very object, where its call would make an equal one."""
    kind: type = type(value)
    if id(value) in state or is_plain_type(kind):
        return True
    if kind is FunctionType:
        is_global = "<locals>" not in value.__code__.co_qualname
        return is_global or not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    if kind in C_FUNCTIONS:
        return _is_lasting(value.__self__, state)
    if issubclass(kind, type):
        return "<locals>" not in value.__qualname__
    return issubclass(kind, ModuleType | PurePath | logging.Logger)


def _copy_of(array: Any, _: object) -> Any:
    return array.copy(order="K")


def _is_new(kind: type, state: Container[int], value: Any) -> bool:
    return type(value) is kind and id(value) not in state


def _are_unwritten(version: Callable[[Any], int], _: object, *pairs: Any) -> bool:
    return list(map(version, pairs[::2])) == list(pairs[1::2])
