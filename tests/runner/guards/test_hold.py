"""Other threads wait for the end of a capture that changes the state."""

import _thread
import builtins
import concurrent.futures
import contextlib
import copy
import ctypes
import dataclasses
import dis
import gc
import json
import logging
import operator
import os
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, exactly, mlp, unseen
from unigraph.collector import collector_paused
from unigraph.runner.guards import hold
from unigraph.runner.passes.dry_run import DryRun
from unigraph.runner.policy import thresholds
from unigraph.runner.record import resume
from unigraph.runner.record.capture import Recorder
from unigraph.runner.record.captured_call import CapturedCall
from unigraph.runner.replay.executable import Executable
from unigraph.runner.state import rebinding

pytestmark = [pytest.mark.paths("native"), pytest.mark.usefixtures("no_older_threads")]

PATIENCE = 30  # seconds, which only a failing test waits for
total = None  # a global that a function carries


def start_thread(function, args):
    threading.Thread(target=function, args=args, daemon=True).start()


class Bystander:
    """A thread that does some work once it is woken."""

    def __init__(self, work):
        self.work, self.go, self.news = work, threading.Lock(), queue.SimpleQueue()
        self.was_held = self.result = None
        self.go.acquire()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.news = self.news
        self.thread.start()
        wait_until_blocked(self.thread.ident, self._sleep)

    def _sleep(self):
        return self.go.acquire()

    def run(self):
        try:
            self.result = self._sleep() and self.work()
        finally:
            self.news.put("done")

    def wake(self):
        """Return once it has done its work, or is held."""
        if self.was_held is None:
            self.go.release()
            self.was_held = self.news.get(timeout=PATIENCE) == "held"

    def finish(self):
        self.wake()
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()
        return self.result


@pytest.fixture
def beside(monkeypatch):
    """Gives a function that makes a call, and wakes a thread in it. It returns the `Bystander`.

    By default that is once a capture has run the function, and the thread ends before the replay.
    After an eager call, the thread follows.
    """
    pending, woken = [], []
    wait, run, replay = hold.Hold._wait, CapturedCall.run, Executable.replay

    def waiting(*args, **kwargs):
        if news := getattr(threading.current_thread(), "news", None):
            news.put("held")
        return wait(*args, **kwargs)

    def wake(place):
        if pending and pending[0][0] is place:
            woken.append(pending.pop()[1])
            woken[-1].wake()

    def running(self, on_error):
        in_place = self.given.in_place

        @contextlib.contextmanager
        def waking():
            with in_place() as arguments:
                yield arguments
                wake(CapturedCall)

        self.given.in_place = waking
        try:
            return run(self, on_error)
        finally:
            del self.given.in_place

    def replaying(self, call, is_dry_run=False):
        while woken and not is_dry_run:
            woken.pop().finish()
        return replay(self, call, is_dry_run)

    def wake_before(kind, name):
        usual = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: wake(kind) or usual(*args))

    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    monkeypatch.setattr(hold.Hold, "_wait", waiting)
    monkeypatch.setattr(CapturedCall, "run", running)
    monkeypatch.setattr(Executable, "replay", replaying)
    wake_before(DryRun, "read"), wake_before(resume._CatchUp, "_take_over")

    def call_beside(fast, x, work, place=CapturedCall):
        pending.append((place, other := Bystander(work)))
        try:
            fast(x)
            assert not (pending and isinstance(fast, ug.Graphed)), "the thread was not woken"
        finally:
            pending.clear(), woken.clear(), other.finish()
        return other

    return call_beside


def due_for_capture(fast, rand):
    """Make calls until the state is carried, and return an argument whose next call captures."""
    for x in batches(rand):
        fast(x)
    fast(x := rand(2, 4))
    return x


class Meter:
    def __init__(self, rand):
        self.total, self.count, self.table = rand(4), 0, {"calls": 0}

    def step(self, x):
        self.total = self.total + x.sum()
        self.count = self.count + 1
        self.table["calls"] = self.table["calls"] + 1
        return x + 1

    def report(self):
        return exactly((self.total, self.count))


