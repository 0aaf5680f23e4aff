"""Puts an entry's launcher in the fast path, so that the next such call skips the Python path."""

from __future__ import annotations

from typing import Any

from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, Ready
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.native.guards import build_guards
from unigraph.runner.replay.native.launcher import Veto, build_launcher
from unigraph.runner.signature.call import Call, CallKey


def install_guards(extension: Any, guards: GuardSet) -> bool:
    """Have the extension check guards that hold now. Return whether it does."""
    if not guards.native:
        native = build_guards(extension, guards)
        if guards.check():  # or another thread got in between
            guards.native = native
    return bool(guards.native)


def install(
    extension: Any,
    cache: Cache,
    key: CallKey,
    entry: CacheEntry,
    ready: Ready,
    call: Call,
    is_trusted: bool,
    veto: Veto,
) -> None:
    guards, executable = entry.guards, ready.executable
    if not (is_trusted or install_guards(extension, guards)):
        return
    checked = None if is_trusted else guards.native
    if checked not in ready.launchers:
        for step in executable.program.steps:
            if isinstance(step, CheckedBreak) and step.shared and not step.shared.native:
                step.shared.native = build_guards(extension, step.shared)
            if isinstance(step, CheckedBreak) and step.rechecked:
                step.rechecked = guards  # its own may be their twin, which the extension lacks
        if ready.launchers:
            cache.launchers.clear()
        ready.launchers = {
            checked: build_launcher(extension, executable, call, guards, is_trusted, veto)
        }
    launcher = ready.launchers[checked]
    if launcher and launcher not in cache.launchers:
        cache.launchers.insert(0, launcher)
        # Checked last: whoever drops a graph from here on also empties the fast path.
        if not cache.is_current(key, entry, ready):
            cache.launchers.clear()
