"""Tells the threads on which PyTorch works for another thread's call, such as a backward."""

from __future__ import annotations

import ctypes
from types import FrameType

from unigraph.location import is_library
from unigraph_torch import private
from unigraph_torch.dispatch import is_under_mode

_prctl = getattr(ctypes.PyDLL(None), "prctl", lambda *_: -1)  # only Linux has it
_PR_GET_NAME = 16


def is_worker(entry: FrameType) -> bool:
    """Return whether the calling thread is such a one. `entry` is its outermost frame.

    Autograd's thread is in a backward, except in finalizers, where only its name shows it. A thread
    of `torch.jit.fork` or of a collective has inherited its caller's dispatch modes.
    """
    if private.backward_number() != -1 or is_under_mode():
        return True
    _prctl(_PR_GET_NAME, name := ctypes.create_string_buffer(16))
    if name.value.startswith(private.POOLS_THREADS):  # they also run the user's callbacks
        return is_library(entry.f_globals.get("__name__"))
    return name.value.startswith(private.ENGINES_THREADS)
