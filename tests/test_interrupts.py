"""Ctrl-C at each moment of taking or leaving the capture lock, where threads share a stream."""

import dataclasses
import gc
import itertools
import signal
import sys

import pytest

import unigraph as ug
from unigraph.backend.capture_lock import capture_lock
from unigraph.testing.programs import check_capture_works, full, increment

_LOCKING = ("unigraph.backend.capture_lock", "unigraph.capture.streams", "unigraph.interrupts")


@pytest.fixture(autouse=True)
def shared_stream(choose, monkeypatch):
    backend = choose("cpu")
    shared = dataclasses.replace(backend.capabilities, thread_streams=False)
    monkeypatch.setattr(backend, "capabilities", shared)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # or an earlier test's graph could be released at the chosen moment
    yield
    gc.enable()
    signal.signal(signal.SIGINT, usual)


def is_interrupted(work, moment):
    """Python handles a signal as a function begins, and after a call into C."""
    moments, pressed = itertools.count(), []

    def press(frame, event, _):
        is_locking = frame.f_globals.get("__name__") in _LOCKING
        if is_locking and event in ("call", "c_return") and next(moments) == moment:
            pressed.append(moment)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        sys.setprofile(press)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not pressed, "the interrupt was lost"
    return False


@pytest.mark.parametrize("kind", ["kernel", "allocation", "synchronize", "replay"])
def test_ctrl_c_leaves_the_lock_free(kind):
    x, fast = full(0), ug.graphed(increment, fallback="raise")
    for _ in range(3):
        fast(x)
    work = {
        "kernel": lambda: increment(x),
        "allocation": lambda: held.append(ug.empty(4)),
        "synchronize": ug.synchronize,
        "replay": lambda: fast(x),
    }[kind]
    moment, held = 0, []  # Python drops an interrupt that falls into a finalizer
    while is_interrupted(work, moment):
        assert not capture_lock.is_mine()
        with pytest.raises(RuntimeError, match="un-acquired"):
            capture_lock.lock.release()
        moment += 1
    assert moment > 5 and fast.stats().replays
    check_capture_works()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
