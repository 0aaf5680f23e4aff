"""Words the reason why a capture failed."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from dataclasses import replace

from unigraph.backend import Needs, Semantics
from unigraph.capture.failure import may_pass, parts_of
from unigraph.errors import CaptureError
from unigraph.location import Location, raising_line
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.effects import Effect
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.hooks.hooks import Hooks


def needs_warm_up(cause: str) -> Fallback:
    reason = f"{cause} in the capture, and not in the warm-up"
    return Fallback(Code.UNFORESEEN, reason, "Make its calls alike", may_pass=True)


def changed_state(change: Change) -> Fallback:
    reason = f"capturing it changes state: {change}"
    return Fallback(Code.STATE, reason, "Raise warmup=", may_pass=True)


def stopped(cause: Effect | Location) -> Fallback:
    """Word why a capture has stopped: before an effect, or at a line that is new to it."""
    if isinstance(cause, Effect):
        return replace(moving_state(cause), may_pass=True)
    return replace(needs_warm_up("it takes a branch"), where=cause)


def with_cause(effect: Effect | None, hooks: Hooks) -> Effect | None:
    """Add to an effect why it has not become a host call, if that is known."""
    if effect and effect.site:
        effect.obstacle = hooks.obstacle_at(effect.site.place)
    return effect


def moving_state(change: Change) -> Fallback:
    if isinstance(change, Effect):
        reason = f"it calls {change.path}, whose effect a replay cannot repeat"
        reason += f": {change.obstacle}" if change.obstacle else ""
        return Fallback(Code.EFFECT, reason, change.remedy, change.where)
    return Fallback(Code.STATE, f"each call changes state: {change}", change.remedy)


def with_advice(fallback: Fallback, guards: GuardSet | None) -> Fallback:
    """Add the advice of those objects in the function's reach that may be to blame."""
    blamed = [each for each in guards.needs if _may_cause(each, fallback, guards)] if guards else []
    advice = dict.fromkeys(each.advice for each in blamed)
    remedy = ". ".join(part.rstrip(".") for part in (fallback.remedy, *advice) if part)
    return replace(fallback, remedy=remedy)


def _may_cause(needs: Needs, fallback: Fallback, guards: GuardSet) -> bool:
    """Return whether a fallback names an object, or comes of the eager breaks that it needs."""
    is_break = any(each.names == needs.names for _, each in guards.eager_methods)
    if not needs.names or (is_break and fallback.code is Code.BREAK):
        return True
    names = [*map(re.escape, needs.names), *["eager (call|function)"] * is_break]
    return bool(re.search(rf"(?<![\w./])({'|'.join(names)})", fallback.summary))


def failed(
    libraries: Sequence[Semantics],
    raised: BaseException,
    error: CaptureError | None,
    has_gradients: bool,
) -> Fallback:
    """`error` is the capture's own failing, if `raised` came of that."""
    if known := next(filter(None, (e.classify(raised, has_gradients) for e in libraries)), None):
        reason, remedy, is_passing = known
        return Fallback(Code.CAPTURE, reason, remedy, raising_line(raised), is_passing)
    if error:
        return Fallback(Code.CAPTURE, *parts_of(error), may_pass(error))
    text = str(raised).partition("\n")[0]
    reason = f"capturing it raised {type(raised).__name__}: {text}"
    remedy = "Move that line out of the function"
    return Fallback(Code.CAPTURE, reason, remedy, raising_line(raised), may_pass=True)


def release_frames(error: BaseException) -> None:
    """Now, and not at the next collection: a suspended generator may hold a framework's hooks."""
    cause, seen = error.__cause__, set()
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__
