"""Gives the warnings about a function's fallbacks, at once or when its parts have settled."""

from __future__ import annotations

import contextlib
import weakref

from unigraph.location import warn


class Warnings:
    """Holds a function's fallback warnings until `give`, its own death, or Python's exit."""

    def __init__(self, is_silent: bool) -> None:
        self.held: list[str] = []
        self.may_wait = False
        """Whether the function has modules, so that a message could name those that replay."""
        self._is_silent, self._has_finalizer = is_silent, False

    def add(self, message: str, may_wait: bool) -> None:
        self.held.append(message)
        if not (may_wait and self.may_wait):
            self.give()
        elif not (self._is_silent or self._has_finalizer):
            self._has_finalizer = True
            weakref.finalize(self, _give_last, self.held)

    def give(self, addition: str = "") -> None:
        """Give each held message as a warning, with a sentence added."""
        with contextlib.suppress(IndexError):  # there is none left, whichever thread took it
            while message := self.held.pop(0):
                if not self._is_silent:
                    warn(f"{message} {addition}".rstrip())


def _give_last(messages: list[str]) -> None:
    for each in messages:
        with contextlib.suppress(Warning):  # a filter may raise it, and no caller could catch that
            warn(each)
