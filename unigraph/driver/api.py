"""Loads the CUDA driver's bindings on first use, and turns its status codes into errors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from unigraph.errors import BackendUnavailableError, CaptureError, UnigraphError
from unigraph.location import calling_line


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


_OLDEST_DRIVER = Version(12, 4)  # the first that lists a kernel's parameters
_BINDINGS_MODULES = ("cuda", "cuda.bindings")
_GET_A_DRIVER = "Install NVIDIA's driver; in a container, pass the GPU through (--gpus all)"


class DriverError(UnigraphError):
    """A driver call failed."""


class OutOfMemoryError(DriverError):
    """The driver could not allocate device memory."""


@dataclass(frozen=True)
class DriverInfo:
    version: Version
    device_count: int


def install_advice(major: int | None = None) -> str:
    """How to get the bindings, NVRTC and the headers for one major version of CUDA."""
    other = "" if major else " (cu12 for a driver older than 580)"
    return f'In unigraph\'s clone, run: pip install ".[cu{major or 13}]"{other}'


def _import_driver() -> Any:
    try:
        from cuda.bindings import driver
    except (ImportError, OSError) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name in _BINDINGS_MODULES
        problem = "are not installed" if is_missing else f"did not load ({error})"
        raise BackendUnavailableError(
            f"NVIDIA's Python bindings {problem}", install_advice()
        ) from error
    return driver


def _version(number: int) -> Version:
    return Version(number // 1000, number % 1000 // 10)


def bindings_version() -> Version:
    """The CUDA release that the bindings were made for."""
    return _version(_import_driver().CUDA_VERSION)


def driver_version() -> Version:
    """The newest CUDA release that the driver offers. It answers even if it cannot be used."""
    driver = _import_driver()
    try:
        return _version(driver.cuDriverGetVersion()[1] or 0)
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError("No NVIDIA driver was found", _GET_A_DRIVER) from error


def _start() -> tuple[Any, DriverInfo]:
    driver, offered, needed = _import_driver(), driver_version(), bindings_version()
    (status,) = driver.cuInit(0)
    if status:
        raise BackendUnavailableError(
            f"The NVIDIA driver found no usable GPU ({status.name})",
            "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it",
        )
    if offered < _OLDEST_DRIVER:
        raise BackendUnavailableError(
            f"The driver offers CUDA {offered}",
            f"Upgrade it to one for CUDA {_OLDEST_DRIVER} or later",
        )
    if offered.major < needed.major:
        raise BackendUnavailableError(
            f"cuda-bindings {needed} needs a driver for CUDA {needed.major}, and this one offers "
            f"CUDA {offered}",
            f"Upgrade the driver, or take older bindings. {install_advice(offered.major)}",
        )
    return driver, DriverInfo(offered, driver.cuDeviceGetCount()[1])


@functools.cache
def _load() -> tuple[Any, DriverInfo] | tuple[str, str]:
    """The bindings, or a reason and a remedy: a failure is found once and then repeated."""
    try:
        return _start()
    except BackendUnavailableError as error:
        return error.reason, error.remedy


def _loaded() -> tuple[Any, DriverInfo]:
    first, second = _load()
    if isinstance(second, str):
        raise BackendUnavailableError(first, second)
    return first, second


@functools.cache
def bindings() -> Any:
    """`cuda.bindings.driver`, initialised."""
    return _loaded()[0]


def driver_info() -> DriverInfo:
    """What the driver offers; `BackendUnavailableError` if there is no usable GPU."""
    return _loaded()[1]


def bindings_imported_by_user() -> bool:
    return "cuda.bindings" in sys.modules and not _load.cache_info().currsize


def is_device_pointer(value: object) -> bool:
    return type(value).__name__ == "CUdeviceptr"


_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free device memory, or let graphs share a pool",
    "CUDA_ERROR_NOT_INITIALIZED": "A forked child cannot use CUDA: start processes with spawn",
    "CUDA_ERROR_INVALID_VALUE": "Check the sizes, addresses and streams given",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "Use a smaller block or less shared memory",
    "CUDA_ERROR_STREAM_CAPTURE_UNJOINED": (
        "A stream was forked from the capture and never joined. "
        "Make the captured stream wait for it before the end"
    ),
}


def error_for(status: Any, call: str) -> UnigraphError:
    name = str(status.name)
    text = (bindings().cuGetErrorString(status)[1] or b"unknown error").decode()
    cause = f"{call} failed with {name}: {text}"
    if "STREAM_CAPTURE" in name or "CAPTURED_EVENT" in name:
        remedy = _REMEDIES.get(name, "Move host reads, syncs and first-use set-up out of it")
        return CaptureError(f"The capture failed at {calling_line()}: {cause}. {remedy}.")
    remedy = "Earlier work may have caused it: run again with CUDA_LAUNCH_BLOCKING=1"
    kind = OutOfMemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else DriverError
    return kind(f"{cause}. {_REMEDIES.get(name, remedy)}.")


def call(function: str, *arguments: Any) -> Any:
    """Call the driver. Gives the one result, or a tuple where there are several."""
    result = getattr(bindings(), function)(*arguments)
    if result[0]:
        raise error_for(result[0], function)
    return result[1] if len(result) == 2 else result[1:]
