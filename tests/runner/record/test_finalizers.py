"""A finalizer runs as often as in eager, and what it writes stays."""

import gc
import weakref
from types import SimpleNamespace

import pytest

import unigraph as ug
from twins import as_eager, batches
from unigraph.runner.guards.walk import Walk

pytestmark = pytest.mark.paths("native")


class Reply:
    def __init__(self, y):
        self.y = y

    def __del__(self):
        print("released")


def in_a_cycle(x):
    reply = Reply(None)
    reply.y = reply
    return x.sin()


def with_a_callback(x):
    weakref.finalize(y := x.sin(), print, "released")
    return y


KINDS = [Reply]
MAKERS = {
    "a result": lambda x: Reply(x.sin()),
    "a temporary": lambda x: Reply(x.sin()).y,
    "of a class that is looked up": lambda x: KINDS[0](x.sin()).y,
    "in a cycle": in_a_cycle,
    "weakref": with_a_callback,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_each_call_makes_an_object_that_has_one(rand, capsys, make):
    def program(wrap):
        fast = wrap(make)
        for x in batches(rand):
            fast(x)
        gc.collect()
        yield capsys.readouterr().out

    if make is MAKERS["a result"]:  # its constructor is a host call
        as_eager(program, replays=6)
    else:
        with pytest.warns(ug.UnigraphWarning, match="__del__|finalize|print"):
            as_eager(program, replays=0)


def test_a_capture_with_no_warm_up_makes_none(rand, capsys):
    def program(wrap):
        yield from map(wrap(MAKERS["a temporary"]), batches(rand))
        yield capsys.readouterr().out

    as_eager(program, replays=0, warmup=0, fallback="silent")


def test_state_that_has_one_replays(rand):
    def program(wrap):
        held = Reply(rand(4))
        yield from map(wrap(lambda x: x + held.y), batches(rand))

    as_eager(program, replays=7)


@pytest.mark.parametrize("collector", ["automatic", "in the call"])
def test_garbage_that_is_due_in_a_capture(rand, capsys, monkeypatch, collector):
    finish = Walk.finish

    def finish_and_collect(walk):
        if collector == "automatic" and gc.isenabled():
            gc.collect()
        return finish(walk)

    monkeypatch.setattr(Walk, "finish", finish_and_collect)

    def program(wrap):
        s = SimpleNamespace(freed=0)

        class Lease:
            def __del__(self):
                s.freed += 1
                print("released")

        def step(x):
            if collector == "in the call":
                gc.collect()
            return x * s.freed * 0

        fast = wrap(step)
        fast(rand(4))
        gc.collect()
        lease = Lease()
        lease.me = lease
        gc.collect()  # now only a full collection frees it
        del lease
        yield from map(fast, batches(rand))
        gc.collect()
        yield from (s.freed, capsys.readouterr().out)

    as_eager(program, replays=4)
