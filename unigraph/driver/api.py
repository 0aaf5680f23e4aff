"""Loads the CUDA driver's bindings on first use, and turns its status codes into errors."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

from unigraph.errors import BackendUnavailableError, CaptureError, UnigraphError
from unigraph.location import calling_line

_OLDEST_DRIVER = 12040  # the first that lists a kernel's parameters
INSTALL_BINDINGS = "Install them with: pip install cuda-bindings cuda-core"
_GET_A_DRIVER = "Install NVIDIA's driver; in a container, pass the GPU through (--gpus all)"


class DriverError(UnigraphError):
    """A driver call failed."""


@dataclass(frozen=True)
class DriverInfo:
    version: str
    device_count: int


@functools.cache
def _load() -> tuple[Any, DriverInfo] | tuple[str, str]:
    """The bindings, or a reason and a remedy: a failure is found once and then repeated."""
    try:
        from cuda.bindings import driver
    except (ImportError, OSError):
        return "NVIDIA's Python bindings are not installed", INSTALL_BINDINGS
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return "No NVIDIA driver was found", _GET_A_DRIVER
    if status:
        remedy = "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
        return f"The NVIDIA driver found no usable GPU ({status.name})", remedy
    number = driver.cuDriverGetVersion()[1]
    version = f"{number // 1000}.{number % 1000 // 10}"
    if number < _OLDEST_DRIVER:
        return f"The driver offers CUDA {version}", "Upgrade it to one for CUDA 12.4 or later"
    return driver, DriverInfo(version, driver.cuDeviceGetCount()[1])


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
    return DriverError(f"{cause}. {_REMEDIES.get(name, remedy)}.")


def call(function: str, *arguments: Any) -> Any:
    """Call the driver. Gives the one result, or a tuple where there are several."""
    result = getattr(bindings(), function)(*arguments)
    if result[0]:
        raise error_for(result[0], function)
    return result[1] if len(result) == 2 else result[1:]
