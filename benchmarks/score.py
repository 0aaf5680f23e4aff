"""Scores a file of programs, such as workloads.py. Exits 1 if a target is missed.

Each program has a process, and runs three times: eagerly to fill the libraries' caches, eagerly
again, and wrapped. The first runs share the machine, and the timed ones take turns.
PEER=reduce_overhead scores torch.compile instead. It may compile for minutes, so --precompile gives
it a run among the first ones, and the timed run then finds its caches filled.

    later   eager's time over the wrapper's, in the second half of the turns
    whole   the same for the whole run, with building the model, warm-ups, captures and compiling
    lost    seconds by which that run exceeds 1.15 times eager's, as two eager runs may
    memory  peak reserved device memory, wrapped over eager
    bits    same, other, or noisy if two eager runs differ

A program counts if it is right, and `later` is at least 1.2. With UNIGRAPH_BACKEND=cpu, 60% of its
calls must replay instead.
"""

import argparse
import contextlib
import faulthandler
import fcntl
import gc
import importlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path)
    add("names", nargs="*")
    add("--at-least", type=int, default=0, help="programs that must count")
    add("--mean", type=float, default=0, help="the least geometric mean of `later`")
    add("--whole", type=float, default=0, help="the least geometric mean of `whole`")
    add("--lost", type=float, default=math.inf, help="the most that any program may lose")
    add("--together", action="store_true", help="time all at once: quick, and rough")
    add("--same-bits", action="store_true", help="other bits are a miss")
    add("--seconds", type=float, default=40, help="cut a wrapped run short after this long")
    add("--precompile", type=float, default=0, help="seconds for an untimed wrapped run")
    add("--jobs", type=int, default=24 if os.cpu_count() > 8 else 1)
    add("--lock", help=argparse.SUPPRESS)  # given to the process of one program
    return parser.parse_args()


def run(program, wrap, limit=math.inf):
    """Return each turn's results and seconds, and the peak of reserved memory."""
    import numpy as np
    import torch

    import harness

    has_gpu = torch.cuda.is_available()
    gc.collect()
    if has_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    turns, results, times = program(wrap), [], []
    while sum(times) < limit:
        start = time.perf_counter()
        try:
            result = next(turns)
        except StopIteration as stop:
            results.append(harness.snapshot((stop.value, torch.rand(1, device=harness.device))))
            break
        if has_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        results.append(harness.snapshot(result))
    turns.close()
    return results, times, torch.cuda.max_memory_reserved() if has_gpu else 1


def precompile(program, wrapper, limit):
    """Make a wrapped run that is not scored. The process ends if one turn outlasts the limit."""
    faulthandler.dump_traceback_later(limit + 30, exit=True)
    start = time.perf_counter()
    with contextlib.suppress(Exception):  # the timed run raises it again
        run(program, wrapper, limit)
    faulthandler.cancel_dump_traceback_later()
    return {"first_run_s": time.perf_counter() - start}