READERS = {
    "method": lambda meter: meter.report,
    "closure": lambda meter: lambda: exactly((meter.total, meter.count)),
    "vars": lambda meter: lambda: exactly(vars(meter)),
    "copy": lambda meter: lambda: exactly(vars(copy.deepcopy(meter))),
    "json": lambda meter: partial(json.dumps, meter.table),
    "owner": lambda meter: partial(
        lambda app: app.parts[0].report(), SimpleNamespace(parts=[meter])
    ),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_reporter_sees_no_stand_in(rand, beside, reader):
    meter = Meter(rand)
    x = due_for_capture(fast := ug.graphed(meter.step), rand)
    before, replays = reader(meter)(), fast.stats().replays
    other = beside(fast, x, reader(meter))
    assert (other.result, other.was_held, fast.stats().replays) == (before, True, replays + 1)


def add_to_global(x):
    global total
    total = total + x.sum()


def test_a_carried_global(rand, beside, monkeypatch):
    monkeypatch.setitem(globals(), "total", rand(4))
    x = due_for_capture(fast := ug.graphed(add_to_global), rand)
    before = exactly(total)
    assert beside(fast, x, lambda: exactly(total)).result == before and fast.stats().replays


def test_a_carried_variable_of_a_closure(rand, beside):
    level = rand(4)

    def step(x):
        nonlocal level
        level = level + x.sum()

    x = due_for_capture(fast := ug.graphed(step), rand)
    before, other = level, beside(fast, x, lambda: level)
    assert other.was_held and other.result is before and fast.stats().replays


def test_a_log_filter_that_reads_the_state(rand, beside):
    meter, seen = Meter(rand), []
    x = due_for_capture(fast := ug.graphed(meter.step), rand)
    before, log = meter.report(), logging.getLogger("test_hold")
    log.addFilter(note := lambda _: seen.append(meter.report()))
    try:
        beside(fast, x, lambda: logging.getLogger("test_hold").error("progress"))
    finally:
        log.removeFilter(note)
    assert seen == [before]


def among_all_objects(key):
    return next(each for each in gc.get_objects() if id(each) == key)


HIDDEN_WAYS = {
    "a module": lambda _: sys.modules["__main__"].hidden_meter,
    "builtins": lambda _: builtins.hidden_meter,
    "a framework": lambda _: torch.nn.hidden_meter,
    "the collector": among_all_objects,
    "an address": lambda key: ctypes.cast(key, ctypes.py_object).value,
}


@pytest.mark.parametrize("find", HIDDEN_WAYS.values(), ids=HIDDEN_WAYS)
def test_a_thread_with_no_reference_to_the_state(rand, beside, monkeypatch, find):
    key = id(meter := Meter(rand))
    for module in (sys.modules["__main__"], builtins, torch.nn):
        monkeypatch.setattr(module, "hidden_meter", meter, raising=False)
    x = due_for_capture(fast := ug.graphed(meter.step), rand)
    before, replays = meter.report(), fast.stats().replays
    assert beside(fast, x, lambda: find(key).report()).result == before
    assert fast.stats().replays == replays + 1


def test_a_host_array_that_a_discarded_capture_writes(rand, beside):
    counts = np.zeros(1)
    fast = ug.graphed(
        lambda x: (np.add(counts, 1, out=counts), x + 1)[1], warmup=0, fallback="silent"
    )
    assert beside(fast, rand(4), partial(np.multiply, counts, 1, counts)).was_held
    assert counts[0] == 1


def test_no_thread_waits_for_a_capture_that_changes_nothing(rand, beside):
    model = mlp(rand)
    (fast := ug.graphed(model))(x := rand(4))
    other = beside(fast, x, partial(torch.no_grad()(model), x))
    assert not other.was_held and torch.equal(other.result, fast(x)) and fast.stats().replays == 2


def test_threads_that_share_a_stream_wait_for_any_capture(choose, beside, monkeypatch):
    choose("cpu")
    backend, rand = ug.get_backend(), torch.randn
    model = mlp(rand).requires_grad_(False)
    shared = dataclasses.replace(backend.capabilities, thread_streams=False)
    monkeypatch.setattr(backend, "capabilities", shared)
    (fast := ug.graphed(model))(x := rand(4))
    other = beside(fast, x, partial(torch.no_grad()(model), x))
    assert other.was_held and torch.equal(other.result, fast(x)) and fast.stats().replays == 2


def test_a_step_does_not_wait_for_another_threads_long_call(rand, monkeypatch):
    monkeypatch.setattr(hold, "_is_running", lambda thread: True)
    other, model = Bystander(lambda: None), mlp(rand)
    fast = ug.graphed(torch.enable_grad()(lambda x: model(x).sum().backward()))
    for x in batches(rand):
        fast(x)
    other.finish()
    assert fast.stats().replays >= 5


def test_both_count_in_carried_slots(rand, beside):
    def program(wrap):
        meter = Meter(rand)
        x = due_for_capture(fast := wrap(meter.step), rand)

        def count():
            meter.count = meter.count + 1
            meter.table["calls"] = meter.table["calls"] + 1

        beside(fast, x, count)
        yield from ((fast(x), meter.count, meter.table) for _ in range(3))

    as_eager(program, replays=6)


class Slotted:
    __slots__ = ("count",)


def in_attribute(s):
    s.count = s.count + 1


def in_slot(s):
    s.slotted.count = s.slotted.count + 1


def in_unnamed_table(s):
    vars(s).get("table")[s.key] += 1  # no call follows the read, or two threads could race


WRITES = {
    "attribute": in_attribute,
    "slot": in_slot,
    "unnamed table": in_unnamed_table,
    "closure": lambda s: s.bump(),
    "bound method": lambda s: s.push(1),
    "partial": lambda s: s.put(len(s.table), 1),
}


def writable():
    calls = 0

    def bump():
        nonlocal calls
        calls = calls + 1

    s = SimpleNamespace(count=0, slotted=Slotted(), table={"n": 0}, key="n", log=[], bump=bump)
    s.slotted.count, s.push, s.put = 0, s.log.append, partial(operator.setitem, s.table)
    return s, lambda: exactly((s.count, s.slotted.count, s.table, s.log, calls))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_both_write_in_a_capture_that_is_discarded(rand, beside, write):
    def program(wrap):
        s, contents = writable()
        beside(wrap(lambda x: (write(s), x + 1)[1]), rand(4), partial(write, s))
        yield contents()

    as_eager(program, replays=None, warmup=0, fallback="silent")


@pytest.mark.parametrize("name", ["bound method", "partial"])
def test_a_write_that_the_function_could_have_made(rand, beside, name):
    def program(wrap):
        s, contents = writable()
        fast = wrap(lambda x: x * len(s.log) * len(s.table) if len(x) else (s.push, s.put))
        fast(rand(4))
        beside(fast, rand(4), partial(WRITES[name], s))
        yield from map(fast, batches(rand))
        yield contents()

    as_eager(program, replays=5)


GRADIENT_USES = {
    "reads": lambda model, x: model[0].bias.grad is None or x + model[0].bias.grad,
    "accumulates": lambda model, x: torch.enable_grad()(lambda: model(x).sum().backward())(),
}


@pytest.mark.parametrize("use", GRADIENT_USES.values(), ids=GRADIENT_USES)
def test_a_gradient_that_another_thread_sets(rand, beside, use):
    def program(wrap):
        model, gradient = mlp(rand), rand(4)
        model[0].bias.grad = rand(4)
        x = due_for_capture(fast := wrap(partial(use, model)), rand)
        beside(fast, x, partial(setattr, model[0].bias, "grad", gradient))
        yield model[0].bias.grad is gradient, gradient
        yield from ((fast(x), model[0].bias.grad) for _ in range(3))

    as_eager(program, replays=6)


def test_a_bare_module_is_called_during_its_capture(rand, beside):
    def program(wrap):
        model, x = mlp(rand), rand(4)
        fast = wrap(model)
        with torch.enable_grad():
            fast(x).sum().backward()
            beside(fast, x, lambda: model(x).square().sum().backward())
            yield [each.grad for each in model.parameters()]
            fast(x).sum().backward()
        yield [each.grad for each in model.parameters()]

    as_eager(program, replays=2)


def wait_until_blocked(thread, function):
    """Return once a thread is in the last call of a function."""
    calls = [each.offset for each in dis.get_instructions(function) if "CALL" in each.opname]
    last = calls[-2 if sys.version_info < (3, 12) else -1]  # there, a `PRECALL` may make it
    while (frame := sys._current_frames()[thread]).f_code is not function.__code__ or (
        frame.f_lasti < last
    ):
        os.sched_yield()


def test_a_backward_that_began_earlier_delays_the_capture(rand):
    """It adds to the gradients without running any Python, so it cannot be held."""

    def program(wrap):
        model, x, has_begun, go = mlp(rand), rand(4), threading.Event(), threading.Lock()
        fast = wrap(model)
        with torch.enable_grad(), ThreadPoolExecutor(1) as pool, go:
            fast(x).sum().backward()
            # Its own code stands for the engine's, which waits in a frame of the framework's.
            namespace = {"__name__": "torch.autograd", "go": go, "has_begun": has_begun}
            exec("def backward(model): has_begun.set(), go.acquire()", namespace)
            thread = pool.submit(threading.get_ident).result()
            pool.submit(namespace["backward"], model)
            has_begun.wait()
            wait_until_blocked(thread, namespace["backward"])
            yield fast(x).detach()
            assert not (isinstance(fast, ug.Graphed) and fast.stats().captures)
        with torch.enable_grad():
            yield from (fast(x).detach() for _ in range(6))

    as_eager(program, replays=2)


def test_the_thread_that_awaits_a_backward_does_not_delay_its_capture(rand):
    """On a GPU, a backward is captured on autograd's thread, while its caller waits."""
    model, x, done, results = mlp(rand), rand(4), threading.Lock(), []
    fast, caller = ug.graphed(model), threading.get_ident()
    engine = {"__name__": "torch.autograd", "done": done}
    exec("def backward(model): done.acquire()", engine)
    exec("def apply(node):\n try: node()\n finally: done.release()", engine)
    backend = ug.get_backend()

    def node():
        wait_until_blocked(caller, engine["backward"])
        with torch.enable_grad(), ug.use_backend(backend.name):
            results.extend(fast(x).detach() for _ in range(3))

    done.acquire()
    _thread.start_new_thread(engine["apply"], (node,))
    engine["backward"](model)
    assert fast.stats().replays == 2 and torch.equal(results[-1], model(x))


def test_a_write_during_a_trial(rand, beside):
    def program(wrap):
        total, x = rand(4).zero_(), rand(4).fill_(1)
        fast = wrap(lambda x: total.add_((x + x) * x + (x * x - x)) is None)
        fast(x)
        beside(fast, x, lambda: total.add_(1).tolist(), DryRun)
        yield from ((fast(x), total) for _ in range(3))

    as_eager(program, replays=3, optimize=True)


@pytest.mark.parametrize("options", [{"verify": 1}, {"buckets": ug.Buckets([8])}], ids=min)
def test_a_thread_waits_while_a_check_is_undone(rand, beside, options):
    total, x = rand(1).zero_(), rand(4)
    fast = ug.graphed(lambda x: (total.add_(1), x + 1)[1], **options)
    fast(x)
    assert beside(fast, x, total.item, DryRun).was_held
    assert total.item() == 2 and fast.stats().replays


def test_a_call_that_finishes_eagerly_shows_no_stand_in(rand, beside):
    meter, sizes = Meter(rand), iter([2] * 12 + [3])
    head = ug.eager(lambda x: x[: next(sizes)].clone())
    fast = ug.graphed(lambda x: (in_attribute(meter), head(x + 1).sum())[1], fallback="silent")
    for x in batches(rand, 12):
        fast(x)
    assert beside(fast, x, partial(in_attribute, meter), resume._CatchUp).was_held
    assert meter.count == 14 and fast.stats().replays


@pytest.fixture
def waits(monkeypatch):
    """Gives a queue that gets "held" whenever a thread begins to wait."""
    news, wait = queue.SimpleQueue(), hold.Hold._wait
    monkeypatch.setattr(hold.Hold, "_wait", lambda *a, **k: news.put("held") or wait(*a, **k))
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    return news


def function_of(module, source, **names):
    """Return a function `f` that passes for a module's own."""
    exec(source, namespace := {"__name__": module, **names})
    return namespace["f"]


def test_a_held_thread_leaves_a_queues_lock(rand):
    meter, lock, go = Meter(rand), threading.Lock(), threading.Lock()
    before, is_inside = meter.report(), threading.Event()
    source = "def f(event):\n with lock: event.set(), go.acquire()"
    locked = function_of("queue", source, lock=lock, go=go)
    go.acquire()
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: locked(is_inside) or meter.report())
        is_inside.wait()
        with hold.Hold().closed_after("A test") as held:
            assert held.begin(PATIENCE)
            meter.count, count = "a stand-in", meter.count
            go.release()
            with lock:
                meter.count = count
        assert seen.result() == before


