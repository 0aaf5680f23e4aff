"""Replaces some of a library's Python attributes, for as long as any thread's block needs them.

def on_get(log, original, array):
    log.append(array)
    return original(array)

reads = StandIns(lambda: [(cupy.ndarray, "get", on_get)])
with reads.in_place(log):
    x.get()  # on this thread, on_get(log, the real method, x); on others, the real method
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

Context = TypeVar("Context")
Handler = Callable[..., Any]
"""Takes the block's context, the original attribute, and then the call's arguments."""

_INHERITED = object()


class _Swap(NamedTuple):
    owner: Any
    name: str
    own: Any
    """What the owner itself had under that name."""
    stand_in: Any


class StandIns(Generic[Context]):
    """Stand-ins for functions of modules, or for methods of classes."""

    def __init__(self, find: Callable[[], Iterable[tuple[Any, str, Handler]]]) -> None:
        """`find` gives each owner, name and handler. It is called as each block begins."""
        self._find, self._lock = find, threading.RLock()
        self._contexts: dict[int, Context | None] = {}  # by thread
        self._swaps: dict[tuple[int, str], _Swap] = {}

    @contextmanager
    def in_place(self, context: Context) -> Iterator[None]:
        """Hand this thread's calls to the handlers. Any thread may end the block."""
        thread = threading.get_ident()
        is_outermost, outer = thread not in self._contexts, self._contexts.get(thread)
        try:
            with self._lock:
                self._contexts[thread] = context
                for each in self._find():
                    self._replace(*each)
            yield
        finally:
            with self._lock:
                self._contexts[thread] = outer
                if is_outermost:
                    del self._contexts[thread]
                if not self._contexts:
                    self._put_back()

    def context(self) -> Context | None:
        """Return that of this thread's innermost block, unless there is none or it is bypassed."""
        return self._contexts.get(threading.get_ident())

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Have this thread's calls go straight to the originals. It is for a handler's use."""
        thread = threading.get_ident()
        context, self._contexts[thread] = self._contexts[thread], None
        try:
            yield
        finally:
            self._contexts[thread] = context

    def _replace(self, owner: Any, name: str, handler: Handler) -> None:
        if (id(owner), name) in self._swaps:
            return
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if (context := self.context()) is None:
                return original(*args, **kwargs)
            return handler(context, original, *args, **kwargs)

        own = vars(owner).get(name, _INHERITED)
        self._swaps[id(owner), name] = _Swap(owner, name, own, stand_in)
        setattr(owner, name, stand_in)

    def _put_back(self) -> None:
        """Restore the originals, but for those that other code has replaced meanwhile."""
        for owner, name, own, stand_in in self._swaps.values():
            if vars(owner).get(name) is stand_in:
                delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)
        self._swaps.clear()
