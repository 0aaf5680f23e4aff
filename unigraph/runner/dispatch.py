"""Decides what a call does: replay, warm up, capture, run inline, or fall back."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

from unigraph.backend import GpuDevice
from unigraph.capture.session import current_capture
from unigraph.interrupts import shield
from unigraph.runner.attempts import Attempts
from unigraph.runner.autograd import second_order
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import (
    AwaitingBackward,
    CacheEntry,
    Eager,
    Ready,
    Warming,
)
from unigraph.runner.cache.siblings import Sibling
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.recognition import with_arrays_in_place
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.nesting import inline, nesting
from unigraph.runner.replays import Replays
from unigraph.runner.request import Request
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.builder import PASSED

_INLINE = "it is called inside a capture, a graphed function or a transform, and so runs inline"
_FIRST_OF_SIZE = "it is the first call with its sizes, which are captured if they come again"

_OUTDATED = Fallback(Code.LIMIT, "more of its state has been found to change", may_pass=True)


class _Again(NamedTuple):
    """A call has not been made, and is to be looked up again, unless its entry is known."""

    entry: CacheEntry | None


class Dispatcher(Attempts, Replays):
    """Takes a call that the fast path has not served.

    1. `dispatch` finds the call's device, and runs it eagerly if no graph could serve it.
    2. `_run` finds the entry whose key, guards and path match, and does what its state says.
    3. `_without_graph` asks the policy about a call that has none, and warms it up or captures it.

    Its base classes make the call that it decides on. The way in is left to `Runner`.
    """

    def dispatch(self, request: Request, builder: Builder) -> Any:
        place = fallback = None
        try:
            if self._disabled:
                self.report.count("UNIGRAPH_DISABLE is set")
            elif nesting.depth or current_capture():
                self.report.count(_INLINE)
            else:
                call, place = self.keying.placed(request.arguments)
                request.may_bypass &= place.backend.capabilities.thread_streams
                with placement.own_stream(place):
                    if not placement.must_inline(place):
                        placement.require_chosen(place, self.options.backend)
                        return self._run(request, builder, call, place)
                self.report.count(_INLINE)
        except Refusal as refused:
            fallback = refused.fallback
        with placement.own_stream(place):
            return self.run_eagerly(request, fallback)

    def _run(self, request: Request, builder: Builder, call: Call, place: Placement) -> Any:
        modes, device = place.backend.semantics.modes(), place.backend.device(place.device)
        awaiting, entry, is_replaced = 0, None, False
        kinds: tuple[Hashable, ...] = ()
        while True:
            key = call.key(modes, device, awaiting)
            key = key._replace(kinds=kinds) if kinds else key
            entry = entry or self._find(request, builder, key)
            if entry and (told := with_arrays_in_place(call, entry.guards)):
                call, entry = told, None
                continue
            if entry and (own := entry.state_among(call.arguments)):
                call, entry = self._rekeyed(request, call.arguments.closing(own)), None
                continue
            match entry.state if entry else None:
                case Eager(fallback):
                    self.keying.structures.close_unless_used(call)
                    return self.run_eagerly(request, fallback, is_final=True)
                case AwaitingBackward():
                    builder.require_room_to_await(key)
                    awaiting, entry = awaiting + 1, None
                case Ready(executable) if executable.is_second_order and request.line:
                    with builder.locked():
                        entry = builder.give_up(request.line, second_order.FALLBACK, None)
                case Ready(executable) if executable.kinds and executable.kinds != call.kinds():
                    kinds, entry = call.kinds(), None
                case Ready(executable) if entangled := executable.entangled(call):
                    call, entry = call.with_pinned(entangled), None
                case Ready() as ready if entry and not is_replaced and self._is_due(entry, ready):
                    self._replace(request, builder, key, entry, ready, call, place)
                    is_replaced, entry = True, None
                case Ready() as ready:
                    assert entry
                    try:
                        return self._replay(request, builder, key, entry, ready, call)
                    except GuardFailure as stop:
                        request.taken.note(stop)
                    entry = None
                case None if off_path := builder.refuses_exit(request):
                    return self._run_off_path(request, off_path)
                case None if not request.line and (again := self.keying.note_new_key(call)):
                    call = self._rekeyed(request, again)
                case _:
                    outcome = self._without_graph(request, builder, key, call, place)
                    if not isinstance(outcome, _Again):
                        return outcome
                    entry = outcome.entry

    def _without_graph(
        self, request: Request, builder: Builder, key: CallKey, call: Call, place: Placement
    ) -> Any:
        """Make a call that has no graph and return its result, or enter it and return `_Again`."""
        if self.frozen and self.router.hands_over_debt(
            request.arguments.args, request.arguments.keywords
        ):
            self.policy.owe(request.case(key))
        if self.frozen and not self.policy.owes(request.case(key)):
            return self._run_frozen(request)
        if (result := self._offer_to_router(request, place)) is not PASSED:
            builder.siblings.note_run(key)
            return result
        if builder.relief.is_waiting():
            return self._run_short_of_memory(request, place)
        # With `buckets=`, or a `warmup=` of the user's, every size has its own watched warm-up.
        may_share = self.options.warmup == 1 and not (self.options.buckets or request.line)
        if may_share and (sibling := builder.siblings.find(key, call)):
            return self._new_size(request, builder, key, call, place, sibling)
        subject = self._subject(builder, call, place)
        with shield, builder.locked():
            if self._is_outdated(builder):
                raise Refusal(_OUTDATED)
            entry, wait = self._try_for_graph(request, builder, key, subject)
            if not wait and (not entry or isinstance(entry.settled, Warming)):
                if self._is_outdated(builder):  # so a warm-up would be of no use
                    raise Refusal(_OUTDATED)
                return self._warm_up(request, builder, key, entry, subject)
        if wait and not request.taken.side_exit:
            raise Refusal(wait)
        return self._run_off_path(request, wait) if wait else _Again(entry)

    def _is_outdated(self, builder: Builder) -> bool:
        """Return whether later calls will carry more state than a builder's do."""
        is_due = builder.missing.slots and self._carrying.may_widen and not self.frozen
        return bool(is_due) or builder is not self.builder

    def _offer_to_router(self, request: Request, place: Placement) -> Any:
        """Have the router make the call, if its sizes keep changing. Otherwise give `PASSED`."""
        was_offered, request.was_offered = request.was_offered, True
        args, kwargs = request.arguments.args, request.arguments.keywords
        if was_offered or request.taken.side_exit:
            return PASSED
        refused = self.keying.varying.refusals(request.arguments)
        untraced = [request.arguments.leaves[at] for at in refused]
        if not self.router.takes_over(args, kwargs, place, untraced):
            return PASSED
        return self.router.call(args, kwargs, self._call_plainly)

    def _new_size(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        call: Call,
        place: Placement,
        sibling: Sibling,
    ) -> Any:
        """Make a size's first call with no watcher. At its next, enter it as warm."""
        with shield, builder.locked():
            has_run = builder.siblings.has_run(key)
            wait = self._wait_as_new(key, call, is_warm=has_run, is_free=not has_run)
            if has_run and not wait:
                builder.share_warm_up(key, call, sibling)
                return _Again(None)
        request.is_first = not has_run
        if not wait:
            self.report.count(_FIRST_OF_SIZE)
        device = place.backend.device(place.device)
        with nullcontext() if wait else inline(), builder.relief.own_call():
            if not wait and isinstance(device, GpuDevice) and device.is_half_full():
                result = self._run_short_of_memory(request, place)
            else:
                result = self.run_eagerly(request, wait)
        builder.siblings.note_run(key)
        return result

    def _rekeyed(self, request: Request, arguments: Arguments) -> Call:
        request.take_as(arguments)
        return self.keying.placed(arguments)[0]
