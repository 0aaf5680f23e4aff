"""Tests that a backend reads its framework's kernel launches rightly, before a graph depends on it.

How a kernel is named and takes its arguments is the framework's own affair, and any release may
change it. A launch that was misread would be repeated on the wrong memory. So calls whose meaning
is known are captured, never launched, and read back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

from unigraph.driver import chains
from unigraph.driver.gpu import GpuDevice
from unigraph.driver.protocol import KernelCall
from unigraph.errors import UnigraphError
from unigraph.fusion import verdicts
from unigraph.fusion.expression import Library
from unigraph.fusion.operation import Operation
from unigraph.fusion.verdicts import Setting, Verdict

Reader = Callable[[KernelCall, int], Operation | None]
_QUESTION = "reading its kernels' launches"


class Example(NamedTuple):
    launch: Callable[[], object]
    """Launches one kernel on the current stream, and allocates nothing."""
    meaning: Operation


Examples = AbstractContextManager[tuple[int, Iterable[Example]]]
"""Gives a stream that nothing else uses, and makes it the current one."""


def require_sound(read: Reader, library: Library, device: GpuDevice, examples: Examples) -> None:
    """Raises unless the reader passes on this build. Only the first process enters `examples`."""
    setting = Setting.of(library, device.name)
    if not (verdict := verdicts.recall(setting, _QUESTION)):
        with examples as (stream, each):
            wrong = [e.meaning.name for e in each if not _is_read_rightly(read, e, device, stream)]
        evidence = f"it misreads {', '.join(wrong)}" if wrong else ""
        verdict = Verdict(None if wrong else 0, _QUESTION, evidence)
        verdicts.record(setting, _QUESTION, verdict)
    if verdict.formula is None:
        raise UnigraphError(
            f"Fusion is off for {library.name} {library.version}, since {verdict.evidence}. Use "
            "another release, or a newer unigraph"
        )


def _is_read_rightly(read: Reader, example: Example, device: GpuDevice, stream: int) -> bool:
    device.begin_capture(stream, "relaxed")  # the framework may compile and load the kernel
    try:
        example.launch()
    finally:
        graph = device.end_capture(stream)
    with closing(graph):
        links = chains.links(device, graph)
    if len(links) != 1 or not isinstance(links[0], KernelCall):
        return False
    try:
        found = read(links[0], device.index)
    except (AttributeError, LookupError, TypeError, ValueError):  # a private API has changed
        return False
    return found is not None and found[:4] == example.meaning[:4]
