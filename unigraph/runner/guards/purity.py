"""The list of calls that are known to be pure. Any other call into Python's library has effects.

Pure means that a replay may skip the call: all that it reads or writes is guarded, or is the
device's. `math.sqrt` and `list.append` are, and `print`, `time.time` and `Lock.acquire` are not.
No installed package is listed. Its Python code is judged by the calls that it makes.
"""

from __future__ import annotations

import _random
import enum
import functools
import hashlib
import io
import zlib
from collections.abc import Container
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from unigraph.location import is_standard
from unigraph.runner.guards import extensions, origin
from unigraph.values import BOUND_TYPES


class Role(enum.Enum):
    """How the Python code of a module is judged."""

    PROGRAM = enum.auto()
    """The user's, or an installed package's: by each call that it makes."""
    HELPER = enum.auto()
    """Likewise, but its calls count as those of its caller."""
    TRUSTED = enum.auto()
    """It is pure, whatever it calls. Only code of the program that it calls back is judged."""
    EFFECTFUL = enum.auto()
    """A call of it is an effect."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Modules are named without leading underscores, so that `heapq` also covers `_heapq`.

# What these lock, read or cache is their own bookkeeping.
_TRUSTED = _names(
    """abc annotationlib ast copyreg dataclasses dis enum frozen_importlib frozen_importlib_external
    functools importlib inspect linecache opcode pkgutil platform py_warnings re reprlib sysconfig
    tokenize typing warnings weakref weakrefset zipimport"""
)
# These compute, in Python and in C, apart from the functions that are listed below.
_COMPUTING = _names(
    """array base64 binascii bisect builtins calendar cmath codecs collections collections_abc
    colorsys contextlib contextvars copy ctypes datetime decimal difflib encodings fnmatch fractions
    graphlib heapq itertools json keyword math numbers operator pickle pprint pydecimal sre stat
    statistics string struct textwrap types unicodedata zlib"""
)
# The Python code of these only leads to calls into C, some of which are pure.
_MIXED = _names(
    "argparse genericpath hashlib ntpath os pathlib posixpath random traceback unittest urllib"
)
_IMPURE_FUNCTIONS = {
    "builtins": _names("breakpoint input open print"),
    "datetime": _names("now today utcnow"),
    "pickle": _names("dump load"),
    "numpy": _names("dump fromfile ranf sample seed set_bit_generator tofile"),
}
_PURE_FUNCTIONS = {
    "gc": _names("collect get_referents is_tracked isenabled"),
    "io": _names("BytesIO StringIO text_encoding"),
    "nt": _names("cpu_count fspath getpid _path_normpath _path_splitroot_ex"),
    "posix": _names("cpu_count fspath getpid _path_normpath _path_splitroot_ex"),
    "random": _names("Random"),
    "sys": _names(
        """_getframe _getframemodulename audit exc_info exception getdefaultencoding
        getfilesystemencodeerrors getfilesystemencoding getprofile getrecursionlimit getrefcount
        getsizeof gettrace intern is_finalizing"""
    ),
    "thread": _names("RLock _local allocate_lock lock"),
}
# A framework's generator that is given the same state at each call would look untouched.
_SEEDING = _names("graphsafe_set_state manual_seed seed set_offset set_state")
_READING = "from_file"  # a framework's function in C, for arrays and for their storage
# Compilers put `random`'s state back around their work. A draw in between is an effect.
_SAVING = _names("getstate setstate")
_HASHING = _names("blake2 hashlib md5 sha1 sha2 sha256 sha3 sha512")
# Their methods touch only the object itself, so they are pure if the call has made that.
_SELF_CONTAINED: tuple[type, ...] = (
    *(
        io.BytesIO,
        io.StringIO,
        _random.Random,
        type(zlib.compressobj()),
        type(zlib.decompressobj()),
    ),
    *(np.random.RandomState, np.random.Generator, np.random.BitGenerator),
    *{type(hashlib.new(name, usedforsecurity=False)) for name in ("sha256", "blake2b", "blake2s")},
)
_FILE = io.IOBase.__mro__[1]  # the class in C, whose test runs no Python code
_UNBOUND = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)

PURE_IN_PYTHON = _names("threading.RLock threading.Event.is_set")
"""The exceptions among the Python functions of modules that have effects."""
OUTSIDE = _names(
    """open stat lstat listdir scandir now time time_ns monotonic monotonic_ns perf_counter
    perf_counter_ns process_time"""
)
"""Python's functions in C that read files and clocks. Not even a framework's call is pure."""
OUTSIDE_MODULES = _names(
    """bz2 genericpath glob gzip lzma pathlib shutil socket subprocess tarfile tempfile timeit
    zipfile"""
)
"""The modules whose Python code reads files and clocks."""
NUMPY_FILES = ("numpy.lib._npyio_impl.", "numpy.lib.npyio.", "numpy._core.memmap.", "numpy.memmap.")
"""Prefixes of NumPy's Python functions that have effects."""


