"""Records the host calls of a capture, as steps that each replay makes."""

from __future__ import annotations

import copy
import random
import sys
import time
import weakref
from collections.abc import Callable, Container
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np

from unigraph.capture.ops import Kind
from unigraph.capture.program import Program
from unigraph.runner.autograd.leaves import with_grad_fn
from unigraph.runner.fallback import Refusal
from unigraph.runner.guards.eager_reach import EagerReach
from unigraph.runner.guards.ground import Following
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.guards.watch import Watch
from unigraph.runner.hooks.hooks import Hooks
from unigraph.runner.hooks.site import Site
from unigraph.runner.host.tracing import example_of, identity
from unigraph.runner.record import failures
from unigraph.runner.record.eager_calls import BreakRecorder
from unigraph.runner.record.findings import Returned
from unigraph.runner.record.interception import Interceptor
from unigraph.runner.record.kept_arrays import KeptArray, share_with_result
from unigraph.runner.record.reads import arrays_in
from unigraph.runner.record.repeatable import is_lasting, objection, takes
from unigraph.runner.replay.caller_arrays import CallerArrays
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.host_calls import Bracket, HostCall, InReplay
from unigraph.runner.replay.kept_containers import Contents
from unigraph.values import is_plain_type, token

# They give a float whatever they are given, so a replay need not check the type.
_GIVING_FLOATS = (time.time, time.perf_counter, time.monotonic, random.Random.random)
_MOST_COPIED = 64 << 20  # bytes of the arrays that one call is given


class HostCallRecorder(BreakRecorder):
    """Records a capture's host calls as steps for replays to make, and makes none itself."""

    interceptor: Interceptor

    def intercept(self, hooks: Hooks, watch: Watch, footing: Following) -> None:
        """Create `interceptor`. This has to be called before the function runs."""
        backend, device = self._capture.backend, self._capture.device.index
        self.interceptor = Interceptor(backend, self._guards.ids, partial(takes, hooks, watch))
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
            reach, arrays = (
                self._reach.of(call.function, call.leaves, opens_all=False),
                self._take_apart(call),
            )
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
        at = step.next_op - 1  # the framework may add ops of its own as it begins a segment
        ops[at] = ops[at]._replace(kind=Kind.HOST_CALL, writes=())
        step.host_call, step.fed[0], step.reach = call, InReplay, reach
        if seen.keeps_arguments:
            call.given_register = register = tracing.result_of_step()
            values = ops[at].reads[: len(arrays)]
            for value, array, (leaf, _) in zip(values, arrays, call.copied, strict=True):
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
            elif is_lasting(leaf, self._guards.ids):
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

    def finish(
        self, program: Program, executable: Executable, may_borrow: bool
    ) -> CallerArrays | None:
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
            if (call := step.host_call) and (cause := objection(step, call, program, executable)):
                causes.append((call.site, cause))
        for site, cause in causes:
            self._hooks.decline(site, cause)
        if causes:
            raise Refusal(failures.needs_warm_up(causes[0][1]))
        return super().finish(program, executable, may_borrow)


def _copy_of(array: Any, _: object) -> Any:
    return array.copy(order="K")


def _is_new(kind: type, state: Container[int], value: Any) -> bool:
    return type(value) is kind and id(value) not in state


def _are_unwritten(version: Callable[[Any], int], _: object, *pairs: Any) -> bool:
    return list(map(version, pairs[::2])) == list(pairs[1::2])
