"""What has to be true of a finished capture, if it is to be replayed."""

from __future__ import annotations

from unigraph.backend.memory import Index
from unigraph.capture.ops import written_by
from unigraph.capture.outcome import Value
from unigraph.capture.program import Program
from unigraph.driver import events
from unigraph.location import is_library
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.guards.eager_reach import EagerReach
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.steps import HostStep
from unigraph.runner.record.findings import Findings
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.signature.call import Call


def require_self_contained(program: Program) -> None:
    if caveat := program.caveat:
        raise refusal(Code.CAPTURE, caveat)
    if any(each.graph.uses_host() for each in program.segments):
        reason = "it copies to or from the host, or calls back into it"
        raise refusal(Code.CAPTURE, reason, "Move the transfer out of the function")


def recorded_events(program: Program, guards: GuardSet) -> list[int]:
    """Return the handles of the events that the call records, and that outlive it.

    Each replay records them as it ends. That is late enough for any wait, but spoils a timing.
    """
    found = []
    for path, event in () if program.device.is_host else guards.events:
        if (handle := events.handle_of(event)) == events.UNKNOWN:
            reason = f"it may record the event {readable(path)}, which a replay could not"
            raise refusal(Code.STATE, reason, "Record it outside, or make it inside the function")
        if handle and events.was_captured(handle):
            events.record(handle, program.backend.stream_handle(program.device.index))
            found.append((path, handle))
    if timed := [path for path, handle in found if events.is_timed(handle)]:
        reason = f"it records the timing event {readable(timed[0])}, which a graph would not"
        raise refusal(Code.STATE, reason, "Record it outside the function")
    return [handle for _, handle in found]


def require_device_work(program: Program, call: Call, guards: GuardSet) -> None:
    """A graph would have nothing to save in a call that is all host arrays or eager methods."""
    if any(
        isinstance(each, HostStep) or not getattr(each, "is_empty", True) for each in program.steps
    ):
        return
    if arrays := call.host_arrays():
        reason = f"{call.arguments.labels()[arrays[0]]} is a host array, and is not uploaded"
        raise refusal(Code.ARGUMENT, reason, "Move it to the device first, as with ug.asarray")
    if any(getattr(each, "host_call", None) for each in program.steps):
        raise refusal(Code.EFFECT, "it has effects, and does no work on the device")
    if guards.eager_methods and program.has_breaks:
        raise refusal(Code.BREAK, "it does nothing but call methods that cannot be captured")


def _runs_users_code(
    program: Program, step: CheckedBreak, reach: GuardSet, is_method: bool
) -> bool:
    """Return whether a step is more than a library's own operators, method or effect."""
    semantics = program.backend.semantics
    if step.uses_only_arguments:
        return False
    if semantics.is_custom_operator(step.function):  # its kernel may be in C++
        return True
    if not (is_method or step.host_call or semantics.is_operator(step.function)):
        return True
    return not all(is_library(e.__globals__.get("__name__")) for e in reach.reached_functions())


def require_safe_breaks(
    program: Program,
    steps: list[CheckedBreak],
    findings: Findings,
    guards: GuardSet,
    is_opaque: bool,
) -> None:
    """Also tells each step which state to check after its call."""
    if not steps:
        return
    reach = EagerReach(guards, program.backend, program.device.index)
    writers = Index((each, at) for at, op in enumerate(program.ops) for each in written_by([op]))
    for step, seen in zip(steps, findings.breaks, strict=False):
        name, outcome, held, *_ = seen
        if step.is_listed:  # it reaches no state that the graph uses, and returns nothing
            step.runs_users_code = False
            continue
        own = step.reach or reach.of(step.function, step.objects)
        step.shared, step.reach = reach.shared(own), None
        step.runs_users_code = _runs_users_code(program, step, own, seen.is_method)
        later = (at for each in held for at in writers.overlapping(step.buffers[each].extent))
        if held and (is_opaque or any(at >= step.next_op for at in later)):
            raise refusal(
                Code.BREAK,
                f"the eager function {name} returns an array that it keeps, and later work may "
                "write to that",
                "Return a copy",
                step.where,
            )
        values = [source.value for source in outcome.sources if isinstance(source, Value)]
        if is_opaque and any(isinstance(value, int | float) for value in values):
            raise refusal(
                Code.BREAK,
                f"the eager function {name} returns a number, and among kernels that cannot be "
                "seen into, a replay could not recover if that changed",
                "Return it in a device array",
                step.where,
            )
