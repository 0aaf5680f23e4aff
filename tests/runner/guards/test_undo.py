"""A discarded capture undoes its own writes, and keeps those of threads and signal handlers."""

import collections
import contextlib
import heapq
import itertools
import logging
import operator
import signal
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, exactly, mlp
from unigraph.runner.guards.watch import Watch
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.static_inputs import StaticInputs
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.playback import Playback

pytestmark = pytest.mark.paths("native")


@contextlib.contextmanager
def idle_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set(), thread.join()


def on_a_thread(event):
    (thread := threading.Thread(target=event)).start()
    thread.join()


@pytest.fixture
def during(monkeypatch):
    """Gives a function that makes a call with an event in it. After an eager call, that follows.

    `place` is where: at a capture's first operator, after a watched function, or in a replay.
    """
    pending = []

    def add_event(kind, name):
        usual = getattr(kind, name)

        def with_event(self, *args):
            if pending and pending[0][0] is kind:
                pending.pop()[1]()
            return usual(self, *args)

        monkeypatch.setattr(kind, name, with_event)

    add_event(Executable, "finish")
    add_event(Watch, "close")
    add_event(StaticInputs, "in_place")
    add_event(Playback, "run")
    add_event(CheckedBreak, "_checked_call")
    operands = CallObserver.operands

    def in_capture(self, arrays):
        if self.capturing and pending and pending[0][0] is CallObserver:
            with watches[-1].monitor.paused():
                pending.pop()[1]()
        return operands(self, arrays)

    watches, start = [], Watch.__init__
    monkeypatch.setattr(Watch, "__init__", lambda *args: watches.append(args[0]) or start(*args))

    def call(fast, x, event, place=CallObserver):
        if place is CallObserver:  # a capture with a break would guard this hook's own state
            monkeypatch.setattr(CallObserver, "operands", in_capture)
        pending.append((place, event))
        with idle_thread():
            fast(x)
        assert not (pending and isinstance(fast, ug.Graphed)), "the event did not come"
        if pending:
            pending.pop()[1]()

    return call


class Slotted:
    __slots__ = ("gain",)


def shared_state(rand):
    level, slotted, model = 1.0, Slotted(), mlp(rand)
    slotted.gain = 1.0
    s = SimpleNamespace(gain=1.0, table={"gain": 1.0}, items=[1.0], tags=set(), host=np.ones(2))
    s.__dict__.update(slotted=slotted, model=model, flag=threading.Event(), weight=rand(4))

    def set_level():
        nonlocal level
        level = 2.0

    def step(x):
        out = {"x": x}
        out["y"] = model(x) * s.gain * s.table["gain"] * sum(s.items) * slotted.gain * level
        out["y"] = out["y"] + len(s.tags) + float(s.host[0]) + s.flag.is_set() + s.weight
        return out["y"] + len(s.table) + model.training

    s.set_level = set_level
    return s, step


EVENTS = {
    "attribute": lambda s: setattr(s, "gain", 2.0),
    "item": lambda s: s.table.update(gain=2.0),
    "new key": lambda s: s.table.update(other=2.0),
    "list": lambda s: s.items.append(2.0),
    "set": lambda s: s.tags.add("new"),
    "host array": lambda s: s.host.fill(2),
    "slot": lambda s: setattr(s.slotted, "gain", 2.0),
    "closure": lambda s: s.set_level(),
    "event": lambda s: s.flag.set(),
    "eval": lambda s: s.model.eval(),
    "moved array": lambda s: setattr(s.weight, "data", s.weight.data[:1]),
}


@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
def test_another_threads_write_is_kept(rand, during, event):
    def program(wrap):
        s, step = shared_state(rand)
        fast = wrap(step)
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: event(s)))
        yield from map(fast, batches(rand))

    as_eager(program, replays=5)


def writing_alike(step):
    """Add writes like those of `EVENTS`, to objects that the call makes."""

    def scribble(table, items, tags, host, other):
        table[str(len(table))], other.gain, other.training = 1, 2.0, False
        table.update(gain=2.0), items.append(2.0), tags.add("new"), host.fill(np.sqrt(2))

    return lambda x: scribble({}, [], set(), np.ones(2), SimpleNamespace()) or step(x)