@functools.lru_cache(maxsize=4096)
def role_of(module: object, frameworks: frozenset[str]) -> Role:
    """Return how a module's Python code is judged. `frameworks` are the backends' packages."""
    package = origin.package_of(module)
    name, is_pythons = package.lstrip("_"), is_standard(module) or package.startswith("_frozen_")
    if origin.is_own(module) or package in frameworks:
        return Role.TRUSTED
    if not is_pythons:
        return Role.TRUSTED if name in ("numpy", "cuda", "pytest") else Role.PROGRAM
    if name in _TRUSTED:
        return Role.TRUSTED
    return Role.HELPER if name in _COMPUTING or name in _MIXED else Role.EFFECTFUL


def native_effect(
    function: Any, first: Any, lasting: Container[int], frameworks: frozenset[str]
) -> str | None:
    """Return the name of a callable that is written in C, unless it is known to be pure.

    `first` is its first argument, and `lasting` has the ids of objects from before the call.
    An extension's function counts as pure only if it may be a kernel launch.
    """
    while type(function) is functools.partial:
        function, first = function.func, next(iter(function.args), first)
    kind: type = type(function)
    if kind is MethodType:
        function, first = function.__func__, function.__self__
        kind = type(function)
    if kind is FunctionType:
        return None
    if issubclass(kind, type) and (
        issubclass(function, BaseException) or not _is_made_in_c(function)
    ):
        return None
    if on_host := extensions.host_code(function, first, frameworks):
        return on_host
    if issubclass(kind, type):
        return _unless_pure(origin.module_of(function), function.__name__)
    is_cython = kind.__name__.startswith(("cython_f", "fused_cython_f"))
    if not (kind in _UNBOUND or kind in BOUND_TYPES or is_cython):
        return None
    name, owner = function.__name__, function.__self__ if kind in BOUND_TYPES else first
    if name == _READING:
        return str(name)
    if kind in BOUND_TYPES and (owner is None or issubclass(type(owner), ModuleType)):
        return _unless_pure(function.__module__ or getattr(owner, "__name__", ""), name)
    is_method = not is_cython or "." in function.__qualname__
    if is_method and issubclass(type(owner), _SELF_CONTAINED) and not hasattr(object, name):
        is_pure = id(owner) not in lasting or name in _SAVING
        return None if is_pure else f"{type(owner).__name__}.{name}"
    if is_method and name in _SEEDING and id(owner) in lasting:
        return f"{type(owner).__name__}.{name}"
    if is_cython:
        return _unless_pure(function.__module__, name)
    holder = function.__objclass__ if kind in _UNBOUND else _class_with(owner, name)
    is_pure = holder is object or not _unless_pure(origin.module_of(holder), name)
    return None if is_pure else f"{holder.__name__}.{name}"


def is_file(kind: type) -> bool:
    return issubclass(kind, _FILE)


def is_source(value: Any) -> bool:
    """Return whether a value is a file that can be read, as by a loop, for which no call shows."""
    return is_file(type(value)) and not value.closed and bool(value.readable())


def listed_class(kind: type, effectful: Container[str]) -> type | None:
    """Return the base, if any, that a backend lists as one all of whose methods have effects."""
    listed = (e for e in kind.__mro__ if f"{origin.module_of(e)}.{e.__name__}." in effectful)
    return next(listed, None)


def is_always_alike(function: Any) -> bool:
    """Return whether a callable outlives its call, and is as pure whatever it is given."""
    kind: type = type(function)
    if kind in _UNBOUND:
        return not (
            issubclass(function.__objclass__, _SELF_CONTAINED) or function.__name__ in _SEEDING
        )
    if kind is BuiltinFunctionType:
        return function.__self__ is None or type(function.__self__) is ModuleType
    return issubclass(kind, type)


def _is_made_in_c(kind: type) -> bool:
    """Return whether a class has a constructor of its own in C."""
    members = vars(kind)
    return type(members.get("__new__")) in BOUND_TYPES or type(members.get("__init__")) in _UNBOUND


def _class_with(owner: Any, name: str) -> type:
    """Return the class that defines a method in C, for an instance or a class."""
    own = owner.__mro__ if issubclass(type(owner), type) else ()
    for kind in (*own, *type(owner).__mro__):
        if type(vars(kind).get(name)) in _UNBOUND:
            return kind
    return object


@functools.lru_cache(maxsize=4096)
def _unless_pure(module: object, name: str) -> str | None:
    package = origin.package_of(module)
    short = package.lstrip("_")
    if package == "numpy" or (is_standard(module) and short in _COMPUTING):
        is_pure = name not in _IMPURE_FUNCTIONS.get(short, ())
    elif is_standard(module):
        is_listed = short in _TRUSTED or short in _HASHING
        is_pure = is_listed or name in _PURE_FUNCTIONS.get(short, ())
    else:
        is_pure = True
    return None if is_pure else name if short == "builtins" else f"{short}.{name}"
