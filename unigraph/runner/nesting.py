"""What surrounds the user's function while it is warmed up, captured or resumed."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from unigraph.backend import Observer, Semantics
from unigraph.backend.diversion import routes_in_use, set_routes
from unigraph.capture.eager_calls import Listener, call_eagerly, listening
from unigraph.capture.session import current_capture
from unigraph.runner.hooks.site import Handler, handling


class _Nesting(threading.local):
    depth = 0
    """Above 0 inside a graphed function: other graphed ones then run inline."""
    semantics: Semantics | None = None


nesting = _Nesting()


@contextmanager
def inline(semantics: Semantics | None = None) -> Iterator[None]:
    """Have graphed functions run inline during the block, and no module's call be diverted."""
    previous, nesting.semantics, routes = nesting.semantics, semantics, routes_in_use()
    nesting.depth += 1
    try:
        if routes:
            set_routes({})
        yield
    finally:
        nesting.depth -= 1
        nesting.semantics = previous
        if routes:
            set_routes(routes)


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


def splitting_for_outer(split_ops: Collection[Any]) -> AbstractContextManager[object]:
    """Make a function's `split_ops` breaks of the capture or graphed function around it, if any."""
    capture = current_capture()
    semantics = capture.backend.semantics if capture else nesting.semantics
    if not semantics or (nesting.depth and not split_ops):
        return nullcontext()
    return semantics.splitting(split_ops, call_eagerly)
