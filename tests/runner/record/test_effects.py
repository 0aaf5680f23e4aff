"""A call that has effects is made as often as in eager, whether or not its path replays."""

import concurrent.futures
import contextlib
import datetime
import functools
import hashlib
import io
import json
import logging
import math
import os
import queue
import random
import sqlite3
import sys
import threading
import time
import warnings
import weakref
from pathlib import PurePath
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import Project, around, as_eager, batches, signed

pytestmark = pytest.mark.paths("native")


def logger_into(stream, level=logging.INFO):
    log = logging.getLogger("test_effects")
    log.handlers, log.propagate = [logging.StreamHandler(stream)], False
    log.setLevel(level)
    return log


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


def world(folder, database):
    """Things to have effects on, and `seen`, which tells what has happened to them."""
    (file := folder / "file").write_text("")
    w = SimpleNamespace(out=io.StringIO(), queue=queue.SimpleQueue(), digest=hashlib.sha256())
    w.file, w.log, w.db = file, logger_into(w.out), database
    w.say, w.rng = functools.partial(print, file=w.out), np.random.default_rng(0)
    w.lines = io.StringIO("a\n" * 99)
    w.db.executescript("drop table if exists rows; create table rows (at)")
    rows = lambda: len(w.db.execute("select * from rows").fetchall())  # noqa: E731
    w.seen = lambda: (
        repr((w.out.getvalue(), w.queue.qsize(), w.digest.hexdigest(), file.read_text(), rows()))
        + repr((w.lines.tell(), random.random(), np.random.rand(), w.rng.random()))
    )
    return w


def append_to_file(w):
    with open(w.file, "a") as file:
        file.write("a")


def read_a_line(w):
    for _ in w.lines:
        break


EFFECTS = {
    "print": lambda w: print("a", file=w.out),
    "partial": lambda w: w.say("a"),
    "callback from C": lambda w: list(map(w.out.write, "ab")),
    "log": lambda w: w.log.info("a %s", 1),
    "adapted log": lambda w: logging.LoggerAdapter(w.log).warning("a"),
    "json": lambda w: json.dump([1], w.out),
    "file": append_to_file,
    "iterated file": read_a_line,
    "queue": lambda w: w.queue.put(1),
    "digest": lambda w: w.digest.update(b"a"),
    "database": lambda w: w.db.execute("insert into rows values (1)"),
    "random": lambda w: random.gauss(0, 1),
    "seed": lambda w: np.random.seed(3),
    "numpy's random": lambda w: np.random.rand(),
    "generator": lambda w: w.rng.normal(),
}


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("name", EFFECTS)
def test_at_each_call(rand, tmp_path, database, name, warmup):
    def program(wrap):
        w, effect = world(tmp_path, database), EFFECTS[name]
        fast = wrap(lambda x: (effect(w), x.sin())[1])
        for x in batches(rand):
            yield fast(x)
            yield w.seen()

    if name in ("callback from C", "iterated file", "seed"):
        with pytest.warns(ug.UnigraphWarning, match=r"it calls .*test_effects.py:\d+"):
            as_eager(program, replays=0, warmup=warmup)
    else:
        as_eager(program, replays=5, warmup=warmup)


@pytest.mark.parametrize("signs", ["+-" * 12, "-++" * 8, "++++--++-+++---+-+++-+++"])
@pytest.mark.parametrize("name", ["print", "log", "file", "random"])
def test_on_one_path(rand, tmp_path, database, name, signs):
    def program(wrap):
        w, effect = world(tmp_path, database), EFFECTS[name]

        def step(x):
            if x.sum() < 0:
                effect(w)
            return x.sin()

        yield from map(wrap(step), signed(rand, signs))
        yield w.seen()

    as_eager(program, replays=signs.count("+") - 3, fallback="silent")


