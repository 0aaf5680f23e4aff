"""Optimizes a graph: fuses operators, then tries parallel branches, and keeps what is faster."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Protocol

from unigraph.capture import Pool
from unigraph.capture.pool import successor_of
from unigraph.errors import UnsupportedError
from unigraph.fusion.dataflow import Dataflow
from unigraph.runner.emit import emit
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.hold import BrokenHoldError
from unigraph.runner.options import Options
from unigraph.runner.passes.allowance import Allowance, OutOfTime
from unigraph.runner.passes.dry_run import DryRun, Reading, alone
from unigraph.runner.passes.feeds import fuse_with_feeds
from unigraph.runner.passes.fusion import fuse
from unigraph.runner.passes.streams import spread_over_streams
from unigraph.runner.passes.verify import maybe_borrowed
from unigraph.runner.policy import thresholds
from unigraph.runner.record.capture import Captured, Recorder
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import Call
from unigraph.runner.stats import Report, log
from unigraph.runner.trace.trace import Trace

_ROUNDS = 9


class PoolKeeper(Protocol):
    def reserved_bytes(self, *more: Pool) -> int: ...

    def replace_if_unused(self, old: Pool, new: Pool) -> bool: ...


class Optimizer:
    """Has each pass rewrite the trace, and captures that. A failure keeps the last graph.

    A closed trace is emitted. For any other, a `recorder` runs the user's Python again.
    """

    def __init__(
        self,
        plain: Captured,
        call: Call,
        recorder: Callable[[Pool, Trace], Recorder],
        pools: PoolKeeper,
        options: Options,
        report: Report,
        allowance: Allowance | None,
    ) -> None:
        """`allowance` is None if the user has asked for the optimization."""
        self._allowance, self._check = allowance, allowance.check if allowance else lambda: None
        self._plain, self._call, self._recorder = plain, call, recorder
        self._pools, self._max_bytes, self._report = pools, options.max_bytes, report
        self._mode, self._exposed = options.mode, maybe_borrowed(call.copied.values(), options)
        executable = plain.executable
        self._pool, self._program = executable.pool, executable.program
        self._may_try = self._is_triable(plain)

    def _is_triable(self, captured: Captured) -> bool:
        is_undoable = captured.trace.is_undoable and not captured.executable.may_write_unseen
        return is_undoable and not self._plain.executable.entangled(self._call) and self._is_on_path

    @cached_property
    def _is_on_path(self) -> bool:
        """Whether this call passes the checks of a graph that went by a warm-up's values."""
        if not self._program.has_breaks:
            return True
        try:
            with self._dry_run() as dry_run, dry_run.replayed(self._plain.executable):
                return True
        except BrokenHoldError:
            raise
        except Exception:  # also for want of memory, which a graph can be fused without
            return False

    def best(self) -> Captured:
        best = self._plain
        if best.executable.uses_collectives:
            raise UnsupportedError(
                "optimize replays a graph on trial, and with collectives the other ranks would "
                "have to take part. Turn it off."
            )
        for name, rewrite in (("fusion", self._fused), ("parallel branches", self._parallel)):
            try:
                self._check()
                best = rewrite(best)
            except OutOfTime:
                self._report.optimized(f"{name} put off, until replays have saved more", 0)
                break
            except UnsupportedError as reason:
                self._report.optimized(f"{name} not used: {reason}", 0)
            except BrokenHoldError:
                raise
            except Exception:  # such as no memory for the trial
                log.warning("%s: %s could not be tried.", self._report.name, name, exc_info=True)
        return best

    def _fused(self, plain: Captured) -> Captured:
        backend, device = self._program.backend, self._program.device
        if trace := fuse_with_feeds(plain.trace, self._dry_capture, backend, device, self._check):
            try:
                return self._with_kernels(plain, trace)
            except UnsupportedError as reason:
                self._report.optimized(f"changing numbers not fused: {reason}", 0)
        if not (trace := fuse(plain.trace, backend, device, self._check)):
            raise UnsupportedError("it has no run of elementwise operators that can be seen into")
        return self._with_kernels(plain, trace)

    def _dry_capture(self, trace: Trace) -> Dataflow | None:
        return self._recorder(self._pool, trace).dataflow()

    def _with_kernels(self, plain: Captured, trace: Trace) -> Captured:
        self._check()
        is_bounded = bool(self._max_bytes)
        fused = self._on_trial(trace) if is_bounded else self._captured(self._pool, trace)
        outcome = f"{len(fused.executable.fused)} fused kernels"
        may_try = self._may_try or self._is_triable(fused)  # its only steps may have been feeds
        if self._allowance and not may_try:
            raise UnsupportedError("it cannot be compared with the plain graph")
        if may_try:
            with self._dry_run() as dry_run:
                ratio = time_ratio(plain.executable, fused.executable, dry_run, not self._allowance)
            outcome += f" take {_accepted(ratio, thresholds.FUSED_RATIO):.2f} of the time"
        fused = self._captured(self._pool, trace) if is_bounded else fused
        self._report.optimized(outcome, 0)
        self._may_try = may_try
        return fused

    def _parallel(self, serial: Captured) -> Captured:
        if not (self._may_try and serial.trace.is_movable):
            raise UnsupportedError("its work cannot be seen into, or tried without effect")
        trace = spread_over_streams(serial.trace, self._program.backend.semantics.takes_workspace)
        if len({each.stream for each in trace.ops} - {None}) <= 1:
            raise UnsupportedError("each operator needs the one before")
        self._require_room(self._pool)  # its branches are first tried in a second pool
        parallel = self._on_trial(trace)
        self._require_room(parallel.executable.pool)
        self._check()
        if self._allowance:
            self._allowance.has_timed_streams = True
        with self._dry_run() as dry_run:
            ratio = time_ratio(serial.executable, parallel.executable, dry_run)
        outcome = (
            f"parallel branches take {_accepted(ratio, thresholds.PARALLEL_RATIO):.2f} of the time"
        )
        before = self._pool.reserved_bytes
        if not self._pools.replace_if_unused(self._pool, parallel.executable.pool):
            del parallel
            parallel = self._captured(self._pool, trace)
        extra = max(parallel.executable.pool.reserved_bytes - before, 0)
        self._report.optimized(f"{outcome}, and {extra} more bytes", extra)
        return parallel

    def _require_room(self, pool: Pool) -> None:
        if self._allowance and pool.reserved_bytes > self._allowance.nbytes:
            raise UnsupportedError("they would take too much memory")

    @contextmanager
    def _dry_run(self) -> Iterator[DryRun]:
        """Save the state for replays on trial, while other threads wait."""
        noticed = partial(UnsupportedError, "another thread could notice its trial")
        with self._program.fence.lock, alone(self._program, noticed):
            yield DryRun(self._plain.executable, self._call, self._plain.guards, self._exposed)

    def _on_trial(self, trace: Trace) -> Captured:
        """In a pool that goes with it, since a pool never shrinks."""
        pool = successor_of(self._pool)
        captured = self._captured(pool, trace)
        if self._max_bytes and self._pools.reserved_bytes(pool) > self._max_bytes:
            raise UnsupportedError("it would exceed max_bytes")
        return captured

    @cached_property
    def _can_compare(self) -> bool:
        """Whether a trial will check every result, as an emitted graph needs. Atomics may vary."""
        if not self._may_try:
            return False
        with self._dry_run() as dry_run:
            first, second = (_bits(self._plain.executable, dry_run) for _ in range(2))
        return first == second

    def _emitted(self, pool: Pool, trace: Trace) -> Captured:
        plain, kernels = self._plain, trace.fusion.kernels or {}
        executable = emit(trace, plain.executable, plain.guards, pool, self._mode)
        launched = (
            each for at, each in sorted(kernels.items()) if each.ends_at(at) and each.stored
        )
        executable.fused = tuple(each.title for each in launched)
        return plain._replace(executable=executable, trace=trace)

    def _captured(self, pool: Pool, trace: Trace) -> Captured:
        if trace.is_closed and self._can_compare:
            try:
                return self._emitted(pool, trace)
            except Exception:
                log.warning("%s: its trace could not be run.", self._report.name, exc_info=True)
                self._program.backend.semantics.forget_errors()
        outcome = self._recorder(pool, trace).run()
        if isinstance(outcome, Fallback):
            raise UnsupportedError(outcome.reason)
        if objection := outcome.holdings and outcome.holdings.release():
            raise UnsupportedError(objection.reason)
        return outcome


