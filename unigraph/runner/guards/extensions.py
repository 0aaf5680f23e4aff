"""Finds the calls into other people's compiled code that cannot be kernel launches.

No guard sees what `orjson.dumps` or libc's `rand` reads and writes, so such a call has effects. A
launcher's call has to replay, though. The two are told apart by the library that holds the machine
code, since a monitor is not shown a call's arguments, and a capture would make the call once more.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

from unigraph.class_cache import per_class
from unigraph.location import is_framework
from unigraph.runner.guards import binaries, origin

_WORD = ctypes.sizeof(ctypes.c_void_p)
_POINTER = ctypes.CFUNCTYPE(None).__mro__[1]  # the class of all of ctypes' functions
_DESCRIPTORS = (MethodDescriptorType, ClassMethodDescriptorType, GetSetDescriptorType)
_TP_NEW = 65
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
# Python calls any other special method with no event for a monitor.
_NO_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("new", "init", "del", "doc", "dict", "weakref", "module", "class_getitem")
) | {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"}


def host_code(value: Any, owner: Any, frameworks: frozenset[str]) -> str | None:
    """Return the name of an extension's function, if a use of the value runs one on the host alone.

    The value may be a function, a class, a property, or an object that has operators in C.
    `owner` is the object that it was taken from, and `frameworks` are the backends' packages.
    """
    kind: type = type(value)
    if kind is property or kind.__name__ == "instancemethod":  # the second is pybind11's
        return host_code(value.fget if kind is property else value.__func__, owner, frameworks)
    if (files := _files_of(value, owner)) is None:
        return host_operator(kind, frameworks)
    if not files or any(_is_known(each, frameworks) for each in files):
        return None
    if any(_is_trusted(each, frameworks) for each in _modules_of(value)):
        return None
    if any(map(binaries.may_launch, files)):
        return None
    library = os.path.basename(files[0]).partition(".")[0] or "generated code"
    return f"{getattr(value, '__name__', '') or 'a function'} of {library}"


def _files_of(value: Any, owner: Any = None) -> list[str] | None:
    """Return the files that may hold a function's machine code, or None for any other value."""
    kind: type = type(value)
    if kind is MethodWrapperType:
        return _files_of(vars(value.__objclass__).get(value.__name__))
    if (address := _address_of(value)) is not None:
        return [binaries.file_at(address)]
    if kind.__name__.startswith(("cython_f", "fused_cython_f", "nb_func", "nb_meth", "nb_bound")):
        module = getattr(value, "__module__", None) or origin.module_of(type(owner))
        return _extension_files(origin.package_of(module)) or [""]
    return None


def _address_of(value: Any) -> int | None:
    """Return where a function's machine code is, by the structs in CPython's headers."""
    kind: type = type(value)
    if issubclass(kind, BuiltinFunctionType):  # m_ml->ml_meth
        return _word(_word(_body_of(value), 0), 1)
    if kind in _DESCRIPTORS:  # d_method->ml_meth, or d_getset->get
        return _word(_word(_body_of(value), 3), 1)
    if kind is WrapperDescriptorType:  # d_wrapped
        return _word(_body_of(value), 4)
    if issubclass(kind, _POINTER):
        return _word(ctypes.addressof(value), 0)
    if issubclass(kind, type):
        initializer = vars(value).get("__init__")
        is_in_c = type(initializer) is WrapperDescriptorType
        return _address_of(initializer) if is_in_c else int(_slot_of(value, _TP_NEW)) or None
    return None


def _body_of(value: Any) -> int:
    return id(value) + object.__basicsize__


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value


@functools.lru_cache(maxsize=256)
def _extension_files(package: str) -> list[str]:
    """Return the files of a package's compiled modules, for functions that show no address."""
    modules = (
        each for name, each in sys.modules.copy().items() if origin.package_of(name) == package
    )
    files = (str(getattr(each, "__dict__", {}).get("__file__")) for each in modules)
    return [os.path.realpath(each) for each in files if each.endswith(".so")]


def is_property(member: Any) -> bool:
    return type(member) in (property, GetSetDescriptorType)


def host_operator(kind: type, frameworks: frozenset[str], but: str = "") -> str | None:
    """Return `host_code` for the first of a class's special methods that has any."""
    for name, member, effect in host_members((kind, frameworks)):
        if name[:2] == "__" == name[-2:] and name != but and not is_property(member):
            return effect
    return None


@per_class
def host_members(question: tuple[type, frozenset[str]]) -> list[tuple[str, Any, str]]:
    """Return a class's members that run host code, each as (name, member, its `host_code`)."""
    kind, frameworks = question
    found = []
    for base in kind.__mro__:
        members = type.__getattribute__(base, "__dict__")
        # The second are pybind11's enums, which never change.
        if _is_trusted(origin.module_of(base), frameworks) or "__entries" in members:
            continue
        for name, member in list(members.items()):
            is_wrapper = type(member) is property or type(member).__name__ == "instancemethod"
            is_compiled = is_wrapper or (not issubclass(type(member), type) and _files_of(member))
            is_used = is_compiled and type(name) is str and name not in _NO_OPERATORS
            if is_used and (effect := host_code(member, None, frameworks)):
                found.append((name, member, effect))
    return found


@functools.lru_cache(maxsize=4096)
def _is_known(file: str, frameworks: frozenset[str]) -> bool:
    """Return whether a file is Python's own, which `purity` lists, or in a framework's folder."""
    if file == binaries.file_at(_address_of(len) or 0) or "/lib-dynload/" in file:
        return True
    packages = (
        each
        for name, each in sys.modules.copy().items()
        if "." not in name and _is_trusted(name, frameworks)
    )
    folders = (
        folder for each in packages for folder in getattr(each, "__dict__", {}).get("__path__", ())
    )
    return any(file.startswith(os.path.realpath(each) + os.sep) for each in folders)


def _modules_of(function: Any) -> list[object]:
    """Return the modules that a function says it is from. Its file may be anywhere."""
    if issubclass(type(function), type):
        return [origin.module_of(function)]
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    return [getattr(function, "__module__", None), *map(origin.module_of, owner.__mro__)]


def _is_trusted(module: object, frameworks: frozenset[str]) -> bool:
    return is_framework(module) or origin.package_of(module) in frameworks
