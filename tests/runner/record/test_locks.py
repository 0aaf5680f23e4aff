"""A function's locks and signals mean to other threads what they would in eager."""

import concurrent.futures
import itertools
import logging
import math
import queue
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, signed
from unigraph.runner import replays

pytestmark = pytest.mark.paths("native", "python")


def in_threads(function, count=8):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(torch.no_grad()(function), range(count)))


@pytest.fixture
def backend(device):
    """A thread has no backend chosen."""
    return ug.get_backend().name


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
@pytest.mark.parametrize("is_around_work", [False, True])
def test_a_locked_counter_in_eight_threads(rand, backend, kind, is_around_work):
    def program(wrap):
        state, lock, x = SimpleNamespace(calls=0, log=[], total=rand(4) * 0), kind(), rand(4)

        def serve(x):
            with lock:
                state.calls += 1
                state.log.append(state.calls)
                if is_around_work:
                    state.total.add_(1)
            return x.sin()

        fast = wrap(serve, backend=backend)
        yield in_threads(lambda _: [fast(x) for _ in range(30)])
        yield state.calls, state.log, state.total

    as_eager(program, replays=100)


def test_a_reporter_resets_the_counter_under_the_lock(rand, monkeypatch):
    monkeypatch.setattr(replays, "is_doubtful", lambda _: False)  # or a GPU's clock would decide

    def program(wrap):
        state, lock, done = SimpleNamespace(calls=0), threading.Lock(), threading.Event()

        @wrap
        def serve(x):
            lock.acquire()
            try:
                state.calls += 1
            finally:
                lock.release()
            return x.sin()

        def report():
            total = 0
            while not done.wait(1e-4):
                with lock:
                    total, state.calls = total + state.calls, 0
            return total

        yield [serve(x) for x in batches(rand, 10)]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            reported = pool.submit(report)
            try:
                yield [serve(x) for x in batches(rand, 400)]
            finally:
                done.set()
        yield reported.result() + state.calls

    as_eager(program, replays=300)


def refill(state):
    state.weight.fill_(1)


def replace(state):
    state.weight = torch.ones_like(state.weight)


def append(state):
    state.weight.fill_(1)
    state.terms.append(2.0)


def write_the_argument(state):
    state.weight.fill_(1)
    state.x.fill_(3)


@pytest.mark.parametrize("update", [refill, replace, append, write_the_argument])
def test_a_replay_waits_for_the_lock_and_sees_what_its_holder_did(rand, update):
    def program(wrap):
        state = SimpleNamespace(weight=rand(4), terms=[1.0], x=rand(4))
        lock, has_begun, x = threading.Lock(), threading.Event(), state.x

        @wrap
        def serve(x):
            with lock:
                return x + state.weight * sum(state.terms)

        def hold():
            with lock:
                state.weight.fill_(math.nan)
                has_begun.set()
                time.sleep(0.1)
                update(state)

        yield [serve(each) for each in batches(rand)]
        (thread := threading.Thread(target=hold)).start()
        has_begun.wait()
        yield serve(x), lock.locked()
        thread.join()

    as_eager(program, replays=5)


def test_a_call_that_finishes_eagerly_leaves_the_lock_once(rand):
    def program(wrap):
        state, lock = SimpleNamespace(calls=0, total=rand(4)), threading.Lock()

        @wrap
        def serve(x):
            with lock:
                state.calls += 1
                state.total.add_(x)
                if x.sum() < 0:
                    raise ValueError("negative")
            return -state.total if x[0] > 5 else state.total * 2

        given = [*signed(rand, "+" * 24 + "-" + "+" * 20), rand(4) * 0 + 9]
        for x in given:
            try:
                yield serve(x)
            except ValueError:
                yield lock.locked()
        yield state.calls, state.total, lock.locked()

    as_eager(program, replays=36)


def test_an_interrupt_leaves_the_lock(rand):
    lock, errors = threading.Lock(), queue.SimpleQueue()
    sink = SimpleNamespace(write=lambda _: errors.empty() or (_ for _ in ()).throw(errors.get()))

    @ug.graphed
    def serve(x):
        with lock:
            print(end="a", file=sink)
            return x.sin()

    assert all(torch.equal(serve(x), x.sin()) for x in batches(rand)) and serve.stats().replays
    errors.put(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        serve(rand(4))
    assert not lock.locked()


def test_threads_that_meet_in_the_function_do_not_wait_for_each_others_replays(rand, backend):
    def program(wrap):
        x, gate = rand(4), threading.Event()
        gate.set()

        def step(x):
            arrived.put(1)
            gate.wait(5)
            return x.sin()

        arrived, fast = queue.SimpleQueue(), wrap(step, backend=backend)
        yield [fast(x) for _ in range(8)]
        gate.clear()
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            results = [pool.submit(torch.no_grad()(fast), x) for _ in range(3)]
            count = sum(arrived.get(timeout=4) for _ in range(8 + 3))
            gate.set()
        yield count, [each.result() for each in results]

    as_eager(program, replays=5)


def test_a_result_is_stored_before_its_signal(rand):
    def program(wrap):
        state, ready, seen = SimpleNamespace(y=rand(4)), queue.Queue(), []

        def consume():
            while ready.get():
                seen.append(state.y.clone())
                ready.task_done()

        @wrap
        def step(x):
            state.y = x.sin()
            ready.put(True)
            ready.join()

        (thread := threading.Thread(target=consume)).start()
        for x in batches(rand, 12):
            step(x)
        ready.put(False)
        thread.join()
        yield seen

    as_eager(program, replays=0, fallback="silent")


def test_a_number_that_another_thread_often_sets_during_an_effect(rand):
    """The warm-ups do not show it, so replays stop at the effect until it reads the number anew."""

    def program(wrap):
        state, records = SimpleNamespace(calls=0), itertools.count()

        def reset():
            state.calls = 0

        def let_a_thread_in(record):
            if (at := next(records)) >= 16 and at % 8 == 0:
                (thread := threading.Thread(target=reset)).start()
                thread.join()

        log = logging.Logger("serve")
        log.addFilter(let_a_thread_in)

        @wrap
        def serve(x):
            state.calls += 1
            log.warning("call %d", state.calls)
            return x * state.calls

        yield from ((serve(x), state.calls) for x in batches(rand, 100))

    as_eager(program, replays=85)