@pytest.mark.parametrize("name", EVENTS)
def test_it_is_kept_though_the_code_could_have_made_it(rand, during, name):
    def program(wrap):
        s, step = shared_state(rand)
        fast = wrap(writing_alike(step))
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: EVENTS[name](s)))
        yield from map(fast, batches(rand))

    as_eager(program, replays=5)


def test_it_is_kept_beside_another_librarys_c_code(rand, during):
    escape = pytest.importorskip("markupsafe._speedups")._escape_inner

    def program(wrap):
        s = SimpleNamespace(gain=1.0)
        fast = wrap(lambda x: x * s.gain * len(escape("<")))
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: setattr(s, "gain", 2.0)))
        yield from map(fast, batches(rand))

    # A rehearsal runs all such calls eagerly, and a GPU does if it cannot check for stray work.
    as_eager(program, replays=None, fallback="silent")


def test_it_is_kept_while_an_operator_works_in_place(rand, during):
    def program(wrap):
        items = [1.0]

        def step(x):
            x += len(items)
            return x

        fast = wrap(step)
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: items.append(1.0)))
        yield from map(fast, batches(rand))

    as_eager(program, replays=5)


def test_a_loggers_level_that_another_thread_sets(rand, during):
    def program(wrap):
        (log := logging.getLogger("test_undo")).setLevel(logging.ERROR)
        fast = wrap(lambda x: x * log.isEnabledFor(logging.INFO))
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: log.setLevel(logging.INFO)))
        yield from map(fast, batches(rand))

    as_eager(program, replays=5)


def count_in_table(s, who):
    s.table["calls"] += 1


def count_in_array(s, who):
    s.host[who] += 1


SHARED_WRITES = {
    "counter": count_in_table,
    "list": lambda s, who: s.items.append(who),
    "deque": lambda s, who: s.queue.append(who),
    "set": lambda s, who: s.tags.add(who),
    "keys": lambda s, who: s.table.setdefault(who, len(s.host)),
    "defaults": lambda s, who: s.groups[who],
    "host array": count_in_array,
}


@pytest.mark.parametrize("place", [CallObserver, Watch], ids=["theirs first", "own first"])
@pytest.mark.parametrize("write", SHARED_WRITES.values(), ids=SHARED_WRITES)
def test_both_make_the_same_write(rand, during, write, place):
    def program(wrap):
        s = SimpleNamespace(table={"calls": 0}, items=[], tags=set(), host=np.zeros(2))
        s.queue, s.groups = collections.deque(), collections.defaultdict(int)
        fast = wrap(lambda x: (x + 1, write(s, 0))[0])
        during(fast, rand(4), lambda: on_a_thread(lambda: write(s, 1)), place)
        yield repr([sorted(map(str, each)) for each in vars(s).values()] + [s.table["calls"]])

    as_eager(program, replays=None, warmup=0, fallback="silent")


@pytest.mark.parametrize("is_first", [False, True], ids=["theirs first", "own first"])
def test_both_count_in_a_carried_slot(rand, during, is_first):
    def program(wrap):
        s = SimpleNamespace(count=0)
        fast = wrap(lambda x: (is_first and counting(s), x + 1, is_first or counting(s))[1])
        yield from map(fast, batches(rand))
        fast(rand(5))
        during(fast, rand(5), lambda: on_a_thread(lambda: counting(s)))
        yield from ((fast(rand(5)), s.count) for _ in range(4))

    as_eager(program, replays=5)


def test_a_count_between_the_calls_start_and_its_capture(rand, during):
    def program(wrap):
        s = SimpleNamespace(count=0)
        fast = wrap(lambda x: (x + 1, counting(s))[0])
        yield from map(fast, batches(rand))
        fast(rand(5))
        during(fast, rand(5), lambda: on_a_thread(lambda: counting(s)), StaticInputs)
        yield from ((fast(rand(5)), s.count) for _ in range(4))

    as_eager(program, replays=5)


def test_a_carried_array_that_another_thread_resets(rand, during):
    s, fresh = SimpleNamespace(h=rand(4)), rand(4)
    fast = ug.graphed(lambda x: setattr(s, "h", s.h + x.sum()))
    for x in batches(rand):
        fast(x)
    fast(rand(5))
    during(fast, x := rand(5), lambda: on_a_thread(lambda: setattr(s, "h", fresh)))
    expected, before = fresh + x.sum(), fast.stats().replays
    for x in [rand(5) for _ in range(4)]:
        fast(x)
        assert torch.equal(s.h, expected := expected + x.sum())
    assert fast.stats().replays > before


