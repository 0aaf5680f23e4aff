"""Tells a failed capture from the user's own exception, and words the error."""

from __future__ import annotations

import re

from unigraph.errors import CaptureError, UnigraphError
from unigraph.location import Location, raising_line

# Frameworks have no class for these errors, so their wording is all there is to go by.
_REFUSAL = re.compile(
    r"stream is capturing|previous error during capture|cudaErrorStreamCapture|"
    r"CUDA_ERROR_STREAM_CAPTURE|during (CUDA graph|stream) capture|capturing blocking stream|"
    r"When capturing CUDA Graph|CUDA Graph is capturing|invalidated the capture sequence",
    re.IGNORECASE,
)
_CUDA_LIBRARY = re.compile(r"CUDA error|cudaError|CUDA_ERROR|CU[A-Z]+_STATUS|cuDNN|NCCL")
# Another thread's sync, or memory that is short only for now.
_PASSING = re.compile(
    r"previous error during capture|INVALIDATED|its error caught|out of memory", re.IGNORECASE
)

HOST_READ_REMEDY = (
    "A capture records work without running it, so move host reads and syncs out of it, and "
    "run first-use set-up once before it"
)
STRAY_REMEDY = (
    "Launch it on the current stream, which ug.current_stream() gives, or move it into a ug.eager "
    "function"
)
# The cause and the remedy of the driver's errors, by its words for each and by their names.
_EXPLAINED = {
    r"uncaptured work in another stream|CAPTURE_?ISOLATION": (
        "it waits for an event or a stream from outside the capture",
        "Wait for that before the call, or in a ug.eager function",
    ),
    r"legacy stream|CAPTURE_?IMPLICIT": (
        "work was sent to the default stream, and would be left out of the graph",
        STRAY_REMEDY,
    ),
    r"last recorded in a capturing stream|CAPTURED_?EVENT": (
        "it queries, times or waits on the host for an event that it has recorded",
        "Do that outside it, and record the event there too",
    ),
}
_POINTER_TO_DOCS = "Search for"  # PyTorch adds such a line to each CUDA error


def breaks_capture(error: BaseException, invalidated: bool) -> bool:
    if isinstance(error, UnigraphError) or not isinstance(error, Exception):
        return isinstance(error, CaptureError)
    text = str(error)
    return bool(_REFUSAL.search(text) or (invalidated and _CUDA_LIBRARY.search(text)))


def may_pass(error: CaptureError) -> bool:
    return bool(_PASSING.search(str(error)))


def is_out_of_memory(text: str) -> bool:
    return bool(re.search(r"out.?of.?memory|ALLOC_FAILED", text, re.IGNORECASE))


def involves_default_stream(error: BaseException) -> bool:
    return bool(re.search(r"legacy stream|CAPTURE_?IMPLICIT", str(error), re.IGNORECASE))


def is_from_device(error: BaseException) -> bool:
    """C code raises from the frame of whoever called it, which may be the user's."""
    return "CUDA" in str(error)


def describe(cause: str, where: Location | None, remedy: str = HOST_READ_REMEDY) -> CaptureError:
    at = f" at {where}" if where else ""
    error = CaptureError(f"The capture failed{at}: {cause}. {remedy}.")
    vars(error)["_parts"] = f"the capture failed: {cause}", remedy, where
    return error


def parts_of(error: CaptureError) -> tuple[str, str, Location | None]:
    """Its cause, remedy and line, as far as they are known apart."""
    parts: tuple[str, str, Location | None] = vars(error).get("_parts", (str(error), "", None))
    return parts


def caused_by(first: BaseException) -> CaptureError:
    """The error for the end of a capture that `first` broke."""
    known = (words for text, words in _EXPLAINED.items() if re.search(text, str(first), re.I))
    if explained := next(known, None):
        error = describe(explained[0], raising_line(first), explained[1])
    elif isinstance(first, CaptureError):
        error = CaptureError(*first.args)
        vars(error).update(vars(first))
    else:
        lines = [line.strip() for line in str(first).splitlines()]
        lines = [line for line in lines if line and not line.startswith(_POINTER_TO_DOCS)]
        telling = next(filter(_REFUSAL.search, lines), lines[0] if lines else repr(first))
        error = describe(telling.rstrip("."), raising_line(first))
    error.__cause__ = first
    return error
