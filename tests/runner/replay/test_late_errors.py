"""An error leaves the state as eager does, also where a replay cannot finish its call eagerly."""

import random
from types import SimpleNamespace

import pytest
import torch

import unigraph as ug
from twins import Project, as_eager, batches, beside, calls, mlp
from unigraph.runner.replay import rollback

pytestmark = pytest.mark.paths("native", "python")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(rollback, "_Rollback", lambda _: None)


def training(rand, last, arguments, has_break=True):
    """Return a program whose step changes every kind of state, and then calls `last`."""

    def program(wrap):
        model, state = mlp(rand), SimpleNamespace(steps=0)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x, value):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            if has_break:
                optimizer.step()
            state.steps += 1
            return last(x.clone() if not has_break else x.detach().add_(1), value)

        with torch.enable_grad():
            yield from calls(wrap(step), arguments(), state, list(model.parameters()))

    return program


def levels(rand):
    return lambda: ((rand(4), rand(1).fill_(each)) for each in [*range(1, 14), 5, 6])


@pytest.mark.parametrize(
    "last",
    [
        lambda x, level: x.new_full((2,), level.item() * 1e18 * 1e18 * 30),
        lambda x, level: x.new_full((2,), level.item() * 22, dtype=torch.uint8),
        lambda x, level: x.add(x, alpha=level.item() * 1e18 * 1e18 * 30),
    ],
)
def test_an_operator_that_may_refuse_a_read_number_runs_eagerly(rand, opaque, last):
    with pytest.warns(ug.UnigraphWarning, match="after"):
        as_eager(training(rand, last, levels(rand)), replays=0)


def test_so_does_one_that_may_refuse_a_host_calls_number(rand, opaque):
    def last(x, _):
        return x.new_full((2,), random.random() * 300, dtype=torch.uint8)

    with pytest.warns(ug.UnigraphWarning, match="could raise after an eager call"):
        as_eager(training(rand, last, levels(rand)), replays=0)


def test_arithmetic_with_a_read_number_replays(rand, opaque):
    def last(x, level):
        return x * (level.item() * 1e18 * 1e18 * 30) + level.item()

    as_eager(training(rand, last, levels(rand)), replays=10)


NUMBERS = {
    "float32": (lambda x, n: x.new_full((2,), n), [*(1e5 + n for n in range(10)), 1e39, 1e6]),
    "int32": (lambda x, n: x.int().fill_(n), [*range(10**5, 10**5 + 10), 2**40, 10**6]),
    "power": (lambda x, n: x.long().pow(n), [*range(3, 13), -1, 4]),
    "float8": (
        lambda x, n: x.new_full((2,), n, dtype=torch.float8_e4m3fn).float(),
        [*(439.0 + n for n in range(10)), 448.5, -449.0, 4.0],
    ),
    "listed": (
        lambda x, n: x.new_tensor([n, 1], dtype=torch.int8),
        [*range(115, 126), 200, 4],
    ),
}


@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize(("last", "numbers"), NUMBERS.values(), ids=NUMBERS)
def test_an_operator_refuses_an_argument(rand, opaque, last, numbers, has_break):
    program = training(rand, last, lambda: beside(rand, numbers), has_break)
    is_fixed = last is NUMBERS["listed"][0] and rand(1).is_cuda  # a GPU uploads no changing list
    as_eager(program, replays=0 if is_fixed else 4, fallback="silent")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_a_number_overflows_its_type_after_an_optimizers_step(rand, dtype):
    def last(x, level):
        return x.new_full((2,), level, dtype=dtype)

    most = torch.iinfo(dtype).max
    numbers = [*range(most - 12, most + 3), 5, 6]
    as_eager(training(rand, last, lambda: beside(rand, numbers)), replays=8, fallback="silent")


@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_values_do_not_fit_a_mask(rand, request, has_break, is_opaque):
    if is_opaque:
        request.getfixturevalue("opaque")

    def last(x, mask):
        x[mask] = x.new_ones(2)
        return x

    def masks():
        positions = torch.arange(4, device=rand(1).device)
        return ((rand(4), positions < 2 + (at == 7)) for at in range(10))

    replays = 0 if has_break and is_opaque else 5
    as_eager(training(rand, last, masks, has_break), replays=replays, fallback="silent")


