"""Optimizers and schedulers that step on the host, and eager calls among changing state."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import unigraph as ug
from twins import as_eager, batches, beside, calls, exactly, falls_back, replays, signed

pytestmark = pytest.mark.paths("native")

RATES = [at / 7 for at in range(1, 13)]


class Trainer:
    def __init__(self, rand, optimizer=optim.Adam, schedule=None):
        self.weight = nn.Parameter(rand(4))
        self.optimizer = optimizer([self.weight], lr=0.1)
        self.schedule = (schedule or decay)(self.optimizer)

    def backward(self, x):
        self.optimizer.zero_grad()
        loss = (x * self.weight).sin().sum()
        loss.backward()
        return loss.detach()

    def step(self, x):
        loss = self.backward(x)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()

    def run(self, fast, arguments):
        with torch.enable_grad():
            for each in calls(fast, arguments, self.weight):
                yield each
                yield exactly((self.optimizer.state_dict(), self.schedule.get_last_lr()))
                yield exactly((sorted(vars(self.optimizer)), self.schedule.last_epoch))


def decay(optimizer):
    return schedules.ExponentialLR(optimizer, 0.9)


def trains(rand, *parts):
    def program(wrap):
        trainer = Trainer(rand, *parts)
        return trainer.run(wrap(trainer.step), batches(rand, 12))

    return program


# Optimizers and schedulers


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.AdamW, optim.Adagrad, optim.NAdam])
def test_an_optimizer_and_its_scheduler(rand, optimizer):
    as_eager(trains(rand, optimizer), replays=6)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schedules.MultiStepLR(optimizer, [9]),
        lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
        lambda optimizer: schedules.CosineAnnealingWarmRestarts(optimizer, 4),
        lambda optimizer: schedules.SequentialLR(
            optimizer, [schedules.LinearLR(optimizer), decay(optimizer)], [8]
        ),
        pytest.param(lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, 10), id="raises"),
    ],
)
def test_a_schedule(rand, schedule):
    as_eager(trains(rand, optim.SGD, schedule), replays=4)


@replays(6)
def test_a_scheduler_that_is_given_the_loss(wrap, rand):
    trainer = Trainer(rand, schedule=lambda each: schedules.ReduceLROnPlateau(each, patience=1))

    def step(x):
        loss = trainer.backward(x)
        trainer.optimizer.step()
        trainer.schedule.step(loss.item())

    yield from trainer.run(wrap(step), batches(rand, 12))


@replays(6)
def test_an_eager_step_while_the_caller_changes_the_rate(wrap, rand):
    trainer = Trainer(rand, optim.SGD)
    update = ug.eager(trainer.optimizer.step)
    fast = wrap(lambda x: (trainer.backward(x), update()))
    for x in batches(rand, 12):
        yield from trainer.run(fast, [x])
        trainer.schedule.step()


@replays(8)
def test_a_rate_that_the_step_works_out(wrap, rand):
    trainer, state = Trainer(rand), SimpleNamespace(steps=0)

    def step(x):
        state.steps += 1
        trainer.optimizer.param_groups[0]["lr"] = 0.1 * min(1, state.steps / 10)
        trainer.backward(x)
        trainer.optimizer.step()

    yield from trainer.run(wrap(step), batches(rand, 16))


@replays(8)
def test_accumulation(wrap, rand):
    trainer, state = Trainer(rand), SimpleNamespace(batches=0)

    def step(x):
        state.batches += 1
        (x * trainer.weight).sin().sum().backward()
        if state.batches % 2 == 0:
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

    yield from trainer.run(wrap(step), batches(rand, 20))


@replays(6)
def test_a_step_that_is_skipped(wrap, rand):
    trainer = Trainer(rand)

    def step(x):
        if trainer.backward(x).isfinite():
            trainer.optimizer.step()

    yield from trainer.run(wrap(step), (rand(4) / (at != 8) for at in range(12)))


@replays(8)
def test_a_checkpoint_is_loaded_between_steps(wrap, rand):
    trainer = Trainer(rand)
    fast, parts = wrap(trainer.step), (trainer.optimizer, trainer.schedule)
    yield from trainer.run(fast, batches(rand, 3))
    saved = copy.deepcopy([each.state_dict() for each in parts])
    yield from trainer.run(fast, batches(rand, 5))
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    yield from trainer.run(fast, batches(rand))


@replays(3)
def test_a_schedulers_state_is_taken_inside_the_step(wrap, rand):
    trainer = Trainer(rand)
    fast = wrap(lambda x: (trainer.step(x), trainer.schedule.state_dict()))
    yield from trainer.run(fast, batches(rand))


@replays(4)
def test_a_check_after_the_step(wrap, rand):
    trainer = Trainer(rand)

    def step(x):
        loss = trainer.backward(x)
        trainer.optimizer.step()
        return bool(loss.isfinite())

    yield from trainer.run(wrap(step), batches(rand))


# Eager calls among counters, lists and tracers


@replays(8)
def test_an_eager_call_reads_and_changes_a_counter(wrap, rand):
    state, seen = SimpleNamespace(calls=0), []

    @ug.eager
    def note(x):
        seen.append(state.calls)
        state.calls += 2
        return x + 1

    def step(x):
        state.calls += 1
        return note(x * 2) * state.calls

    yield from calls(wrap(step), batches(rand, 14), state, seen)


@replays(8)
def test_an_eager_call_is_given_changing_numbers(wrap, rand):
    seen = []
    note = ug.eager(seen.append)
    fast = wrap(lambda x, t: note({"rate": t * 2, "loss": x.sum().item()}))
    yield from calls(fast, beside(rand, RATES), seen)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_eager_call_raises_between_two_mutations(rand, error):
    def program(wrap):
        state = SimpleNamespace(before=0, after=0, log=[], total=rand(4))

        @ug.eager
        def check(x):
            if x.sum() < 0:
                raise error

        def step(x):
            state.before += 1
            state.log.append(state.before)
            state.total.add_(x)
            check(x * 2)
            state.after += 1

        fast = wrap(step)
        for x in signed(rand, "++++++++-+++"):
            try:
                fast(x)
            except error:
                yield "raised"
            yield exactly(state)

    as_eager(program, replays=6)


@replays(4)
def test_an_eager_calls_result_changes_after_reads_and_mutations(wrap, rand):
    state, is_negative = SimpleNamespace(calls=0, log=[]), ug.eager(lambda x: bool(x.sum() < 0))

    def step(x, t):
        state.calls += 1
        state.log.append(top := x.max().item())
        y = x * t
        return y * state.calls if is_negative(x * 2) else y * top

    arguments = zip(signed(rand, "++++++++++-+"), RATES, strict=True)
    yield from calls(wrap(step, fallback="silent"), arguments, state)


@replays(20)
def test_a_boolean_that_flips_once(wrap, rand):
    is_negative = ug.eager(lambda x: bool(x.sum() < 0))
    fast = wrap(lambda x: x + 1 if is_negative(x * 2) else x * 3, fallback="silent")
    yield from calls(fast, signed(rand, "++++-" + "+" * 20))


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda x, count: x * (2 if isinstance(count, int) else 3), id="test"),
        pytest.param(lambda x, count: x.long() * count, id="operand"),
    ],
)
def test_an_eager_call_leaves_a_number_of_another_type(rand, use):
    def program(wrap):
        state = SimpleNamespace(count=0)

        @ug.eager
        def bump(x):
            state.count += 1 if x.sum() > 0 else 0.5

        def step(x):
            state.count += 1
            bump(x * 2)
            return use(x, state.count)

        return calls(wrap(step), signed(rand, "++++++++++-++"), state)

    as_eager(program, replays=4, fallback="silent")


@replays(3)
def test_an_eager_call_comes_to_set_a_number_that_is_used_after_it(wrap, rand):
    state = SimpleNamespace(gain=1.0)

    @ug.eager
    def adapt(x):
        state.gain = 1.0 if x.sum() > 0 else 2.0

    fast = wrap(lambda x: adapt(x * 2) or x * state.gain, fallback="silent")
    yield from calls(fast, signed(rand, "+++++-++"), state)


@replays(4)
def test_a_callback_that_is_added_later_reads_a_counter(wrap, rand):
    state, callbacks, seen = SimpleNamespace(calls=0), [], []

    @ug.eager
    def notify():
        for each in callbacks:
            each()

    def step(x):
        state.calls += 1
        notify()
        return x * 2

    fast = wrap(step, fallback="silent")
    yield from calls(fast, batches(rand))
    callbacks.append(lambda: seen.append(state.calls))
    yield from calls(fast, batches(rand, 3), state, seen)


@replays(4)
def test_an_eager_call_comes_to_change_a_list_of_traced_numbers(wrap, rand):
    @ug.eager
    def reorder(x, values):
        if x.sum() < 0:
            values.reverse()

    def step(x):
        reorder(x * 2, values := x.tolist())
        return x * values[0]

    yield from calls(wrap(step, fallback="silent"), signed(rand, "++++++-++"))


@falls_back("a list that grows")
def test_an_eager_call_is_given_a_list_that_grows(wrap, rand):
    log, seen = [], []
    note = ug.eager(lambda x, log: seen.append(len(log)))
    yield from calls(wrap(lambda x: log.append(1) or note(x * 2, log)), batches(rand), log, seen)


@falls_back("which .* could use meanwhile")
def test_an_eager_call_reads_a_rebound_array(wrap, rand):
    state = SimpleNamespace(hidden=rand(4))
    read = ug.eager(lambda x: x + state.hidden)

    def step(x):
        state.hidden = state.hidden + x
        return read(x * 2)

    yield from calls(wrap(step), batches(rand), state)
