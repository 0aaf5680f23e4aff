"""`optimize=True`: tries a graph with parallel branches, and keeps it if it is faster."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from unigraph.capture import Pool
from unigraph.errors import UnsupportedError
from unigraph.runner.fallback import Fallback
from unigraph.runner.inputs.call import Call
from unigraph.runner.passes.dry_run import DryRun, Reading
from unigraph.runner.passes.streams import spread_over_streams
from unigraph.runner.record.capture import Captured
from unigraph.runner.replay.executable import Executable
from unigraph.runner.stats import Report
from unigraph.runner.trace.trace import Trace

_ROUNDS = 9
_WORTH_ITS_MEMORY = 0.97


def optimize(
    captured: Captured,
    call: Call,
    capture: Callable[[Pool, Trace], Captured | Fallback],
    spare_bytes: float,
    report: Report,
) -> Executable:
    """The faster of the two. The rewritten trace is tried in a pool that goes if it loses."""
    plain, guards, trace, *_ = captured
    program = plain.program

    def rewritten(pool: Pool) -> Executable:
        outcome = capture(pool, spread_over_streams(trace))
        if isinstance(outcome, Fallback):
            raise UnsupportedError(outcome.reason)
        return outcome.executable

    if plain.uses_collectives:
        raise UnsupportedError(
            "optimize replays a graph on trial, and with collectives the other ranks would have "
            "to take part. Turn it off."
        )
    if not trace.operators or plain.uses_raw_pointers or plain.entangled(call):
        report.optimized("its work cannot be seen into, or tried without effect", 0)
        return plain
    try:
        pool = Pool(backend=program.backend, device=program.device.index)
        parallel = rewritten(pool)
        if pool.reserved_bytes > spare_bytes:
            report.optimized("parallel branches would exceed max_bytes", 0)
            return plain
        with program.fence.lock:
            ratio = time_ratio(plain, parallel, DryRun(plain, call, guards))
        del parallel, pool
        if ratio is None or ratio > _WORTH_ITS_MEMORY:
            why = "give other bits" if ratio is None else f"take {ratio:.2f} of the time"
            report.optimized(f"parallel branches {why}, so the plain graph is kept", 0)
            return plain
        before = program.pool.reserved_bytes
        parallel = rewritten(program.pool)
    except Exception as failure:  # such as no memory for the trial: the plain graph is still good
        report.optimized(f"parallel branches could not be tried: {failure}", 0)
        return plain
    extra = program.pool.reserved_bytes - before
    report.optimized(
        f"parallel branches take {ratio:.2f} of the time, and {extra} more bytes", extra
    )
    return parallel


def time_ratio(plain: Executable, parallel: Executable, dry_run: DryRun) -> float | None:
    """The parallel graph's time over the plain one's; None if their results are not bit-equal."""
    bits = []
    for executable in (plain, parallel):
        with dry_run.replayed(executable) as result:
            readings = dry_run.read(result).values()
        bits.append([each.values.tobytes() for each in readings if isinstance(each, Reading)])
    if bits[0] != bits[1]:
        return None
    times: dict[Executable, list[float]] = {plain: [], parallel: []}
    device = plain.program.device
    stream = plain.program.backend.stream_handle(device.index)
    for _ in range(_ROUNDS):
        for executable, samples in times.items():
            device.synchronize(stream)
            start = time.perf_counter()
            # Undone each time, or a position that it advances could run out of range.
            with dry_run.replayed(executable):
                device.synchronize(stream)
                samples.append(time.perf_counter() - start)
    return statistics.median(times[parallel]) / statistics.median(times[plain])
