"""Has each replay repeat its capture's hits of bounded `lru_cache`s, which decide what they evict.

Python reports no hit's key. So during a capture each key in such a cache's table is replaced by a
probe, which the lookup has to compare itself with.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

from unigraph.capture.session import Capture, current_capture
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards import origin
from unigraph.runner.guards.guard import EvictionGuard, table_of
from unigraph.runner.guards.walk import Walk
from unigraph.runner.host.tracing import Tracing


@contextmanager
def repeating_hits(walk: Walk, capture: Capture, tracing: Tracing) -> Iterator[None]:
    """Surround a captured call, and add the hits that it makes to its script."""
    guards = [e for e in walk.guards.others if isinstance(e, EvictionGuard) and e.is_order_seen]
    if guards and not walk.hold.begin():
        raise Refusal(Fallback(Code.LIMIT, "another thread is using its caches", may_pass=True))
    hits: dict[tuple[int, _Probe], int] = {}  # in order of their last time in each stage

    def note(probe: _Probe) -> None:
        if current_capture() is capture:
            place = len(tracing.script.stages), probe
            hits[place] = hits.pop(place) if place in hits else tracing.result_of_step()

    with ExitStack() as stack:
        for each in guards:
            stack.enter_context(_probed(each, note))
        yield
    for (_, probe), register in hits.items():
        tracing.emit(partial(_hit, probe.cache, *_arguments(probe.cache, probe.key)), (register,))


@contextmanager
def _probed(guard: EvictionGuard, on_hit: Callable[[_Probe], None]) -> Iterator[None]:
    _rekey(guard.table, partial(_Probe, guard.cache, on_hit))
    try:
        yield
    finally:
        _rekey(guard.table, lambda key: key.key if type(key) is _Probe else key)


def _rekey(table: dict[Any, Any], convert: Callable[[Any], Any]) -> None:
    entries = {convert(key): link for key, link in table.items()}
    table.clear()
    table.update(entries)


class _Probe:
    """A stand-in for one key of a cache, which reports the lookups that find it."""

    def __init__(self, cache: Any, on_hit: Callable[[_Probe], None], key: Any) -> None:
        self.cache, self.key, self._on_hit, self._hash = cache, key, on_hit, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        is_found = type(other) is not _Probe and bool(self.key is other or self.key == other)
        if is_found and not origin.is_own(sys._getframe(1).f_globals.get("__name__")):  # a guard's
            self._on_hit(self)
        return is_found


def _arguments(cache: Any, key: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments that `functools` has made a key of.

    A key is a lone int or str. Or it lists the positional arguments, a mark, each keyword and its
    value, and for a typed cache the type of each argument.
    """
    if type(key) is not tuple:
        return (key,), {}
    count = next((at for at, each in enumerate(key) if each is _KEYWORD_MARK), None)
    is_typed = cache.cache_parameters()["typed"]
    if count is None:
        return key[: len(key) // (1 + is_typed)], {}
    keywords = (len(key) - 1 - count * (1 + is_typed)) // (2 + is_typed)
    pairs = key[count + 1 :][: 2 * keywords]
    return key[:count], dict(zip(pairs[::2], pairs[1::2], strict=True))


def _hit(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> None:
    cache(*args, **kwargs)


def _keyword_mark() -> object:
    """Return the object that comes before the keywords in a key."""
    cache = lru_cache(lambda keyword: None)
    cache(keyword=None)
    return next(iter(table_of(cache)))[0]


_KEYWORD_MARK = _keyword_mark()