def test_writes_around_a_stop_happen_once_beside_a_thread(rand):
    def program(wrap):
        s = SimpleNamespace(depth=0, stack=[], last=4)

        def step(x):
            s.depth += 1
            s.stack.append(1)
            try:
                return x + 1 if len(x) == 4 else x - 1
            finally:
                s.depth -= 1
                s.stack.pop()

        fast = wrap(step)
        with idle_thread():
            yield from ((fast(rand(n)), s.depth, s.stack) for n in (4, 4, 4, 5, 5, 5, 5))

    as_eager(program, replays=3)


def test_compiled_code_writes_once_beside_a_thread(rand):
    def program(wrap):
        s = Holder()
        s.h = rand(4)

        @torch.compile(backend="eager")
        def step(x):
            s.h = s.h + x

        fast = wrap(step)
        with idle_thread():
            yield from ((fast(x), s.h) for x in batches(rand, 12))

    as_eager(program, replays=3)


def test_another_threads_gradient_is_kept(rand, during):
    def program(wrap):
        model, gradient = mlp(rand), rand(4)
        fast = wrap(lambda x: model(x))
        fast(rand(4))
        during(fast, rand(4), lambda: on_a_thread(lambda: setattr(model[0].bias, "grad", gradient)))
        yield from map(fast, batches(rand))
        yield model[0].bias.grad

    as_eager(program, replays=5)


def aliased(s, x):
    table = s.tables[0]
    table[len(table)] = 1


class Holder:
    def __init__(self):
        self._log = []

    log = property(lambda self: self._log)


OWN_WRITES = {
    "attribute": lambda s, x: setattr(s, "count", s.count + 1),
    "computed attribute": lambda s, x: setattr(s, f"n{len(vars(s))}", 1),
    "new key": lambda s, x: s.table.setdefault(len(s.table), 1),
    "removed key": lambda s, x: s.table.pop("a", None) and s.table.update(b=s.table["b"] + 1),
    "order": lambda s, x: s.ordered.move_to_end(next(iter(s.ordered))),
    "alias": aliased,
    "property": lambda s, x: s.holder.log.append(1),
    "bound method": lambda s, x: s.push(1),
    "unbound method": lambda s, x: list.append(s.items, 1),
    "function": lambda s, x: heapq.heappush(s.items, 1),
    "default": lambda s, x: s.groups[len(s.groups)],
    "host array": lambda s, x: np.add(s.host, 1, out=s.host),
    "ufunc": lambda s, x: np.add(s.host, 1, s.host),
    "partial": lambda s, x: s.put(len(s.table), 1),
    "looked-up method": lambda s, x: getattr(s.items, "append")(1),  # noqa: B009
    "keyword": lambda s, x: SimpleNamespace(tables=s.items).tables.append(1),
}


@pytest.mark.parametrize("write", OWN_WRITES.values(), ids=OWN_WRITES)
def test_its_own_write_happens_once_beside_a_thread(rand, write):
    def program(wrap):
        s = SimpleNamespace(count=0, table={"a": 1, "b": 1}, tables=[{}], items=[], host=np.ones(2))
        s.ordered, s.groups = collections.OrderedDict(a=1, b=2), collections.defaultdict(int)
        s.holder, s.push, s.put = Holder(), s.items.append, partial(operator.setitem, s.table)
        fast = wrap(lambda x: (write(s, x), x + 1)[1])
        with idle_thread():
            for x in batches(rand, 3):
                fast(x)
                yield exactly(
                    (vars(s) | {"holder": s.holder.log, "push": None, "put": None}).copy()
                )

    as_eager(program, replays=None, warmup=0, fallback="silent")


def test_both_write_to_one_dict(rand, during):
    def program(wrap):
        table = {"calls": 0, "gain": 1.0}

        def step(x):
            table["calls"] += 1
            return x * 2

        during(wrap(step), rand(4), lambda: on_a_thread(lambda: table.update(gain=2.0)), Watch)
        yield exactly(table)

    as_eager(program, replays=None, warmup=0, fallback="silent")


