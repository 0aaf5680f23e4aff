"""Makes the reads and uploads of a warm-up, and notes their results for a capture to go by."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from unigraph import trees
from unigraph.backend import Backend
from unigraph.capture.outcome import Outcome
from unigraph.location import model_line
from unigraph.runner.host.script import Reads, Site
from unigraph.runner.policy.thresholds import MOST_READS
from unigraph.runner.record.findings import HostFindings
from unigraph.values import is_number


def arrays_in(backend: Backend, *values: Any) -> list[Any]:
    flattener = trees.Flattener()
    flattener.add(values)
    return [each for each in flattener.leaves if backend.owns(each)]


def site_of(backend: Backend, name: str, arrays: Sequence[Any]) -> Site:
    layouts = map(backend.layout, arrays)
    return Site(name, model_line(), tuple((each.shape, each.dtype) for each in layouts))


def digest(source: np.ndarray[Any, Any]) -> int:
    return hash(source.tobytes())


class ReadLog:
    """The part of `Host` that a warm-up needs, as it has no tracers."""

    def __init__(self, backend: Backend) -> None:
        self.traces_reads = True
        self._backend = backend
        self._outcomes: dict[Site, list[Outcome]] = {}
        self._uploads: set[int] = set()
        self._has_numbers = False

    def read(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: Sequence[Any] = (),
    ) -> Any:
        backend, semantics = self._backend, self._backend.semantics
        result = function(*args, **kwargs)
        arrays = arrays_in(backend, args, kwargs)
        is_copy = semantics.is_host_array(result)
        self._has_numbers |= is_copy or is_number(result)
        with suppress(TypeError, RuntimeError), semantics.unwatched():  # no plain layout
            outcomes = self._outcomes.setdefault(site_of(backend, name, arrays), [])
            if len(outcomes) <= MOST_READS:
                kept = semantics.compact(result) if is_copy else result
                outcomes.append(Outcome(backend, kept, arrays))
        return result

    def upload(self, source: np.ndarray[Any, Any], destination: Any) -> None:
        self._uploads.add(digest(source))

    def findings(self, replayed: Reads) -> HostFindings:
        """`replayed` is what a stopped replay of this call read, which only a capture may see."""
        unseen: dict[Site, list[Outcome]] = {}
        for site, value in replayed:
            if site not in self._outcomes:
                unseen.setdefault(site, []).append(Outcome(self._backend, value, ()))
        return HostFindings(
            self._outcomes | unseen, frozenset(self._uploads), self._has_numbers, self.traces_reads
        )
