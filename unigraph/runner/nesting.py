"""What surrounds the user's function while it is warmed up, captured or resumed."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from unigraph.backend import Observer, Semantics
from unigraph.capture.eager_calls import Listener, call_eagerly, listening
from unigraph.runner.hooks.site import Handler, handling


class _Nesting(threading.local):
    depth = 0
    """Above 0 inside a graphed function: other graphed ones then run inline."""
    semantics: Semantics | None = None


nesting = _Nesting()


@contextmanager
def inline(semantics: Semantics | None = None) -> Iterator[None]:
    previous, nesting.semantics = nesting.semantics, semantics
    nesting.depth += 1
    try:
        yield
    finally:
        nesting.depth -= 1
        nesting.semantics = previous


@contextmanager
def watched(
    semantics: Semantics,
    observer: Observer,
    split_ops: Collection[Any],
    on_break: Listener,
    handler: Handler | None = None,
) -> Iterator[None]:
    with (
        inline(semantics),
        semantics.watch(observer),
        semantics.splitting(split_ops, call_eagerly),
        listening(on_break),
        handling(handler),
    ):
        yield
