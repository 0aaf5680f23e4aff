"""Effects replay as host calls: each once, in order, and with that call's values."""

import collections
import contextlib
import csv
import datetime
import io
import json
import logging
import math
import os
import queue
import random
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import Project, as_eager, batches, exactly, mlp, signed

CALLS = 16


def logger_into(stream, layout="%(levelname)s %(funcName)s %(filename)s:%(lineno)d %(message)s"):
    log, handler = logging.getLogger("test_host_calls"), logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter(layout))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    return log


def sinks(folder):
    w = SimpleNamespace(out=io.StringIO(), queue=queue.Queue(), simple=queue.SimpleQueue())
    w.log, w.rows, w.path = logger_into(w.out), csv.writer(w.out), folder / "losses"
    w.path.write_text("")
    queues = lambda: [each.get() for each in (w.queue, w.simple) for _ in range(each.qsize())]  # noqa: E731
    w.seen = lambda: exactly((w.out.getvalue(), w.path.read_text(), queues()))
    return w


def appends_a_row(w, step, loss):
    with open(w.path, "a") as file:
        file.write(f"{step}\t{loss.item()!r}\n")
        csv.writer(file).writerow([step, round(loss.item(), 3)])


def reads_back(w, step, loss):
    w.path.write_text(str(step))
    print(w.path.read_text(), file=w.out)


def say(w, text):
    print("[train] " + text.upper().rjust(40), len(text) > 0, file=w.out)


OUTPUTS = {
    "f-string": lambda w, step, loss: print(f"{step:>4} loss {loss.item():.4f}", file=w.out),
    "formatted tensor": lambda w, step, loss: print(f"{loss:.{step % 3 + 1}f}", file=w.out),
    "tensor": lambda w, step, loss: print(step, loss, loss.detach()[None], file=w.out),
    "tensor's repr": lambda w, step, loss: w.out.write(f"{loss!r} {loss[None]}"),
    "percent": lambda w, step, loss: w.out.write("%d: %.3f\n" % (step, loss.item())),  # noqa: UP031
    "format": lambda w, step, loss: w.out.write("{} {x:e}".format(step, x=float(loss.detach()))),  # noqa: UP032
    "join": lambda w, step, loss: w.out.write(", ".join(str(e) for e in (step, loss.item()))),
    "log": lambda w, step, loss: w.log.info("step %d: %.4f", step, loss.item()),
    "json": lambda w, step, loss: w.log.warning(json.dumps({"at": step, "loss": [loss.item()]})),
    "json.dump": lambda w, step, loss: json.dump({"loss": loss.item()}, w.out, indent=1),
    "csv": lambda w, step, loss: w.rows.writerow([step, loss.item(), "train"]),
    "file": appends_a_row,
    "file read back": reads_back,
    "helper": lambda w, step, loss: say(w, f"step {step}"),
    "queue": lambda w, step, loss: w.queue.put({"step": step, "loss": loss.item()}),
    "queued tensor": lambda w, step, loss: w.simple.put((step, loss.detach())),
}


def training(wrap, rand, report, optimizer=torch.optim.SGD):
    model = mlp(rand)
    optimizer = optimizer(model.parameters(), lr=0.1)

    @wrap
    def train(x, step):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        report(step, loss)
        return loss.detach()

    return train


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_a_step_that_reports_its_loss(rand, tmp_path, output, optimizer):
    def program(wrap):
        w = sinks(tmp_path)
        with torch.enable_grad():
            train = training(wrap, rand, lambda *given: output(w, *given), optimizer)
            yield [train(rand(3, 4), step) for step in range(CALLS)]
        yield w.seen()

    assert as_eager(program, replays=CALLS - 7).graphs <= 3


@pytest.mark.parametrize("period", [2, 5])
@pytest.mark.parametrize("name", ["f-string", "json", "file", "queue"])
def test_at_every_nth_step(rand, tmp_path, name, period):
    def program(wrap):
        w = sinks(tmp_path)
        report = lambda step, loss: step % period or OUTPUTS[name](w, step, loss)  # noqa: E731
        with torch.enable_grad():
            train = training(wrap, rand, report)
            yield [train(rand(3, 4), step) for step in range(40)]
            before = getattr(train, "stats", lambda: None)()
            yield [train(rand(3, 4), step) for step in range(40, 60)]
        assert not before or train.stats().replays == before.replays + 20
        yield w.seen()

    as_eager(program, replays=40)


