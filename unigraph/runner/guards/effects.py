"""Finds the calls that have effects, just before they are made.

In `log.info("loss %s", x)` the program calls `Logger.info`, which asks for its level. If that is
off, the answer is guarded and the call is pure. If it is on, the start of `Logger._log` is the
effect: the outermost call that is not known to be pure. What that calls in turn is part of it.

A framework's code is trusted to be pure, apart from what it prints, logs and warns, and what its
public code reads from files and clocks.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any

from unigraph.backend import Cell
from unigraph.errors import UnigraphWarning
from unigraph.location import DeepLocation, Location
from unigraph.runner.fallback import EFFECT_REMEDY
from unigraph.runner.guards import origin, purity
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.instructions import is_in_finally
from unigraph.runner.guards.purity import Role
from unigraph.runner.guards.walk import Walk
from unigraph.runner.hooks.hooks import EffectSite, Place
from unigraph.runner.signature.arguments import Arguments

_ENTRY = Arguments.call.__code__
_WATCHERS = tuple(f"unigraph.runner.{each}" for each in ("record.", "probe", "sizes."))
_LOOK_UP_SYMBOL = ctypes.CDLL.__getitem__.__code__
# These functions of `logging` do nothing until they have asked for the level.
_ASKING_FIRST = frozenset(
    ("debug", "info", "warn", "warning", "error", "exception", "critical", "fatal", "log")
)
_ASKING = frozenset(("isEnabledFor", "getEffectiveLevel"))
_LOOKING_UP = frozenset(("getLogger", "getChild", "getLevelName", "process", "__repr__"))
_WARNINGS = ("warnings", "_py_warnings")
# These move the device's generators, or look at the real stack.
_NEVER_REPEATED = ("seed", "set_state", "set_offset", "breakpoint", "settrace", "set_trace", "pdb.")
_PRINTING = frozenset(("print", "stdout", "stderr"))


class Effect(Change):
    """A call that a replay must not skip, and that a capture must not make."""

    where: Location | None
    stack: int
    """A hash of the lines that led to it."""
    is_unstoppable: bool
    """Whether a capture could not stop before it: it is cleanup, or comes from an operator."""
    has_begun: bool
    """Whether it has to be made, as a lock's `__exit__` has, and whatever a finalizer does."""
    site: EffectSite | None
    """Where it could become a host call, if anywhere."""
    obstacle: str | None = None
    """Why it has not."""


