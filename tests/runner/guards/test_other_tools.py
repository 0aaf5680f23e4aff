"""Beside a profiler or a debugger, a call is watched in full, or is not captured."""

import contextlib
import cProfile
import sys

import pytest

import unigraph as ug
from twins import as_eager, batches

pytestmark = pytest.mark.paths("native")
IS_BLIND = sys.version_info < (3, 12)


@contextlib.contextmanager
def tracing():
    usual = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(usual)


tools = pytest.mark.parametrize("tool", [cProfile.Profile, tracing])


@tools
def test_a_print_is_not_lost(rand, capsys, tool):
    def program(wrap):
        with tool():
            yield from list(map(wrap(lambda x: print("a") or x.sin()), batches(rand)))
        yield capsys.readouterr().out

    if IS_BLIND:
        with pytest.warns(ug.UnigraphWarning, match="profiler"):
            as_eager(program, replays=0)
    else:
        as_eager(program, replays=5)


@tools
def test_a_capture_stays_on_known_ground(rand, tool):
    def program(wrap):
        target, source = rand(4), rand(4)

        def step(x):
            if len(x) == 2:
                target.data = source.data
            return x.sum() + target

        fast = wrap(step)
        with tool():
            yield from [fast(rand(size)) for size in (1, 1, 1, 2, 2, 2)]

    as_eager(program, replays=0 if IS_BLIND else 2, fallback="silent")


@tools
def test_it_captures_once_the_tool_has_gone_and_then_replays_beside_it(rand, tool):
    def program(wrap):
        fast = wrap(lambda x: x.sin())
        for around in (tool, contextlib.nullcontext, tool):
            with around():
                yield from list(map(fast, batches(rand, 12)))

    as_eager(program, replays=18, fallback="silent")


@tools
def test_explain_says_why(rand, tool):
    with tool():
        told = str(ug.explain(lambda x: x.sin(), rand(4)))
    assert ("profiler" in told) == IS_BLIND
