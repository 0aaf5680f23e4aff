"""Runs the function once more, on copies of its arguments' containers, to make a listing.

Its operators do run, since sizes and reads are needed. But its writes to older arrays are taken
back, and it stays on known ground, so that nothing of it lasts.
"""

from __future__ import annotations

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unigraph.capture.eager_calls import listening
from unigraph.errors import CaptureError
from unigraph.runner.fallback import BUSY, Fallback
from unigraph.runner.guards.ground import Following
from unigraph.runner.guards.guard_set import GuardSet, first_change
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.walk import Walk
from unigraph.runner.guards.watch import Watch
from unigraph.runner.nesting import inline
from unigraph.runner.record import failures
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.subject import Subject
from unigraph.runner.signature.arguments import REBOUND, Arguments
from unigraph.runner.sizes.lister import OTHER_PATH, Lister, Survey
from unigraph.runner.sizes.listing import Listing
from unigraph.runner.sizes.outcome import outcome_of
from unigraph.runner.state.edits import EditWatch


class Listed(NamedTuple):
    """What a dry run gives: a listing, with the survey and the guards under which it holds."""

    listing: Listing
    survey: Survey
    guards: GuardSet
    pin: Fallback | None
    """Why it holds only for one value of a changing number, if so."""


def list_call(
    subject: Subject, arguments: Arguments, guards: GuardSet, earlier: Survey | None
) -> Listed | Fallback:
    """List a call with these arguments, which are left as they are. `guards` are a warm-up's."""
    walk = subject.rewalk(guards)
    outcome = _among_threads(subject, arguments, walk, earlier)
    if walk.is_outgrown:
        outcome = _among_threads(subject, arguments, subject.walk(guards.usage), earlier)
    return outcome


def _among_threads(
    subject: Subject, arguments: Arguments, walk: Walk, earlier: Survey | None
) -> Listed | Fallback:
    restore_modes = subject.place.backend.semantics.mode_restorer()
    with walk.hold.closed_after("A dry run") as hold:
        if not hold.begin() or walk.change():
            walk.finish()
            return BUSY
        try:
            return contextvars.copy_context().run(_list, subject, arguments, walk, earlier)
        finally:
            restore_modes()
            # Other threads may have drawn on the device meanwhile, and the run has not.
            mark = [each for each in walk.mark if each.cell.kind != "device_random"]
            if lost := walk.finish().restore([*mark, *walk.caches]):
                raise CaptureError(f"A dry run was discarded, and cannot be undone: {lost}.")


def _list(
    subject: Subject, arguments: Arguments, walk: Walk, earlier: Survey | None
) -> Listed | Fallback:
    semantics, guards = subject.place.backend.semantics, walk.guards
    lister, observer = Lister(subject.place, guards.ids, earlier, walk.hold), CallObserver()
    observer.audit = lister.audit
    others = len(arguments.parts) - len(arguments.leaves)
    values, leaves = lister.begin(arguments.leaves, others, subject.call.sealed())
    copy = arguments.with_leaves(leaves)
    edits = EditWatch(copy.containers, copy.tuples)
    footing = Following(subject.ground, semantics, id(subject), is_bound=True, has_compiled=False)
    watch, modes = Watch(walk, footing), semantics.modes()
    try:
        with (
            _lent(subject.carried.slots, copy.kwargs.get(REBOUND, {})),
            inline(semantics),
            listening(lambda *_: lister.stop("it calls an eager function")),
            semantics.watch(observer),
            semantics.watch_calls(lister.call),
            watch.monitor,
        ):
            result = copy.call(subject.function)
    except (Exception, Stop) as raised:
        failures.release_frames(raised)
        if not footing.cause:
            lister.refuse(f"a dry run raises {type(raised).__name__}: {str(raised)[:200]}")
        result = None
    finally:
        lister.end()
        watch.close()
    fallback = OTHER_PATH if footing.cause else lister.fallback or subject.objection(guards)
    if change := watch.moved() or first_change(walk.caches):
        fallback = fallback or failures.changed_state(change)
    if semantics.modes() != modes or walk.is_outgrown or edits.has_edited_tuple():
        fallback = fallback or OTHER_PATH
    outcome = fallback or outcome_of(result, copy, edits, values, lister, guards)
    lister.tracing.close()
    if isinstance(outcome, Fallback):
        return outcome
    walk.note_complete()
    return Listed(Listing(values, lister.lines, *outcome), lister.survey, guards, lister.pin)


@contextmanager
def _lent(slots: Sequence[Slot], state: dict[str, Any]) -> Iterator[None]:
    """Put a dict's values in the slots, and afterwards what the slots hold in the dict."""
    real = [each.get() for each in slots]
    try:
        for each in slots:
            each.set(state[each.path])
        yield
        state.update({each.path: each.get() for each in slots})
    finally:
        for each, value in zip(slots, real, strict=True):
            each.set(value)
