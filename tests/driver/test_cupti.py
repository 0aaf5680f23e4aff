"""When CUPTI is detached, with a stand-in for its library. It needs no GPU."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import unigraph as ug
from unigraph.driver import cupti, strays
from unigraph.testing.programs import captured, full, increment, value_of

NAMES = {7: b"cuLaunchKernel_ptsz", 9: cupti.LAST_CALL.encode()}


class Library:
    """Stands in for the driver as well."""

    def __init__(self):
        self.subscriber, self.enabled, self.is_attached, self.detaches = None, set(), False, 0
        self.watch = strays.Watch()

    def cuptiSubscribe(self, subscriber, callback, watch):
        if self.subscriber:
            return 39
        self.subscriber, self.is_attached = "unigraph", True
        return 0

    def cuptiUnsubscribe(self, subscriber):
        self.subscriber, self.enabled = None, set()

    def cuptiGetCallbackName(self, domain, number, name):
        ctypes.cast(name, ctypes.POINTER(ctypes.c_char_p))[0] = NAMES.get(number)
        return number not in NAMES

    def cuptiEnableCallback(self, enable, subscriber, domain, number):
        self.enabled.add(number)

    def cuCtxGetApiVersion(self, context, version):
        if 9 in self.enabled and self.watch.thread == threading.get_ident():
            self.cuptiUnsubscribe(None)
            self.is_attached, self.detaches = False, self.detaches + 1


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(cupti, "lingering", None)
    return Library()


@pytest.fixture
def check(library):
    session = cupti.Cupti(library, library, None, library.watch)

    def check(times=1):
        for _ in range(times):
            assert session.subscribe() is None
            session.unsubscribe()

    return check


@pytest.fixture
def replay():
    with ug.use_backend("cpu"):
        x, fast = full(0), ug.graphed(increment, fallback="raise")

        def replay(times=1):
            before, replays = value_of(x), fast.stats().replays
            for _ in range(times):
                fast(x)
            assert (value_of(x), fast.stats().replays) == (before + times, replays + times)

        fast(x), fast(x)
        replay.fast, replay.x = fast, x
        yield replay


def test_the_first_checks_detach_at_once(library, check):
    for count in range(1, 5):
        check()
        assert (library.is_attached, library.detaches, cupti.lingering) == (False, count, None)


def test_a_burst_of_checks_detaches_once_when_replays_follow(library, check, replay):
    check(500)
    assert (library.is_attached, library.detaches, library.subscriber) == (True, 4, None)
    replay()
    assert (library.is_attached, library.detaches, cupti.lingering) == (False, 5, None)


def test_checks_among_replays_detach_a_bounded_number_of_times(library, check, replay):
    for _ in range(100):
        check()
        replay(20)
    assert library.detaches == 9 and library.is_attached
    replay(12)
    assert not library.is_attached


def test_a_replay_on_another_thread_detaches(library, check, replay):
    check(5)

    def work():
        with ug.use_backend("cpu"):
            replay()

    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()
    assert not library.is_attached


def test_a_call_inside_a_capture_does_not(library, check, replay):
    check(5)
    captured(lambda: replay.fast(replay.x))
    assert library.is_attached


def test_a_profiler_that_has_subscribed_keeps_cupti(library, check, replay):
    check(5)
    library.subscriber = "a profiler"
    replay(3)
    assert (library.subscriber, library.detaches, cupti.lingering) == ("a profiler", 4, None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_cupti_alone(check):
    check(5)
    if not (child := os.fork()):
        os._exit(bool(cupti.lingering))
    assert os.waitpid(child, 0)[1] == 0 and cupti.lingering
