"""The ways in which a graphed function's call runs eagerly, with no watcher."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from unigraph.backend import pressure
from unigraph.backend.registry import find_owner
from unigraph.capture.session import current_capture
from unigraph.runner.autograd.lending import lending
from unigraph.runner.fallback import Code, Fallback, refusal
from unigraph.runner.function_state import FunctionState
from unigraph.runner.guards.walk import Roots
from unigraph.runner.nesting import nesting, splitting_for_outer
from unigraph.runner.policy import thresholds
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.subject import survey
from unigraph.runner.request import Request
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.placement import Placement


class EagerCalls(FunctionState):
    """The part of `Dispatcher` that makes eager calls, and counts each under its reason."""

    def run_eagerly(
        self, request: Request, fallback: Fallback | None, is_final: bool = False
    ) -> Any:
        if fallback and fallback.code is Code.LIMIT and fallback.may_pass:
            self.report.count(fallback.summary)
        elif fallback:
            if fallback.code is Code.PLACEMENT:
                self.keying.forget_place()
            elif self.parts.needs_reach:
                self._find_modules(request.arguments)
            self.parts.note_fallback(fallback)
            request.is_given_up = True
            self.report.fall_back(fallback)
            if request.may_bypass and self._loses_no_replays():
                self._bypass.after_fallback(fallback, is_final)
        with splitting_for_outer(self.options.split_ops):
            arguments = request.eager_arguments()
            function = self._with_parts(arguments.call, request.is_given_up)
            return self._timed(function, (self.function,), {}, request.is_first)

    def _call_plainly(
        self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_given_up: bool = False
    ) -> Any:
        self.report.count(reason)
        return self._timed(self._with_parts(self.function, is_given_up), args, kwargs)

    def _with_parts(self, function: Callable[..., Any], is_given_up: bool) -> Callable[..., Any]:
        """Return what makes an eager call. It has parts, unless the whole may soon have a graph."""
        report = self.report
        is_wanted = is_given_up or report.warnings.held or (report.told and not report.replays)
        if not (is_wanted and self.parts.has_modules) or nesting.depth or current_capture():
            return function
        return partial(self.parts.call, function)

    def _find_modules(self, arguments: Arguments) -> None:
        """Look for the modules of a function that has been refused before any warm-up."""
        leaves = zip(arguments.paths(), arguments.leaves, strict=True)
        objects = [(path, each) for path, each in leaves if not find_owner(each)]
        guards = survey(Roots([*objects, (self.report.name, self.function)]), None)
        arrays = [(each.backend, each.array) for each in guards.arrays]
        if arrays:
            place = placement.of_state(arrays, self.options.backend)
            self.parts.note_reach(guards, arguments, place)
        self.parts.needs_reach = False

    def _run_frozen(self, request: Request) -> Any:
        remedy = "Make such a call before freeze()"
        if not (side_exit := request.taken.side_exit):
            raise refusal(Code.LIMIT, "it is frozen, and has no graph for this call", remedy)
        reason = "it is frozen, and has no graph for the path that this call takes"
        return self._run_off_path(request, Fallback(Code.LIMIT, reason, remedy, side_exit.where))

    def _run_short_of_memory(self, request: Request, place: Placement) -> Any:
        """Run eagerly. If others have graphs to drop, a watcher retries an operator that fails."""
        is_watched = pressure.can_give_way(place.device)
        with place.backend.semantics.watch(CallObserver()) if is_watched else nullcontext():
            return self.run_eagerly(request, None)

    def _run_off_path(self, request: Request, fallback: Fallback) -> Any:
        self.report.leave_path(fallback)
        request.is_given_up = not fallback.may_pass
        if fallback.code is Code.LIMIT and not fallback.may_pass and request.may_bypass:
            self.fast_path.launchers.clear()
            self._bypass.after_fallback(fallback)
        return self.run_eagerly(request, None)

    def _timed(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_first: bool = False
    ) -> Any:
        """Make an eager call that is not watched.

        It shows what a replay would save, unless it raises or `is_first` and sets libraries up.
        """
        self.report.eager_calls += 1
        start, is_typical = self.policy.clock(), False
        try:
            with lending.kept_off:
                result = function(*args, **kwargs)
            is_typical = not is_first
            return result
        finally:
            self.policy.note_eager_call(seconds := self.policy.clock() - start, is_typical)
            self.report.charge(seconds)

    def _loses_no_replays(self) -> bool:
        """Return whether a bypass would skip no replay. The native launcher runs during one."""
        graphs, report = self.builder.cache.graphs(), self.report
        is_rare = report.eager_calls > thresholds.EAGER_CALLS_A_REPLAY * max(report.replays, 16)
        if is_rare and not self.builder.carried:
            return len(list(graphs)) in (0, len(self.fast_path.launchers))
        return not any(graphs)
