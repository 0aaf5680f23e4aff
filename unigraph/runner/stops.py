"""Decides what becomes of a graph whose replay has stopped midway: keep, capture anew, or drop."""

from __future__ import annotations

from unigraph.runner.builder import Builder
from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, CacheLine
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.hooks.hooks import Hooks
from unigraph.runner.policy import thresholds
from unigraph.runner.replay.breaks import ReplayDiverged
from unigraph.runner.stats import Report


def find_stopped(stop: ReplayDiverged, cache: Cache) -> tuple[CacheLine, CacheEntry] | None:
    """Return the cache line and entry of the graph whose replay has stopped."""
    executable = stop.saved.executable
    found = ((line, e) for line, e, ready in cache.graphs() if ready.executable is executable)
    return next(found, None)


def note_stop(
    stop: ReplayDiverged,
    line: CacheLine,
    entry: CacheEntry,
    builder: Builder,
    report: Report,
    hooks: Hooks,
) -> None:
    """Drop a graph that stops often. Another is captured, if that may stop less."""
    fallback, replays = _fallback_of(stop), report.replays
    if stop.error or not builder.lock.acquire(timeout=thresholds.LOCK_SECONDS):
        return
    try:
        last, line.last_stop = line.last_stop, replays
        is_rare = last is None or replays - last >= thresholds.REPLAYS_A_STOP
        if is_rare and stop.saved.blocks is not None:
            report.count(fallback.summary)
        elif (stop.is_check or stop.contested) and line.rewarms < thresholds.MOST_REWARMS:
            report.count(fallback.summary)
            if stop.contested:
                hooks.contested.add(stop.contested.key)
            line.rewarms, line.last_stop = line.rewarms + 1, None
            builder.cache.transition(line, entry, None)
        else:
            builder.give_up_after(line, fallback, entry.guards)
    finally:
        builder.lock.release()


def _fallback_of(stop: ReplayDiverged) -> Fallback:
    reason = f"after the eager call of {stop.step.name}, {stop.cause}"
    remedy = "Move the work that depends on this into that function"
    if stop.is_check:
        reason = f"after something that cannot be undone, {stop.cause}"
        remedy = "Decide that earlier in the function, or on the device, as with torch.where"
    return Fallback(Code.BREAK, reason, remedy, stop.step.where)
