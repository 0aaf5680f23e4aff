"""Checks that a capture's script can be played back, and gives it a snapshot to undo by."""

from __future__ import annotations

from unigraph.backend import Extent
from unigraph.backend.memory import Ranges
from unigraph.capture import Pool
from unigraph.capture.ops import written_by
from unigraph.capture.program import Program
from unigraph.capture.segment import Segment
from unigraph.location import Location
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.steps import HostStep
from unigraph.runner.record.host import HostCapture, Progress
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.outputs import Outputs
from unigraph.runner.replay.playback import SIDE_EXITS, Playback
from unigraph.runner.replay.snapshot import Snapshot, device_generators

_MOST_UNDONE = 1 << 30
_MOST_UNDONE_UNSEEN = 64 << 20  # bytes that may well be only read
_READ_EARLIER = "Read the value before that, or keep it on the device, as with torch.where"


def playback_of(
    program: Program,
    pool: Pool,
    host: HostCapture,
    guards: GuardSet,
    outputs: Outputs | None,
    is_resumable: bool,
) -> Playback | None:
    """None if the replay needs no script."""
    script = host.tracing.script
    has_steps = any(
        isinstance(e, HostStep) or (isinstance(e, CheckedBreak) and (e.slots or e.fed))
        for e in program.steps
    )
    if not (host.tracing.has_tracers or has_steps or any(script.stages)):
        return None
    _require_unshared(program, host, outputs)
    if host.unchecked and not is_resumable:
        reason = (
            f"{host.unchecked[0].name} could raise after an eager call, and among kernels that "
            "cannot be seen into, a replay could not recover from that"
        )
        raise refusal(Code.HOST, reason, _READ_EARLIER, host.unchecked[0].where)
    snapshot, last_undone = None, _last_undone(program, host) if is_resumable else None
    if (stage := script.last_check if last_undone is None else last_undone) > 0:
        done = host.progress[stage - 1]
        written = _written(program, done, script.check_at(stage))
        replayers = (getattr(each, "replayer", None) for each in program.steps[: done.steps])
        draws = program.device.is_host or host.draws or any(replayers)
        if written or draws:
            generators = device_generators(guards) if draws else []
            snapshot = Snapshot.for_replays(program, pool, SIDE_EXITS, written, generators)
    return Playback(program, script, snapshot, host.traces_reads, last_undone)


def _last_undone(program: Program, host: HostCapture) -> int | None:
    """Return the last stage that is worth a snapshot: a branch ahead of the first eager call.

    It is None after a collective, which no rank may finish by itself.
    """
    script, between = host.tracing.script, [e for e in program.steps if not isinstance(e, Segment)]
    first = next(at for at, each in enumerate(between, 1) if isinstance(each, CheckedBreak))
    if script.last_check > 0 and host.progress[script.last_check - 1].uses_collectives:
        return None
    return script.last_branch(before=first)


def _written(program: Program, done: Progress, where: Location | None) -> list[Extent]:
    """Return the state that a replay may have written by a check."""
    lasting = [each.name for each in program.steps[: done.steps] if isinstance(each, CheckedBreak)]
    lasting += ["a collective"] * done.uses_collectives
    lasting += ["a kernel that takes a raw pointer"] * done.has_unknown_memory
    if lasting:
        reason = f"it goes by a changing value after {lasting[0]}, which could not be undone"
        raise refusal(Code.HOST, reason, _READ_EARLIER, where)
    state = Ranges(program.kept)
    if done.is_seen:
        writes = written_by(program.ops[: done.ops])
        state = Ranges(filter(state.overlaps, writes))
    nbytes = sum(stop - start for start, stop in state.extents)
    if nbytes > (_MOST_UNDONE if done.is_seen else _MOST_UNDONE_UNSEEN):
        reason = f"it goes by a device value after work that may write {nbytes >> 20} MiB of state"
        raise refusal(Code.HOST, f"{reason}, too much to undo", _READ_EARLIER, where)
    return state.extents


def _require_unshared(program: Program, host: HostCapture, outputs: Outputs | None) -> None:
    """A replay makes a copy, where NumPy would have shared the memory."""
    for array, first in host.unwritten:
        uses = list(written_by(program.ops[first:]))
        uses += (each.extent for each in (outputs.copies.values() if outputs else ()))
        if any(map(program.backend.layout(array).extent.overlaps, uses)):
            reason = "it writes or returns an array that NumPy shares"
            raise refusal(Code.HOST, reason, "Make a copy of it")
