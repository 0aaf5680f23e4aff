"""Calls that count, rebind an array, or add to a list."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager, batches, calls, exactly, falls_back, freeze, replays, signed, unseen
from unigraph.runner.policy import thresholds

pytestmark = pytest.mark.paths("native")

# Counters


@replays(24)
def test_alternating_paths_that_each_read(wrap, rand):
    state = SimpleNamespace(calls=0)

    def step(x):
        state.calls += 1
        if state.calls % 2:
            return x.sum().item()
        return x.max().item()

    yield from calls(wrap(step, fallback="silent"), batches(rand, 36), state)


@pytest.mark.paths("native", "parallel")
@replays(30)
def test_every_tenth_call_takes_another_path(wrap, rand):
    class Model(nn.Module):
        def forward(self, x):
            self.calls += 1
            return x * self.calls if self.calls % 10 == 0 else x + 1

    model = Model()
    model.calls = 0
    fast = wrap(model)
    for x in batches(rand, 41):
        yield exactly((fast(x), model.calls))


@pytest.mark.paths("native", "python", "parallel")
@pytest.mark.parametrize("options", [{}, {"verify": 1}, {"outputs": "borrowed"}], ids=str)
def test_a_counter_a_total_a_log_and_a_hidden_state(rand, options):
    def program(wrap):
        state, steps = SimpleNamespace(totals={"loss": 0.0}, log=[], hidden=rand(4)), 0

        def step(x):
            nonlocal steps
            steps += 1
            state.hidden = state.hidden.tanh() + x.sin() / steps
            state.totals["loss"] += state.hidden.sum().item()
            state.log.append((steps, state.hidden))
            return state.hidden * 2

        return calls(wrap(step), batches(rand, 10), state)

    assert as_eager(program, replays=6, **options).captures == 1


def counting(wrap, state, **options):
    def step(x):
        state.calls += 1
        state.log.append(state.calls)
        return x * state.calls

    return wrap(step, **options)


@pytest.mark.parametrize("value", [100, 0.5, True, None, "missing"])
def test_the_caller_sets_the_counter(rand, value):
    def program(wrap):
        state = SimpleNamespace(calls=0, log=[])
        fast = counting(wrap, state)
        yield from calls(fast, batches(rand), state)
        delattr(state, "calls") if value == "missing" else setattr(state, "calls", value)
        yield from calls(fast, batches(rand, 3), state)
        state.calls = 0
        yield from calls(fast, batches(rand, 3), state)

    as_eager(program, replays=7, fallback="silent")


@replays(12)
def test_freezing_keeps_the_mutations(wrap, rand):
    state = SimpleNamespace(calls=0, log=[])
    fast = counting(wrap, state)
    yield from calls(fast, batches(rand), state)
    freeze(fast)
    yield from calls(fast, batches(rand), state)


@replays(12)
def test_a_function_that_counts_is_also_called_inline(wrap, rand):
    state = SimpleNamespace(calls=0, log=[])
    outer, inner = wrap(lambda x: inner(x) + 1), counting(wrap, state)
    for x in batches(rand, 16):
        yield exactly((outer(x), inner(x), state))


@replays(10)
def test_an_error_between_two_mutations(wrap, rand):
    state = SimpleNamespace(before=0, after=0, log=[])

    def step(x):
        state.before += 1
        state.log.append(x * 2)
        if x.sum() < 0:
            raise ValueError(state.before)
        state.after += 1
        return x + 1

    yield from calls(wrap(step), signed(rand, "++++++++-++--+++++"), state)


@replays(10)
def test_the_best_value_so_far(wrap, rand):
    state = SimpleNamespace(best=0.0, calls=0)

    def step(x):
        state.calls += 1
        state.best = max(state.best, x.sum().item())

    yield from calls(wrap(step), batches(rand, 24), state)


def test_threads_lose_no_count(rand):
    def program(wrap):
        state, x = SimpleNamespace(calls=0), rand(4)

        def step(x):
            state.calls += 1
            return x * 2

        def work(count=200):
            with torch.no_grad():
                for _ in range(count):
                    fast(x)

        fast = wrap(step, fallback="raise")  # so that it is not timed against eager
        work(8)
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        yield state.calls

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        as_eager(program, replays=500)
    finally:
        sys.setswitchinterval(interval)


# Rebound arrays


@replays(20)
def test_a_decoders_tail(wrap, rand):
    decoder = SimpleNamespace(tail=None)

    def decode(x):
        x = x if decoder.tail is None else torch.cat([decoder.tail, x], -1)
        decoder.tail = x[..., -4:]
        return x.cumsum(-1)

    fast = wrap(decode)
    for _ in range(4):
        yield from calls(fast, (rand(2, 6) for _ in range(8)), decoder)
        decoder.tail = None


@replays(6)
def test_earlier_arrays_keep_their_values(wrap, rand):
    state, kept = SimpleNamespace(pair=(rand(4), rand(4))), []

    def step(x):
        state.pair = state.pair[1].add_(1), state.pair[0] + x

    for each in calls(wrap(step, outputs="borrowed"), batches(rand, 10), state, kept):
        kept.append(state.pair)
        yield each


@replays(6)
def test_a_result_is_the_array_that_was_stored(wrap, rand):
    state = SimpleNamespace(hidden=rand(4), last=rand(4), log=[])

    def step(x):
        state.hidden, state.last = state.hidden + x, x
        state.log.append(state.hidden)
        return state.hidden

    fast = wrap(step)
    for x in batches(rand, 10):
        yield fast(x) is state.hidden is state.log[-1], state.last is x


@replays(6)
def test_a_rebound_buffer(wrap, rand):
    model = nn.Module()
    model.register_buffer("mean", rand(4))
    fast = wrap(lambda x: setattr(model, "mean", model.mean * 0.9 + x * 0.1))
    for x in batches(rand, 10):
        yield exactly((fast(x), model.state_dict()))


@replays(8)
def test_the_place_comes_to_hold_other_state(wrap, rand):
    state = SimpleNamespace(hidden=rand(4), total=rand(4))

    def step(x):
        state.total.add_(1)
        state.hidden = state.hidden + x

    fast = wrap(step)
    yield from calls(fast, batches(rand), state)
    state.hidden = state.total
    yield from calls(fast, batches(rand), state)


@replays(4)
def test_a_rebound_array_keeps_its_history(wrap, rand):
    state, weight = SimpleNamespace(hidden=rand(4)), nn.Parameter(rand(4))

    def step(x):
        state.hidden = (state.hidden.detach() + x * weight).tanh()
        return x + 1

    fast = wrap(step, fallback="silent")
    for x in batches(rand, 12):
        fast(x)
        state.hidden.sum().backward()
        yield weight.grad


@replays(4)
def test_an_appended_array_keeps_its_history(wrap, rand):
    losses, weight = [], nn.Parameter(rand(4))
    fast = wrap(lambda x: losses.append((x * weight).sin().sum()), fallback="silent")
    for x in batches(rand, 12):
        fast(x)
        losses[-1].backward()
        yield weight.grad


@falls_back("each call changes state")
def test_an_array_that_grows(wrap, rand):
    state = SimpleNamespace(keys=rand(4))
    fast = wrap(lambda x: setattr(state, "keys", torch.cat([state.keys, x])))
    yield from calls(fast, batches(rand), state)


# Lists


@replays(12)
def test_the_caller_empties_or_replaces_the_list(wrap, rand):
    state = SimpleNamespace(calls=0, log=[])
    fast, first = counting(wrap, state), state.log
    yield from calls(fast, batches(rand), state)
    state.log.clear()
    yield from calls(fast, batches(rand, 4), state)
    state.log = []
    yield from calls(fast, batches(rand, 4), state, first)


@replays(6)
def test_each_record_is_new(wrap, rand):
    log = []
    fast = wrap(lambda x: log.append({"loss": x.sum().item(), "notes": []}))
    for each in calls(fast, batches(rand, 10), log):
        log[-1]["notes"].append(len(log))
        yield each


@replays(6)
def test_an_argument_that_is_appended_is_the_callers(wrap, rand):
    log = []
    fast = wrap(lambda batch: log.append(batch) or batch["x"] * 2)
    for x in batches(rand, 10):
        fast(batch := {"x": x})
        yield log[-1] is batch


@replays(6)
def test_two_places_come_to_share_a_list(wrap, rand):
    state = SimpleNamespace(first=[], second=[])

    def step(x):
        state.first.append(1)
        state.second += [2, x * 2]

    fast = wrap(step)
    yield from calls(fast, batches(rand), state)
    state.second = state.first
    yield from calls(fast, batches(rand), state)


@replays(20)
def test_a_list_that_one_path_reads(wrap, rand):
    state = SimpleNamespace(calls=0, losses=[])

    def step(x):
        state.calls += 1
        state.losses.append(x.sum().item())
        if state.calls % 8 == 0:
            x, state.losses = x * sum(state.losses), []
        return x + 1

    yield from calls(wrap(step, fallback="silent"), batches(rand, 33), state)


@falls_back("grows, and is also read")
def test_a_list_that_every_call_reads(wrap, rand):
    log = []
    yield from calls(wrap(lambda x: log.append(1) or x * len(log)), batches(rand), log)


@falls_back(r"uses type\(\)")
def test_the_type_of_a_list(wrap, rand):
    log = []
    fast = wrap(lambda x: log.append(1) or x * (2 if type(log) is list else 3))
    yield from calls(fast, batches(rand, 12), log)


@falls_back("plain value|each call changes state")
def test_a_pattern_that_matches_a_list(wrap, rand):
    log = []

    def step(x):
        log.append(1)
        match log:
            case [*_]:
                return x * 2
        return x * 3

    yield from calls(wrap(step), batches(rand, 12), log)


@replays(4)
def test_the_list_becomes_one_that_the_function_reads(wrap, rand):
    state = SimpleNamespace(log=[], other=[])
    fast = wrap(lambda x: state.log.append(1) or x * len(state.other), fallback="silent")
    yield from calls(fast, batches(rand), state)
    state.log = state.other
    yield from calls(fast, batches(rand, 3), state)


@replays(4)
def test_the_list_is_also_an_argument(wrap, rand):
    log = []
    fast = wrap(lambda x, seen: log.append(1) or x * len(seen), fallback="silent")
    yield from calls(fast, ((x, [1] * 8) for x in batches(rand)), log)
    yield from calls(fast, [(rand(4), log)])


def test_a_capture_waits_for_another_thread_that_appends(rand, monkeypatch):
    """That thread waits for the capture in turn, until it finds that this stands still."""
    monkeypatch.setattr(thresholds, "DEADLOCK_SECONDS", 0.02)

    def program(wrap):
        state, added = SimpleNamespace(log=[]), []
        (asked, ask), (answered, answer) = os.pipe(), os.pipe()  # no guard looks into these

        write, read = unseen(os.write), unseen(os.read)

        def other():
            while os.read(asked, 1):
                state.log.append("other")
                added.append(os.write(answer, b"."))

        def step(x):
            state.log.append("own")
            if ug.is_current_stream_capturing():
                write(ask, b".")
                read(answered, 1)
            return x * 2

        (thread := threading.Thread(target=other)).start()
        try:
            yield from map(wrap(step), batches(rand, 16))
        finally:
            os.close(ask)
            thread.join()
            for each in (asked, answered, answer):
                os.close(each)
        yield state.log.count("own"), state.log.count("other") - len(added)

    with pytest.warns(ug.UnigraphWarning, match="its capture waited for another thread"):
        as_eager(program, replays=0)
