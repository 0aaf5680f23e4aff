"""A thread that C code has made waits for a capture like any other, unless it works for that."""

import contextlib
import copy
import ctypes
import operator
import os
import queue
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import unigraph as ug
from twins import batches, exactly, mlp, unseen
from unigraph.runner.guards import hold, walk
from unigraph.runner.policy import thresholds
from unigraph.runner.record import checks
from unigraph.runner.record.observer import CallObserver

pytestmark = [
    pytest.mark.paths("native"),
    pytest.mark.usefixtures("no_older_threads"),
    pytest.mark.skipif(sys.platform != "linux", reason="names its threads"),
]

PATIENCE = 30  # seconds, which only a failing test waits for
libc = ctypes.CDLL(None)


class Foreign:
    """A thread of the C library's, which calls Python once. It has its name from its creator."""

    def __init__(self, work, name=b"callbacks"):
        self._work, self._id = ctypes.CFUNCTYPE(None)(work), ctypes.c_ulong()
        libc.prctl(16, own := ctypes.create_string_buffer(16))
        # All in one step that keeps the GIL, so that no thread finds the creator renamed.
        rename, create = partial((held := ctypes.PyDLL(None)).prctl, 15), held.pthread_create
        start = partial(create, ctypes.byref(self._id), None, self._work, None)
        assert not any(map(operator.call, [partial(rename, name), start, partial(rename, own)]))

    def join(self):
        assert not libc.pthread_join(self._id, None)


@pytest.fixture(autouse=True)
def with_pytorch():
    """Load PyTorch's semantics, as any graphed call has done by the time of its capture."""
    assert ug.get_backend("cpu").semantics.autograd


@pytest.fixture(autouse=True)
def without_ended_threads(monkeypatch):
    """`threading` goes on counting any thread of C's that has captured, as in an earlier test."""
    monkeypatch.setattr(walk, "has_other_threads", lambda: bool(hold._others()))


@pytest.fixture
def news(monkeypatch):
    """Gives a queue that gets "held" whenever a thread begins to wait."""
    news, wait = queue.SimpleQueue(), hold.Hold._wait
    monkeypatch.setattr(hold.Hold, "_wait", lambda *a, **k: news.put("held") or wait(*a, **k))
    monkeypatch.setattr(thresholds, "HELPER_SECONDS", 0.0)
    return news


@contextlib.contextmanager
def holding():
    with hold.Hold().closed_after("A test") as held:
        assert held.begin(PATIENCE)
        yield held


def in_framework(name, wait):
    """Call `wait`, which is written in C, from a function that passes for PyTorch's own."""
    exec(f"def {name}(): return wait()", namespace := {"__name__": "torch.autograd", "wait": wait})
    return namespace[name]()


def pause():
    """Return a wait that outlasts several of a held thread's looks at the holder."""
    (lock := threading.Lock()).acquire()
    return partial(lock.acquire, timeout=0.1)


def reading(state, seen):
    yield seen.append(state.total)


ENTRIES = {
    "function": lambda state, seen: lambda: seen.append(state.total),
    "generator": lambda state, seen: reading(state, seen).__next__,
}


@pytest.mark.parametrize("call", ["backward", "synchronize"])
@pytest.mark.parametrize("name", [b"callbacks", b"pt_gloo_runloop"])
@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_it_waits_through_a_long_call(news, entry, name, call):
    state, seen = SimpleNamespace(total=1), []
    with holding():
        state.total = "a stand-in"
        thread = Foreign(entry(state, seen), name)
        news.get(timeout=PATIENCE), in_framework(call, pause())
        state.total = 1
    thread.join()
    assert seen == [1]


