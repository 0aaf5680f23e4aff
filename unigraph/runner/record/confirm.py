"""Confirms that a function could not tell its tracers from plain values, as by `type` or `is`."""

from __future__ import annotations

from unigraph.capture import Pool
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.record.capture import Captured, Recorder
from unigraph.runner.record.subject import Subject
from unigraph.runner.trace.trace import Trace

_REMEDY = "Keep to arithmetic and comparisons with it, or pass it as a device array"


def objection_to_tracers(
    subject: Subject, pool: Pool, trace: Trace | None, captured: Captured
) -> Fallback | None:
    if not captured.tracing.has_tracers:
        return None
    if captured.guards.usage.tells_tracers:
        return Fallback(Code.HOST, "the function uses type() or `is`", "Use isinstance and ==")
    if captured.tracing.has_leaked():
        return Fallback(Code.HOST, "it is kept where a replay could not set it", _REMEDY)
    plain = Recorder(subject, pool, trace, captured.guards.usage, is_plain=True)
    if not captured.outline or plain.outline() != captured.outline:
        return Fallback(Code.HOST, "the function tells it from a plain value", _REMEDY)
    return None
