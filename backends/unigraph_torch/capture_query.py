"""Answers `torch.cuda.is_current_stream_capturing()` while `graphed` captures a call.

Libraries ask so that they can avoid host reads, and the path that they take instead may round
differently: transformers then gives attention an explicit mask. `graphed` can replay host reads,
so such a caller is told what it would be told in an eager call. If its eager path cannot be
captured, the call runs eagerly: no test could show that the other path agrees on all data.

PyTorch's own callers, such as the optimizers and symmetric memory, are told the truth, since their
eager paths are wrong in a graph.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from unigraph.backend import Observer
from unigraph_torch import private

_TOLD_THE_TRUTH = ("torch.", "unigraph_torch.")


def answering(observer: Observer, is_rehearsal: bool) -> AbstractContextManager[object]:
    """Surround a capture with the stand-in, which changes nothing for other threads."""
    thread = threading.get_ident()
    return private.in_place_of_capture_query(partial(_answer, observer, is_rehearsal, thread))


def _answer(observer: Observer, is_rehearsal: bool, thread: int, usual: Callable[[], bool]) -> bool:
    caller = sys._getframe(2).f_globals.get("__name__")  # of the public function
    is_ours = threading.get_ident() == thread and observer.capturing
    if not is_ours or f"{caller}.".startswith(_TOLD_THE_TRUTH):
        return usual()
    if is_rehearsal:  # where the usual answer is always eager's
        return observer.reveals_capture or usual()
    return observer.reveals_capture and usual()
