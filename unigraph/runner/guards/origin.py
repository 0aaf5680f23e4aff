"""Whose code or object something is, where that decides how it is guarded."""

from __future__ import annotations

import dataclasses
import functools
import gc
import sys
import threading
import types
from typing import Any

from unigraph.class_cache import per_class
from unigraph.location import is_library, is_standard

_OWN = ("unigraph.", "unigraph_")
# Their state is caches and bookkeeping, which change no result.
_INERT = ("re.", "typing.", "abc.", "linecache.", "traceback.", "_pytest.")
# What these call does not count either: output is an effect, and a module is imported once.
_MUTED = ("logging.", "warnings.", "_py_warnings.", "importlib._bootstrap", "_frozen_importlib")
_HOST_ONLY = ("numpy", "pybind11_builtins", "unigraph")
_C_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
_HEAP_TYPE = 1 << 9
OUTPUT = ("write", "flush")
"""The methods of a stream that `print` calls."""


def is_own(module: object) -> bool:
    return f"{module}.".startswith(_OWN) and not str(module).startswith("unigraph.testing")


def is_plumbing(frame: types.FrameType, dispatchers: tuple[str, ...]) -> bool:
    """Whether it is code that runs for each operator, and that tells no watch anything."""
    module = f"{frame.f_globals.get('__name__')}."
    makes_tuple = module.startswith("namedtuple_") and frame.f_code.co_filename == "<string>"
    return makes_tuple or is_own(module) or module.startswith(dispatchers)


def is_muted(module: object, compilers: tuple[str, ...]) -> bool:
    return f"{module}.".startswith((*_MUTED, *compilers))


@functools.lru_cache(maxsize=4096)
def is_machinery(module: object, framework: tuple[str, ...]) -> bool:
    """Whether a module's code guards nothing. `framework` lists the backend's such modules."""
    return is_own(module) or f"{module}.".startswith((*_INERT, *_MUTED, *framework))


def is_machine(kind: type, framework: tuple[str, ...]) -> bool:
    """Whether instances are guarded by identity alone."""
    if kind is dataclasses.Field:  # a constant, of which each model's classes have hundreds
        return True
    if not is_machinery(module_of(kind), framework):
        return False
    modules = [module_of(base) for base in kind.__mro__]
    return all(
        is_machinery(each, framework) or is_standard(each) or each.startswith("pybind11")
        for each in modules
    )


def module_of(kind: type) -> str:
    """Read past any metaclass."""
    try:
        module = vars(type)["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def package_behind(value: Any) -> str:
    """Return the package of a module, a function or a class; empty for any other value."""
    if issubclass(type(value), type):
        return package_of(module_of(value))
    if type(value) is types.FunctionType:
        return package_of(value.__globals__.get("__name__"))
    return package_of(vars(value).get("__name__")) if type(value) is types.ModuleType else ""


def is_third_party(module: object) -> bool:
    return is_library(module) or is_installed(getattr(sys.modules.get(str(module)), "__dict__", {}))


def is_installed(namespace: dict[str, Any]) -> bool:
    """Whether a module's globals are those of a package that was installed."""
    return "-packages/" in str(namespace.get("__file__"))


@per_class
def native_packages_of(kind: type) -> frozenset[str]:
    """Where a class, or a base of it, is written in C and might drive a GPU."""
    found = set()
    for base in kind.__mro__:
        module = module_of(base)
        if any(
            type(member) in _C_MEMBERS and _is_of(member, base) for member in vars(base).values()
        ):
            is_unnamed = module == "builtins" and base.__flags__ & _HEAP_TYPE  # as PyO3's are
            found.add(base.__name__ if is_unnamed else native_package(module))
    return frozenset(found - {""})


def _is_of(member: Any, kind: type) -> bool:
    return getattr(member, "__objclass__", getattr(member, "__self__", None)) is kind


def native_package(module: object) -> str:
    """The package of a module written in C; empty if it is sure to stay on the host."""
    package = package_of(module or "")
    if package in ("ctypes", "_ctypes"):
        return "ctypes"
    # Cython's and nanobind's function types: the function itself tells its module.
    is_generic = package.startswith(("_cython_", "nanobind"))
    return "" if is_generic or package in _HOST_ONLY or is_standard(package) else package


def is_output(frame: types.FrameType) -> bool:
    """Whether the frame words a warning, or is a stream's method, which `print` has called."""
    code = frame.f_code
    if code.co_name not in (*OUTPUT, "__init__") or not code.co_argcount:
        return False
    subject = frame.f_locals.get(code.co_varnames[0])
    if code.co_name == "__init__":
        return issubclass(type(subject), Warning)
    return subject is sys.stdout or subject is sys.stderr


_collector: list[int] = []  # the thread that is collecting, if one is


def _note_collection(phase: str, _: object) -> None:
    _collector[:] = [threading.get_ident()] if phase == "start" else []


gc.callbacks.append(_note_collection)


def is_collection(frame: types.FrameType) -> bool:
    """Whether it is a callback or a finalizer of the garbage collector, and no part of the call."""
    callbacks = (getattr(each, "__code__", None) for each in gc.callbacks)
    return threading.get_ident() in _collector or any(each is frame.f_code for each in callbacks)
