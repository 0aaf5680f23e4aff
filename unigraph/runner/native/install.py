"""Puts a plan's launcher in the front, so that the next such call skips the Python path."""

from __future__ import annotations

from typing import Any

from unigraph.runner.breaks import CheckedBreak
from unigraph.runner.cache import Cache, Entry, Variant
from unigraph.runner.call import Call
from unigraph.runner.native.guards import build_guards
from unigraph.runner.native.launcher import build_launcher
from unigraph.runner.plan import Plan


def install(
    extension: Any,
    cache: Cache,
    entry: Entry,
    variant: Variant,
    plan: Plan,
    call: Call,
    frozen: bool,
) -> None:
    state = variant.state
    if frozen not in variant.launchers:
        if not (frozen or state.native_guards):
            guards = build_guards(extension, state)
            if state.change():  # another thread got in between
                return
            state.native_guards = guards
        for step in plan.program.steps:
            if isinstance(step, CheckedBreak) and step.shared and not step.shared.native_guards:
                step.shared.native_guards = build_guards(extension, step.shared)
        variant.launchers[frozen] = build_launcher(extension, plan, call, state, frozen)
    launcher = variant.launchers.get(frozen)
    if launcher and launcher not in cache.launchers:
        cache.launchers.insert(0, launcher)
        # Checked last: whoever drops a plan from here on also empties the front.
        if not cache.holds(entry, variant, plan):
            cache.launchers.clear()
            variant.launchers.clear()