@pytest.mark.parametrize("period", [2, 3, 10])
def test_the_loss_is_printed_now_and_then(rand, capsys, period):
    def program(wrap):
        def step(x, at):
            loss = x.square().sum()
            if at % period == 0:
                print(f"loss {loss.item():.4f}")
            return loss

        fast = wrap(step)
        yield from (fast(x, at) for at, x in enumerate(batches(rand, 60)))
        yield capsys.readouterr().out

    as_eager(program, replays=20, fallback="silent")


READS = {
    "clock": time.monotonic_ns,
    "date": datetime.datetime.now,
    "files": lambda: os.path.exists("STOP"),
    "thread": threading.current_thread,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_the_world(rand, read):
    def program(wrap):
        yield from map(wrap(lambda x: (read(), x.sin())[1]), batches(rand))

    as_eager(program, replays=5)


def test_pure_calls_replay_after_one_warm_up(rand):
    def step(x):
        with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            (text := io.StringIO()).write(json.dumps({"a": math.sqrt(2)}))
        name = os.path.join(PurePath("a/b").name, os.environ.get("UNSET", "c"))
        size = len(hashlib.sha256(f"{name}{text.getvalue()}".encode()).hexdigest())
        drawn = random.Random(0).random() + np.random.default_rng(0).random()
        return x * size * float(drawn + np.arange(3).sum()) * next(iter(sorted({2, 1})))

    def program(wrap):
        yield from map(wrap(step), batches(rand))

    as_eager(program, replays=7)


def test_looking_for_effects_keeps_no_argument_alive(rand):
    def inner(x):
        alive = weakref.ref(x)
        x = x + 1
        return x * (3 if alive() is not None else 2)

    as_eager(lambda wrap: map(wrap(lambda x: inner(x * 2)), batches(rand)), replays=7)


def test_an_effect_that_is_made_once_leaves_the_graph(rand, capsys):
    def program(wrap):
        tell = functools.cache(lambda text: print(text))
        yield from map(wrap(lambda x: (tell("once"), x.sin())[1]), batches(rand))
        yield capsys.readouterr().out

    as_eager(program, replays=6)


def test_a_logger_that_is_off_on_and_off_again(rand):
    def program(wrap):
        log = logger_into(out := io.StringIO())
        fast = wrap(lambda x: (log.debug("%s", x.shape), x.sin())[1])
        for level in (logging.INFO, logging.DEBUG, logging.INFO):
            log.setLevel(level)
            yield from map(fast, batches(rand))
            yield out.getvalue()

    as_eager(program, replays=15, fallback="silent")


def test_code_that_asks_for_the_level(rand):
    def program(wrap):
        log = logger_into(io.StringIO())
        fast = wrap(lambda x: x * (2 if log.isEnabledFor(logging.DEBUG) else 3))
        yield from around(rand, fast, lambda: log.setLevel(logging.DEBUG))

    as_eager(program, replays=6)


@pytest.mark.parametrize(("action", "replays"), [("always", 6), ("default", 7), ("ignore", 7)])
def test_a_warning(rand, action, replays):
    def program(wrap):
        fast = wrap(lambda x: (warnings.warn("old", FutureWarning, stacklevel=1), x.sin())[1])
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            yield from map(fast, batches(rand))
            yield len(shown)
            warnings.simplefilter("error")
            with pytest.raises(FutureWarning):
                fast(rand(4))

    as_eager(program, replays=replays, fallback="silent")


def test_a_warning_that_a_capture_meets_first_is_shown(rand):
    fast = ug.graphed(lambda x: (warnings.warn("old", stacklevel=1), x.sin())[1], warmup=0)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        assert all(torch.equal(fast(x), x.sin()) for x in batches(rand))
    assert [str(each.message) for each in shown].count("old") == 1 and fast.stats().replays


def test_profiler_ranges(rand):
    def step(x):
        with torch.profiler.record_function("range"):
            return x.sin()

    def program(wrap):
        fast = wrap(step)
        yield from map(fast, batches(rand))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield from list(map(fast, batches(rand)))
        yield sum(each.name == "range" for each in profile.events())
        yield from map(fast, batches(rand))

    as_eager(program, replays=15, fallback="silent")


def test_a_breakpoint(rand, monkeypatch):
    def step(x):
        y = x.sin()
        breakpoint()
        return y + 1

    def program(wrap):
        seen = []
        monkeypatch.setattr(
            sys, "breakpointhook", lambda: seen.append(+sys._getframe(1).f_locals["y"])
        )
        yield from map(wrap(step), batches(rand))
        yield seen

    as_eager(program, replays=0, fallback="silent")


def test_a_packages_logger_is_known_by_what_it_calls(rand, tmp_path):
    source = "def track(path):\n    with open(path, 'a') as file:\n        file.write('a')\n"
    (folder := tmp_path / "site-packages").mkdir()

    def program(wrap):
        (file := tmp_path / "log").write_text("")
        with Project(folder, {"tracker.py": source}) as load:
            track = load("tracker").track
            yield from map(wrap(lambda x: (track(file), x.sin())[1]), batches(rand))
        yield file.read_text()

    as_eager(program, replays=5)


def test_a_package_that_the_framework_itself_uses(rand):
    """The interpreter makes a progress bar that is off, and takes its lock."""
    module = torch.fx.symbolic_trace(lambda x: torch.sin(x))
    run = lambda x: torch.fx.Interpreter(module).run(x)  # noqa: E731
    as_eager(lambda wrap: map(wrap(run), batches(rand)), replays=6)


def test_an_event_is_guarded(rand):
    def program(wrap):
        stop = threading.Event()
        yield from around(rand, wrap(lambda x: x * stop.is_set()), stop.set)

    as_eager(program, replays=6)


def test_a_checkpoint_has_the_weights_of_its_step(rand, tmp_path):
    def program(wrap):
        weight = rand(4)

        def step(x, at):
            weight.add_(x)
            if at == 3:
                torch.save(weight, tmp_path / "weight.pt")

        fast = wrap(step)
        for at, x in enumerate(batches(rand, 10)):
            fast(x, at)
        yield torch.load(tmp_path / "weight.pt")

    as_eager(program, replays=3)


def test_a_locked_counter_in_threads(rand):
    backend = ug.get_backend().name

    def program(wrap):
        state, lock, x = SimpleNamespace(calls=0), threading.Lock(), rand(4)

        def serve(x):
            with lock:
                state.calls += 1
            return x.sin()

        fast = wrap(serve, backend=backend)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            yield from list(pool.map(fast, [x] * 80))
        yield state.calls

    as_eager(program, replays=40)


def test_a_lock_that_a_capture_meets_first_is_released(rand):
    lock = threading.Lock()

    def serve(x):
        with lock:
            return x.sin()

    def program(wrap):
        fast = wrap(serve)
        yield from ((fast(x), lock.locked()) for x in batches(rand))

    as_eager(program, replays=6, warmup=0)


def test_work_in_a_thread_pool(rand):
    """The warm-up starts again if a future turns out to be filled before `submit` has returned.

    That is the scheduler's choice, and can put the verdict off until the tenth call.
    """

    def program(wrap):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            fast = wrap(lambda x: pool.submit(torch.sin, x).result() + 1)
            yield from map(fast, batches(rand, 32))

    with pytest.warns(ug.UnigraphWarning, match="submit|Future.result"):
        as_eager(program, replays=0)


@pytest.mark.parametrize("source", [random, np.random], ids=["python", "numpy"])
def test_another_threads_draws_never_repeat(rand, source):
    draw, drawn, done = source.random, [], threading.Event()

    def load():
        while not done.is_set():
            drawn.append(draw())

    interval, fast = sys.getswitchinterval(), ug.graphed(lambda x: x * x.sum().item())
    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=load)).start()
    try:
        for x in [rand(size) for size in (1, 2) for _ in range(3)]:
            assert torch.equal(fast(x), x * x.sum().item())
    finally:
        done.set(), thread.join(), sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn) and fast.stats().replays == 4


def test_a_warning_that_the_function_itself_silences(rand):
    def step(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("old", stacklevel=1)
            return x.sin()

    as_eager(lambda wrap: map(wrap(step), batches(rand)), replays=6)
