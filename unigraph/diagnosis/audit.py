"""Watches an eager call as a capture would, and notes each fault where a capture would stop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unigraph import portable
from unigraph.backend import Array, Extent, Layout, Storage
from unigraph.backend.memory import Ranges
from unigraph.backend.operand import Operand
from unigraph.capture.operator_log import OperatorLog
from unigraph.diagnosis.explanation import Finding
from unigraph.location import Location, calling_line
from unigraph.runner.placement import ONE_PLACE, Place

DEFAULT_STREAM = (
    "work is sent to the default stream, and would be left out of the graph",
    "Launch it on the current stream, which ug.current_stream() gives",
)


def finding(reason: str, remedy: str, where: Location | None) -> Finding:
    file, line = where or (None, None)
    return Finding(reason.rstrip("."), file, line, remedy and f"{remedy.rstrip('.')}.")


class Backup:
    """Copies of the blocks that calls write, from before the first write."""

    def __init__(self, place: Place, blocks: Sequence[Storage]) -> None:
        self._place = place
        self._blocks = {
            each.extent: each for each in blocks if each.extent.stop > each.extent.start
        }
        self._copies: dict[Extent, tuple[Array, Array]] = {}
        self._memory = Ranges(self._blocks)

    def save(self, extent: Extent) -> None:
        if not self._memory.overlaps(extent):
            return
        backend, device = self._place
        for block in [each for each in self._blocks if each.overlaps(extent)]:
            layout = Layout.row_major(block.start, (block.stop - block.start,), "uint8", device)
            original = Array(backend, layout, self._blocks.pop(block))
            self._copies[block] = original, portable.empty(like=original)
            portable.copy(self._copies[block][1], original)

    def differs(self, extent: Extent) -> bool:
        for block, arrays in self._copies.items():
            if block.overlaps(extent):
                part = slice(max(extent.start - block.start, 0), extent.stop - block.start)
                now, then = (portable.to_numpy(each)[part] for each in arrays)
                if (now != then).any():
                    return True
        return False

    def restore(self) -> None:
        for original, copy in reversed(self._copies.values()):
            portable.copy(original, copy)


class Audit(OperatorLog):
    def __init__(self, place: Place, arguments: dict[str, Extent], backup: Backup) -> None:
        super().__init__()
        self.capturing = True  # so that the backend makes its checks
        self.blockers: dict[object, Finding] = {}
        self.writes: dict[str, dict[Location | None, Finding]] = {}
        self._place, self._arguments, self._backup = place, arguments, backup
        self._is_eager = self._is_saving = False

    def refuse(self, cause: str, remedy: str) -> None:
        if not self._is_eager:
            where = calling_line()
            self.blockers.setdefault((where, remedy), finding(cause, remedy, where))

    def eager_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._is_eager = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_eager = False

    @contextmanager
    def operator(
        self, name: str, reads: Sequence[Any], writes: Sequence[Any], is_trusted: bool
    ) -> Iterator[list[Any]]:
        stream = self._place.backend.stream_handle(self._place.device)
        writer = name if is_trusted else f"{name}, for all that is known"
        self.work(writer, stream, self._operands(reads), self._operands(writes))
        yield []

    def work(
        self, name: str, stream: int, reads: Sequence[Operand], writes: Sequence[Operand]
    ) -> None:
        if self._is_saving:
            return
        for each in (*reads, *writes):
            if (place := Place(each.backend, each.layout.device)) != self._place:
                self.refuse(f"it works on several devices: {self._place} and {place}", ONE_PLACE)
        if stream in (0, 1):
            self.refuse(*DEFAULT_STREAM)
        for extent in (each.layout.extent for each in writes):
            self._is_saving = True
            try:
                self._backup.save(extent)
            finally:
                self._is_saving = False
            for path in (path for path, own in self._arguments.items() if own.overlaps(extent)):
                where = calling_line()
                self.writes.setdefault(path, {}).setdefault(where, finding(f"by {name}", "", where))
