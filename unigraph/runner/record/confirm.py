"""Confirms that a function could not tell its tracers from plain values, as by `type` or `is`."""

from __future__ import annotations

from unigraph.capture import Pool
from unigraph.location import is_library_file
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.record.capture import Captured, Recorder
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.subject import Subject

_REMEDY = "Keep to arithmetic and comparisons with it, or pass it as a device array"


def objection_to_tracers(
    subject: Subject, pool: Pool, findings: Findings | None, known: GuardSet, captured: Captured
) -> Fallback | None:
    if not captured.tracing.has_tracers:
        return None
    if captured.guards.usage.tells_tracers:
        return Fallback(Code.HOST, "the function uses type() or `is`", "Use isinstance and ==")
    if captured.tracing.has_leaked():
        return Fallback(Code.HOST, "it is kept where a replay could not set it", _REMEDY)
    plain = Recorder(subject, pool, findings, known, is_plain=True)
    if isinstance(outline := captured.outline and plain.outline(), Fallback):
        return outline
    is_alike = outline and outline == captured.outline
    # Such code may have handled an error that a tracer caused.
    ran = (
        code
        for key, code in captured.guards.usage.code.items()
        if key not in plain.guards.usage.code
    )
    if not is_alike or not all(is_library_file(each.co_filename) for each in ran):
        return Fallback(Code.HOST, "the function tells it from a plain value", _REMEDY)
    return None
