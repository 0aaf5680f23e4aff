"""Paddle's default random generators, as state that `graphed` guards and restores."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unigraph.backend import Cell
from unigraph_paddle import private

_NAME = "Paddle's random generator"


class State:
    """A generator's state, which equals another that would give the same draws."""

    def __init__(self, generator: Any) -> None:
        self.state = generator.get_state()

    @functools.cached_property
    def _text(self) -> str:
        return private.state_text(self.state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._text == other._text


class _Epoch(threading.local):
    """A span in which a generator has moved only by the draws that a replay would repeat."""

    token: object = None
    latest: State | None = None


class Generators:
    """The generator that the backend's operators draw from, and any others, which must not move.

    A replay advances the first by making the call's known draws. Whatever else moves it during a
    call, such as seeding or an operator that is not known to draw, begins a new epoch, and so rules
    out a graph.
    """

    def __init__(self, own: Any, *others: Any) -> None:
        self._own, self._others, self._epoch = own, others, _Epoch()

    @staticmethod
    @functools.cache
    def of(own: Any, *others: Any) -> Generators:
        return Generators(own, *others)

    def cells(self) -> list[Cell]:
        return [
            Cell(_NAME, self._token, self._set_token, "host_random"),  # first, to be restored last
            _cell(self._own)._replace(kind="device_random"),
            *map(_cell, self._others),
        ]

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Surround a known draw of a real call, which leaves the epoch as it is."""
        token = self._token()
        try:
            yield
        finally:
            self._set_token(token)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Surround a draw that is only captured. A GPU's generator moves even then."""
        before = State(self._own)
        try:
            yield
        finally:
            _set_state(self._own, before)

    def _token(self) -> object:
        if State(self._own) != self._epoch.latest:
            self._set_token(object())
        return self._epoch.token

    def _set_token(self, token: object) -> None:
        self._epoch.token, self._epoch.latest = token, State(self._own)


def _cell(generator: Any) -> Cell:
    get, put = functools.partial(State, generator), functools.partial(_set_state, generator)
    return Cell(_NAME, get, put, "host_random")


def _set_state(generator: Any, saved: State) -> None:
    generator.set_state(saved.state)
