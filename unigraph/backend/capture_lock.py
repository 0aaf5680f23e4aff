"""One capture at a time in the process, and the releases that have to wait for it."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from unigraph.errors import GraphStateError
from unigraph.interrupts import shield

_log = logging.getLogger("unigraph")


class CaptureLock:
    """A reentrant lock, held from the begin of a capture to its end."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Enough, and much quicker, for short work that only has to stay out of captures."""
        self._holder: threading.Thread | None = None
        self._depth = 0
        self._releases: deque[Callable[[], object]] = deque()
        self._forks = 0
        self._inherited: list[object] = []  # held, since a framework's destructor would run

    def acquire(self, patience: float = float("inf")) -> bool:
        """Call it inside `shield`, as `with` does, or a Ctrl-C could leave the lock held."""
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
            shield.deliver()
            if time.monotonic() > deadline:
                return False

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self.lock.release()
        self._run_releases()

    def is_mine(self) -> bool:
        return self._holder is threading.current_thread()

    def __enter__(self) -> None:
        shield.__enter__()
        try:
            self.acquire()
        except BaseException:
            shield.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self.release()
        finally:
            shield.__exit__()

    def run_briefly(self, work: Callable[..., object], *arguments: object) -> None:
        """For a launch, which `with` would slow: the bare lock needs no `shield`."""
        with self if self._holder else self.lock:  # a holder may have died
            work(*arguments)
        self._run_releases()

    def after_death(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` once `owner` is gone and no capture is open.

        Nothing is released at exit, when the driver may be gone and takes it all back anyway.
        """
        weakref.finalize(owner, self._when_idle, release, self._forks).atexit = False

    def _when_idle(self, release: Callable[[], object], forks: int) -> None:
        if forks != self._forks:
            self._inherited.append(release)
            return
        self._releases.append(release)
        try:
            self._run_releases()
        except KeyboardInterrupt:  # Python would drop it, as it does whatever a finalizer raises
            threading.Timer(0.001, os.kill, [os.getpid(), signal.SIGINT]).start()

    def after_fork(self) -> None:
        """In the child, which has no other threads, and must not free what is the parent's."""
        self._forks += 1
        self._inherited += self._releases
        self._releases.clear()
        if self._holder is not threading.current_thread():
            self.lock, self._holder, self._depth = threading.RLock(), None, 0

    def _run_releases(self) -> None:
        # Never blocks: the garbage collector may call this from anywhere, even from a release.
        if self._depth or not self._releases:
            return  # whoever has the lock runs them, once it lets go
        with shield:
            while self._releases and self.lock.acquire(blocking=False):
                self._depth += 1
                try:
                    if self._releases:
                        self._releases.popleft()()
                except Exception:
                    _log.warning("Could not release a graph, a pool or an array.", exc_info=True)
                finally:
                    self._depth -= 1
                    self.lock.release()


capture_lock = CaptureLock()
os.register_at_fork(after_in_child=capture_lock.after_fork)
