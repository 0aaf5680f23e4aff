"""`optimize=True`: tries a graph with parallel branches, and keeps it if it is faster."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from unigraph.capture import Pool
from unigraph.errors import UnsupportedError
from unigraph.runner.call import Call
from unigraph.runner.plan import Plan
from unigraph.runner.report import Report
from unigraph.runner.state import Snapshot
from unigraph.runner.trial import Reading, Trial

_ROUNDS = 9
_WORTH_ITS_MEMORY = 0.97


def optimize(
    plain: Plan,
    call: Call,
    state: Snapshot,
    record: Callable[[Pool, frozenset[int]], Plan],
    spare_bytes: float,
    report: Report,
) -> Plan:
    """The faster plan. The parallel one is tried in a pool of its own, which goes if it loses."""
    program, barriers = plain.program, plain.barriers
    if plain.uses_collectives:
        raise UnsupportedError(
            "optimize replays a graph on trial, and with collectives the other ranks would have "
            "to take part. Turn it off."
        )
    if barriers is None or plain.uses_raw_pointers or plain.entangled(call):
        report.optimized("its work cannot be seen into, or tried without effect", 0)
        return plain
    try:
        pool = Pool(backend=program.backend, device=program.device.index)
        parallel = record(pool, barriers)
        if pool.reserved_bytes > spare_bytes:
            report.optimized("parallel branches would exceed max_bytes", 0)
            return plain
        with program.fence.lock:
            ratio = time_ratio(plain, parallel, Trial(plain, call, state))
        del parallel, pool
        if ratio is None or ratio > _WORTH_ITS_MEMORY:
            why = "give other bits" if ratio is None else f"take {ratio:.2f} of the time"
            report.optimized(f"parallel branches {why}, so the plain graph is kept", 0)
            return plain
        before = program.pool.reserved_bytes
        parallel = record(program.pool, barriers)
    except Exception as failure:  # such as no memory for the trial: the plain plan is still good
        report.optimized(f"parallel branches could not be tried: {failure}", 0)
        return plain
    extra = program.pool.reserved_bytes - before
    report.optimized(
        f"parallel branches take {ratio:.2f} of the time, and {extra} more bytes", extra
    )
    return parallel


def time_ratio(plain: Plan, parallel: Plan, trial: Trial) -> float | None:
    """The parallel plan's time over the plain one's; None if their results are not bit-equal."""
    bits = []
    for plan in (plain, parallel):
        with trial.replayed(plan) as result:
            readings = trial.read(result).values()
        bits.append([each.values.tobytes() for each in readings if isinstance(each, Reading)])
    if bits[0] != bits[1]:
        return None
    times: dict[Plan, list[float]] = {plain: [], parallel: []}
    device = plain.program.device
    stream = plain.program.backend.stream_handle(device.index)
    for _ in range(_ROUNDS):
        for plan, samples in times.items():
            device.synchronize(stream)
            start = time.perf_counter()
            # Undone each time, or a position that it advances could run out of range.
            with trial.replayed(plan):
                device.synchronize(stream)
                samples.append(time.perf_counter() - start)
    return statistics.median(times[parallel]) / statistics.median(times[plain])