@pytest.mark.parametrize("module", ["logging", "importlib._bootstrap", "unigraph.collector"])
def test_a_hold_begins_once_a_thread_has_left_a_librarys_lock(module):
    """The thread stays inside until it has its trap, and the holder has looked at it twice."""
    lock, is_inside, looks = threading.Lock(), threading.Event(), []
    source = "def f(event):\n with lock:\n  event.set()\n  while len(looks) < 2: pass"
    locked = function_of(module, source, lock=lock, looks=looks)
    with ThreadPoolExecutor(1) as pool, hold.Hold().closed_after("A test") as held:
        look = held._places_with_locks
        held._places_with_locks = lambda: looks.append(1) or look()
        pool.submit(locked, is_inside), is_inside.wait()
        assert held.begin(PATIENCE) and not lock.locked()


@pytest.mark.parametrize("module", ["copy", "logging", "importlib", "unigraph.runner.dispatch"])
def test_a_thread_that_wakes_in_a_library_stays_there(waits, module):
    state, go = SimpleNamespace(total=1), threading.Lock()
    read = function_of(module, "def f(state): return go.acquire(), state.total", go=go)
    go.acquire()
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_ident).result()
        seen = pool.submit(read, state)
        wait_until_blocked(thread, read)
        with hold.Hold().closed_after("A test") as held:
            assert held.begin()
            state.total = "a stand-in"
            go.release(), waits.get(timeout=PATIENCE)
            assert not concurrent.futures.wait([seen], timeout=0.1).done
            state.total = 1
    assert seen.result()[-1] == 1


