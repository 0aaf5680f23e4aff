"""Runs one of programs.py eagerly and wrapped, and compares the two runs."""

import json
import os
import random
import re
import statistics
import sys
import time
import traceback
from collections import Counter
from contextlib import ExitStack

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import timing

device = "cuda" if torch.cuda.is_available() else "cpu"


def snapshot(value):
    leaves = [leaf for leaf in tree_leaves(value) if leaf is not None]
    return [torch.as_tensor(leaf).detach().to("cpu", copy=True) for leaf in leaves]


def run(program, wrap):
    """Returns what each turn gave, then the final state; and the median ms of the later turns."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    turns, results, times = program(wrap), [], []
    while True:
        start = time.perf_counter()
        try:
            result = next(turns)
        except StopIteration as stop:
            next_draws = torch.rand(1, device=device), np.random.rand(), random.random()
            results.append(snapshot((stop.value, next_draws)))
            return results, round(1000 * statistics.median(times[len(times) // 2 :]), 3)
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        results.append(snapshot(result))


def difference(got, expected, tolerance):
    for turn, pair in enumerate(zip(got, expected, strict=True)):
        try:
            torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        except AssertionError as error:
            return f"turn {turn}: {short(error)}"
    return None


def short(text, length=200):
    """On one line, and without the folders of any path."""
    return re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", " ".join(str(text).split()))[:length]


def counts(peer, wrapped):
    if peer == "reduce_overhead":
        return {}
    import unigraph

    if peer == "dynamo":
        from torch._dynamo.utils import counters

        from unigraph_torch.fx import compiled_modules

        fragments = compiled_modules()
        stats = [fragment.stats() for fragment in fragments]
        reasons = Counter(f"split: {split.reason}" for f in fragments for split in f.splits)
        for kind in ("graph_break", "unimplemented"):
            reasons.update({f"dynamo: {k.splitlines()[0]}": n for k, n in counters[kind].items()})
        more = {"fragments": len(fragments)}
    else:
        stats, reasons, more = [unigraph.Graphed.stats(fn) for fn in wrapped], Counter(), {}
    for each in stats:
        reasons.update(each.reasons)
    calls = sum(each.calls for each in stats)
    return {
        "calls": calls,
        "replay_share": round(sum(each.replays for each in stats) / max(calls, 1), 2),
        "captures": sum(each.captures for each in stats),
        "reason": short(reasons.most_common(1)[0][0]) if reasons else None,
        **more,
    }


def wrapper_for(peer):
    if peer == "dynamo":
        return lambda fn: torch.compile(fn, backend="unigraph")
    if peer == "reduce_overhead":
        from torch._inductor import config

        config.fallback_random = True  # draw eager's numbers
        return lambda fn: torch.compile(fn, mode="reduce-overhead")
    if peer:
        sys.exit(f"PEER is dynamo, reduce_overhead or unset, not {peer!r}.")
    import unigraph

    return unigraph.graphed


def measure(program, peer, held=None):
    """Return a program's row. The ExitStack `held` takes the benchmarks' lock, after imports."""
    fields = "status calls replay_share captures reason eager_ms wrapped_ms wrapped_total_s"
    row = {"name": program.__name__, "peer": peer or "graphed", **dict.fromkeys(fields.split())}
    wrapper, wrapped = wrapper_for(peer), []

    def wrap(fn):
        wrapped.append(wrapper(fn))
        return wrapped[-1]

    try:
        next(program(lambda fn: fn))  # imports are slow, and some draw random numbers
        if held:
            held.enter_context(timing.turn())
        expected, row["eager_ms"] = run(program, lambda fn: fn)
    except ImportError as error:
        return row | {"status": "missing", "error": short(error)}
    except Exception as error:
        traceback.print_exc()
        return row | {"status": "raised", "error": short(f"the eager run: {error!r}")}
    start = time.perf_counter()
    try:
        got, row["wrapped_ms"] = run(program, wrap)
    except Exception as error:
        traceback.print_exc()
        row |= {"status": "raised", "error": short(f"{type(error).__name__}: {error}")}
    row["wrapped_total_s"] = round(time.perf_counter() - start, 2)
    if row["status"] is None:
        error = difference(got, expected, 2e-2 if peer == "reduce_overhead" else 1e-4)
        row |= {"status": "wrong", "error": error} if error else {"status": "right"}
        row["bits"] = "same bits"
        if difference(got, expected, 0):
            is_noisy = difference(run(program, lambda fn: fn)[0], expected, 0)
            row["bits"] = "noisy" if is_noisy else "other bits"
    return row | counts(peer, wrapped)


def main(programs, usage):
    if sys.argv[1:] == ["--list"]:
        print(*programs, sep="\n")
    elif len(sys.argv) == 2 and sys.argv[1] in programs:
        with ExitStack() as held:
            print(json.dumps(measure(programs[sys.argv[1]], os.environ.get("PEER"), held)))
    else:
        sys.exit(usage)