def test_a_checkpoint_at_every_nth_step_leaves_the_other_steps_replaying(rand, tmp_path):
    def program(wrap):
        model = mlp(rand)

        @wrap
        def step(x, at):
            for each in model.parameters():
                each.add_(x.mean())
            if at % 5 == 4:
                torch.save(model.state_dict(), tmp_path / f"{at}.pt")

        for at, x in enumerate(batches(rand, 40)):
            step(x, at)
        yield [torch.load(tmp_path / f"{at}.pt") for at in range(4, 40, 5)]

    as_eager(program, replays=24, fallback="silent")


def test_effects_before_between_and_after_the_work(rand):
    def program(wrap):
        out, total = io.StringIO(), rand(4)

        @wrap
        def step(x):
            print("start", file=out)
            total.add_(x)
            print("middle", total, file=out)
            y = total.sin()
            print(f"end {y.sum().item()}", file=out)
            return y * 2

        yield [step(x) for x in batches(rand, CALLS)]
        yield out.getvalue()

    as_eager(program, replays=CALLS - 3)


def test_a_progress_bar(rand):
    tqdm = pytest.importorskip("tqdm").tqdm

    def program(wrap):
        out = io.StringIO()
        with tqdm(total=CALLS, file=out, mininterval=0, bar_format="{n}{postfix}") as bar:

            @wrap
            def step(x):
                loss = x.square().sum()
                bar.update(1)
                bar.set_postfix(loss=f"{loss.item():.3f}", raw=loss.item())
                return loss

            yield [step(x) for x in batches(rand, CALLS)]
        yield out.getvalue()

    as_eager(program, replays=CALLS - 5)


