"""Decides which calls become host calls, and whether a replay can repeat them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Container
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from unigraph.capture.ops import Kind, buffers_of
from unigraph.capture.program import Program
from unigraph.runner.guards import origin
from unigraph.runner.guards.watch import Watch
from unigraph.runner.hooks.hooks import Hooks
from unigraph.runner.hooks.site import Site
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.host_calls import HostCall
from unigraph.values import C_FUNCTIONS, is_plain_type


def takes(hooks: Hooks, watch: Watch, site: Site, callee: Any) -> bool:
    """Return whether a site makes a host call of a callee. True stands for any effect."""
    is_open = hooks.makes_host_calls and site.key not in hooks.declined
    if is_open and (
        callee is True or site.key in hooks.calls or watch.effects.is_native_effect(callee)
    ):
        return True
    if sys.version_info < (3, 12) and callee is not True:
        # No call of a Cython function is reported there, and a hooked site hides its load too.
        frame = sys._getframe()
        while frame.f_back and origin.is_own(frame.f_globals.get("__name__")):
            frame = frame.f_back
        with watch.monitor.paused():
            watch.effects.calling(frame, callee, None)
    return False


def objection(
    step: CheckedBreak, call: HostCall, program: Program, executable: Executable
) -> str | None:
    """Return why the finished capture shows that a host call cannot be repeated, if it does."""
    given = buffers_of(program.ops[step.next_op - 1].reads[: len(call.copied)])
    later = (op for op in program.ops[step.next_op :] if op.kind is not Kind.EAGER_CALL)
    if any(given & buffers_of(op.writes) for op in later):
        return "the function goes on to write an array that it has given it"
    if call.is_signal and executable.writes_inputs:
        return "a replay writes a copy of the argument, which other threads would miss"
    if executable.allocations is None and (call.is_signal or call.has_handler or step.is_behind):
        return "among kernels that cannot be seen into, a replay could not go on if it failed"
    return None


def is_lasting(value: Any, state: Container[int]) -> bool:
    """Return whether a replay may use this very object, where its call would make an equal one."""
    kind: type = type(value)
    if id(value) in state or is_plain_type(kind):
        return True
    if kind is FunctionType:
        is_global = "<locals>" not in value.__code__.co_qualname
        return is_global or not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    if kind in C_FUNCTIONS:
        return is_lasting(value.__self__, state)
    if issubclass(kind, type):
        return "<locals>" not in value.__qualname__
    return issubclass(kind, ModuleType | PurePath | logging.Logger)
