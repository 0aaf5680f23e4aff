"""Host calls beside shared objects, and calls that leave their path after one."""

import functools
import io
import json
import logging
import queue
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from twins import as_eager, batches, calls, exactly, mlp, replays, signed

FLIPS = "++++++++-++--+"


@replays(4)
def test_gradients_that_only_the_captured_path_drops(wrap, rand):
    out, model = io.StringIO(), mlp(rand)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @wrap
    def step(x):
        model(x).square().mean().backward()
        print("backward", file=out)
        if x.sum() > 0:
            optimizer.step()
            optimizer.zero_grad()

    def accumulate_and_step():
        for x in signed(rand, FLIPS):
            model(x).sum().backward()
            yield x

    yield from calls(step, accumulate_and_step(), list(model.parameters()))
    yield out.getvalue()


@replays(4)
def test_a_full_queue_refuses_an_array(wrap, rand):
    results = queue.Queue(9)

    @wrap
    def step(x, at):
        try:
            results.put_nowait({"at": at, "y": [x * 2]})
        except queue.Full:
            results.get()
        return x + 1

    yield from calls(step, ((rand(4), at) for at in range(16)))
    yield exactly(list(results.queue))


@replays(4)
def test_text_shows_a_nested_list_as_it_was(wrap, rand):
    out = io.StringIO()

    @wrap
    def step(x, at):
        stages = (["forward"],)
        line = json.dumps([at, stages])
        stages[0].append("backward")
        print(line, file=out)
        return x * 2

    yield from calls(step, ((rand(4), at) for at in range(10)))
    yield out.getvalue()


@pytest.mark.parametrize(
    ("shuffle", "kind"), [(random.shuffle, list), (np.random.shuffle, np.array)]
)
def test_a_shuffle_of_state_that_warm_ups_leave_in_order(rand, shuffle, kind):
    def program(wrap, seed):
        random.seed(seed), np.random.seed(seed)
        order = kind([1.0, 2.0])

        @wrap
        def step(x):
            shuffle(order)
            return x * float(order[0])

        yield from calls(step, batches(rand, 20), order)

    for seed in range(4):
        stats = as_eager(functools.partial(program, seed=seed), replays=0, fallback="silent")
        assert "it calls Random" in str(stats.reasons)


def logger_that_adds(out, describe):
    def add(record):
        record.msg += f" {describe()}"
        return True

    log, handler = logging.getLogger("test_host_call_edges"), logging.StreamHandler(out)
    log.handlers, log.propagate = [handler], False
    handler.addFilter(add)
    return log


@replays(4)
def test_a_log_filter_that_reads_gradients(wrap, rand):
    out, model = io.StringIO(), mlp(rand)
    log = logger_that_adds(out, lambda: model[0].bias.grad)

    @wrap
    def step(x):
        model(x).sum().backward()
        log.warning("gradient")
        model.zero_grad()

    yield from calls(step, batches(rand, 10))
    yield out.getvalue()


def test_a_log_filter_that_reads_a_rebound_array(rand):
    def program(wrap):
        out, state = io.StringIO(), SimpleNamespace(last=rand(4))
        log = logger_that_adds(out, lambda: state.last)

        @wrap
        def step(x):
            state.last = x * 2
            log.warning("last")

        yield from calls(step, batches(rand, 10))
        yield out.getvalue()

    as_eager(program, replays=None, fallback="silent")


def test_a_log_handler_that_counts_now_and_then(rand):
    def program(wrap):
        log, state = logger_that_adds(io.StringIO(), str), SimpleNamespace(alarms=0)

        class Alarms(logging.Handler):
            def emit(self, record):
                state.alarms += record.args[0] < 0

        log.addHandler(Alarms())

        @wrap
        def step(x):
            log.warning("%s", x.sum().item())
            return x * state.alarms

        yield from calls(step, signed(rand, FLIPS), state)

    as_eager(program, replays=4, fallback="silent")


def queues_twice(x, w):
    row = [1]
    w.queue.put(row)
    w.queue.put(row)


def queues_and_returns(x, w):
    w.queue.put(row := [1])
    return row


def queues_and_records(x, w):
    w.queue.put(row := [1])
    w.history.append(row)


def queues_and_extends(x, w):
    w.queue.put(row := [x * 2])
    row.append(x * 3)


def queues_and_fills(x, w):
    w.queue.put([counts := np.zeros(2)])
    counts[0] = 1


@pytest.mark.parametrize(
    "hand_over",
    [queues_twice, queues_and_returns, queues_and_records, queues_and_extends, queues_and_fills],
)
def test_what_a_queue_keeps_is_the_functions_own_object(rand, hand_over):
    def program(wrap):
        w, results = SimpleNamespace(queue=queue.Queue(), history=[]), []
        step = wrap(lambda x: (x + 1, hand_over(x, w)))
        for x in batches(rand, 10):
            results.append(step(x))
            w.queue.queue[-1].append("seen")
        yield exactly((results, w.history, list(w.queue.queue)))

    as_eager(program, replays=None, fallback="silent")


@replays(6)
def test_a_branch_after_a_draw_from_a_generator_of_the_state(wrap, rand):
    out, device = io.StringIO(), rand(1).device
    generator = torch.Generator(device).manual_seed(1)

    @wrap
    def step(x):
        noise = torch.rand(4, generator=generator, device=device)
        print("drawn", file=out)
        return noise if x.sum() > 0 else noise + torch.rand(4, generator=generator, device=device)

    yield from calls(step, signed(rand, FLIPS))
    yield out.getvalue()


@replays(6)
def test_a_branch_after_a_selection_that_has_been_freed(wrap, rand):
    out = io.StringIO()

    @wrap
    def step(x):
        total = x[x.abs() > 0].sum()
        print("selected", file=out)
        return total if x.sum() > 0 else total * 2

    yield from calls(step, signed(rand, FLIPS))
    yield out.getvalue()


def test_a_request_whose_sender_holds_its_reply(rand):
    def program(wrap):
        requests, replies = queue.Queue(), [{} for _ in range(10)]

        @wrap
        def step(x):
            factor, reply = requests.get()
            reply["done"] = True
            return x * factor

        for reply in replies:
            requests.put((1.5, reply))
            yield step(rand(4))
        yield exactly(replies)

    as_eager(program, replays=None, fallback="silent")


def test_a_number_that_a_worker_sets_before_it_answers(rand):
    def program(wrap):
        jobs, answers, state = queue.Queue(), queue.Queue(), SimpleNamespace(factor=0.0)
        busy = rand(300, 300)

        def serve():
            for job in iter(jobs.get, None):
                state.factor = job * 0.5
                answers.put(job)

        @wrap
        def step(x, at):
            jobs.put(at)
            work = busy @ busy @ busy  # the worker has its turn meanwhile
            answers.get()
            return x * state.factor, work.sum()

        (worker := threading.Thread(target=serve)).start()
        try:
            yield from (step(rand(4), at) for at in range(1, 20))
        finally:
            jobs.put(None)
            worker.join()

    as_eager(program, replays=8, fallback="silent")