def failing(at):
    """Return an eager function that raises at one of its calls."""
    count = SimpleNamespace(calls=0)

    @ug.eager
    def check():
        count.calls += 1
        if count.calls == at:
            raise ValueError("not now")

    return check


def called_by(rand, caller):
    """Return a program whose function has `caller` call an eager function that will raise."""

    def program(wrap):
        check = failing(7)
        yield from calls(wrap(lambda x: caller(check) or x.sin()), batches(rand))

    return program


@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_eager_function_raises_after_a_backward(rand, opaque, set_to_none):
    def program(wrap):
        model, state, check = mlp(rand), SimpleNamespace(steps=0), failing(7)

        def step(x):
            model.zero_grad(set_to_none)
            model(x.add_(1)).square().sum().backward()
            state.steps += 1
            check()
            return x.sin()

        with torch.enable_grad():
            yield from calls(wrap(step), batches(rand), state, list(model.parameters()))

    as_eager(program, replays=3, fallback="silent")


def test_an_eager_function_inside_a_try_runs_eagerly(rand, opaque):
    def program(wrap):
        check, total = failing(7), rand(4)

        def step(x):
            try:
                with torch.no_grad():
                    check()
            finally:
                total.add_(x)

        yield from calls(wrap(step), batches(rand), total)

    with pytest.warns(ug.UnigraphWarning, match="inside a try"):
        as_eager(program, replays=0)


def test_so_does_one_inside_the_try_of_an_installed_package(rand, opaque, tmp_path):
    source = "def tolerate(f):\n    try:\n        f()\n    except ValueError:\n        pass\n"
    (folder := tmp_path / "site-packages").mkdir()
    with Project(folder, {"lenient.py": source}) as load:
        program = called_by(rand, load("lenient").tolerate)
        with pytest.warns(ug.UnigraphWarning, match="inside a try"):
            as_eager(program, replays=0)


HANDLERS = {
    "except ValueError: pass": True,
    "except ValueError as error:\n  if not error.args: raise": True,
    "except KeyError: raise\n except Exception: return": True,
    "finally:\n  for _ in 'a': return": True,
    "except ValueError:\n  try: raise\n  except Exception: pass": True,
    "except ValueError: raise": False,
    "except ValueError as error:\n  with torch.no_grad(): raise error": False,
    "except:\n  for _ in 'ab':\n   try: len(_)\n   except TypeError: continue\n  raise": False,
    "finally: len('a')": False,
}


@pytest.mark.parametrize(("handler", "swallows"), HANDLERS.items(), ids=range(len(HANDLERS)))
def test_a_frameworks_try_counts_if_it_may_swallow_the_error(rand, opaque, handler, swallows):
    source = f"def call(f):\n try:\n  with torch.no_grad(): f()\n {handler}"
    exec(source, namespace := {"__name__": "transformers.utils.lenient", "torch": torch})
    program = called_by(rand, namespace["call"])
    stats = as_eager(program, replays=0 if swallows else 5, fallback="silent")
    assert any("inside a try" in each for each in stats.reasons) == swallows


def test_an_eager_function_inside_a_with_replays(rand, opaque):
    def program(wrap):
        check = failing(7)

        def step(x):
            with torch.no_grad(), torch.enable_grad():
                y = x.add_(1).sin()
                check()
            return y

        yield from calls(wrap(step), batches(rand))

    as_eager(program, replays=5, fallback="silent")


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_scheduler_raises_after_a_change_to_a_list(rand, opaque, is_argument):
    def program(wrap):
        model, log = mlp(rand), []
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        def step(x, notes):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            (notes if is_argument else log).append(x.sum())
            optimizer.step()
            scheduler.step()

        with torch.enable_grad():
            yield from calls(wrap(step), ((x, []) for x in batches(rand, 10)), log)

    with pytest.warns(ug.UnigraphWarning, match="follows a change"):
        as_eager(program, replays=0)
