"""Grows a walk from the code that a call runs, as it runs, and shows that code to its footing."""

from __future__ import annotations

import enum
import gc
import importlib
import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

from unigraph.backend import Backend
from unigraph.location import is_library, is_standard
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards import cells, origin
from unigraph.runner.guards.bytecode import (
    ENTROPY,
    LOOKUPS,
    Import,
    Reads,
    Variable,
    evaluate,
    reads_of,
)
from unigraph.runner.guards.eager_methods import EagerMethods
from unigraph.runner.guards.effects import EffectFinder, is_asking_first
from unigraph.runner.guards.escapes import SOURCES, Escapes
from unigraph.runner.guards.ground import Exploring, Following, Footing
from unigraph.runner.guards.guard import MISSING, Change, Guard, ValueGuard
from unigraph.runner.guards.guard_set import first_change
from unigraph.runner.guards.indirect import indirect_print, indirect_use
from unigraph.runner.guards.loads import effectful_loads
from unigraph.runner.guards.monitor import monitor_for
from unigraph.runner.guards.opaque import property_name
from unigraph.runner.guards.purity import Role
from unigraph.runner.guards.scopes import is_method, running_in
from unigraph.runner.guards.undo import hold_for_unlogged
from unigraph.runner.guards.walk import Walk
from unigraph.runner.signature.arguments import Arguments

_ENTRY = Arguments.call.__code__  # what it calls is the program's, though it is unigraph's own
_REWINDS = frozenset(("fork_rng", "set_rng_state", "initial_seed"))
_SAVES_AND_RESTORES = frozenset(("get_state", "set_state", "getstate", "setstate"))
_IMPORT = importlib.import_module.__code__
_IS_GENERATOR = 0x20
_closures: weakref.WeakKeyDictionary[CodeType, weakref.WeakSet[FunctionType]]
_closures = weakref.WeakKeyDictionary()


