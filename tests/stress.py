"""Tries to break each backend, and checks that memory stays flat. It wants a GPU of its own.

python tests/stress.py [--scale 0.1] [BACKEND ...]
"""

import argparse
import gc
import io
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import unigraph as ug
from processes import TESTS
from unigraph.driver import cupti, strays
from unigraph.testing.programs import (
    MIB,
    affine,
    captured,
    check_capture_works,
    device_of,
    full,
    increment,
    new_stream,
    value_of,
)

SLACK = {"device": 8 * MIB, "host": 16 * MIB}
STREAMS, WORKERS, GO = [], ThreadPoolExecutor(8), threading.Lock()
GO.acquire()


def twice(x):
    return affine(ug.empty(like=x), affine(ug.zeros(MIB // 4), x, 2))


def cycles(count):
    """Capture, replay and drop: by hand, with a break, and through graphed."""
    x, pause = full(1), ug.eager(lambda y: y)
    for cycle in range(count):
        if cycle % 20 == 0:
            fast = ug.graphed(twice, warmup=0, fallback="raise")
            y = fast(x)
        else:
            with ug.graph(ug.CUDAGraph()) as graph:
                y = twice(pause(x) if cycle % 20 == 1 else x)
            graph.replay()
        assert value_of(y) == 2


def stray_checks(count):
    """The check for work outside a capture, with no capture. Detaching CUPTI loses memory."""
    device = device_of(ug.get_backend())
    for _ in range(0 if device.is_host else count):
        with strays.detector(device) as detector:
            assert isinstance(detector, str) or not detector.found()


def loops(count):
    x, always = full(1), ug.asarray([True])
    for _ in range(count):
        with ug.graph(ug.CUDAGraph()) as graph:
            y = ug.while_loop(lambda _: always, twice, x, max_steps=3)
        graph.replay()
        assert value_of(y) == 8


def replays(count):
    x = full(0)
    graph, fast = captured(lambda: increment(x)), ug.graphed(increment, fallback="raise")
    for call in range(count):
        graph.replay() if call % 16 else fast(x)
    assert value_of(x) == count


def effects(count):
    """Each call prints, logs and takes a lock. Every 200 calls, the function is wrapped anew."""
    x, lock, text = full(1), threading.Lock(), io.StringIO()
    log = logging.Logger("stress")
    log.addHandler(logging.StreamHandler(text))

    def report(x, number):
        with lock:
            print("call", number, file=text)
        log.warning("after %d", number)
        return twice(x)

    for first in range(0, count, 200):
        fast = ug.graphed(report, fallback="raise")
        for number in range(first, first + 200):
            assert value_of(fast(x, number)) == 2
            assert text.getvalue() == f"call {number}\nafter {number}\n"
            text.seek(0), text.truncate()
        assert fast.stats().replays > 180


def layers(count):
    """Return a stack of PyTorch's layers, on the device of the backend's arrays."""
    nn = sys.modules["torch"].nn
    stack = nn.Sequential(*(e for _ in range(count) for e in (nn.Linear(32, 32), nn.Tanh())))
    return stack.to("cpu" if ug.get_backend().name == "cpu" else "cuda").requires_grad_(False)


def sizes(count):
    """A cache grows at each call. Every 100 calls it starts again, under a new wrapper."""
    import torch

    model = layers(24)

    def step(token, cache):
        cache = torch.cat([cache, model(token)])
        return model(cache.mean(0, keepdim=True)), cache

    for _ in range(0, count, 100):
        fast, token = ug.graphed(step), torch.ones(1, 32, device=model[0].weight.device)
        ours = theirs = token, token.repeat(2, 1)
        with torch.no_grad():
            for _ in range(100):
                ours, theirs = fast(*ours), step(*theirs)
                assert all(map(torch.equal, ours, theirs))
        assert fast.stats().replays > 50


def parts(count):
    """No graph holds the call, and its module replays. Every 100 calls, both are new."""
    import torch

    for _ in range(0, count, 100):
        model = layers(24)

        def select(x, model=model):
            return model(x).to_sparse().to_dense()

        fast = ug.graphed(select, fallback="silent")
        for _ in range(100):
            x = torch.randn(4, 32, device=model[0].weight.device)
            assert torch.equal(fast(x), select(x))
        assert sum(each.replays for each in fast.stats().parts.values()) > 50


def failures(count):
    x, device = full(1), device_of(ug.get_backend())
    faults = [
        lambda: value_of(x),
        lambda: device.synchronize(ug.current_stream().handle),
        lambda: {}[0],
    ]
    for attempt in range(count):
        with pytest.raises((ug.CaptureError, KeyError)), ug.graph(ug.CUDAGraph()):
            twice(x)
            faults[attempt % 3]()
    check_capture_works()


def threads(count):
    """Eight of them capture, replay, fail and call one graphed function, all at once."""
    backend, shared = ug.get_backend(), ug.graphed(twice, fallback="raise")

    def work(number):
        with ug.use_stream(STREAMS[number]):
            for round_ in range(count // 8):
                x = full(number + round_)
                with ug.graph(ug.CUDAGraph()) as graph:
                    y = twice(x)
                graph.replay()
                if round_ % 5 == 0:
                    with pytest.raises(ug.CaptureError):
                        captured(lambda: value_of(x))  # noqa: B023
                assert value_of(shared(y)) == 4 * (number + round_)

    has_own = backend.capabilities.thread_streams
    while len(STREAMS) < 8:
        STREAMS.append(new_stream(backend) if has_own else ug.current_stream())
    list(WORKERS.map(work, range(8), timeout=300))
    assert shared.stats().replays


def out_of_memory(count):
    x = full(1)
    greedy = ug.graphed(lambda x: (twice(x), ug.empty(1 << 48)), warmup=0, fallback="silent")
    for _ in range(count):
        for attempt in (lambda: captured(lambda: greedy(x)), lambda: greedy(x)):
            with pytest.raises((MemoryError, RuntimeError), match=r"(?i)memory|allocate"):
                attempt()
        check_capture_works()


def interrupts(count):
    """A real Ctrl-C at a random moment of a capture, which is mostly unigraph's own code."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    x, stream = full(1), ug.current_stream()
    sys.unraisablehook, caught = lambda _: None, threading.Event()

    def press():
        delay = random.uniform(0, 0.003)
        while not caught.wait(delay):  # again if it fell into a finalizer, where Python drops it
            os.kill(os.getpid(), signal.SIGINT)
            delay = 0.5

    for attempt in range(count):
        caught.clear()
        with pytest.raises(KeyboardInterrupt):
            pressing = WORKERS.submit(lambda: GO.acquire() and press())
            GO.release()
            if attempt % 2:
                ug.graphed(twice, warmup=0)(x)
            else:
                with ug.graph(ug.CUDAGraph()):
                    twice(twice(x))
            time.sleep(10)
        caught.set(), pressing.result()
        assert not ug.is_current_stream_capturing() and ug.current_stream() == stream
        WORKERS.submit(check_capture_works).result(timeout=30)
    sys.unraisablehook = sys.__unraisablehook__
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def forks(count):
    """CUDA is closed to a forked child. It must say so there, and harm nothing here."""
    x = full(0)
    held = [captured(lambda: increment(x))]

    def child():
        if ug.get_backend().name != "cpu":
            with pytest.raises(RuntimeError):
                held[0].replay()
        held.clear()
        gc.collect()

    for _ in range(count):
        process = multiprocessing.get_context("fork").Process(target=child)
        with ug.graph(ug.CUDAGraph()):
            twice(x)
            (forker := threading.Thread(target=process.start)).start()
            forker.join()
        process.join(10)
        process.kill()
        assert process.exitcode == 0
        held[0].replay()
    assert value_of(x) == count


SCENARIOS = {
    cycles: 10_000,
    stray_checks: 100,
    loops: 500,
    replays: 1_000_000,
    effects: 4_000,
    sizes: 1_000,
    parts: 1_000,
    failures: 1_000,
    threads: 1_600,
    out_of_memory: 10,
    interrupts: 400,
    forks: 4,
}
NEEDS_TORCH = {sizes, parts}

EXITS = {
    "exit with a capture open": "g = ug.CUDAGraph(); g.capture_begin(); increment(x)",
    "exit from inside a block": "with ug.graph(ug.CUDAGraph()): increment(x); raise SystemExit",
    "exit while a daemon thread captures": """
import threading
def capture(): g = ug.CUDAGraph(); g.capture_begin(); increment(x); begun.set(); time.sleep(99)
begun = threading.Event(); threading.Thread(target=capture, daemon=True).start(); begun.wait()""",
}


def memory():
    """CUPTI holds 12 MiB of the device's while it is attached, so each reading detaches it."""
    if cupti.lingering:
        cupti.lingering._replays_left = 0
        cupti.lingering.count_replay()
    gc.collect()
    ug.synchronize()
    if ug.get_backend().name == "torch":
        sys.modules["torch"].cuda.empty_cache()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {"device": device_of(ug.get_backend()).used_memory(), "host": resident}


def run_backend(name, scale):
    ug.set_backend(name)
    sys.setswitchinterval(1e-4)
    is_sound = True
    for scenario, full_count in SCENARIOS.items():
        if scenario in NEEDS_TORCH and not (name in ("torch", "cpu") and find_spec("torch")):
            continue
        count = max(int(full_count * scale), min(full_count, 8))
        scenario(min(count, 1_000 if scenario is replays else 160))
        before, start = memory(), time.perf_counter()
        scenario(count)
        seconds = time.perf_counter() - start
        growth = {place: used - before[place] for place, used in memory().items()}
        is_flat = all(growth[place] <= slack for place, slack in SLACK.items())
        grown = ", ".join(f"{place} {size / MIB:+.1f} MiB" for place, size in growth.items())
        line = f"{name:7}{scenario.__name__:14}{count:9,} in {seconds:5.1f} s; {grown}"
        print(line + " GREW" * (not is_flat), flush=True)
        is_sound &= is_flat
    return is_sound


def run_together(names):
    """Each backend captures in turn, while the others' graphs live, replay and die."""
    arrays, graphs = {}, {}
    for round_ in range(1, 201):
        for name in names:
            with ug.use_backend(name):
                x = arrays[name] = arrays[name] if name in arrays else full(0)
                graphs[name] = captured(lambda: affine(x, twice(x), 0.5, 1))  # noqa: B023
        for name in names:
            graphs[name].replay()
            assert value_of(arrays[name]) == round_
    return True


def passes(title, *arguments, limit=600):
    try:
        done = subprocess.run([sys.executable, *arguments], cwd=TESTS, timeout=limit)
        outcome = f"FAILED with status {done.returncode}" if done.returncode else "ok"
    except subprocess.TimeoutExpired:
        outcome = "HUNG"
    print(f"{title}: {outcome}", flush=True)
    return outcome == "ok"


def main():
    os.environ["FLAGS_gpu_allocator_retry_time"] = "1"  # or Paddle waits 10 s for memory each time
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="default: each that can run")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--part", choices=["alone", "together"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part == "alone":
        return run_backend(*given.backends, given.scale)
    if given.part == "together":
        return run_together(given.backends)
    names = given.backends or [name for name in ug.available_backends() if name != "cpu"] or ["cpu"]
    itself = (__file__, f"--scale={given.scale}")
    results = [passes(name, *itself, "--part=alone", name) for name in names]
    prelude = "import time, unigraph as ug; from unigraph.testing.programs import *\n"
    jobs = [(f"{', '.join(names)} in one process", *itself, "--part=together", *names)]
    jobs += (
        (f"{name}, {title}", "-c", f"{prelude}ug.set_backend({name!r}); x = full(0)\n{code}")
        for name in names
        for title, code in EXITS.items()
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all([*results, *pool.map(lambda job: passes(*job, limit=90), jobs)])


if __name__ == "__main__":
    sys.exit(not main())
