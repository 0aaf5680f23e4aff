"""Keeps other threads' calls away from parameters while a capture has put stand-ins there."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Lending:
    def __init__(self) -> None:
        self.reset()
        self.kept_off = _KeptOff(self)
        """Surrounds work that needs the real parameters. It waits until they are back."""

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.borrower: int | None = None
        self.users: Counter[int] = Counter()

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
        with lending.changed:
            while lending.borrower not in (None, thread):
                lending.changed.wait()
            lending.users[thread] += 1

    def __exit__(self, *_: object) -> None:
        lending, thread = self._lending, threading.get_ident()
        with lending.changed:
            lending.users[thread] -= 1
            if lending.users[thread] <= 0:
                del lending.users[thread]


lending = Lending()
os.register_at_fork(after_in_child=lending.reset)