def test_a_thread_whose_target_is_written_in_c(waits):
    table, seen = {"total": 1}, {}
    (go := threading.Lock()).acquire()
    timer = threading.Timer(PATIENCE, seen.update, [table])
    timer.finished = SimpleNamespace(wait=partial(go.acquire, True), is_set=bool, set=int)
    timer.start()
    while sys._current_frames()[timer.ident].f_code.co_name != "run":
        os.sched_yield()
    with hold.Hold().closed_after("A test") as held:
        assert held.begin()
        table["total"] = "a stand-in"
        go.release(), waits.get(timeout=PATIENCE)
        table["total"] = 1
    timer.join()
    assert seen == {"total": 1}


def test_a_thread_that_comes_into_python_during_a_capture(rand, waits, monkeypatch):
    meter, seen = Meter(rand), []
    x = due_for_capture(fast := ug.graphed(meter.step), rand)
    before, left, replays = meter.report(), rebinding.Lent.left, fast.stats().replays
    results, replay = queue.SimpleQueue(), Executable.replay

    def call_back(lent):
        if not seen:
            seen.append(_thread.start_new_thread(lambda: results.put(meter.report()), ()))
            waits.get(timeout=PATIENCE)
        return left(lent)

    def replaying(*args):
        seen.append(results.get(timeout=PATIENCE))
        return replay(*args)

    monkeypatch.setattr(thresholds, "HELPER_SECONDS", 0.0)
    monkeypatch.setattr(thresholds, "CALLBACK_SECONDS", PATIENCE)
    monkeypatch.setattr(rebinding.Lent, "left", call_back)
    monkeypatch.setattr(Executable, "replay", replaying)
    fast(x)
    assert seen[1:] == [before] and fast.stats().replays == replays + 1


