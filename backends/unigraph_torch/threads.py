"""Tells the threads on which PyTorch works for another thread's call, such as a backward."""

from __future__ import annotations

import ctypes
from pathlib import Path
from types import FrameType

from unigraph.location import is_library
from unigraph_torch import private
from unigraph_torch.dispatch import is_under_mode

_prctl = getattr(ctypes.PyDLL(None), "prctl", lambda *_: -1)  # only Linux has it
_PR_GET_NAME = 16


def is_worker(entry: FrameType, caller: int) -> bool:
    """Return whether this thread may work for the one whose native id is `caller`.

    `entry` is its outermost frame. Autograd's thread is in a backward, except in finalizers, where
    only its name shows it. One of `torch.jit.fork` or a collective has its caller's dispatch modes.
    """
    _prctl(_PR_GET_NAME, buffer := ctypes.create_string_buffer(16))
    if (name := buffer.value).startswith(private.ENGINES_THREADS):
        # Each device has one. That runs its own nested backwards, and a graph uses no other device.
        theirs = _name_of(caller)
        return theirs == name or not theirs.startswith(private.ENGINES_THREADS)
    if private.backward_number() != -1 or is_under_mode():
        return True
    # These also run the user's callbacks.
    return name.startswith(private.POOLS_THREADS) and is_library(entry.f_globals.get("__name__"))


def _name_of(thread: int) -> bytes:
    try:
        return Path(f"/proc/self/task/{thread}/comm").read_bytes().strip()
    except OSError:
        return b""