def measure(options, lock):
    """Score one program in this process."""
    fcntl.flock(lock, fcntl.LOCK_SH)
    sys.path.append(str(options.file.resolve().parent))
    program = importlib.import_module(options.file.stem).PROGRAMS[options.names[0]]
    import torch

    import harness

    peer = os.environ.get("PEER")
    wrapper, wrapped = harness.wrapper_for(peer), []

    def wrap(fn):
        wrapped.append(wrapper(fn))
        return wrapped[-1]

    try:
        next(program(lambda fn: fn))  # some imports draw random numbers
        first, _, _ = run(program, lambda fn: fn)
    except Exception as error:
        traceback.print_exc()
        status = "missing" if isinstance(error, ImportError) else "broken"
        return {"status": status, "note": harness.short(repr(error))}
    faulthandler.enable()
    compiling = precompile(program, wrapper, options.precompile) if options.precompile else {}
    torch.cuda.empty_cache()
    if not options.together:
        fcntl.flock(lock, fcntl.LOCK_EX)
    faulthandler.dump_traceback_later(options.seconds + 60, exit=True)
    expected, eager, eager_bytes = run(program, lambda fn: fn)
    try:
        got, times, used_bytes = run(program, wrap, options.seconds)
    except Exception as error:
        traceback.print_exc()
        return {"status": "raised", "note": harness.short(repr(error))}

    done = len(times)
    row = {
        "status": "right",
        "later": sum(eager[done // 2 : done]) / sum(times[done // 2 :]),
        "whole": sum(eager[:done]) / sum(times),
        "lost": max(sum(times) - 1.15 * sum(eager[:done]), 0.0),
        "eager_s": sum(eager),
        "memory": used_bytes / eager_bytes,
        **compiling,
    }
    if not peer:
        stats = sys.modules["unigraph"].Graphed.stats(wrapped[0])
        row |= {"share": stats.replays / max(stats.calls, 1), "captures": stats.captures}
    differs = partial(harness.difference, got, expected[: len(got)])
    is_noisy = harness.difference(first, expected, 0)
    row["bits"] = "noisy" if is_noisy else "other" if differs(0) else "same"
    note = harness.counts(peer, wrapped).get("reason") or ""
    error = differs(2e-2 if peer == "reduce_overhead" else 1e-4)
    if error and not harness.difference(first, expected, 1e-4):
        row["status"], note = "wrong", error
    cut = f"cut at {done} of {len(eager)} turns; " if done < len(eager) else ""
    return row | {"note": cut + note}


def in_a_process(options, lock, name):
    command = [sys.executable, __file__, options.file, name]
    command += [f"--lock={lock}", f"--seconds={options.seconds}"]
    command += [f"--precompile={options.precompile}"]
    command += ["--together"] * options.together
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"status"')]
    death = "out of time" if "Timeout (" in done.stderr else f"exit status {done.returncode}"
    row = rows[-1] if rows else {"status": "died", "note": death}
    figures = " ".join(
        f"{key} {round(value, 2) if type(value) is float else value}"
        for key, value in row.items()
        if key not in ("status", "note")
    )
    print(f"{name:23}{row['status']:8}{figures}  {row['note'][:150]}", flush=True)
    if row["status"] in ("raised", "died", "broken"):
        print(name, done.stderr[-2500:], file=sys.stderr, flush=True)
    return row


def meets_targets(options, rows):
    """Print the summary, and return whether the targets are met."""
    is_timed = os.environ.get("UNIGRAPH_BACKEND") != "cpu" or "PEER" in os.environ
    timed = [row for row in rows if "later" in row]
    bad = [
        row
        for row in rows
        if row["status"] not in ("right", "missing")
        or (options.same_bits and row.get("bits") == "other")
    ]
    key, least = ("later", 1.2) if is_timed else ("share", 0.6)
    good = [row for row in timed if row not in bad and row[key] >= least]
    later = statistics.geometric_mean([row["later"] for row in timed] or [1])
    whole = statistics.geometric_mean([row["whole"] for row in timed] or [1])
    lost = max((row["lost"] for row in timed), default=0)
    times = f"; later {later:.2f}x; whole runs {whole:.2f}x; most lost {lost:.1f} s"
    print(
        f"{len(good)} of {len(rows)} count (wanted: {options.at_least}), "
        f"{len(bad)} wrong, raised or died{times * is_timed}"
    )
    is_fast = later >= options.mean and whole >= options.whole and lost <= options.lost
    return bool(rows) and not bad and len(good) >= options.at_least and is_fast


def main():
    options = parse_options()
    if options.lock:
        with open(options.lock) as lock:
            print("\n" + json.dumps(measure(options, lock)), flush=True)
        os._exit(0)
    listing = [sys.executable, options.file, "--list"]
    names = options.names or subprocess.check_output(listing, text=True).split()
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(partial(in_a_process, options, lock.name), names))
    sys.exit(not meets_targets(options, rows))


if __name__ == "__main__":
    main()