def test_autograds_thread_may_be_in_a_finalizer_as_a_hold_begins():
    go, done = threading.Lock(), threading.Lock()
    go.acquire(), done.acquire()
    finalizer = function_of("weakref", "def f(): go.acquire(); done.release()", go=go, done=done)
    source = (
        f"def backward(): return go.release() or done.acquire(timeout={PATIENCE})\nf = backward"
    )
    thread = _thread.start_new_thread(finalizer, ())
    while thread not in sys._current_frames():
        os.sched_yield()
    with hold.Hold().closed_after("A test") as held:
        assert held.begin(PATIENCE)
        assert function_of("torch.autograd", source, go=go, done=done)()


@contextlib.contextmanager
def server(work):
    """Gives a function that waits, where no guard looks, until another thread has done `work`."""
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()

    def serve():
        while os.read(asked, 1):
            work(), os.write(answer, b".")

    (thread := threading.Thread(target=serve)).start()
    try:
        yield unseen(partial(os.read, answered, 1)), unseen(partial(os.write, ask, b"."))
    finally:
        os.close(ask), thread.join()
        for each in (asked, answered, answer):
            os.close(each)


@pytest.mark.parametrize("is_first", [False, True], ids=["writes after", "writes first"])
def test_a_thread_that_a_capture_waits_for_sees_the_real_state(rand, monkeypatch, is_first):
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.02)
    meter, log, seen = Meter(rand), [], []

    def work():
        seen.append(meter.report())
        meter.table["calls"] += 100

    with server(work) as (wait, ask):

        def step(x):
            is_first and meter.step(x)
            log.append(1)
            if ug.is_current_stream_capturing():
                ask(), wait()
            log.append(2)
            return is_first or meter.step(x)

        fast, twin, before = ug.graphed(step), copy.deepcopy(meter), []
        with pytest.warns(ug.UnigraphWarning, match="its capture waited for another thread"):
            for x in batches(rand, 12):
                before.append(twin.report())
                fast(x), twin.step(x)
    assert seen and set(seen) <= set(before) and meter.report() == twin.report()
    assert (meter.table["calls"], log) == (12 + 100 * len(seen), [1, 2] * 12)


