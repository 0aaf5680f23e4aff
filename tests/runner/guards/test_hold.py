"""Threads that can reach what a capture has changed wait for its end, and others go on."""

import _thread
import contextlib
import copy
import dis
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

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, exactly, mlp
from unigraph.collector import collector_paused
from unigraph.runner.guards import hold
from unigraph.runner.passes.dry_run import DryRun
from unigraph.runner.policy import thresholds
from unigraph.runner.record import resume
from unigraph.runner.record.captured_call import CapturedCall
from unigraph.runner.replay.executable import Executable

pytestmark = [pytest.mark.paths("native"), pytest.mark.usefixtures("no_older_threads")]

PATIENCE = 30  # seconds, which only a failing test waits for
total = None  # a global that a function carries


def start_thread(function, args):
    threading.Thread(target=function, args=args, daemon=True).start()


class Bystander:
    """A thread that does some work once it is woken. It refers to nothing else of a test's."""

    def __init__(self, work):
        self.work, self.go, self.news = work, threading.Lock(), queue.SimpleQueue()
        self.was_held = self.result = None
        self.go.acquire()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.news = self.news
        self.thread.start()

    def run(self):
        try:
            self.result = self.go.acquire() and self.work()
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

    def waiting(self, *args):
        if news := getattr(threading.current_thread(), "news", None):
            news.put("held")
        return wait(self, *args)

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


def test_a_carried_variable_of_a_running_function(rand, beside):
    """Only the frame of `wait_and_read` has its cell, and it shows none."""
    level, has_begun, go, seen = rand(4), threading.Event(), threading.Lock(), []

    def step(x):
        nonlocal level
        level = level + x.sum()

    def wait_and_read(news):
        has_begun.set()
        go.acquire(), seen.append(level), news.put("done")

    x = due_for_capture(fast := ug.graphed(step), rand)
    before, news, functions = level, queue.SimpleQueue(), [wait_and_read]
    reader = threading.Thread(target=lambda: functions.pop()(news), daemon=True)
    reader.news = news
    go.acquire(), reader.start(), has_begun.wait()
    assert beside(fast, x, lambda: go.release() or news.get(timeout=PATIENCE)).result == "held"
    reader.join()
    assert seen[0] is before or seen[0] is level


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


def test_an_unrelated_thread_goes_on(rand, beside):
    x = due_for_capture(fast := ug.graphed(Meter(rand).step), rand)
    replays, other = fast.stats().replays, beside(fast, x, Meter(rand).table.copy)
    assert (other.result, other.was_held) == ({"calls": 0}, False)
    assert fast.stats().replays == replays + 1


def test_no_thread_waits_for_a_capture_that_changes_nothing(rand, beside):
    model = mlp(rand)
    (fast := ug.graphed(model))(x := rand(4))
    other = beside(fast, x, partial(torch.no_grad()(model), x))
    assert not other.was_held and torch.equal(other.result, fast(x)) and fast.stats().replays == 2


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
    vars(s).get("table")[s.key] = s.table[s.key] + 1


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


def test_a_held_thread_leaves_a_librarys_lock(rand):
    meter = Meter(rand)
    before, is_inside, go = meter.report(), threading.Event(), threading.Lock()
    namespace = {"__name__": "queue", "lock": (lock := threading.Lock()), "go": go}
    exec("def locked(event):\n with lock: event.set(), go.acquire()", namespace)
    go.acquire()
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: namespace["locked"](is_inside) or meter.report())
        is_inside.wait()
        with contextlib.closing(held := hold.Hold()):
            held.add([id(vars(meter))])
            meter.count, count = "a stand-in", meter.count
            go.release()
            with lock:
                meter.count = count
        assert seen.result() == before and not held.was_broken


def test_a_held_thread_stays_in_a_library_that_has_no_lock(rand, monkeypatch):
    state, has_waited, wait = SimpleNamespace(total=1), threading.Event(), hold.Hold._wait
    patiences, go = [], threading.Lock()

    def waiting(self, trapped, patience):
        patiences.append(patience), has_waited.set()
        return wait(self, trapped, patience)

    namespace = {"__name__": "copy", "go": go}
    exec("def read(state, event): return event.set(), go.acquire(), state.total", namespace)
    monkeypatch.setattr(hold.Hold, "_wait", waiting)
    go.acquire()
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_ident).result()
        seen = pool.submit(namespace["read"], state, has_begun := threading.Event())
        has_begun.wait(), wait_until_blocked(thread, namespace["read"])
        with contextlib.closing(held := hold.Hold()):
            held.add([id(vars(state))])
            state.total = "a stand-in"
            go.release(), has_waited.wait(PATIENCE)
            state.total = 1
    assert seen.result()[-1] == 1 and patiences == [thresholds.DEADLOCK_SECONDS]


