"""A capture calls a loop's or a branch's body a fixed number of times, and eager calls do not.

So a body may not change Python's state: neither what outlives the call, nor the call's variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from unigraph.capture.flow_recorder import StateCheck
from unigraph.capture.session import Capture
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard import Change, Guard
from unigraph.runner.guards.guard_set import Usage, first_change
from unigraph.runner.guards.walk import Roots, Walk
from unigraph.runner.guards.watch import Watch
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.state.rebinding import Lent
from unigraph.values import same

_REMEDY = "Keep what changes in the arrays that the body is given"


class BodyChecks:
    def __init__(self, capture: Capture, observer: CallObserver, watch: Watch, lent: Lent) -> None:
        self._capture, self._observer, self._watch, self._lent = capture, observer, watch, lent

    def __call__(self, name: str, parts: Sequence[Any]) -> StateCheck:
        """Which code a body runs is not yet known, so all that it might reach is watched."""
        semantics = self._capture.backend.semantics
        roots = Roots([(type(each).__name__, each) for each in parts], (), (), None)
        with self._watch.monitor.paused(), semantics.unwatched():
            walk = self._walk(roots, Usage(assumes_all=True, opens_all=True))
            guards: list[Guard] = [
                *(each for each in walk.mark if each.cell.kind != "device_random"),
                *(each for each in walk.iterators.values() if each.position),
                *walk.caches,
            ]
            reach, slots = walk.finish(), self._lent.snapshot()

        resumptions = self._watch.resumptions
        before = {key: resumptions[key] for key in walk.iterators}

        def check() -> None:
            for key, iterator in walk.iterators.items():
                iterator.was_resumed = resumptions[key] != before[key]
            with self._watch.monitor.paused(), semantics.unwatched():
                change = reach.change() or first_change(guards) or self._moved(slots)
                unseen = self._unseen_use(roots, walk)
            if change:
                self._refuse(f"a body of {name} changes Python's state: {change}", _REMEDY)
            if unseen:
                self._refuse(f"a body of {name} cannot be checked: {unseen.reason}", unseen.remedy)

        return check

    def _walk(self, roots: Roots, usage: Usage) -> Walk:
        return Walk(roots, self._capture.backend, self._capture.device.index, usage)

    def _unseen_use(self, roots: Roots, walk: Walk) -> Fallback | None:
        """What cannot be watched, such as a data set, counts if code that has run can reach it."""
        opaque = {key: each for key, each in walk.iterators.items() if not each.position}
        if not (opaque or walk.skipped):
            return None
        used = self._walk(roots, self._watch.walk.usage).finish().ids
        if change := first_change(each for key, each in opaque.items() if key in used):
            return Fallback(Code.STATE, str(change), _REMEDY)
        return None if walk.skipped.isdisjoint(used) else walk.guards.fallbacks[0]

    def _refuse(self, reason: str, remedy: str) -> NoReturn:
        fallback = Fallback(Code.STATE, reason, remedy, may_pass=True)
        self._observer.fallback = self._observer.fallback or fallback
        raise self._capture.fail(reason, remedy)

    def _moved(self, before: list[tuple[str, Any, int]]) -> Change | None:
        """Any other change to lasting state rules out the whole capture."""
        for (path, old, length), (_, new, now) in zip(before, self._lent.snapshot(), strict=True):
            if length != now or not same(old, new):
                return Change(path, "changed")
        return None
