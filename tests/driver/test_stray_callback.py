"""CUPTI's callback, given the driver's calls as CUPTI would lay them out. It needs no GPU."""

import ctypes
import struct
import threading

import pytest

from unigraph.driver import strays

CAPTURED, BRANCH, OTHER, STATE = 0x100, 0x200, 0x300, 0x5000
callback = strays.load_callback()
pytestmark = pytest.mark.skipif(not callback, reason="The callback was not built.")


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int))
def is_capturing(stream, status):
    status[0] = stream in (CAPTURED, BRANCH)
    return 0


def after(name, *words, thread=None, times=1, only_default=False):
    """The call's parameters as the driver gets them, and whether it was noted."""
    rule, ranges = (ctypes.c_int32 * 3)(*strays.rule_for(name)), struct.pack("2Q", STATE, STATE + 8)
    watch = strays.Watch(ctypes.addressof(rule), ctypes.cast(is_capturing, ctypes.c_void_p))
    watch.state, watch.state_count = ctypes.cast(ranges, ctypes.c_void_p), 1
    watch.stream, watch.thread, watch.is_armed = CAPTURED, thread or threading.get_ident(), True
    watch.only_default = only_default
    for _ in range(times):
        parameters = (ctypes.c_uint64 * len(words))(*words)
        call = (ctypes.c_uint64 * 3)(0, 0, ctypes.addressof(parameters))
        callback(ctypes.byref(watch), 1, 0, call)
    return list(parameters), bool(watch.kind)


@pytest.mark.parametrize("stream", [0, 1, 2, OTHER])
def test_a_stray_kernel_goes_into_the_capture(stream):
    assert after("cuLaunchKernel", 9, 1, 1, 1, 0, stream) == ([9, 1, 1, 1, 0, CAPTURED], True)


@pytest.mark.parametrize(("stream", "thread"), [(CAPTURED, None), (BRANCH, None), (0, 1)])
def test_captured_work_and_other_threads_are_left_alone(stream, thread):
    words = [9, 1, 1, 1, 0, stream]
    assert after("cuLaunchKernel", *words, thread=thread) == (words, False)


def test_a_launch_with_a_config_gets_a_copy_of_it():
    config = (ctypes.c_uint64 * 7)(1, 2, 3, 4, 0, 5, 6)
    (copy, _), is_noted = after("cuLaunchKernelEx", ctypes.addressof(config), 9)
    assert list((ctypes.c_uint64 * 7).from_address(copy)) == [1, 2, 3, 4, CAPTURED, 5, 6]
    assert is_noted and config[4] == 0


def test_copies_with_no_stream_move_nothing():
    assert after("cuMemcpyDtoD", 7, 8, 64) == ([7, 8, 0], True)
    assert after("cuMemsetD8", STATE, 0, 64) == ([STATE, 0, 0], True)


def test_what_may_be_a_librarys_set_up_runs():
    assert after("cuMemcpyHtoD", 7, 8, 64) == ([7, 8, 64], True)
    assert after("cuMemcpyHtoDAsync", 7, 8, 64, OTHER) == ([7, 8, 64, OTHER], False)
    assert after("cuMemcpyHtoDAsync", STATE, 8, 64, OTHER) == ([STATE, 8, 64, CAPTURED], True)


def test_a_loop_of_downloads_is_broken():
    assert after("cuMemcpyDtoH", 7, 8, 4) == ([7, 8, 4], True)
    assert after("cuMemcpyDtoH", 7, 8, 4, times=20) == ([0, 8, 4], True)


def test_by_hand_only_the_default_stream_is_watched():
    assert after("cuLaunchHostFunc", OTHER, 9, only_default=True) == ([OTHER, 9], False)
    assert after("cuLaunchHostFunc", 0, 9, only_default=True) == ([CAPTURED, 9], True)


@pytest.mark.parametrize(
    ("name", "words_before"),
    [
        ("cuMemcpyBatchAsync", 8),
        ("cuMemcpyBatchAsync_ptsz", 8),
        ("cuMemcpyBatchAsync_v2", 7),
        ("cuMemcpyBatchAsync_v2_ptsz", 7),
        ("cuStreamWriteValue32_v2_ptsz", 0),
        ("cuMemcpyHtoAAsync_v2", 4),
    ],
)
def test_each_version_of_a_call_has_its_stream_found(name, words_before):
    before = [9] * words_before
    assert after(name, *before, OTHER, 9) == ([*before, CAPTURED, 9], True)
