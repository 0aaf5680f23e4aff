"""A module's capture awaits another thread's call into C only if that may be an operator."""

import contextlib
import dis
import functools
import hashlib
import operator
import os
import sys
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, mlp
from unigraph.runner.guards import hold
from unigraph.runner.guards.callees import may_run_operator
from unigraph.runner.policy import thresholds

pytestmark = [pytest.mark.paths("native"), pytest.mark.usefixtures("no_older_threads")]

NAMES = {
    **{each.__name__: each for each in (functools, hashlib, operator, torch, zlib)},
    "np": np,
    "digest": hashlib.sha256(),
    "job": SimpleNamespace(run=functools.partial(zlib.crc32, b""), args=(), add=torch.add),
    "matrix": np.eye(2),
    "tensor": torch.eye(2),
}
LINES = {
    "zlib.compress(b'', level=1)": False,
    "hashlib.pbkdf2_hmac('sha1', b'', b'', 1)": False,
    "digest.update(b'')": False,
    "job.run(*job.args)": False,
    "job.run(*job.args, **{})": False,
    "given(b'')": False,
    "matrix @ matrix": False,
    "matrix.dot(matrix)": False,
    "np.matmul(matrix, matrix)": False,
    "np.dot(matrix, matrix)": False,
    "tensor @ tensor": True,
    "tensor.sin()": True,
    "torch.sin(tensor)": True,
    "job.add(tensor, 1)": True,
    "[tensor][0].sin()": True,
    "sum([tensor, tensor])": True,
    "operator.matmul(tensor, tensor)": True,
    "functools.reduce(torch.add, [tensor, tensor])": True,
    "[].extend(map(torch.sin, [tensor]))": True,
    "tensor[0]": True,
    "-tensor": True,
    "tensor * (matrix @ matrix).ndim": True,
}


@pytest.mark.parametrize(("line", "expected"), LINES.items())
def test_which_calls_may_be_operators(line, expected):
    exec(f"import torch, zlib\ndef work(given): return {line}", namespace := dict(NAMES))
    code = namespace["work"].__code__
    *_, last, _ = dis.get_instructions(code)

    class Frame:
        f_code, f_lasti, f_globals = code, last.offset, namespace
        f_locals = property(lambda _: {"given": zlib.crc32})

    assert may_run_operator(Frame()) == expected


def in_a_known_call(pipe):
    os.read(pipe, 1)


def in_an_unknown_call(pipe):
    sum(map(len, map(os.read, [pipe], [1])))


@contextlib.contextmanager
def busy_thread(monkeypatch, work):
    """Keep a thread in a call, and have it pass for running."""
    monkeypatch.setattr(hold, "_is_running", lambda thread: True)
    pipe, end = os.pipe()
    (thread := threading.Thread(target=work, args=(pipe,))).start()
    calls = [each.offset for each in dis.get_instructions(work) if "CALL" in each.opname]
    last = calls[-2 if sys.version_info < (3, 12) else -1]  # there, a `PRECALL` may make it
    while (
        frame := sys._current_frames()[thread.ident]
    ).f_code is not work.__code__ or frame.f_lasti < last:
        os.sched_yield()
    try:
        yield
    finally:
        os.close(end), thread.join(), os.close(pipe)


def train(rand, fast, model, count):
    for x in batches(rand, count):
        with torch.enable_grad():
            fast(x).sum().backward()
        yield [each.grad.clone() for each in model.parameters()]


def test_a_module_is_captured_beside_a_call_that_is_no_operator(rand, monkeypatch):
    def program(wrap):
        model = mlp(rand)
        with busy_thread(monkeypatch, in_a_known_call):
            yield from train(rand, wrap(model), model, 8)

    as_eager(program, replays=7)


def test_beside_any_other_it_says_why_it_waits(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "SETTLING_SECONDS", 0.02)
    model = mlp(rand)
    list(train(rand, model, model, 1))  # a first backward may warn as it sets cuBLAS up
    fast = ug.graphed(model)
    with busy_thread(monkeypatch, in_an_unknown_call), pytest.warns(ug.UnigraphWarning) as told:
        list(train(rand, fast, model, 24))
    stats = fast.stats()
    assert ["another thread is using its state" in str(each.message) for each in told] == [True]
    assert sum(stats.reasons.values()) == stats.eager_calls - 1 == 23
    list(train(rand, fast, model, 40))
    assert fast.stats().replays
