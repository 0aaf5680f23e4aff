"""Makes the host calls of a warm-up, and notes what a capture has to know of them."""

from __future__ import annotations

import copy
import sys
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.backend import Backend
from unigraph.backend.registry import find_owner
from unigraph.capture.outcome import Outcome
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.watch import Watch
from unigraph.runner.hooks.hooks import Hooks
from unigraph.runner.hooks.site import Site
from unigraph.runner.record.breaks import BreakTracer
from unigraph.runner.record.findings import EagerResult, Returned
from unigraph.runner.record.interception import Interceptor
from unigraph.runner.record.repeatable import takes
from unigraph.runner.replay.host_calls import HostCall
from unigraph.runner.replay.kept_containers import Contents
from unigraph.runner.state.rebinding import is_within
from unigraph.values import is_plain_type, same

# A warm-up may not show that these write to an argument, since they may leave it as it was.
_WRITING = frozenset(("shuffle", "readinto", "recv_into"))


class HostCallLog(BreakTracer):
    """Makes a warm-up's host calls, and notes what they return.

    It declines one that writes to its arguments, to gradients or to modes, or returns device data.
    """

    def __init__(
        self, watch: Watch, backend: Backend, device: int, slots: list[Slot], hooks: Hooks
    ) -> None:
        super().__init__(watch, backend, device, slots)
        self.interceptor = Interceptor(backend, self._guards.ids, partial(takes, hooks, watch))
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
            self.touched.update(self.reach.of(call.function, call.leaves, opens_all=False).ids)
            reach = (
                self.reach.of(call.function, call.leaves, opens_all=True) if self._slots else None
            )
        reached = frozenset(at for at, e in enumerate(self._slots) if reach and is_within(e, reach))
        before, inspect = [each.get() for each in self._slots], self._inspector(call)
        arrays = list(filter(self._backend.owns, call.leaves))
        holders = len(self._handed), *map(semantics.holders, arrays)
        box = [self._call_noting_holders(call)]
        keeps = holders != (len(self._handed), *map(semantics.holders, arrays))
        keeps |= bool(call.is_signal and arrays)
        self._excuse_draws()
        listens = call.listens or call.site.key in self._hooks.contested
        moved = frozenset(
            at
            for at, (slot, old) in enumerate(zip(self._slots, before, strict=True))
            if (at in reached and not same(old, slot.get()))
            or (listens and is_plain_type(type(old)))  # another thread may have set it
        )
        returned = (
            Returned(call.site.key, lock=call.lock)
            if call.is_discarded
            else self._returned(call, box)
        )
        if cause := inspect() or (not returned and "it returns a device array"):
            self._hooks.decline(call.site, cause)
        returned = returned and returned._replace(keeps_arguments=keeps)
        nothing = Outcome(self._backend, None, ())
        name, is_contained = call.__qualname__, not call.is_signal
        self.results.append(EagerResult(name, nothing, [], moved, reached, is_contained, returned))
        return box[0]

    def _on_host(self, call: HostCall) -> list[Any]:
        """Return the containers and host arrays that a host call is given, other than state."""
        made = (each for each in call.leaves if id(each) not in self._guards.ids)
        return [*call.containers, *(each for each in made if type(each) is np.ndarray)]

    def _call_noting_holders(self, call: HostCall) -> Any:
        given = self._on_host(call)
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
        changes = list(map(_change_check, self._on_host(call)))
        mark = [each for each in self._guards.mark() if each.cell.kind != "host_random"]
        modes, weak_references = semantics.modes(), list(map(weakref.getweakrefcount, made))

        def inspect() -> str | None:
            is_written = any(semantics.version(each) != old for each, old in arrays)
            if is_written or any(is_changed() for is_changed in changes) or call.method in _WRITING:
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
        self.interceptor.returned.add((id(box[0]), kind))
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
