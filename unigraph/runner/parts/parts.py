"""Makes a function's eager calls, and sends the modules that those call to their parts."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from unigraph.backend.diversion import Route, divert
from unigraph.capture import Pool
from unigraph.capture.session import current_capture
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.nesting import nesting
from unigraph.runner.options import Options, Sharing
from unigraph.runner.parts import modules
from unigraph.runner.parts.part import Part, RunnerMaker
from unigraph.runner.policy import Policy, thresholds
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.placement import Placement, must_inline
from unigraph.runner.stats import Report, Stats

_MOST_NAMED = 6  # parts, in a warning


class Parts:
    """Finds the parts of one graphed function, and routes its eager calls' modules to them.

    1. `note_reach` learns which modules the function can reach.
    2. `call` makes an eager call. In the first, and then ever more seldom, every such module is
       diverted, and those that are called outside any other become parts.
    3. A part's first call is timed. It gets a runner once the budget has room for its graph.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        report: Report,
        policy: Policy,
        make_runner: RunnerMaker | None,
    ) -> None:
        # A pool that several graphed functions share never shrinks back under a bound.
        is_ruled_out = options.fallback == "raise" or options.max_bytes
        self._make_runner = None if is_ruled_out else make_runner
        self.needs_reach = self._make_runner is not None
        """Whether the function could have parts, and nothing has looked for its modules."""
        self._function, self._options, self._report = function, options, report
        self._sharing = options.sharing or Sharing(policy, weakref.WeakValueDictionary())
        self._roots: dict[int, modules.Root] = {}  # by the module's id, as are the parts
        self._parts: dict[int, Part] = {}
        self._place: Placement | None = None
        self._calls, self._seconds, self._is_frozen = 0, 0.0, False

    @property
    def has_modules(self) -> bool:
        return bool(self._roots)

    def note_reach(self, guards: GuardSet, arguments: Arguments, place: Placement) -> None:
        """Note the modules among a call's state and arguments."""
        if not self._make_runner:
            return
        self._place, self.needs_reach = place, False
        self._sharing.payer.is_modelled |= place.has_modelled_costs
        # A compiler would see the diversion, and vacant weights move between forward and backward.
        if (guards.usage.assumes_all and guards.entered) or guards.vacant:
            self._rule_out()
            return
        roots = {key: each for key, each in self._roots.items() if each.module() is not None}
        found = self._roots_among(guards, arguments)
        if found.keys() - roots.keys():
            self._calls = 0  # so that the next call looks for parts
        self._roots = found | roots
        self._report.warnings.may_wait = self.has_modules

    def note_fallback(self, fallback: Fallback) -> None:
        """Rule parts out if the cause of a fallback would stop them too."""
        has_autograd = self._place and self._place.backend.semantics.autograd
        is_shared = fallback.code is Code.GRADIENTS and (self._options.sharing or not has_autograd)
        if is_shared or fallback.stops_parts:
            self._rule_out()

    def _rule_out(self) -> None:
        """Drop the function's parts, and make no more."""
        self._make_runner, self._roots, self._parts = None, {}, {}
        self._report.warnings.may_wait = False
        self.give_warnings()

    def _roots_among(self, guards: GuardSet, arguments: Arguments) -> dict[int, modules.Root]:
        if self._options.sharing:
            return modules.roots_among([("", arguments.args[0])], own=arguments.args[0])
        function = self._function
        owner = getattr(function, "__self__", function)
        is_own_call = owner is function or getattr(function, "__name__", "") == "forward"
        given = zip(arguments.paths(), arguments.leaves, strict=True)
        state = ((each.path, each.value) for each in guards.instances)
        return modules.roots_among([("", owner), *given, *state], owner if is_own_call else None)

    def _candidates(self) -> Iterator[tuple[str, Any]]:
        """Yield the modules that could yet become parts. None lies within a part."""
        for key, (reference, path, may_be_part) in self._roots.items():
            if (module := reference()) is not None and key not in self._parts:
                yield from [(path or "self", module)] * may_be_part
                yield from modules.descendants(path, module, self._parts)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make an eager call of the function, in which the parts replay."""
        if not self._place or must_inline(self._place):
            return function(*args, **kwargs)
        payer, self._calls = self._sharing.payer, self._calls + 1
        if self._calls > thresholds.CALLS_BEFORE_WARNING:
            self.give_warnings()
        if not self._options.sharing:
            payer.forget_savings()
        self._parts = {key: e for key, e in self._parts.items() if e.module() is not None}
        start, progress = payer.clock(), payer.progress
        routes: dict[int, Route] = {
            key: partial(self._route, part, start)
            for key, part in self._parts.items()
            if not part.is_dropped
        }
        if self._calls.bit_count() == 1 and not self._is_frozen:
            for path, module in self._candidates():
                routes[id(module)] = partial(self._route, Part(path, module, self._place), start)
        try:
            result = divert(routes, function, *args, **kwargs)
        finally:
            self._seconds += payer.clock() - start
        if payer.progress == progress:
            self.give_warnings()
        return result

    def give_warnings(self) -> None:
        """Give the function's held warnings, with the parts that replay by now."""
        if self._report.warnings.held:
            self._report.warnings.give(_sentence(at_any_depth(self.stats())))

    def _route(self, part: Part, start: float, /, *args: Any, **kwargs: Any) -> Any:
        """Make a module's call, within which no other is diverted."""
        if part.is_dropped or nesting.depth or current_capture():
            return divert({}, part.plain, *args, **kwargs)
        return divert({}, self._call_part, part, start, args, kwargs)

    def _call_part(
        self, part: Part, start: float, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if runner := part.runner:
            return part.call_graphed(runner, args, kwargs)
        payer = self._sharing.payer
        now = self._seconds + payer.clock() - start
        if part.seconds is None:
            self._parts = self._parts | {id(args[0]): part}
            part.first_called, payer.progress = now, payer.progress + 1
        elif self._make_runner and (sharing := self._admitted(part, part.seconds, now)):
            options = self._options_with(sharing)
            part.runner = runner = self._make_runner(part.plain, options, self._name_of(part))
            return part.call_graphed(runner, args, kwargs)
        return part.call_timed(payer.clock, args, kwargs)

    def _admitted(self, part: Part, seconds: float, now: float) -> Sharing | None:
        """Return the terms on which a part is graphed; or None, if it has to wait for the budget.

        A function's first graph is tried for at any cost. So is that of a part which takes much of
        the function's time.
        """
        payer, elapsed = self._sharing.payer, now - part.first_called
        may_lead = not (self._options.sharing or payer.is_modelled)
        leads = may_lead and seconds >= thresholds.LEADING_SHARE * elapsed
        has_gradients = part.place.backend.semantics.gradients_enabled()
        is_admitted = leads or payer.can_afford_part(seconds, has_gradients)
        return (
            self._sharing._replace(is_first_free=leads, place=part.place) if is_admitted else None
        )

    def _name_of(self, part: Part) -> str:
        return modules.joined(self._report.name if self._options.sharing else "", part.path)

    def _options_with(self, sharing: Sharing) -> Options:
        whole_only: dict[str, Any] = {"static": (), "buckets": None, "outputs": "owned"}
        options = self._options.but(fallback="silent", **whole_only)
        options.sharing = sharing
        return options

    def stats(self) -> dict[str, Stats]:
        """Return the counts of each outermost part that has been graphed, by its path."""
        return {each.path: stats for each in self._parts.values() if (stats := each.stats())}

    def pools(self) -> Iterable[Pool]:
        runners = filter(None, [each.runner for each in self._parts.values()])
        return [pool for each in runners for pool in each.pools()]

    def freeze(self) -> None:
        self._is_frozen = True
        for part in self._parts.values():
            part.freeze()
        self.give_warnings()


def at_any_depth(outermost: dict[str, Stats]) -> dict[str, Stats]:
    """Return some parts' counts, together with those of the parts within them."""
    found: dict[str, Stats] = {}
    for path, stats in outermost.items():
        found[path], prefix = stats, "" if path == "self" else path
        found |= {modules.joined(prefix, at): each for at, each in stats.parts.items()}
    return found


def _sentence(parts: dict[str, Stats]) -> str:
    """Return what a warning says of the parts."""
    paths = [path for path, stats in parts.items() if stats.replays and stats.graphs]
    if not paths:
        return ""
    more = f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
    return f"These parts replay: {', '.join(paths[:_MOST_NAMED])}{more}. See stats().parts."