@pytest.mark.parametrize("is_dynamo_first", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_it_waits_beside_dynamo(news, is_dynamo_first, is_nested):
    """Dynamo has Python's frame evaluator while a compiled function runs."""
    state, seen, graphs = SimpleNamespace(total=1), [], []

    def compiled(work):
        torch._dynamo.reset()
        outside = torch.compiler.disable(work, recursive=False)
        backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
        torch.compile(lambda x: (x.sin(), outside()), backend=backend)(torch.ones(1))

    compiled(lambda: None)  # its imports
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: thread.join())
        begin = torch.compiler.disable(lambda: stack.enter_context(holding()))
        compiled(lambda: begin()) if is_dynamo_first else begin()
        if is_nested:
            compiled(lambda: None)
        state.total = "a stand-in"
        thread = Foreign(ENTRIES["function"](state, seen))
        news.get(timeout=PATIENCE)
        state.total = 1
    compiled(lambda: None)
    assert seen == [1] and len(graphs) == 2 + is_dynamo_first + is_nested


@pytest.mark.parametrize("call", ["backward", "synchronize"])
def test_autograds_thread_serves_the_call_that_the_holder_is_in(monkeypatch, call):
    """A backward does not have to last for that."""
    monkeypatch.setattr(thresholds, "HELPER_SECONDS", 1e9 if call == "backward" else 0.0)
    (done := threading.Lock()).acquire()
    with holding():
        thread = Foreign(lambda: done.release(), b"pt_autograd_0")
        assert in_framework(call, partial(done.acquire, timeout=PATIENCE))
    thread.join()


def test_autograds_thread_is_told_by_its_name_on_a_gpu(gpu):
    x, names = torch.ones(1, device=gpu, requires_grad=True), []
    x.register_hook(lambda _: libc.prctl(16, names[0]) or None)
    names.append(ctypes.create_string_buffer(16))
    with torch.enable_grad():
        x.sum().backward()
    assert names[0].value.startswith(b"pt_autograd")


@contextlib.contextmanager
def other_backward():
    """Have another thread wait for the engine, until the lock that this gives is released."""
    (done := threading.Lock()).acquire()
    (caller := threading.Thread(target=in_framework, args=("backward", done.acquire))).start()
    while sys._current_frames()[caller.ident].f_code.co_name != "backward":
        os.sched_yield()
    yield done
    caller.join()


def test_a_hook_of_another_threads_backward_waits_through_a_long_call(news):
    state, seen = SimpleNamespace(total=1), []
    with other_backward() as done, holding():
        state.total = "a stand-in"
        thread = Foreign(lambda: seen.append(state.total) or done.release(), b"pt_autograd_0")
        news.get(timeout=PATIENCE), in_framework("synchronize", pause())
        state.total = 1
    thread.join()
    assert seen == [1]


def test_that_hook_takes_the_writes_back_before_a_backward_of_the_holders():
    state, seen = SimpleNamespace(total=1), []
    with other_backward() as done, hold.Hold().closed_after("A test") as held:
        assert held.begin(PATIENCE, is_logged=True)
        held.take_back = lambda: setattr(state, "total", 1) or True
        state.total = "a stand-in"
        (served := threading.Lock()).acquire()
        thread = Foreign(
            lambda: seen.append(state.total) or done.release() or served.release(), b"pt_autograd_0"
        )
        assert in_framework("backward", partial(served.acquire, timeout=PATIENCE))
    thread.join()
    assert seen == [1] and held.has_given_way


def test_that_hook_goes_on_while_the_holder_awaits_its_backward(monkeypatch):
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", PATIENCE)
    with other_backward() as done, holding() as held:
        thread = Foreign(lambda: done.release(), b"pt_autograd_0")
        assert held.await_operators()
    thread.join()


def test_autograds_thread_for_another_device_waits_for_a_captured_backward(news):
    state, seen, others = SimpleNamespace(total=1), [], []

    def node():
        with holding():
            state.total = "a stand-in"
            others.append(Foreign(lambda: seen.append(state.total), b"pt_autograd_1"))
            news.get(timeout=PATIENCE), in_framework("backward", pause())
            state.total = 1

    Foreign(node, b"pt_autograd_0").join(), others[0].join()
    assert seen == [1]


def sine(x):
    return x.sin()


