"""Finds the user's own line among the frames of libraries."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from unigraph.errors import UnigraphWarning

_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
# Messages point past these to the user's line. Their code is also spared the guesses, as at hidden
# effects, that would make a call run eagerly if it were the program's own.
_LIBRARIES = {
    *("cuda", "cupy", "cupyx", "cupy_backends", "numpy", "paddle"),
    *("torch", "torchvision", "transformers", "triton"),
    *("_pytest", "pytest", "unigraph", "unigraph_cpu", "unigraph_cuda", "unigraph_cupy"),
    *("unigraph_paddle", "unigraph_torch"),
}
_GENERATED = "<eval_with_key>"  # by FX, under a new name each time that it traces a line
_PLUMBING = ("unigraph", "contextlib", "torch._", "torch.overrides", "torch.utils._")


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class DeepLocation(Location):
    """The user's line, and the line in a library that it led to."""

    inner: Location

    def __str__(self) -> str:
        return f"{super().__str__()}, through {self.inner}"


def is_standard(module: object) -> bool:
    """Whether a module is Python's own, and not the user's `wave.py`."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith((_STANDARD_FOLDER, sys.base_exec_prefix + "/lib"))


def is_library(module: object) -> bool:
    """Whether a module's name is that of Python's, a framework's or unigraph's own code."""
    return is_framework(module) or is_standard(module)


@functools.lru_cache(maxsize=4096)
def is_framework(module: object) -> bool:
    """Return whether a module's name is that of a framework's code, or of unigraph's own."""
    name = str(module)
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("unigraph.testing")


def is_library_file(path: str) -> bool:
    """The same for a file, where that is all that a tracer has recorded."""
    modules = (sys.modules.get(name) for name in _LIBRARIES)
    folders = tuple(folder + os.sep for each in modules for folder in getattr(each, "__path__", ()))
    return path.startswith((*folders, "<"))


def _is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def is_inside_unigraph(frame: FrameType | None) -> bool:
    """Whether unigraph runs between the frame and the user's innermost, or is about to."""
    while frame and not _is_users(frame):
        if str(frame.f_globals.get("__name__")).startswith(("unigraph", "contextlib")):
            return True
        frame = frame.f_back
    return False


def raised_by_user(error: BaseException) -> bool:
    """Whether the error's innermost frame is the user's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and _is_users(frames[-1])


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> Location | None:
    for frame, line in frames:
        if _is_users(frame):
            return Location(frame.f_code.co_filename, line)
    return None


def users_frame() -> FrameType | None:
    """Return the user's innermost frame on this thread's stack."""
    return next(
        (frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_users(frame)), None
    )


def calling_line() -> Location | None:
    """The user's innermost line on this thread's stack."""
    return _first_of_user(traceback.walk_stack(sys._getframe()))


def with_inner_line(where: Location | None) -> Location | None:
    """Adds the innermost line on this thread's stack, if that is a library's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING) or _is_users(frame):
            inner = Location(frame.f_code.co_filename, line)
            if where and inner != where:
                where = DeepLocation(*where)
                where.inner = inner
            break
    return where


@functools.lru_cache(maxsize=4096)
def _is_model(module: object) -> bool:
    return ".models." in str(module) if is_framework(module) else not is_standard(module)


def model_line() -> Location | None:
    """As `calling_line`, but a model library's line counts: it tells one node from another."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _is_model(frame.f_globals.get("__name__")):
            file = frame.f_code.co_filename
            if not file.startswith(_GENERATED):
                return Location(file, frame.f_lineno)
        frame = frame.f_back
    return None


def raising_line(error: BaseException) -> Location | None:
    """The user's innermost line in the error's traceback."""
    return _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def raising_instruction(error: BaseException) -> tuple[CodeType, int] | None:
    """Return the user's innermost code in the error's traceback, and the offset that it was at."""
    found, entry = None, error.__traceback__
    while entry:
        if _is_users(entry.tb_frame):
            found = entry.tb_frame.f_code, entry.tb_lasti
        entry = entry.tb_next
    return found


def warn(message: str) -> None:
    """Warn at the user's line, however deep in unigraph the cause was found."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    level = next((level for level, (frame, _) in frames if _is_users(frame)), 2)
    warnings.warn(message, UnigraphWarning, stacklevel=level)
