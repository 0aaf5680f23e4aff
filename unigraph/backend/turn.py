"""One capture at a time in the process, and the releases that have to wait for it."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from unigraph.errors import GraphStateError

_log = logging.getLogger("unigraph")


class Turn:
    """A reentrant lock, held from the begin of a capture to its end."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Enough, and much quicker, for short work that only has to stay out of captures."""
        self._holder: threading.Thread | None = None
        self._depth = 0
        self._releases: deque[Callable[[], object]] = deque()

    def acquire(self, patience: float = float("inf")) -> bool:
        deadline = time.monotonic() + patience
        while True:
            holder = self._holder
            if holder and not holder.is_alive() and holder is self._holder:
                raise GraphStateError(
                    f"Thread {holder.name!r} ended with its capture still open, and only it "
                    "could end that. Capture in `with ug.graph(...)`, which always does."
                )
            if self.lock.acquire(timeout=0.2):
                self._holder = threading.current_thread()
                self._depth += 1
                return True
            if time.monotonic() > deadline:
                return False

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self.lock.release()
        self._run_releases()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def after_death(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` once `owner` is gone and no capture is open.

        Nothing is released at exit, when the driver may be gone and takes it all back anyway.
        """
        weakref.finalize(owner, self.when_idle, release).atexit = False

    def when_idle(self, release: Callable[[], object]) -> None:
        self._releases.append(release)
        self._run_releases()

    def _run_releases(self) -> None:
        # Never blocks: the garbage collector may call this from anywhere, even from a release.
        while self._releases and self.lock.acquire(blocking=False):
            self._depth += 1
            try:
                if self._depth > 1:
                    return
                if self._releases:
                    self._releases.popleft()()
            except Exception:
                _log.warning("Could not release a graph, a pool or an array.", exc_info=True)
            finally:
                self._depth -= 1
                self.lock.release()


turn = Turn()