def _accepted(ratio: float | None, most: float) -> float:
    if ratio is None:
        raise UnsupportedError("it gives other bits")
    if ratio > most:
        raise UnsupportedError(f"it takes {ratio:.2f} of the time")
    return ratio


def time_ratio(
    old: Executable, new: Executable, dry_run: DryRun, allows_noise: bool = False
) -> float | None:
    """The new graph's time over the old one's; None if their results are not bit-equal.

    `allows_noise` leaves out results that the old graph does not repeat, as sums by atomics.
    """
    bits = partial(_bits, dry_run=dry_run)
    with old.program.fence.lock:
        expected, got = bits(old), bits(new)
        if expected != got:
            triples = zip(expected, got, bits(old) if allows_noise else expected, strict=True)
            if any(first != other and first == again for first, other, again in triples):
                return None
        times: dict[Executable, list[float]] = {old: [], new: []}
        device = old.program.device
        stream = old.program.backend.stream_handle(device.index)
        for _ in range(_ROUNDS):
            for executable, samples in times.items():
                device.synchronize(stream)
                start = time.perf_counter()
                # Undone each time, or a position that it advances could run out of range.
                with dry_run.replayed(executable):
                    device.synchronize(stream)
                    samples.append(time.perf_counter() - start)
    return min(times[new]) / min(times[old])  # other work on the card only ever adds time


def _bits(executable: Executable, dry_run: DryRun) -> list[bytes]:
    with dry_run.replayed(executable) as result:
        readings = dry_run.read(result).values()
    return [each.values.tobytes() for each in readings if isinstance(each, Reading)]