def forked_sine(x):
    return torch.jit.wait(torch.jit.fork(sine, x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_thread_that_has_inherited_the_holders_mode_serves_it(choose):
    choose("cpu")
    scripted, x = torch.jit.script(forked_sine), torch.ones(4)
    with holding() as held, ug.get_backend().semantics.watch(CallObserver()):
        assert torch.equal(scripted(x), x.sin()) and held._helpers


class Meter:
    def __init__(self, rand):
        self.total, self.table, self.log = rand(4), {"calls": 0}, []

    def step(self, x):
        self.total = self.total + x.sum()
        self.table["calls"] = self.table["calls"] + 1
        return x + 1

    def report(self):
        return exactly(self.total)


def waiting_for(work):
    """Return a call into C that runs `work` on a new thread, and waits for that."""
    callback, thread = ctypes.CFUNCTYPE(None)(work), ctypes.c_ulong()
    start = partial(libc.pthread_create, ctypes.byref(thread), None, callback, None)
    steps = [start, partial(libc.pthread_join, thread, None)]
    return eval(
        "lambda: [*map(call, steps)]",
        {"__name__": "_pytest.own", "call": operator.call, "steps": steps},
    )


@contextlib.contextmanager
def maybe_beside_a_thread(is_alone):
    (thread := threading.Thread(target=(is_over := threading.Event()).wait)).start()
    if is_alone:
        is_over.set(), thread.join()
    try:
        yield
    finally:
        is_over.set(), thread.join()


@pytest.mark.parametrize("is_alone", [False, True], ids=["beside a thread", "alone"])
@pytest.mark.parametrize("order", ["wait step", "step wait", "step wait step wait step"])
def test_a_capture_that_waits_for_it_gives_way(rand, monkeypatch, is_alone, order):
    monkeypatch.setattr(thresholds, "CALLBACK_SECONDS", 0.02)
    meter, seen, parts = Meter(rand), [], order.split()

    def work():
        seen.append((meter.total, len(meter.log) % len(parts)))
        meter.table["calls"] += 100

    wait = unseen(waiting_for(work))

    def step(x):
        for part in parts:
            meter.log.append(part)
            meter.step(x) if part == "step" else ug.is_current_stream_capturing() and wait()
        return x + 1

    fast, twin, before = ug.graphed(step), copy.deepcopy(meter), []
    with maybe_beside_a_thread(is_alone), pytest.warns(ug.UnigraphWarning, match="waited for"):
        for x in batches(rand, 12):
            before.append((twin.report(), 0))
            fast(x), [twin.step(x) for _ in range(parts.count("step"))]
    assert len(seen) >= parts.count("wait")
    assert {(exactly(total), extra) for total, extra in seen} <= set(before)
    assert (meter.report(), meter.log) == (twin.report(), parts * 12)
    assert meter.table["calls"] == twin.table["calls"] + 100 * len(seen)


def test_so_does_one_that_waits_for_it_after_the_function(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "CALLBACK_SECONDS", 0.02)
    state, check = SimpleNamespace(scale=1), checks.require_self_contained
    wait = waiting_for(lambda: setattr(state, "scale", 2))
    monkeypatch.setattr(checks, "require_self_contained", lambda each: (wait(), check(each)))
    fast, x = ug.graphed(lambda x: x * state.scale), rand(4)
    with pytest.warns(ug.UnigraphWarning, match="waited for"):
        results = [fast(x) for _ in range(3)]
    assert exactly(results) == exactly([x, x * 2, x * 2])


def test_a_capture_of_gradients_that_waits_for_it_raises(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "CALLBACK_SECONDS", 0.0)
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.05)
    model, wait = mlp(rand), unseen(waiting_for(lambda: None))

    @ug.graphed
    def step(x):
        ug.is_current_stream_capturing() and wait()
        model(x).sum().backward()

    with torch.enable_grad(), pytest.raises(ug.CaptureError, match="could not keep other threads"):
        list(map(step, batches(rand, 12)))