@pytest.mark.parametrize("place", [CallObserver, Executable], ids=["capture", "replay"])
def test_a_carried_number_that_another_thread_sets(rand, during, place):
    def program(wrap):
        s = SimpleNamespace(gain=1.0)
        fast = wrap(lambda x: x * s.gain)
        for at, x in enumerate(batches(rand, 12)):
            s.gain = at + 0.5
            yield fast(x)
        fast(rand(5))
        during(fast, rand(5), lambda: on_a_thread(lambda: setattr(s, "gain", -1.0)), place)
        yield from (fast(rand(5)) for _ in range(4))

    as_eager(program, replays=8)


def counting(s):
    s.count += 1


COUNTERS = {
    "added to": (counting, 1),
    "reset": (lambda s: setattr(s, "count", 0), 1),
    "given another type": (lambda s: setattr(s, "count", 0.5), 0),
}


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize(("event", "counted"), COUNTERS.values(), ids=COUNTERS)
def test_a_counter_that_another_thread_sets_in_a_replay(rand, during, event, counted):
    s = SimpleNamespace(count=0)
    fast = ug.graphed(lambda x: (counting(s), x + 1)[1])
    for x in batches(rand, 12):
        fast(x)
    expected, before = SimpleNamespace(count=12), fast.stats().replays
    event(expected)
    during(fast, rand(4), lambda: on_a_thread(lambda: event(s)), Executable)
    assert (s.count, fast.stats().replays) == (expected.count + counted, before + 1)


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("stops", [False, True], ids=["", "stops"])
@pytest.mark.parametrize("place", [Playback, CheckedBreak, Executable], ids=["start", "in", "end"])
def test_a_counter_that_another_thread_sets_around_a_break(rand, during, place, stops):
    def program(wrap):
        s, sizes = SimpleNamespace(count=0), itertools.chain([2] * 12, [2 + stops], [2] * 4)
        head = ug.eager(lambda x: x[: next(sizes)].clone())
        fast = wrap(lambda x: (counting(s), head(x + 1).sum(), counting(s))[1])
        yield from map(fast, batches(rand, 12))
        where = Playback if stops and place is Executable else place  # it has no end
        during(fast, rand(4), lambda: on_a_thread(lambda: counting(s)), where)
        yield from ((fast(x), s.count) for x in batches(rand, 4))

    as_eager(program, replays=10, fallback="silent")


def test_two_functions_count_in_one_closure(rand, during):
    def program(wrap):
        calls = 0

        def step(x):
            nonlocal calls
            calls += 1
            return x + 1

        one, other, x = wrap(step), wrap(step), rand(4)
        yield from ((one(x), other(x)) for _ in range(12))
        during(one, x, lambda: on_a_thread(lambda: step(x)), Executable)
        yield other(x), calls

    as_eager(program, replays=6)


def test_a_scheduler_steps_beside_a_thread(rand):
    def program(wrap):
        model = mlp(rand)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step(), schedule.step()
            return schedule.state_dict()

        with idle_thread(), torch.enable_grad():
            yield from map(exactly, map(wrap(step), batches(rand, 12)))
        yield from model.parameters()

    as_eager(program, replays=3)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_signal_handler_waits_for_the_capture(rand, during, number):
    def program(wrap):
        s, total = SimpleNamespace(signals=0), rand(4)

        def handler(*_):
            s.signals += 1
            total.add_(1)

        fast, usual = wrap(lambda x: x * s.signals), signal.signal(number, handler)
        try:
            fast(rand(4))
            during(fast, rand(4), lambda: signal.raise_signal(number))
            assert signal.getsignal(number) is handler
        finally:
            signal.signal(number, usual)
        yield from ((fast(x), s.signals, total.clone()) for x in batches(rand))

    as_eager(program, replays=5)


def test_a_signal_handlers_exception_comes_through(rand, during):
    def handler(*_):
        raise TimeoutError

    fast, usual, x = ug.graphed(torch.sin), signal.signal(signal.SIGUSR1, handler), rand(4)
    try:
        fast(x)
        with pytest.raises(TimeoutError):
            during(fast, x, lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert all(torch.equal(fast(x), x.sin()) for _ in range(3)) and fast.stats().replays
