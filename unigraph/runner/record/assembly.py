"""Ends a capture, checks it, and builds the executable that replays it."""

from __future__ import annotations

from unigraph.backend.memory import Ranges
from unigraph.capture import Pool
from unigraph.capture.ops import written_by
from unigraph.errors import CaptureError
from unigraph.runner.record import checks
from unigraph.runner.record.captured_call import CapturedCall
from unigraph.runner.record.scripts import playback_of
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.outputs import Fresh, Outputs
from unigraph.runner.replay.rollback import add_rollback


def assemble(call: CapturedCall, pool: Pool, outputs: Outputs | None) -> Executable:
    """Build the executable of a call. One that has raised has no `outputs`."""
    capture, observer, subject = call.capture, call.observer, call.subject
    findings, guards = call.findings, call.guards
    call.rewriting.require_followed(observer)
    call.keep_state()
    if guards.vacant:  # the memory that those had during the call is gone, or is the pool's
        held, owners = capture.program.kept, {id(each.storage.owner) for each in guards.vacant}
        for extent in [each for each, owner in held.items() if id(owner) in owners]:
            del held[extent]
    for name in guards.usage.guests & capture.guests.keys():
        capture.program.add_guest(capture.guests[name])
    try:
        program = capture.end()
    except CaptureError as error:
        raise call.failed(error, error) from error
    program.events += checks.recorded_events(program, guards)
    checks.require_self_contained(program)
    breaks, host = call.breaks.steps, call.host
    checks.require_device_work(program, subject.call, guards)
    is_opaque = program.has_untraced_nodes() or capture.uses_raw_pointers or observer.is_blind
    is_resumable = bool(breaks) and not is_opaque
    playback = playback_of(program, pool, host, guards, outputs, is_resumable)
    host.upload_constants()
    writes = Ranges(written_by(program.ops))
    uses = Ranges(each.buffer.extent for op in program.ops for each in (*op.reads, *op.writes))
    checks.require_safe_breaks(program, breaks, findings, guards, is_opaque)
    # A custom operator may write tensors that are not among its arguments.
    may_write_any = is_opaque or observer.has_untrusted
    kept, reaches_all = list(program.kept), may_write_any or bool(breaks)
    outside = Ranges(each for each in kept if reaches_all or uses.overlaps(each))
    versioned, versioned_state = call.given.versioned()
    # A replay that is undone could have overwritten a borrowed result among its arguments.
    is_undoable = playback and program.has_breaks
    must_own = is_undoable or subject.carried or call.given.edits or findings.is_differentiable
    if outputs and any(each.runs_users_code for each in breaks):
        # Such a graph takes no borrowed argument, so it lends nothing that could be passed back.
        dtypes = {each.layout.dtype for each in subject.call.copied.values()}
        made = (each.layout.dtype for each in outputs.sources if isinstance(each, Fresh))
        must_own = must_own or not dtypes.isdisjoint(made)
    asks_kinds = not guards.usage.names.isdisjoint(("is_leaf", "grad_fn", "retain_grad"))
    executable = Executable(
        program,
        pool,
        call.given.inputs(None if is_opaque else (uses, writes)),
        outputs,
        borrows=subject.options.outputs == "borrowed" and not must_own,
        carried=subject.carried,
        versioned=versioned,
        versioned_state=versioned_state,
        outside=outside,
        written=outside if reaches_all else Ranges(filter(outside.overlaps, writes.extents)),
        allocations=capture.memory_tracker.allocations if is_resumable else None,
        uses_raw_pointers=capture.uses_raw_pointers,
        uses_libraries=reaches_all or observer.uses_libraries,
        uses_collectives=observer.uses_collectives,
        edits_arguments=bool(call.given.edits),
        has_eager_calls=bool(breaks),
        races=call.given.races(call.breaks.stored, call.breaks.latest),
        unset_gradients=call.given.unset_gradients(),
        outlived=call.given.grad_buffers.outlived if breaks else {},
        playback=playback,
        retained=call.given.retained(),
        kinds=subject.call.kinds() if asks_kinds or observer.cast else (),
    )
    if breaks:
        executable.caller_arrays = call.breaks.finish(
            program, executable, subject.options.may_borrow
        )
    add_rollback(executable, None if may_write_any else program.ops, guards)
    return executable
