"""All that `explain` and `describe` need of the runner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple

from unigraph.backend import Observer
from unigraph.backend.operand import Operand
from unigraph.capture.eager_calls import Listener
from unigraph.capture.program import Program
from unigraph.location import Location
from unigraph.runner.api import dispatcher_of
from unigraph.runner.fallback import Fallback, Refusal
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard import MISSING, MOVING_REMEDY, Change, readable
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.watch import Watch
from unigraph.runner.nesting import inline, watched
from unigraph.runner.options import Options
from unigraph.runner.record.subject import Subject, roots_of, survey
from unigraph.runner.record.traces import printed_trace
from unigraph.runner.replay.snapshot import Snapshot
from unigraph.runner.runner import Runner
from unigraph.runner.signature import placement
from unigraph.runner.signature.call import Call
from unigraph.runner.signature.placement import ONE_PLACE, Placement
from unigraph.runner.state.rebinding import changed_slots
from unigraph.runner.stats import commonest_reason

__all__ = [
    "MISSING",
    "MOVING_REMEDY",
    "ONE_PLACE",
    "GuardSet",
    "Observed",
    "Placement",
    "Probe",
    "Snapshot",
    "last_graph",
    "readable",
]


class LastGraph(NamedTuple):
    name: str
    program: Program | None
    reasons: list[str]


def last_graph(function: object) -> LastGraph | None:
    """Of a graphed function; None for anything else."""
    if not (dispatcher := dispatcher_of(function)):
        return None
    graphs = (ready for *_, ready in dispatcher.builder.cache.graphs())
    latest = max(graphs, key=lambda ready: ready.recency(), default=None)
    report = dispatcher.report
    return LastGraph(report.name, latest.executable.program if latest else None, [*report.reasons])


class Observed(NamedTuple):
    guards: GuardSet
    changes: list[Change]
    fallback: Fallback | None


class Probe:
    """One call of a plain or a graphed function, to be made in several ways."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options, chosen = Options(fallback="silent"), None
        if given := dispatcher_of(function):
            args = (function.__self__, *args) if isinstance(function, MethodType) else args
            function, theirs, chosen = given.function, given.options, given.options.backend
            options = replace(options, static=theirs.static, split_ops=theirs.split_ops)
        self.function: Callable[..., Any] = function
        self._dispatcher = dispatcher = Runner(function, options)
        self._flat = flat = dispatcher.flatten(args, kwargs)
        self._arguments = flat.closing(map(id, flat.wrappers))  # they are looked at as state is
        self._undo: list[Callable[[], object]] = []
        self.name = dispatcher.report.name
        self.arguments = list(zip(self._arguments.paths(), self._arguments.leaves, strict=True))
        self.fallbacks: list[Fallback] = []
        """What speaks against the arguments."""
        call = self._usable_call()
        leader = None
        with self._noting():
            call = dispatcher.keying.placed(call.arguments)[0]
            leader = placement.of_arguments(call, chosen)
        roots = roots_of(self.name, function, call, options, dispatcher.builder.carried)
        places = [Placement(each.backend, each.layout.device) for each in call.operands()]
        if not places:
            arrays = ((each.backend, each.array) for each in survey(roots, None).arrays)
            places.append(placement.of_state(arrays, None))
        self.place = leader or min(places, key=lambda place: place.is_host)
        options.backend = self.place.backend
        carried = dispatcher.builder.carried
        self._subject = Subject(function, call, self.place, roots, options, carried, Ground())
        self.operands: dict[str, Operand] = {
            self.arguments[number][0]: each
            for number, each in sorted((call.copied | call.in_place).items())
            if self.place.admits(Placement(each.backend, each.layout.device))
        }

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refused:
            self.fallbacks.append(refused.fallback)

    def _usable_call(self) -> Call:
        """Without the arguments that mean eager by themselves."""
        arguments, static = self._arguments, self._dispatcher.options.static
        traced = self._dispatcher.keying.varying.traced(arguments)
        usable: list[Any] = [None] * len(arguments.leaves)
        for number, leaf in enumerate(arguments.leaves):
            with self._noting():
                alone = [leaf if at == number else None for at in range(len(usable))]
                Call(arguments.with_leaves(alone), static, traced=traced)
                usable[number] = leaf
        return Call(arguments.with_leaves(usable), static, traced=traced)

    def survey(self) -> GuardSet:
        """All that the call could reach."""
        return survey(self._subject.roots, self.place)

    def observe(
        self, observer: Observer, on_break: Listener, refuse: Callable[[str, str], None]
    ) -> Observed:
        """Make the call eagerly. `refuse` is told of traffic with the host."""
        subject, semantics = self._subject, self.place.backend.semantics
        arguments = self._arguments.with_leaves(self._arguments.leaves)
        walk = subject.walk(Usage())
        watch = Watch(walk)
        monitor = watch.monitor

        def unwatched(*call: Any) -> Any:
            with monitor.paused():
                return on_break(*call)

        self._undo.append(lambda: walk.guards.restore(walk.mark))
        try:
            with (
                semantics.drawing_from(walk.guards.generators),
                watched(semantics, observer, subject.options.split_ops, unwatched),
                semantics.watch_host_traffic(refuse),
                monitor,
            ):
                arguments.call(self.function)
        finally:
            watch.close()
            guards = walk.finish()
        # An eager function may draw on the host. A graphed call tells that apart.
        drawn = [] if guards.eager_functions else list(watch.draws())
        carried = changed_slots(guards, self.place.backend)
        changes = [*(each for each in guards.changes() if each.path not in carried), *drawn]
        return Observed(guards, changes, subject.objection(guards))

    def undo(self) -> None:
        """Put back the Python state that observed calls have changed."""
        while self._undo:
            self._undo.pop()()

    def call_inline(self) -> None:
        with inline():
            self._arguments.with_leaves(self._arguments.leaves).call(self.function)

    def call_graphed(self) -> None:
        arguments = self._arguments.with_leaves(self._arguments.leaves)
        self._dispatcher.call(arguments.args, arguments.kwargs)

    @property
    def has_replayed(self) -> bool:
        return bool(self._dispatcher.report.replays)

    @property
    def needs_host(self) -> bool:
        """Whether a graph of the calls so far has steps between its segments."""
        graphs = self._dispatcher.builder.cache.graphs()
        return any(ready.executable.program.has_breaks for *_, ready in graphs)

    @property
    def has_position(self) -> bool:
        """Whether the calls move on through a cache of fixed size, which more could overrun."""
        return self._dispatcher.router.has_position

    @property
    def listed_calls(self) -> list[tuple[str, Location]]:
        """The name and place of each call that a listing makes outside its graph."""
        return [each for routine in self._dispatcher.router.routines() for each in routine.outside]

    def trace(self) -> str:
        """Return the trace of the latest graph as text, which is empty if there is no graph."""
        for _, entry, ready in self._dispatcher.builder.cache.graphs():
            return printed_trace(ready.executable, entry.guards, self._flat)
        return ""

    @property
    def told(self) -> list[Fallback]:
        """The fallbacks of graphed calls."""
        return list(self._dispatcher.report.told.values())

    @property
    def awaits_parts(self) -> bool:
        """Whether the calls have fallen back, and their parts have yet to settle."""
        return bool(self._dispatcher.report.warnings.held)

    def parts(self) -> dict[str, str]:
        """Return what becomes of each part, by its path."""
        return {
            path: "replays" if stats.replays else f"runs eagerly: {commonest_reason(stats)}"
            for path, stats in self._dispatcher.stats().parts.items()
            if stats.replays or stats.reasons
        }

    def close(self) -> None:
        self._dispatcher.clear()