def test_a_capture_of_gradients_that_waits_for_a_thread_raises(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.02)
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    model = mlp(rand)
    with server(int) as (wait, ask), torch.enable_grad():

        @ug.graphed
        def step(x):
            if ug.is_current_stream_capturing():
                ask(), wait()
            model(x).sum().backward()

        with pytest.raises(ug.CaptureError, match="could not keep other threads waiting"):
            list(map(step, batches(rand, 12)))


def waiting_before(monkeypatch, kind, name, ask, wait):
    usual = getattr(kind, name)
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.05)
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    monkeypatch.setattr(kind, name, lambda *args: (ask(), wait(), usual(*args))[-1])


@pytest.mark.parametrize(
    "options", [{"verify": 1}, {"buckets": ug.Buckets([8])}, {"optimize": True}], ids=min
)
def test_a_trial_that_waits_for_a_thread_raises(rand, monkeypatch, options):
    fast = ug.graphed(lambda x: (x + x) * x + (x * x - x), **options)
    with server(int) as (wait, ask), pytest.raises(ug.CaptureError, match="A trial replay could"):
        waiting_before(monkeypatch, DryRun, "read", ask, wait)
        list(map(fast, batches(rand)))


def due_to_finish_eagerly(rand):
    """Return a call whose replay will stop at an eager break, and the lock that it counts under."""
    meter, sizes, lock = Meter(rand), iter([2] * 12 + [3]), threading.Lock()
    head = ug.eager(lambda x: x[: next(sizes)].clone())

    def step(x):
        with lock:
            in_attribute(meter)
        return head(x + 1).sum()

    fast = ug.graphed(step, fallback="silent")
    list(map(fast, batches(rand, 12)))
    assert fast.stats().replays
    return partial(fast, rand(4)), lock


def test_a_call_that_finishes_eagerly_and_waits_for_a_thread_raises(rand, monkeypatch):
    call, _ = due_to_finish_eagerly(rand)
    with server(int) as (wait, ask), pytest.raises(ug.CaptureError, match="finish eagerly could"):
        waiting_before(monkeypatch, resume._CatchUp, "_take_over", ask, wait)
        call()


def test_without_traps_a_call_does_not_finish_eagerly_beside_a_thread(rand, monkeypatch):
    call, _ = due_to_finish_eagerly(rand)
    monkeypatch.setattr(hold, "set_traps", lambda *_: False)
    with server(int), pytest.raises(ug.CaptureError, match="another thread could not be made"):
        call()


def test_a_call_does_not_finish_eagerly_without_its_lock(rand, monkeypatch):
    (call, lock), take = due_to_finish_eagerly(rand), resume._take_locks
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.0)
    monkeypatch.setattr(resume, "_take_locks", lambda *args: lock.acquire() and take(*args))
    with pytest.raises(ug.CaptureError, match="another thread could not be made"):
        call()


def test_both_append_to_a_carried_list(rand, beside):
    def program(wrap):
        s = SimpleNamespace(log=[])
        x = due_for_capture(fast := wrap(lambda x: s.log.append("own") or x + 1), rand)
        beside(fast, x, lambda: s.log.append("other"))
        yield fast(x), s.log.count("own"), s.log.count("other")

    as_eager(program, replays=5)


