"""Keeps other threads' calls away from parameters while a capture has put stand-ins there.

A `Hold` lets autograd's thread go on, and lasts only until the function's capture ends.
This also covers that thread, and the rest of the attempt.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Lending:
    def __init__(self) -> None:
        self.reset()
        self.kept_off = _KeptOff(self)
        """Surrounds work that needs the real parameters. It waits until they are back."""

    def reset(self) -> None:
        # Every eager call takes this twice, and taking a Condition is a Python call.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.borrower: int | None = None
        self.users: dict[int, int] = {}  # how deep each thread is

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Gives False if another thread is at work. It never waits, so it cannot deadlock."""
        thread = threading.get_ident()
        with self.changed:
            is_free = self.borrower is None and self.users.keys() <= {thread}
            self.borrower = thread if is_free else self.borrower
        try:
            yield is_free
        finally:
            if is_free:
                with self.changed:
                    self.borrower = None
                    self.changed.notify_all()


class _KeptOff:
    def __init__(self, lending: Lending) -> None:
        self._lending = lending

    def __enter__(self) -> None:
        lending, thread = self._lending, threading.get_ident()
        with lending.lock:
            while lending.borrower not in (None, thread):
                lending.changed.wait()
            lending.users[thread] = lending.users.get(thread, 0) + 1

    def __exit__(self, *_: object) -> None:
        lending, thread = self._lending, threading.get_ident()
        with lending.lock:
            if depth := lending.users.pop(thread, 1) - 1:  # a fork forgets it
                lending.users[thread] = depth


lending = Lending()
os.register_at_fork(after_in_child=lending.reset)
