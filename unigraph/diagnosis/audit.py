"""Watches an eager call as a capture would, and notes each fault where a capture would stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from unigraph.backend import Extent, Host
from unigraph.backend.operand import Operand
from unigraph.capture.breaks import name_of
from unigraph.capture.operator_log import OperatorLog
from unigraph.diagnosis.backup import Backup
from unigraph.diagnosis.explanation import Finding
from unigraph.location import DeepLocation, Location, model_line, with_inner_line
from unigraph.runner.probe import ONE_PLACE, Placement

_ON_THE_DEVICE = "Keep the value on the device, as with torch.where"
DEFAULT_STREAM = (
    "work is sent to the default stream, and would be left out of the graph",
    "Launch it on the current stream, which ug.current_stream() gives",
)


def finding(reason: str, remedy: str, where: Location | None) -> Finding:
    file, line = where or (None, None)
    inner = where.inner if isinstance(where, DeepLocation) else None
    return Finding(reason.rstrip("."), file, line, remedy and f"{remedy.rstrip('.')}.", inner)


class Audit(OperatorLog):
    def __init__(self, place: Placement, arguments: dict[str, Extent], backup: Backup) -> None:
        super().__init__()
        self.capturing = True  # so that the backend makes its checks
        self.blockers: dict[object, Finding] = {}
        self.costs: dict[object, Finding] = {}
        self.host = cast(Host, self)  # the part of it that is used where there are no tracers
        self.traces_reads = False
        self.writes: dict[str, dict[Location | None, Finding]] = {}
        self._place, self._arguments, self._backup = place, arguments, backup
        self._is_eager = self._is_saving = False

    def refuse(self, cause: str, remedy: str) -> None:
        if not self._is_eager:
            where = with_inner_line(model_line())
            self.blockers.setdefault((where, remedy), finding(cause, remedy, where))

    def note_cost(self, cause: str, remedy: str) -> None:
        if not self._is_eager:
            where = with_inner_line(model_line())
            self.costs.setdefault(where, finding(cause, remedy, where))

    def note_listed(self, calls: Sequence[tuple[str, Location]]) -> None:
        """Add a cost for each line whose calls a listing makes outside its graph."""
        names: dict[Location, Counter[str]] = {}
        for name, where in calls:
            names.setdefault(where, Counter())[name] += 1
        for where, counts in names.items():
            cause = f"sizes change, so each replay calls {', '.join(counts)} outside the graph"
            self.costs[where] = finding(f"{cause} ({counts.total()} in all)", "", where)

    def read(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: Sequence[Any] = (),
    ) -> Any:
        self.note_cost(f"each replay waits for the device, for {name}", _ON_THE_DEVICE)
        with self.operator(name, (), writes, True):
            return function(*args, **kwargs)

    def upload(self, source: np.ndarray[Any, Any], destination: Any) -> None:
        backend, index = self._place
        address, stream = backend.layout(destination).address, backend.stream_handle(index)
        backend.device(index).upload(address, source, stream)

    def note_scalars(self, scalars: object) -> None:
        pass

    def eager_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.note_cost(f"each replay calls {name_of(function)} eagerly", "")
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
        self.work(writer, stream, self.operands(reads), self.operands(writes))
        yield []

    def work(
        self, name: str, stream: int, reads: Sequence[Operand], writes: Sequence[Operand]
    ) -> None:
        if self._is_saving:
            return
        for each in (*reads, *writes):
            if not self._place.admits(place := Placement(each.backend, each.layout.device)):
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
                where = model_line()
                self.writes.setdefault(path, {}).setdefault(where, finding(f"by {name}", "", where))