class EffectFinder:
    """Judges the events of one watched call, and hands each effect to `on_effect`."""

    def __init__(self, walk: Walk, on_effect: Callable[[Effect], None]) -> None:
        self._walk, self._on_effect = walk, on_effect
        backends = filter(None, (walk.backend, *(each.backend for each in walk.guests.values())))
        packages = [name for each in backends for name in each.semantics.native_packages]
        self.frameworks = frozenset((*packages, *map(origin.package_of, walk.guests)))
        """The packages of the backends in use, whose code is trusted."""
        self._conditions = walk.semantics.effectful
        self._effectful = (*self._conditions, *purity.NUMPY_FILES)
        self._passing = tuple(name for name, cell in self._conditions.items() if cell)
        self._filters = _filters()  # from before any `catch_warnings` in the call
        self._pure: dict[int, Any] = {}
        self.unsettled: set[int] = set()
        """The ids of code each of whose starts has to be reported."""

    def _role_of(self, frame: FrameType) -> Role:
        return purity.role_of(frame.f_globals.get("__name__"), self.frameworks)

    def started(self, frame: FrameType) -> Role:
        """Judge a Python function as it starts. Return how what it goes on to do is judged."""
        code, module, role = frame.f_code, frame.f_globals.get("__name__"), self._role_of(frame)
        name = f"{module}.{code.co_qualname}"
        if code.co_name == "<module>" or name in purity.PURE_IN_PYTHON:
            return Role.PROGRAM if role is Role.PROGRAM else Role.TRUSTED
        if code is _LOOK_UP_SYMBOL and sys.version_info < (3, 12):
            self._on_symbol(frame)
            return Role.TRUSTED
        if module == "logging":
            self._on_logging(frame)
        elif module in _WARNINGS:
            self._on_warning(frame)
        elif origin.package_of(module) in purity.OUTSIDE_MODULES and self._is_public(frame.f_back):
            self.unsettled.add(id(code))
            self._report(name, frame.f_back)
        elif role is Role.EFFECTFUL or f"{name}.".startswith(self._effectful):
            self.unsettled.add(id(code))
            caller = frame.f_back if role is Role.EFFECTFUL else self._past_wrappers(frame.f_back)
            if self._is_programs(caller) and self._is_active(f"{name}."):
                self._report(name, caller)
        elif code.co_name in origin.OUTPUT and origin.is_output(frame):
            self._report_output(code.co_qualname, frame.f_back)
        elif role is Role.HELPER and not self._is_programs(frame.f_back):
            self.unsettled.add(id(code))  # the program may yet call it
        else:
            return role
        return Role.TRUSTED

    def calling(self, frame: FrameType, function: Any, first: Any) -> None:
        """Judge a call into C."""
        if id(function) in self._pure:
            return
        if function is warnings.warn or _prints(function, first):
            self.calling_in_framework(frame, function, first)
        elif name := purity.native_effect(function, first, self._walk.guards.ids, self.frameworks):
            if self._is_programs(frame):
                self._report(name, frame)
            else:
                self.calling_in_framework(frame, function, first)
        elif purity.is_always_alike(function):
            self._pure[id(function)] = function

    def may_have_effects(self, frame: FrameType, with_warnings: bool) -> bool:
        """Return whether a frame is a framework's, and its calls into C may print, warn or read."""
        names = frame.f_code.co_names
        is_named = not _PRINTING.isdisjoint(names) or (with_warnings and "warn" in names)
        return (is_named or not purity.OUTSIDE.isdisjoint(names)) and self._is_frameworks(frame)

    def calling_in_framework(self, frame: FrameType, function: Any, first: Any) -> None:
        """Judge a call into C by its output, and by whether it reads a file or a clock."""
        if function is warnings.warn and self._is_heard(frame):
            self.guard_filters()
        elif _prints(function, first):
            self._report_output(function.__qualname__, frame)
        elif type(function) is BuiltinFunctionType and function.__name__ in purity.OUTSIDE:
            name = purity.native_effect(function, first, (), self.frameworks)
            if name and self._is_public(frame):
                self._report(name, frame)

    def _is_public(self, frame: FrameType | None) -> bool:
        """Return whether a frame is a framework's, and the program has called it with no machinery.

        What compilers, tuners and kernel caches read from files and clocks changes no result.
        """
        machinery, is_frameworks = self._walk.semantics.machinery, False
        while frame and frame.f_code is not _ENTRY:
            role, module = self._role_of(frame), frame.f_globals.get("__name__")
            if role is Role.PROGRAM:
                break
            is_frameworks |= self._is_frameworks(frame)
            is_plain = self._is_frameworks(frame) or role is Role.HELPER
            is_judged = f"{module}.{frame.f_code.co_qualname}.".startswith(self._effectful)
            if not is_plain or is_judged or origin.is_machinery(module, machinery):
                return False
            frame = frame.f_back
        return is_frameworks and frame is not None

    def _on_symbol(self, frame: FrameType) -> None:
        """Judge `library["name"]` as a call, since it makes a function that no variable holds."""
        self.unsettled.add(id(frame.f_code))
        if (caller := frame.f_back) and self._role_of(caller) is Role.PROGRAM:
            library, name = map(frame.f_locals.__getitem__, frame.f_code.co_varnames[:2])
            with contextlib.suppress(AttributeError):  # the real lookup will raise it
                self.calling(caller, ctypes.CDLL.__getitem__(library, name), None)

    def _report_output(self, name: str, frame: FrameType | None) -> None:
        if self._is_heard(frame):
            self._report(name, frame, is_output=True)

    def _is_frameworks(self, frame: FrameType) -> bool:
        package = origin.package_of(frame.f_globals.get("__name__"))
        return package == "numpy" or package in self.frameworks

    def _is_heard(self, frame: FrameType | None) -> bool:
        """Return whether the frame's output is the call's, as a framework's is too."""
        while frame and (self._role_of(frame) is Role.HELPER or is_asking_first(frame)):
            frame = frame.f_back
        return bool(frame and self._is_frameworks(frame)) or self._is_programs(frame)

    def loading(self, frame: FrameType, name: str) -> None:
        self._report(name, frame)

    def _is_programs(self, frame: FrameType | None) -> bool:
        """Return whether the frame's calls are the program's, and not trusted code's own."""
        while frame and frame.f_code is not _ENTRY:
            role = self._role_of(frame)
            if role is Role.PROGRAM:
                return True
            is_asking = frame.f_code.co_name in _ASKING_FIRST and role is Role.EFFECTFUL
            if role is not Role.HELPER and not is_asking:
                return False
            frame = frame.f_back
        return frame is not None

    def _past_wrappers(self, frame: FrameType | None) -> FrameType | None:
        """Skip what a framework puts around its own functions, as to hide them from a compiler."""
        wrappers = self._walk.semantics.dispatchers
        while frame and f"{frame.f_globals.get('__name__')}.".startswith(wrappers):
            frame = frame.f_back
        return frame

    def _is_active(self, name: str) -> bool:
        """Return whether a function has effects now. If that may change, guard it."""
        for prefix, cell in self._conditions.items():
            if cell and name.startswith(prefix):
                self._walk.add_setting(prefix, cell)
                return bool(cell.get())
        return True

    def _on_logging(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_asking_first(frame) or code.co_name in _LOOKING_UP:
            return
        if not self._is_heard(frame.f_back):
            return
        if code.co_name not in _ASKING:
            self._report(f"logging.{code.co_qualname}", frame.f_back, is_output=True)
            return
        logger, level = frame.f_locals["self"], frame.f_locals.get("level")
        while issubclass(type(logger), logging.LoggerAdapter):
            logger = logger.logger
        asked = () if level is None else (level,)
        ask = partial(getattr(logging.Logger, code.co_name), logger, *asked)
        self._walk.add_setting((id(logger), level), Cell(f"the level of {logger.name}'s log", ask))

    def _on_warning(self, frame: FrameType) -> None:
        """A warning is an effect only if it gets past the filters, and is shown.

        A framework's counts only if it is to be shown each time. Its line may be one of unigraph's,
        which differs in a capture, so Python would take it for new there.
        """
        if frame.f_code.co_name != "_showwarnmsg":
            return
        shown = frame.f_locals["msg"]
        key = str(shown.message), shown.category, shown.lineno
        forms = key, key[:2], (*key[:2], 0)
        notes = [
            each.f_globals.get("__warningregistry__", {}) for each in _stack(frame, up_to=None)
        ]
        notes.append(vars(warnings)["onceregistry"])
        is_once = any(form in each for each in notes for form in forms)
        is_own = issubclass(shown.category, UnigraphWarning)
        if not self._is_programs(frame.f_back) and (is_once or is_own):
            return
        try:
            self.guard_filters()
            self._report("warnings.warn", frame.f_back, is_output=True)
        except BaseException:  # it has been noted as shown, and the real call has yet to show it
            for each, form in itertools.product(notes, forms):
                each.pop(form, None)
            raise

    def guard_filters(self) -> None:
        self._walk.add_setting(
            "warnings", Cell("the list of warning filters", _filters), self._filters
        )

    def _report(self, name: str, frame: FrameType | None, is_output: bool = False) -> None:
        frames = list(_stack(frame))
        if frames and origin.is_collection(frames[0]):
            return
        if not is_output and self._serves_framework(frames):
            return
        has_begun = name.endswith(".__exit__") or is_finalizing(frames)
        remedy = "Seed the generator outside the function" if "seed" in name else EFFECT_REMEDY
        effect = Effect(name, "was called", remedy=remedy)
        effect.where, effect.has_begun = self._where(frames), has_begun
        effect.stack = hash(tuple((each.f_code.co_filename, each.f_lineno) for each in frames))
        is_in_operator = is_output and bool(frames) and self._is_plumbing(frames[0])
        is_cleanup = any(
            each.f_code.co_name == "__exit__" or is_in_finally(each.f_code, each.f_lasti)
            for each in frames
        )
        effect.is_unstoppable = has_begun or is_in_operator or is_cleanup
        is_repeatable = not (is_finalizing(frames) or name.startswith(self._passing))
        is_repeatable &= not any(word in name for word in _NEVER_REPEATED)
        effect.site = self._site_of(frames, name) if is_repeatable else None
        self._on_effect(effect)

    def _site_of(self, frames: list[FrameType], name: str) -> EffectSite | None:
        """Pick the user's innermost call, or failing that a package's."""
        roles = list(map(self._role_of, frames))
        program = [at for at, role in enumerate(roles) if role is Role.PROGRAM]
        own = (at for at in program if not origin.is_installed(frames[at].f_globals))
        if (at := next(own, program[0] if program else None)) is None:
            return None
        is_direct = Role.PROGRAM not in roles[:at] and not any(
            map(self._is_frameworks, frames[:at])
        )
        return EffectSite(Place.of(frames[at]), is_direct, name.endswith(".__exit__") and not at)

    def is_native_effect(self, function: Any) -> bool:
        ids = self._walk.guards.ids
        name = purity.native_effect(function, None, ids, self.frameworks)
        return bool(name) and not any(word in str(name) for word in _NEVER_REPEATED)

    def _is_plumbing(self, frame: FrameType) -> bool:
        return origin.is_plumbing(frame, self._walk.semantics.dispatchers)

    def _serves_framework(self, frames: list[FrameType]) -> bool:
        """Return whether the frames are those of a package that trusted code imports and calls."""
        for inner, outer in itertools.pairwise(frames):
            if self._role_of(inner) is not Role.PROGRAM:
                continue
            if not origin.is_installed(inner.f_globals):
                return False
            if self._role_of(outer) is Role.TRUSTED:
                package = origin.package_of(inner.f_globals.get("__name__"))
                return package in map(origin.package_behind, list(outer.f_globals.values()))
        return False

    def _where(self, frames: list[FrameType]) -> Location | None:
        """Return the user's own line, and the line in a package that it led to."""
        lines = [
            (Location(each.f_code.co_filename, each.f_lineno), each.f_globals.get("__name__"))
            for each in frames
            if self._role_of(each) is Role.PROGRAM
        ]
        own = next((line for line, module in lines if not origin.is_third_party(module)), None)
        if own is None or own == lines[0][0]:
            return lines[0][0] if lines else None
        where = DeepLocation(*own)
        where.inner = lines[0][0]
        return where


def is_asking_first(frame: FrameType) -> bool:
    """Return whether the frame is a call such as `log.debug`, whose callees show what it does."""
    return frame.f_code.co_name in _ASKING_FIRST and frame.f_globals.get("__name__") == "logging"


def frames_of_call(frame: FrameType) -> list[FrameType]:
    """Return the frame and its callers, up to the graphed function."""
    return list(_stack(frame))


def is_finalizing(frames: list[FrameType]) -> bool:
    """Return whether these frames free an object, which happens once and cannot be stopped."""
    return any(
        each.f_code.co_name == "__del__" or each.f_code.co_qualname == "finalize.__call__"
        for each in frames
    ) or bool(frames and origin.is_collection(frames[0]))


def _stack(frame: FrameType | None, up_to: CodeType | None = _ENTRY) -> Iterator[FrameType]:
    while frame and not (frame.f_code is up_to and _is_outermost(frame)):
        yield frame
        frame = frame.f_back


def _is_outermost(frame: FrameType) -> bool:
    """Return whether a watcher has entered the function here, and no nested graphed function."""
    caller = frame.f_back.f_globals.get("__name__") if frame.f_back else ""
    return str(caller).startswith(_WATCHERS)


def _prints(function: Any, first: Any) -> bool:
    """Return whether a callable in C is `print`, or writes to a standard stream."""
    if type(function) not in (BuiltinFunctionType, MethodDescriptorType):
        return False
    owner = getattr(function, "__self__", first)
    is_stream = owner is not None and (owner is sys.stdout or owner is sys.stderr)
    return function is print or (is_stream and function.__name__ in origin.OUTPUT)


def _filters() -> tuple[object, ...]:
    return tuple(warnings.filters)