@pytest.mark.parametrize("start", [_thread.start_new_thread, start_thread], ids=["raw", "usual"])
def test_a_worker_that_is_just_given_the_state(rand, waits, start):
    meter, jobs, results = Meter(rand), queue.SimpleQueue(), waits
    before, say = meter.report(), results.put

    def work(jobs, say):
        say("ready")
        say(jobs.get().report())

    start(work, (jobs, say))
    assert results.get() == "ready" and hold.has_other_threads()
    with contextlib.closing(held := hold.Hold()):
        held.begin()
        meter.count = "a stand-in"
        jobs.put(meter)
        assert results.get() == "held"
        meter.count = 0
    assert next(each for each in iter(results.get, None) if each != "held") == before


def test_a_thread_that_is_being_started(rand, monkeypatch, waits):
    meter, results, usual = Meter(rand), waits, hold._others
    before, go = meter.report(), threading.Lock()
    thread = threading.Thread(target=lambda: go.acquire() and results.put(meter.report()))

    def start_late():
        found = usual()
        if threading._limbo.pop(thread, None):
            thread.start()
        return found

    go.acquire()
    threading._limbo[thread] = thread  # as `start` has left it, until the system runs it
    monkeypatch.setattr(hold, "_others", start_late)
    with contextlib.closing(held := hold.Hold()):
        assert held.begin()
        meter.count = "a stand-in"
        go.release()
        assert results.get() == "held"
        meter.count = 0
    thread.join()
    assert next(each for each in iter(results.get, None) if each != "held") == before


def test_a_threads_own_trace_function_goes_on(rand, beside):
    meter, events, is_set, go = Meter(rand), set(), threading.Event(), threading.Lock()

    def tracer(frame, event, _):
        events.add((event, frame.f_code.co_name))
        return tracer

    def work():
        sys.settrace(tracer)
        try:
            is_set.set(), go.acquire(), meter.report()
            return sys.gettrace()
        finally:
            sys.settrace(None)

    x = due_for_capture(fast := ug.graphed(meter.step), rand)
    with ThreadPoolExecutor(1) as pool:
        with go:
            left = pool.submit(work)
            is_set.wait(), fast(x)
        assert left.result() is tracer
    assert ("line", "report") in events and "opcode" not in dict(events)


def test_without_traps_it_waits_for_a_thread_to_end(rand, monkeypatch):
    monkeypatch.setattr(hold, "set_traps", lambda *_: False)

    def program(wrap):
        meter = Meter(rand)
        fast, other = wrap(meter.step), Bystander(meter.report)
        yield from ((fast(x), meter.total) for x in batches(rand))
        assert not isinstance(fast, ug.Graphed) or not fast.stats().replays
        other.finish()
        yield from ((fast(x), meter.total) for x in batches(rand, 40))

    as_eager(program, replays=3, fallback="silent")


def test_without_traps_it_stops_before_a_write(rand, beside, monkeypatch):
    monkeypatch.setattr(hold, "set_traps", lambda *_: False)
    s = SimpleNamespace(count=0)
    fast = ug.graphed(lambda x: (in_attribute(s), x + 1)[1], warmup=0, fallback="silent")
    other = Bystander(partial(in_attribute, s))
    fast(rand(4)), other.finish()
    assert s.count == 2


def test_without_traps_a_call_that_changes_nothing_replays(rand, monkeypatch):
    monkeypatch.setattr(hold, "set_traps", lambda *_: False)
    with server(int):
        as_eager(lambda wrap: map(wrap(mlp(rand)), batches(rand)), replays=6)


def test_a_waiting_thread_keeps_none_of_the_holders_variables(rand):
    """Autograd copies a gradient that is still referred to, so two captures would differ."""
    holder = hold.Hold()

    def watched():
        array = rand(4)
        Bystander(holder._progress).finish()
        return weakref.ref(array)

    with collector_paused():
        assert watched()() is None


def test_a_thread_that_upsets_the_check_of_a_counter_costs_only_a_retry(rand, monkeypatch):
    hold_threads, holds = Recorder._hold_other_threads, []

    def fail_second(self):
        holds.extend([self] * bool(self._subject.carried.slots))
        self._walk.hold._has_failed = holds[1:] == [self]
        hold_threads(self)

    def program(wrap):
        state, other = SimpleNamespace(calls=0), Bystander(int)

        def serve(x):
            state.calls += 1
            return x.sin()

        yield from map(wrap(serve), batches(rand, 12))
        yield state.calls, other.finish()

    monkeypatch.setattr(Recorder, "_hold_other_threads", fail_second)
    as_eager(program, replays=6)
    assert len(holds) > 2
