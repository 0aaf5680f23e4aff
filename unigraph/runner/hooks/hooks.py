"""Learns which functions one graphed function has to hook, and which calls are host calls."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from unigraph.runner.hooks import rewrite
from unigraph.runner.hooks.site import Site, Span, Syntax
from unigraph.runner.policy import thresholds


class Place(NamedTuple):
    """The instruction that a frame is at."""

    code: CodeType
    """The code as the user wrote it, also if the frame runs its hooked form."""
    span: Span

    @classmethod
    def of(cls, frame: FrameType) -> Place:
        return cls.at(frame.f_code, frame.f_lasti)

    @classmethod
    def at(cls, code: CodeType, offset: int) -> Place:
        return cls(rewrite.original_of(code), span_at(code, offset))


class EffectSite(NamedTuple):
    """An effect, and the place in the program that has led to it."""

    place: Place
    is_direct: bool
    """Whether the call there is the effect itself, and so is one whenever it is made."""
    leaves_block: bool
    """Whether it is the end of a `with`."""


def span_at(code: CodeType, offset: int) -> Span:
    line, last, column, end = (e or 0 for e in next(islice(code.co_positions(), offset // 2, None)))
    return Span((line, column), (last, end))


class Hooks:
    """The functions that are hooked for one graphed function, and the sites of its host calls.

    A call that is itself an effect, as `print` is, becomes a host call at once. One that only leads
    to an effect has to do so in two calls, since the first may be set-up.
    """

    def __init__(self, makes_host_calls: bool = True) -> None:
        self.makes_host_calls = makes_host_calls
        self.generation = 0
        """Counts changes to what is hooked. A warm-up from before the latest one is outdated."""
        self.calls: dict[Hashable, Site] = {}
        """The sites of host calls, by their keys."""
        self.declined: dict[Hashable, tuple[Site, str]] = {}
        """The sites whose calls no replay could repeat, by their keys, each with the reason."""
        self.contested: set[Hashable] = set()
        """The keys of the sites after which replays read carried values again, since those often
        change during the call. Elsewhere they are known ahead, and so are branches on them."""
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._without_source: weakref.WeakSet[CodeType] = weakref.WeakSet()
        self._effect_sites: Counter[EffectSite] = Counter()

    def note_effects(self, effect_sites: Iterable[EffectSite]) -> None:
        """Count the effects of one call."""
        self._effect_sites.update(set(effect_sites) if self.makes_host_calls else ())

    def hook_effects(self, functions: list[FunctionType]) -> None:
        """Hook the effects that have been noted, in whichever of the functions they lie."""
        for effect_site, count in list(self._effect_sites.items()):
            if not (effect_site.is_direct or count > 1):
                continue
            del self._effect_sites[effect_site]
            holders = _holders(effect_site.place.code, functions)
            if holders and not rewrite.can_hook(effect_site.place.code, holders[0].__globals__):
                self._without_source.add(effect_site.place.code)
            elif effect_site.leaves_block:
                self._hook(holders, None)
            elif holders and (site := _call_at(effect_site.place, holders[0])):
                self._add_call(holders, site)

    def _add_call(self, holders: list[FunctionType], site: Site) -> None:
        if site.key not in self.declined and self._hook(holders, site):
            self.generation += site.key not in self.calls
            self.calls[site.key] = site

    def hook_call(self, place: Place, functions: list[FunctionType]) -> None:
        """Hook the call at a place, so that the backend can make another in its stead."""
        holders = _holders(place.code, functions) if self.makes_host_calls else []
        if holders and (site := _call_at(place, holders[0])):
            self._hook(holders, site)

    def hook_value(self, place: Place, functions: list[FunctionType]) -> None:
        """Hook the innermost formatting, conversion or lookup that asked a tracer for its value."""
        holders = _holders(place.code, functions)
        sites = rewrite.sites_in(place.code.co_filename, holders[0].__globals__) if holders else ()
        around = (each for each in sites if each.takes_tracers and _computes_at(each, place.span))
        site = max(around, key=lambda each: each.span.start, default=None)
        if site:
            self._hook(holders, site)

    def decline(self, site: Site, reason: str) -> None:
        """Give up on a host call. It is then an effect again, whose path runs eagerly."""
        self.generation += site.key not in self.declined
        self.declined[site.key] = site, reason
        self.calls.pop(site.key, None)

    def obstacle_at(self, place: Place) -> str | None:
        """Return why the effect at a place is no host call, if that is known."""
        if place.code in self._without_source:
            return "its function's source cannot be found, or has changed"
        found = (
            reason
            for site, reason in self.declined.values()
            if site.span.start[0] <= place.span.start[0] <= site.span.end[0]
            and site.file == place.code.co_filename
        )
        return next(found, None)

    def is_passed(self, code: CodeType, offset: int) -> bool:
        """Return whether an instruction loads a variable only to give it to a host call."""
        if not self.calls or rewrite.original_of(code) is code:
            return False
        start, file = span_at(code, offset).start, code.co_filename
        return any(start in each.arguments and each.file == file for each in self.calls.values())

    def _hook(self, holders: list[FunctionType], site: Site | None) -> bool:
        if self.generation >= thresholds.MOST_HOOKINGS:
            return False
        is_hooked = False
        for function in holders:
            code = rewrite.original_of(function.__code__)
            before = rewrite.latest_of(code)
            if rewrite.hook(
                code, function.__globals__, [site.span] if site and site.is_optional else []
            ):
                is_hooked = True
                is_new = function not in self._functions or rewrite.latest_of(code) is not before
                self.generation += is_new
                self._functions.add(function)
        return is_hooked

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Give the functions their hooked code, for the length of the block."""
        # The values keep the originals alive, since `rewrite` refers to them only weakly.
        functions = {each: rewrite.original_of(each.__code__) for each in self._functions}
        _count_users(functions, 1)
        try:
            yield
        finally:
            _count_users(functions, -1)


_users: Counter[FunctionType] = Counter()  # several threads may be watching one function
_lock = threading.RLock()


def _count_users(functions: Iterable[FunctionType], change: int) -> None:
    with _lock:
        for function in functions:
            code = rewrite.original_of(function.__code__)
            _users[function] += change
            function.__code__ = rewrite.latest_of(code) if _users[function] else code
            if not _users[function]:
                del _users[function]


def _holders(code: CodeType, functions: list[FunctionType]) -> list[FunctionType]:
    """Return the functions that have this code, or that make a function which has it."""

    def holds(outer: CodeType) -> bool:
        return outer is code or any(holds(e) for e in outer.co_consts if type(e) is CodeType)

    near = (each for each in functions if each.__code__.co_filename == code.co_filename)
    return [each for each in near if holds(rewrite.original_of(each.__code__))]


def _call_at(place: Place, function: FunctionType) -> Site | None:
    """Return the call that an instruction makes, or whose callee it begins to load."""
    span, sites = place.span, rewrite.sites_in(place.code.co_filename, function.__globals__)
    calls = [each for each in sites if each.callee and each.span.covers(span)]
    made = (each for each in calls if each.span.end == span.end)
    loaded = (each for each in reversed(calls) if each.span.start == span.start)
    return next(made, None) or next(loaded, None)


def _computes_at(site: Site, span: Span) -> bool:
    is_its_own = site.syntax is Syntax.TEXT or site.span.end == span.end
    return site.syntax is not Syntax.WITH and site.span.covers(span) and is_its_own