def test_tensorboard(rand, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    def program(wrap):
        folder = str(tmp_path / str(len(os.listdir(tmp_path))))

        def report(step, loss):
            writer.add_scalar("number", loss.item(), step)
            writer.add_scalar("tensor", loss, global_step=step)

        with SummaryWriter(folder) as writer, torch.enable_grad():
            train = training(wrap, rand, report)
            yield [train(rand(3, 4), step) for step in range(CALLS)]
        read = events.EventAccumulator(folder).Reload().Scalars
        yield repr([(each.step, each.value) for tag in ("number", "tensor") for each in read(tag)])

    as_eager(program, replays=CALLS - 7)


def test_a_packages_logger_is_known_by_what_it_does(rand, tmp_path):
    source = """
class Run:
    def __init__(self, path):
        self.path, self.rows = path, 0

    def track(self, metrics):
        self.rows += 1
        with open(self.path, "a") as file:
            print(self.rows, metrics["loss"], file=file)
"""
    (folder := tmp_path / "site-packages").mkdir()

    def program(wrap):
        (file := tmp_path / "log").write_text("")
        with Project(folder, {"tracker.py": source}) as load:
            run = load("tracker").Run(file)
            fast = wrap(lambda x: (run.track({"loss": x.sum().item()}), x.sin())[1])
            yield [fast(x) for x in batches(rand, CALLS)]
        yield file.read_text()

    as_eager(program, replays=CALLS - 4)


def test_a_warning_has_its_line_and_its_values(rand):
    def warn(x):
        warnings.warn(f"large: {x.sum().item():.2f}", RuntimeWarning, stacklevel=2)

    def step(x):
        warn(x)
        return x.sin()

    def program(wrap):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            yield list(map(wrap(step), batches(rand, CALLS)))
        yield repr([(str(each.message), each.filename, each.lineno) for each in shown])

    as_eager(program, replays=CALLS - 3)


DRAWS = {
    "random": lambda w: random.random(),
    "gauss": lambda w: random.gauss(0, 1),
    "integer": lambda w: random.randint(1, 9),
    "beta": lambda w: np.random.beta(0.4, 0.4),
    "generator": lambda w: w.uniform(0, 2),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_factor_drawn_on_the_host(rand, draw):
    def program(wrap):
        generator = np.random.default_rng(0)

        @wrap
        def mix(x):
            share = draw(generator)
            return share * x + (1 - share) * x.flip(0), share

        yield [mix(x) for x in batches(rand, CALLS)]
        yield random.random(), np.random.rand(), generator.random()

    assert as_eager(program, replays=CALLS - 3).graphs == 1


def test_an_array_drawn_on_the_host(rand):
    def program(wrap):
        fast = wrap(lambda x: x[torch.from_numpy(np.random.permutation(4)).to(x.device)] * 2)
        yield [fast(x) for x in batches(rand, CALLS)], np.random.rand()

    as_eager(program, replays=CALLS - 3)


def test_clocks_in_a_result(rand):
    def step(x):
        start = time.perf_counter()
        y = x.sin()
        return y, start, time.perf_counter() - start, datetime.datetime.now().isoformat()

    fast = ug.graphed(step)
    for x in batches(rand, CALLS):
        before, date = time.perf_counter(), datetime.datetime.now()
        y, start, seconds, at = fast(x)
        assert before < start < start + seconds < time.perf_counter() and torch.equal(y, x.sin())
        assert date <= datetime.datetime.fromisoformat(at) <= datetime.datetime.now()
    assert fast.stats().replays >= CALLS - 3


def test_a_deadline_ends_the_loop(rand):
    def program(wrap):
        start, total = time.time(), rand(4)

        @wrap
        def step(x, limit):
            total.add_(x)
            if time.time() - start > limit:
                return None
            return total.sin()

        yield [step(rand(4), 1e6) for _ in range(CALLS)]
        yield exactly((step(rand(4), -1.0), total))

    as_eager(program, replays=CALLS - 3)


def test_a_stop_file(rand, tmp_path):
    def program(wrap):
        (stop := tmp_path / "STOP").unlink(missing_ok=True)
        state = SimpleNamespace(total=rand(4), steps=0)

        @wrap
        def step(x):
            state.total.add_(x)
            state.steps += 1
            if os.path.exists(stop) or (tmp_path / "HALT").exists():
                return state.total * 0
            return state.total.sin()

        yield [step(x) for x in batches(rand, CALLS)]
        stop.touch()
        yield [step(x) for x in batches(rand, CALLS)], state.total, state.steps

    as_eager(program, replays=2 * CALLS - 12)


NAMES, RATES = ["cat", "dog", "fox", "owl"], {0: 0.5, 1: 0.25, 2: 2.0, 3: 1.0}
PURE = {
    "isnan": lambda x, at: x * (0 if math.isnan(x.sum().item()) else 2),
    "isfinite of a tensor": lambda x, at: x * math.isfinite(x.sum()),
    "round": lambda x, at: (x + 1, round(x.sum().item(), 2)),
    "float": lambda x, at: (x + 1, float(x.sum()), int(x.sum() * 100)),
    "schedule": lambda x, at: x * (1 + math.cos(math.pi * at / 100)) * math.exp(-at),
    "by a counter": lambda x, at: x * RATES[at % 4] + [1, 2, 3][at % 3],
    "by a class": lambda x, at: (x + 1, NAMES[x.argmax().item()], NAMES[x.argmin()].title()),
    "text": lambda x, at: (x + 1, f"{at:03d}: {x.sum():+.2e}".rjust(20, ".")),
}


@pytest.mark.parametrize("function", PURE.values(), ids=PURE)
def test_pure_functions_take_changing_values(rand, function):
    def program(wrap):
        fast = wrap(function)
        for at, x in enumerate(batches(rand, 24)):
            yield exactly(fast(x, at))

    assert as_eager(program, replays=17).graphs <= 2


@pytest.mark.parametrize("with_effect", [False, True])
def test_a_pure_function_that_raises_for_a_later_value(rand, with_effect):
    def program(wrap):
        out, total = io.StringIO(), rand(4)

        @wrap
        def step(x):
            total.add_(x)
            if with_effect:
                print("before", file=out)
            try:
                root = math.sqrt(x.sum().item())
            except ValueError:
                root = -1.0
            return total * root

        yield [step(x) for x in signed(rand, "+" * 10 + "-" + "+" * 5)]
        yield out.getvalue()

    as_eager(program, replays=11)


@pytest.mark.parametrize("signs", ["+" * 12 + "-" + "+" * 7, "+" * 8 + "-+" * 8])
def test_a_branch_after_an_effect_repeats_nothing(rand, signs):
    def program(wrap):
        out, state = io.StringIO(), SimpleNamespace(total=rand(4), calls=0, seen=[])

        @wrap
        def step(x):
            state.calls += 1
            state.total.add_(x * random.random())
            state.seen.append(state.calls)
            print(f"call {state.calls}", file=out)
            y = state.total.cos()
            state.calls += 10
            if x.sum() < 0:
                print("negative", y, file=out)
                return -y
            return y

        yield [step(x) for x in signed(rand, signs)]
        yield exactly((out.getvalue(), state, random.random()))

    as_eager(program, replays=3, fallback="silent")


def test_a_read_after_an_optimizers_break(rand):
    def program(wrap):
        model = mlp(rand)
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            scale = model(x).detach().exp() * x
            return torch.distributions.Normal(x, scale).log_prob(x + 1)

        with torch.enable_grad():
            for x in signed(rand, "+" * 12 + "-" + "+" * 5):
                try:
                    yield step(x)
                except ValueError as error:
                    yield str(error)
        yield list(model.parameters())

    as_eager(program, replays=14)


def test_an_effect_that_raises_reaches_the_functions_handler(rand):
    def program(wrap):
        out, total = io.StringIO(), rand(4)

        @wrap
        def step(x):
            y = total.add_(x).sin()
            try:
                out.write("a")
            except ValueError:
                y = -y
            return y + 1

        yield [step(x) for x in batches(rand, CALLS)]
        out.close()
        yield step(rand(4)), total

    as_eager(program, replays=CALLS - 3)


def shuffles(w, x):
    random.shuffle(order := [0, 1])
    return x * order[0]


def keeps_then_changes(w, x):
    w.simple.put(row := [1])
    row.append(2)
    return x + 1


def keeps_then_writes(w, x):
    w.simple.put(y := x + 1)
    return y.mul_(2) + 1


def logs_an_exception(w, x):
    try:
        raise KeyError("a")
    except KeyError:
        w.log.error("failed: %s", "a", exc_info=True)
    return x + 1


def redirects(w, x):
    with contextlib.redirect_stdout(w.out):
        print("a")
    return x + 1


def takes_an_object(w, x):
    print(collections.deque([1]), file=w.out)
    return x + 1


def looks_into_a_queue(w, x):
    w.queue.put(1)
    return x * len(w.queue.queue)


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    "function",
    [
        *(shuffles, keeps_then_changes, keeps_then_writes, logs_an_exception, redirects),
        *(takes_an_object, looks_into_a_queue),
    ],
)
def test_what_no_replay_could_repeat_runs_eagerly(rand, tmp_path, function):
    def program(wrap):
        w = sinks(tmp_path)
        fast = wrap(lambda x: function(w, x))
        yield [fast(x) for x in batches(rand, CALLS)]
        yield w.seen()

    with pytest.warns(ug.UnigraphWarning):
        as_eager(program, replays=0)


@pytest.mark.paths("native")
def test_a_function_with_no_source_says_so(rand, capsys):
    fast = ug.graphed(eval("lambda x: (print('a'), x + 1)[1]"))
    with pytest.warns(ug.UnigraphWarning, match="print.*source cannot be found"):
        assert all(torch.equal(fast(x), x + 1) for x in batches(rand))
    assert capsys.readouterr().out == "a\n" * 8


def test_the_function_has_its_own_code_between_calls(rand):
    def step(x):
        print(f"{x.sum().item()}", file=out)
        return x + 1

    out = io.StringIO()
    code, fast = step.__code__, ug.graphed(step)
    assert all(fast(x) is not None and step.__code__ is code for x in batches(rand))
    assert fast.stats().replays
