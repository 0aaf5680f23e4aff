"""Runs a program twice, eagerly and graphed, and compares everything that it yields."""

import copy
import importlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from unigraph.driver import strays


def as_eager(program, *, replays=1, **options):
    """`program(wrap)` is a generator. Gives the stats of the first function that it wrapped."""
    wrapped = []

    def wrap(function, **more):
        wrapped.append(ug.graphed(function, **options, **more))
        return wrapped[-1]

    def run(wrapper):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [_snapshot(each) for each in program(wrapper)]

    expected, actual = run(lambda function, **_: function), run(wrap)
    assert len(actual) == len(expected) > 0
    for at, theirs in enumerate(expected):
        if type(theirs) is str:
            assert actual[at] == theirs, f"value {at} is\n{actual[at]}\nand eager's is\n{theirs}"
            actual[at] = expected[at] = None
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    stats = ug.Graphed.stats(wrapped[0])
    if replays is not None:
        assert stats.replays >= replays if replays else stats.replays == 0, stats
    return stats


def _snapshot(value):
    return value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)


def _test_of(program, check):
    def test(rand, tmp_path):
        def run(wrap):
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            folder.mkdir()
            with torch.enable_grad():
                yield from program(*(wrap, rand, folder)[: program.__code__.co_argcount])

        check(run)

    return test


def replays(count):
    """Makes a test of `program(wrap, rand)`, with gradients on. It may also take a folder."""
    paths = pytest.mark.paths("native", "python")
    return lambda program: paths(_test_of(program, lambda run: as_eager(run, replays=count)))


def falls_back(reason):
    """The same, for a program that has to run eagerly."""

    def check(run):
        with pytest.warns(ug.UnigraphWarning, match=reason):
            as_eager(run, replays=0)

    return lambda program: pytest.mark.paths("native")(_test_of(program, check))


def unseen(function):
    """A wrapper whose effects `graphed` cannot see, as it cannot those of an extension."""
    return eval("lambda *args: function(*args)", {"__name__": "_pytest.own", "function": function})


def is_cupti_taken():
    with strays.detector(ug.get_backend().device(0)) as detector:
        return isinstance(detector, str | strays.Sentinel)


def mlp(rand):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(rand(1).device)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).T).softmax(-1) @ self.v(x)


def setting(owner, name, value=2.0):
    return lambda: setattr(owner, name, value)


def around(rand, fast, change=lambda: None):
    """Four calls, the change, and four more."""
    yield from [fast(rand(4)) for _ in range(4)]
    change()
    yield from [fast(rand(4)) for _ in range(4)]


def exactly(value):
    """Text that tells 1 from 1.0, 0.0 from -0.0, and a tracer from its value."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        gradient = exactly(value.grad) if value.is_leaf and value.requires_grad else ""
        return f"{value.dtype} {value.shape} {value.requires_grad} {value.tolist()} {gradient}"
    if kind is np.ndarray:
        return f"{value.dtype} {value.shape} {value.tolist()}"
    if kind is SimpleNamespace:
        return exactly(vars(value))
    if issubclass(kind, dict | list | tuple):
        items = value.items() if issubclass(kind, dict) else value
        return f"{kind.__name__}({', '.join(map(exactly, items))})"
    return f"{kind.__name__} {value!r}"


def calls(fast, arguments, *state):
    """After each call: its result or error, its arguments, and the state, all `exactly`."""
    for each in arguments:
        args = each if type(each) is tuple else (each,)
        try:
            result = fast(*args)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        yield exactly((result, args, state))


def signed(rand, signs):
    """A batch for each of `signs`, as in "++-", whose elements all have that sign."""
    return ((rand(4).abs() + 1) * int(f"{sign}1") for sign in signs)


def batches(rand, count=8):
    return (rand(4) for _ in range(count))


def beside(rand, numbers):
    """A batch and a number, for each call."""
    return ((rand(4), number) for number in numbers)


def freeze(fast):
    if isinstance(fast, ug.Graphed):
        fast.freeze()


def gradients(rand, fast, model):
    for _ in range(4):
        model.zero_grad()
        fast(rand(3, 4)).backward()
        yield from (each.grad for each in model.parameters())


class Project:
    """The user's own source files, importable for the length of a block."""

    def __init__(self, folder, files):
        self.folder, self.tops = str(folder), {name.split("/")[0].split(".")[0] for name in files}
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

    def forget(self):
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in self.tops}

    def __enter__(self):
        self.hidden = self.forget()
        sys.path.insert(0, self.folder)
        importlib.invalidate_caches()
        return importlib.import_module

    def __exit__(self, *_):
        sys.path.remove(self.folder)
        self.forget()
        sys.modules.update(self.hidden)
