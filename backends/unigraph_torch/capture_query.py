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
from collections.abc import Callable
from contextlib import AbstractContextManager

from unigraph.backend import Observer, StandIns
from unigraph_torch import private

_TOLD_THE_TRUTH = ("torch.", "unigraph_torch.")


def answering(observer: Observer, is_rehearsal: bool) -> AbstractContextManager[object]:
    """Surround a capture with the stand-in, which changes nothing for other threads."""
    return _stand_ins.in_place((observer, is_rehearsal))


def _answer(context: tuple[Observer, bool], usual: Callable[[], bool]) -> bool:
    observer, is_rehearsal = context
    caller = sys._getframe(3).f_globals.get("__name__")  # of the public function
    if not observer.capturing or f"{caller}.".startswith(_TOLD_THE_TRUTH):
        return usual()
    if is_rehearsal:  # where the usual answer is always eager's
        return observer.reveals_capture or usual()
    return observer.reveals_capture and usual()


_stand_ins: StandIns[tuple[Observer, bool]] = StandIns(
    lambda: [(*place, _answer) for place in private.capture_query()]
)
