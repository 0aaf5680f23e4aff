"""Compiles CUDA C with NVRTC. This needs neither a GPU nor a driver."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from unigraph.driver import kernel_cache
from unigraph.driver.api import Version, bindings_version, install_advice
from unigraph.errors import BackendUnavailableError, UnigraphError, UnsupportedError

_STANDARD = "--std=c++17"
_INCLUDES = re.compile(r"include|^-I")
_loading = threading.Lock()  # the bindings look for the library at their first call


class CompileError(UnigraphError):
    """NVRTC refused a kernel."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    symbol: bytes


@functools.cache
def _load() -> Any:
    """`cuda.bindings.nvrtc`, or why not: a search that fails is slow, so it is made once."""
    try:
        major = bindings_version().major
    except BackendUnavailableError as error:
        return str(error)
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call looks for the library
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"NVRTC, which compiles kernels, did not load ({cause}). {install_advice(major)}."
    return nvrtc


def _nvrtc() -> Any:
    with _loading:
        loaded = _load()
    if isinstance(loaded, str):
        raise UnsupportedError(loaded)
    return loaded


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise CompileError(f"{function} failed with {status.name}. Check the kernel's name.")
    return results[0] if len(results) == 1 else results


def version() -> Version:
    """NVRTC's; `UnsupportedError` with the cause if it does not load."""
    return Version(*_call("nvrtcVersion"))


@functools.cache
def build() -> tuple[object, ...]:
    """Identifies the compiler. Its version has no patch number, so its size stands for that."""
    release = version()  # first, since it says why NVRTC is missing
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = load_nvidia_dynamic_lib("nvrtc").abs_path
    return release, library and os.path.getsize(library)


def check_fits(driver: Version) -> None:
    """A driver runs code from any NVRTC of its own major version, or an older one."""
    if version().major > driver.major:
        raise UnsupportedError(
            f"NVRTC {version()} makes code that a driver for CUDA {driver} cannot load. Upgrade "
            f"the driver, or uninstall nvidia-cuda-nvrtc. {install_advice(driver.major)}."
        )


def _architecture(capability: tuple[int, int]) -> str:
    known, wanted = _call("nvrtcGetSupportedArchs"), 10 * capability[0] + capability[1]
    if wanted not in known:
        raise UnsupportedError(
            f"NVRTC {version()} cannot compile for this GPU, which is sm_{wanted}. Install "
            f"{'an older' if wanted < min(known) else 'a newer'} NVRTC in its place."
        )
    return f"sm_{wanted}"


def _header_folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    found = map(find_nvidia_header_directory, ("cudart", "cccl", "nvcc"))
    return list(dict.fromkeys(filter(None, found)))


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


@contextmanager
def _locale_kept() -> Iterator[None]:
    """NVRTC 12.4 leaves its thread in the C locale, where open() then reads only ASCII."""
    use_locale = ctypes.CDLL(None).uselocale  # Python's module knows only the process's locale
    use_locale.argtypes, use_locale.restype = [ctypes.c_void_p], ctypes.c_void_p
    usual = use_locale(None)
    try:
        yield
    finally:
        use_locale(usual)


def _failure(name: str, log: str) -> CompileError:
    remedy = "Correct what the log names"
    if "open source file" in log:
        remedy += f". If it lacks one of CUDA's headers: {install_advice(version().major)}"
    return CompileError(f"Kernel {name!r} did not compile. {remedy}.\n{log}")


@functools.cache
def compile_kernel(
    source: str, name: str, capability: tuple[int, int], flags: tuple[str, ...] = ()
) -> Compiled:
    """`name` is as C++ writes it, with any namespace and template arguments.

    Threads may compile side by side.
    """
    path = None
    if not any(map(_INCLUDES.search, (source, *flags))):  # a header may change unseen
        path = kernel_cache.path_for(source, name, capability, _STANDARD, flags, build())
    if path and (stored := kernel_cache.load(path)):
        symbol, _, cubin = stored.partition(b"\0")
        return Compiled(cubin, symbol)
    compiled = compile_afresh(source, name, capability, flags)
    if path:
        kernel_cache.store(path, compiled.symbol + b"\0" + compiled.cubin)
    return compiled


def compile_afresh(
    source: str, name: str, capability: tuple[int, int], flags: tuple[str, ...] = ()
) -> Compiled:
    options = [f"--gpu-architecture={_architecture(capability)}", _STANDARD, *flags]
    if "include" in source:  # the search is slow
        options += (f"--include-path={folder}" for folder in _header_folders())
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        _call("nvrtcAddNameExpression", program, name.encode())
        encoded = [option.encode() for option in options]
        with _locale_kept():
            (status,) = _nvrtc().nvrtcCompileProgram(program, len(encoded), encoded)
        if status:
            log = _read(program, "ProgramLog").decode(errors="replace").rstrip("\0\n")
            raise _failure(name, log or status.name)
        symbol = _call("nvrtcGetLoweredName", program, name.encode())
        return Compiled(_read(program, "CUBIN"), symbol)
    finally:
        _call("nvrtcDestroyProgram", program)