class Watch:
    """Surround the call with `monitor`, and then ask what it `moved`."""

    def __init__(self, walk: Walk, footing: Footing | None = None) -> None:
        """`footing` is told of unknown instructions, and of effects."""
        self.walk, self._footing = walk, footing or Footing()
        self.effects = EffectFinder(walk, self._footing.on_effect)
        self._escapes = Escapes(walk)
        self._followed: dict[int, CodeType] = {}  # whose calls and instructions are reported
        self._loads: dict[int, dict[int, str]] = {}  # for all of the program's own code
        self.settled: set[int] = set()
        self.resumptions: Counter[int] = Counter()
        """Of generators, by the id of the frame."""
        self.on_upload: Callable[[Backend], Callable[[Any], None]] | None = None
        """Called as a library begins to upload a constant. What it gives gets the result."""
        libraries = filter(None, (walk.backend, *(each.backend for each in walk.guests.values())))
        self._uploaders = {code: each for each in libraries for code in each.semantics.uploaders}
        self.monitor = monitor_for(self)
        self.eager_methods = EagerMethods(walk.guards.eager_methods)
        walk.on_eager_methods = self.eager_methods.add
        self._started: dict[tuple[int, int], CodeType] = {}
        self._kept: list[CodeType] = []  # so that the ids in `settled` stay theirs
        self._hidden: set[int] = set()  # code whose functions only C holds
        self._serving: set[tuple[int, ...]] = set()  # met several times for each operator
        self._rewinds: set[str] = set()
        self._entropy: str | None = None
        self._reached = len(walk.guards.ids)  # how many objects other threads are held for

    def moved(self) -> Change | None:
        """What the call has done to the host's state."""
        with self.walk.semantics.unwatched():  # which takes the backend's stand-ins out of sight
            return self.walk.change() or next(self.draws(), None)

    def draws(self) -> Iterator[Change]:
        """Its random numbers from the host, and its items from iterators."""
        drawn: list[Guard] = [each for each in self.walk.mark if each.cell.kind == "host_random"]
        if len(sys._current_frames()) > 1 and not self._names_random():
            drawn = [each for each in drawn if not is_process_random(each)]  # another thread's
        yield from filter(None, (each.change() for each in (*drawn, *self.walk.iterators.values())))
        if self.walk.guards.generators and "get_state" in self._rewinds:
            self._entropy = "get_state"  # a capture neither moves that state, nor has the real one
        if self._entropy:
            yield Change(
                "a random state",
                f"was made, read or reset, with {self._entropy}",
                remedy="Do that outside it",
            )

    def _names_random(self) -> bool:
        return any("random" in each.co_names for each in self.walk.usage.code.values())

    def close(self) -> None:
        self.walk.on_eager_methods = self.on_upload = None
        self.eager_methods.close()
        if self.monitor.was_displaced:
            reason = "a profiler or a debugger took the hook that shows which code runs"
            remedy = "Start and stop those outside the function"
            self.walk.refuse(Fallback(Code.STATE, reason, remedy))
        if fallback := indirect_print(self.walk.guards):
            self.walk.refuse(fallback)
        if type(self._footing) is Exploring:  # an extension in reach rules out `warmup=0`
            self._refuse_indirect_use()
        del self.monitor

    def _refuse_indirect_use(self) -> None:
        caught = ((self._followed[key], offsets) for key, offsets in self._loads.items())
        try:
            fallback = indirect_use(self.walk, self.effects.frameworks, caught)
        except Exception as error:  # the call has been made, and its result must not be lost
            fallback = Fallback(Code.STATE, f"an extension's objects cannot be read: {error!r}")
        if fallback:
            self.walk.refuse(fallback)

    def started(self, frame: FrameType) -> None:
        if _callers(frame) in self._serving:
            return
        try:
            is_new = id(frame.f_code) not in self._followed or frame.f_code.co_name in origin.OUTPUT
            role = self.effects.started(frame) if is_new else None
            self._on_start(frame)
            if role:  # once the walk has reached what this code names
                self._follow(frame, role)
        except Exception as error:
            self._give_up(frame, error)
        is_followed = id(frame.f_code) in self._followed
        if is_followed and (self.walk.is_outgrown or self._has_missed_a_cache()):
            self._footing.on_unguarded(frame)

    def _has_missed_a_cache(self) -> bool:
        """Return whether a capture is about to add to an `lru_cache`, which cannot be undone."""
        return type(self._footing) is Following and bool(first_change(self.walk.caches))

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        try:
            self._on_call(frame, offset, function, first)
            if id(frame.f_code) in self._followed:
                self.effects.calling(frame, function, first)
            else:
                self.effects.calling_in_framework(frame, function, first)
        except Exception as error:
            self._give_up(frame, error)
        if self.walk.is_outgrown and id(frame.f_code) in self._followed:
            self._footing.on_unguarded(frame)

    def stepping(self, frame: FrameType, offset: int) -> None:
        try:
            self._footing.on_unknown(frame, offset)
            if name := self._loads.get(id(frame.f_code), {}).get(offset):
                self.effects.loading(frame, name)
        except Exception as error:
            self._give_up(frame, error)

    def at_site(self, frame: FrameType, offset: int) -> None:
        try:
            if journal := self.walk.journal:
                journal.at_site(frame, offset, self.monitor.writes_back, self._footing.on_unguarded)
        except Exception as error:
            self._give_up(frame, error)

    def _follow(self, frame: FrameType, role: Role) -> None:
        """Have the calls of a starting frame reported, and the instructions of the program's."""
        if role is Role.TRUSTED:
            # A capture has the guard on the warning filters from its warm-up.
            if self.effects.may_have_effects(frame, type(self._footing) is Exploring):
                self.monitor.report_calls(frame.f_code)
            return
        if id(code := frame.f_code) in self._followed:
            return
        self._followed[id(code)] = code
        self.monitor.report_calls(code)
        if role is Role.PROGRAM:
            frameworks, writes_back = self.effects.frameworks, self.monitor.writes_back
            found = effectful_loads(frame, self.walk, frameworks, writes_back).items()
            loads = {at: name for at, name in found if not self._footing.is_passed(code, at)}
            if not is_library(frame.f_globals.get("__name__")):
                self._loads[id(code)] = loads
            self.monitor.report_instructions(code, self._footing.known(code).difference(loads))

    def is_unwanted(self, frame: FrameType) -> bool:
        return origin.is_plumbing(frame, self.walk.semantics.dispatchers)

    def _give_up(self, frame: FrameType, error: Exception) -> None:
        """An error here would come out of the user's own code."""
        reason = f"what {frame.f_code.co_qualname} reads cannot be guarded: {error!r}"
        self.walk.refuse(Fallback(Code.STATE, reason))

    def _on_start(self, frame: FrameType) -> None:
        code, module, semantics = frame.f_code, frame.f_globals.get("__name__"), self.walk.semantics
        if library := self._uploaders.get(code):
            self._on_upload(frame, library)
        elif (id(code), id(frame.f_globals)) in self._started:
            self._on_each_start(frame, reads_of(code))
        elif is_asking_first(frame):
            self._settle(code)
        elif origin.is_muted(module, semantics.compilers) or origin.is_output(frame):
            self.monitor.mute_until_exit(frame)
        elif code.co_qualname == "_ProtocolMeta.__instancecheck__":
            self._open(frame.f_locals.get("instance", MISSING))
        elif origin.is_machinery(module, semantics.machinery):
            self._settle(code)
            if self.walk.usage.assumes_all and not self.is_unwanted(frame):
                self._log_writes(frame)  # compiled code leaves its writes to such helpers
        elif origin.is_collection(frame):
            self.monitor.mute_until_exit(frame)
        elif (depth := _machinery_above(frame, semantics.machinery)) is not None:
            if depth <= 2 and (caller := frame.f_back) and (outer := caller.f_back):
                self._serving.add(_callers(frame))
                self._kept += code, caller.f_code, outer.f_code
        else:
            with semantics.unwatched():
                self._on_first_start(frame, reads_of(code))
                self.walk.drain()
            self._on_each_start(frame, reads_of(code))
            self._log_writes(frame)

    def _log_writes(self, frame: FrameType) -> None:
        if journal := self.walk.journal:
            journal.follow(frame.f_code, self.monitor)
            start, self._reached = self._reached, len(self.walk.guards.ids)
            if not hold_for_unlogged(self.walk, start):
                self._footing.on_unguarded(frame)

    def _on_upload(self, frame: FrameType, library: Backend) -> None:
        self.walk.meet(library.name)
        if self.on_upload and library.semantics.uploads_constant(frame):
            self.monitor.mute_until_exit(frame, self.on_upload(library))

    def _settle(self, code: CodeType) -> None:
        if id(code) not in self.effects.unsettled:
            self.settled.add(id(code))
        self._kept.append(code)

    def _on_first_start(self, frame: FrameType, reads: Reads) -> None:
        code, namespace, walk = frame.f_code, frame.f_globals, self.walk
        self._started[id(code), id(namespace)] = code
        if walk.enter(frame):
            self._hidden.add(id(code))
        if not is_standard(namespace.get("__name__")):
            walk.add_questions(code)
            walk.add_arithmetic(frame)
        is_users = not is_library(namespace.get("__name__"))
        if is_users:
            self._note_habits(code, reads)
            self._escapes.started(frame)
            if not origin.is_installed(namespace):
                numbers = (_may_be_number(each, frame) for each in reads.identity_operands)
                if reads.tests_type or any(numbers):
                    walk.note_number_test()
        if reads.lookups or not ENTROPY.isdisjoint(code.co_names):
            self.monitor.report_calls(code)
        varies = reads.opened or id(code) in self._hidden or code is _IMPORT
        if not (varies or code.co_flags & _IS_GENERATOR or code.co_name == "<module>"):
            self._settle(code)

    def _on_each_start(self, frame: FrameType, reads: Reads) -> None:
        if frame.f_code.co_flags & _IS_GENERATOR:
            self.resumptions[id(frame)] += 1
        if iterator := self.walk.iterators.get(id(frame)):
            iterator.was_resumed = True
        for variable in reads.opened:
            self._open(evaluate(variable, frame))
        if id(frame.f_code) in self._hidden or frame.f_code is _IMPORT:
            with self.walk.semantics.unwatched():
                self._import(frame) if frame.f_code is _IMPORT else self._follow_hidden(frame)
                self.walk.drain()

    def _note_habits(self, code: CodeType, reads: Reads) -> None:
        """Libraries have all of these, on their own objects."""
        walk = self.walk
        walk.usage.compares_identity |= reads.compares_identity
        walk.usage.compares_variables |= ("id",) in reads.globals
        walk.add_names(map(property_name, reads.names & walk.semantics.array_properties.keys()))
        if reads.converts:
            walk.open_records()
        if reads.formats_unknown:
            walk.open_all()
        # A random state that is drawn from and put back looks untouched.
        names = set(code.co_names)
        self._rewinds |= names & _SAVES_AND_RESTORES
        pairs = ({f"get{each}", f"set{each}"} for each in ("state", "_state"))
        if ("random" in names or "random" in walk.usage.names) and any(
            map(self._rewinds.issuperset, pairs)
        ):
            self._entropy = self._entropy or max(self._rewinds)
        self._entropy = self._entropy or min(_REWINDS & names, default=None)

    def _import(self, frame: FrameType) -> None:
        name, package = frame.f_locals["name"], frame.f_locals["package"]
        wanted = Import(name.lstrip("."), len(name) - len(name.lstrip(".")))
        self.walk.scopes.add_import(wanted, {"__package__": package})

    def _follow_hidden(self, frame: FrameType) -> None:
        """What only C code holds, as an operator's kernel, still has a closure or a `self`."""
        code, variables, walk = frame.f_code, frame.f_locals, self.walk
        found: list[Any] = []
        if set(code.co_freevars) - {"__class__"}:
            known = _closures.setdefault(code, weakref.WeakSet())
            if not running_in(frame, known):
                known.update(e for e in gc.get_referrers(code) if type(e) is FunctionType)
            # The search misses what gc.freeze() has hidden. Its variables' values are still here.
            found += running_in(frame, known) or map(variables.get, code.co_freevars)
        if is_method(code) and not is_library(frame.f_globals.get("__name__")):
            found.append(variables.get("self"))
        for each in found:
            if id(each) not in walk.guards.ids:
                walk.usage.hidden.append(each)
                walk.follow(type(each).__name__, each)

    def _on_call(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        if type(function) not in (BuiltinFunctionType, MethodDescriptorType):
            return
        name = function.__name__
        if name in ENTROPY and not _is_seeded(frame):
            self._entropy = name
        elif name in SOURCES and not is_library(frame.f_globals.get("__name__")):
            self._escapes.calling(frame, offset, function, first)
        elif name in LOOKUPS and function.__qualname__ == name:
            subject, attribute = reads_of(frame.f_code).lookups.get(offset, (None, None))
            if isinstance(attribute, Variable):
                attribute = evaluate(attribute, frame)
            if type(attribute) is not str or attribute == "__dict__":
                self._open(evaluate(subject, frame) if subject else MISSING)
            elif attribute not in self.walk.usage.names:
                with self.walk.semantics.unwatched():
                    self.walk.add_names([attribute])
                    self.walk.drain()

    def _open(self, value: Any) -> None:
        walk = self.walk
        self.eager_methods.remove(id(value))
        if not (walk.usage.opens_all if value is MISSING else id(value) in walk.usage.opened):
            with walk.semantics.unwatched():
                walk.open_all() if value is MISSING else walk.open(value)
                walk.drain()


def is_process_random(guard: Guard) -> bool:
    """Return whether a guard is that of Python's or NumPy's global random state."""
    return type(guard) is ValueGuard and guard.cell.name in cells.GLOBAL_RANDOM


def _callers(frame: FrameType) -> tuple[int, ...]:
    """The ids of its code, and of that of the two frames above it."""
    caller = frame.f_back
    outer = caller and caller.f_back
    return (id(frame.f_code), id(caller.f_code), id(outer.f_code)) if caller and outer else ()


def _machinery_above(frame: FrameType, machinery: tuple[str, ...]) -> int | None:
    """How far up unigraph has called this library code, or a framework this part of Python's."""
    caller: FrameType | None = frame
    depth, is_pythons = 0, True
    while caller and caller.f_code is not _ENTRY:
        module = caller.f_globals.get("__name__")
        if origin.is_own(module) or (is_pythons and origin.is_machinery(module, machinery)):
            return depth
        if not is_library(module):
            return None
        is_pythons &= is_standard(module)
        caller, depth = caller.f_back, depth + 1
    return None


def _is_seeded(frame: FrameType) -> bool:
    return frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is not None


def _may_be_number(variable: Variable | None, frame: FrameType) -> bool:
    value = evaluate(variable, frame) if variable else MISSING
    return value is MISSING or (
        isinstance(value, int | float | list) and not isinstance(value, bool | enum.Enum)
    )
