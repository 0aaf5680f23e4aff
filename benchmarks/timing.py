"""Times several ways of doing one thing, interleaved, so that drift hits them all alike."""

import fcntl
import os
import statistics
import tempfile
import time
from contextlib import contextmanager


@contextmanager
def turn():
    """Wait until no other benchmark that names the same file in BENCHMARK_LOCK is timing.

    The variable is unset meanwhile, so that a turn within this one does not wait for itself.
    """
    path = os.environ.pop("BENCHMARK_LOCK", None)
    try:
        with open(path, "w") if path else tempfile.TemporaryFile() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    finally:
        if path:
            os.environ["BENCHMARK_LOCK"] = path


@turn()
def compare(ways, synchronize, *, calls=1000, rounds=15, sync_each=False):
    """Each way's median microseconds a call, and its interquartile range."""
    samples = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            synchronize()
            start = time.perf_counter()
            if hasattr(way, "loop"):
                way.loop(calls, sync_each)
            else:
                for _ in range(calls):
                    way()
                    if sync_each:
                        synchronize()
            synchronize()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    quartiles = {name: statistics.quantiles(times[1:], n=4) for name, times in samples.items()}
    return {name: (median, high - low) for name, (low, median, high) in quartiles.items()}


def verdict(met):
    return "met" if met else "MISSED"
