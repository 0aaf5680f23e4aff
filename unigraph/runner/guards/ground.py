"""Keeps a capture on known ground: the instructions that real calls of its function have run.

Take `if step % 100 == 0: target.data = net.data`, with a warm-up at step 99. The capture at step
100 stops before the assignment, which it could not undo. That call is then made for real, and
watched. It changes state, so its instructions stay unknown, and no capture will ever run them.

The frameworks' own code is left out, since it often runs other instructions in a capture. So is
what a compiled function runs.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import NamedTuple

from unigraph.backend import Semantics
from unigraph.location import Location
from unigraph.runner.guards import origin
from unigraph.runner.guards.effects import Effect, frames_of_call, is_finalizing
from unigraph.runner.guards.instructions import is_new_step, starts_handler
from unigraph.runner.guards.monitor import Stop
from unigraph.runner.hooks.hooks import EffectSite, Hooks

# The program's code is reached through these: a graphed function's, and a hooked callee's.
_INLINING = tuple(
    f"unigraph.runner.{name}."
    for name in (
        "api",
        "buckets",
        "dispatch",
        "methods",
        "record.interception",
        "runner",
        "signature.arguments",
        "wrapper",
    )
)


class Instruction(NamedTuple):
    code: CodeType
    offset: int


class Ground:
    """What the watched calls of one graphed function have shown, for all of its signatures."""

    def __init__(self, makes_host_calls: bool = True) -> None:
        self.hooks = Hooks(makes_host_calls)
        self.known: dict[CodeType, frozenset[int]] = {}
        """The offsets that were run by calls that changed nothing. Equal code shares them."""
        self.forks: set[Instruction] = set()
        """Where captures leave the path of real calls, as code does that asks about them."""
        self.effects: set[int] = set()
        """The stacks of the effects that were made."""
        self.stops: list[tuple[int, Instruction]] = []
        """Where captures have stopped, each with the id of a call that has yet to be made."""


class Footing:
    """What a watch does about new instructions and effects. This one ignores them."""

    def known(self, code: CodeType) -> frozenset[int]:
        return frozenset()

    def on_unknown(self, frame: FrameType, offset: int) -> None:
        """Called before an instruction that is not `known`."""

    def on_effect(self, effect: Effect) -> None:
        """Called before a call that is not known to be pure."""

    def on_unguarded(self, frame: FrameType) -> None:
        """Called before the program goes on, once it has reached state that no guard covers."""

    def is_passed(self, code: CodeType, offset: int) -> bool:
        """Return whether an instruction loads a variable only to give it to a host call."""
        return False


class Exploring(Footing):
    """The footing of a real call, which notes what it runs."""

    def __init__(self, ground: Ground, semantics: Semantics) -> None:
        self._ground, self._semantics = ground, semantics
        self._modes = self._semantics.fixed_modes()
        self._new: dict[int, tuple[CodeType, set[int]]] = {}
        self._stacks: set[int] = set()
        self._effect_sites: set[EffectSite] = set()
        self.is_passed = ground.hooks.is_passed  # type: ignore[method-assign]
        self.habit: Effect | None = None
        """An effect that rules out a capture. One that is made for the first time may be set-up."""

    def known(self, code: CodeType) -> frozenset[int]:
        self._new.setdefault(object.__hash__(code), (code, set()))
        return self._ground.known.get(code, frozenset())

    def on_unknown(self, frame: FrameType, offset: int) -> None:
        self._new[object.__hash__(frame.f_code)][1].add(offset)

    def on_effect(self, effect: Effect) -> None:
        self._stacks.add(effect.stack)
        self._effect_sites.update(filter(None, [effect.site]))
        # To stop before it could also leave a mode that cannot be switched back.
        is_unsafe = effect.is_unstoppable or self._semantics.fixed_modes() != self._modes
        if not self.habit and (is_unsafe or effect.stack in self._ground.effects):
            self.habit = effect

    def finish(self, call: int, is_repeatable: bool) -> None:
        """Enter what the call with this id has shown. A capture may follow a repeatable one."""
        ground, ran = self._ground, dict(self._new.values())
        stops, ground.stops = ground.stops, []
        ground.effects |= self._stacks
        ground.hooks.note_effects(self._effect_sites)
        for stopped, at in stops:
            if stopped == call and at.offset not in ran.get(at.code, ()):
                ground.forks.add(at)
        for code, offsets in self._new.values() if is_repeatable else ():
            if offsets:
                ground.known[code] = ground.known.get(code, frozenset()) | offsets


class Following(Footing):
    """The footing of a capture, which raises `Stop` before an effect or an unknown instruction.

    While the stop unwinds, `finally` blocks and `__exit__` methods run, so that modes come back.
    Their effects raise it again, and so does the first unknown instruction after it is swallowed.
    """

    def __init__(
        self, ground: Ground, semantics: Semantics, call: int, is_bound: bool, has_compiled: bool
    ) -> None:
        """`call` is an id for `Exploring.finish`. Only effects stop one that is not `is_bound`."""
        self._ground, self._call, self._is_bound = ground, call, is_bound
        self._semantics, self._compiling = semantics, semantics.machinery if has_compiled else ()
        self.is_passed = ground.hooks.is_passed  # type: ignore[method-assign]
        self._modes, self._outer_error = self._semantics.fixed_modes(), sys.exception()
        self.cause: Effect | Location | None = None
        """The first reason to stop: an effect, or the line of an unknown instruction."""
        self.handled: BaseException | None = None
        """The exception that the code was handling by then."""

    def known(self, code: CodeType) -> frozenset[int]:
        return self._ground.known.get(code, frozenset())

    def on_unknown(self, frame: FrameType, offset: int) -> None:
        code = frame.f_code
        if not (self._is_bound or self.cause) or not is_new_step(code, offset, self.known(code)):
            return
        if (error := self._error()) and not (
            isinstance(error, Exception) and not self.cause and starts_handler(code, offset)
        ):
            return
        frames = frames_of_call(frame)
        if is_finalizing(frames) or any(map(_runs_only_in_captures, frames)):
            return
        if not self.cause:
            if any(f"{e.f_globals.get('__name__')}.".startswith(self._compiling) for e in frames):
                return
            if self._semantics.fixed_modes() != self._modes:  # nothing might switch them back
                return
            if (at := Instruction(code, offset)) in self._ground.forks:
                self._is_bound = False
                return
            self._ground.stops.append((self._call, at))
        self._note(Location(code.co_filename, frame.f_lineno))
        raise Stop

    def on_effect(self, effect: Effect) -> None:
        self._note(effect)
        if not effect.has_begun:
            raise Stop

    def on_unguarded(self, frame: FrameType) -> None:
        frames = frames_of_call(frame)
        is_leaving = self._error() or any(each.f_code.co_name == "__exit__" for each in frames)
        if self.cause or is_leaving or is_finalizing(frames):
            return
        if self._semantics.fixed_modes() == self._modes:
            self._note(Location(frame.f_code.co_filename, frame.f_lineno))
            raise Stop

    def _note(self, cause: Effect | Location) -> None:
        if not self.cause:
            self.cause, self.handled = cause, self._error()

    def _error(self) -> BaseException | None:
        return None if (error := sys.exception()) is self._outer_error else error


def _runs_only_in_captures(frame: FrameType) -> bool:
    """Return whether it is unigraph's, as the caller of a `cond`'s bodies is, and of kernels."""
    module = frame.f_globals.get("__name__")
    return origin.is_own(module) and not f"{module}.".startswith(_INLINING)