def test_both_append_to_a_carried_list(rand, beside):
    def program(wrap):
        s = SimpleNamespace(log=[])
        x = due_for_capture(fast := wrap(lambda x: s.log.append("own") or x + 1), rand)
        beside(fast, x, lambda: s.log.append("other"))
        yield fast(x), s.log.count("own"), s.log.count("other")

    as_eager(program, replays=5)


@pytest.mark.parametrize("start", [_thread.start_new_thread, start_thread], ids=["raw", "usual"])
def test_a_worker_that_is_just_given_the_state(rand, monkeypatch, start):
    meter, jobs, results = Meter(rand), queue.SimpleQueue(), queue.SimpleQueue()
    before, wait, say = meter.report(), hold.Hold._wait, results.put

    def work(jobs, say):
        say("ready")
        say(jobs.get().report())

    start(work, (jobs, say))
    monkeypatch.setattr(hold.Hold, "_wait", lambda *args: say("held") or wait(*args))
    assert results.get() == "ready" and hold.has_other_threads()
    with contextlib.closing(held := hold.Hold()):
        held.add([id(vars(meter))])
        meter.count = "a stand-in"
        jobs.put(meter)
        assert results.get() == "held"
        meter.count = 0
    assert next(each for each in iter(results.get, None) if each != "held") == before


def test_a_thread_that_is_being_started(rand, monkeypatch):
    meter, results, usual = Meter(rand), queue.SimpleQueue(), hold._others
    before, wait, go = meter.report(), hold.Hold._wait, threading.Lock()
    thread = threading.Thread(target=lambda: go.acquire() and results.put(meter.report()))

    def start_late():
        found = usual()
        if threading._limbo.pop(thread, None):
            thread.start()
        return found

    go.acquire()
    threading._limbo[thread] = thread  # as `start` has left it, until the system runs it
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    monkeypatch.setattr(hold, "_others", start_late)
    monkeypatch.setattr(hold.Hold, "_wait", lambda *args: results.put("held") or wait(*args))
    with contextlib.closing(held := hold.Hold()):
        assert held.add([id(vars(meter))])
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


@pytest.mark.parametrize("is_related", [False, True])
def test_without_traps_it_waits_for_a_related_thread_to_end(rand, monkeypatch, is_related):
    monkeypatch.setattr(hold, "set_traps", lambda *_: False)

    def program(wrap):
        meter = Meter(rand)
        fast, other = wrap(meter.step), Bystander(meter.report if is_related else int)
        yield from ((fast(x), meter.total) for x in batches(rand))
        assert not isinstance(fast, ug.Graphed) or bool(fast.stats().replays) is not is_related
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


def test_a_dict_of_a_threads_variables_stays_whole():
    has_begun, go = threading.Event(), threading.Lock()

    def report(step):
        fields = vars()
        has_begun.set(), go.acquire()
        return fields["step"]

    go.acquire()
    with ThreadPoolExecutor(1) as pool, contextlib.closing(held := hold.Hold()):
        seen = pool.submit(report, 3)
        has_begun.wait(), held.add([id(held)]), go.release()
        assert seen.result(PATIENCE) == 3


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
    add_carried, holds = hold.Hold.add_carried, []

    def fail_second(self, slots, owners):
        holds.extend([self] * bool(slots))
        return add_carried(self, slots, owners) and not (slots and len(holds) == 2)

    def program(wrap):
        state, other = SimpleNamespace(calls=0), Bystander(int)

        def serve(x):
            state.calls += 1
            return x.sin()

        yield from map(wrap(serve), batches(rand, 12))
        yield state.calls, other.finish()

    monkeypatch.setattr(hold.Hold, "add_carried", fail_second)
    as_eager(program, replays=6)
    assert len(holds) > 2
