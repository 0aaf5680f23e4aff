"""A graph for each size that comes again, captured from a listing's code with no watcher."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from unigraph.backend import pressure
from unigraph.backend.memory import alignment_of
from unigraph.capture import Pool
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.interrupts import signals_held
from unigraph.runner.fallback import Fallback
from unigraph.runner.options import Options
from unigraph.runner.policy import Attempt, thresholds
from unigraph.runner.record.checks import require_self_contained
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.executables import Claim, Executables
from unigraph.runner.sizes.source import Miss
from unigraph.runner.stats import Report, Stats
from unigraph.values import is_plain_type, token

_WARNED = "__warningregistry__"


class SizeGraph:
    """The graph of one size. Its inputs and results lie in the pool, and are free between calls."""

    def __init__(
        self,
        body: Callable[..., Any],
        given: Sequence[Any],
        pool: Pool,
        mode: str,
        executables: Executables,
    ) -> None:
        with signals_held():
            capture = Capture(pool, mode)
            capture.instantiates = False
            try:
                backend = self._backend = capture.backend
                self._inputs = Outcome(backend, given, ())
                with backend.semantics.capturing_calls():
                    copies, self._buffers = self._inputs.imitate(capture, ())
                    arrays = list(filter(backend.owns, copies))
                    self._results = Outcome(backend, body(*copies), arrays)
                self.program = capture.end()
            finally:
                capture.abort()
        require_self_contained(self.program)
        (self._segment,) = self.program.segments
        self.nodes, self._claim = len(self._segment.graph), Claim(self._segment, executables)
        self.replays = 0

    def replay(self, given: Sequence[Any]) -> Any:
        """Return the body's results; or None, if the graph does not suit the call."""
        program, backend = self.program, self._backend
        copies = self._inputs.copies(given, (), self._buffers)
        if isinstance(copies, str):
            return None
        stream, launch = backend.current_stream(program.device.index), self._claim.launcher()
        copy = partial(program.device.copy, stream=stream.handle)
        with program.fence.lock, program.fence.passed_by(stream):
            for buffer, source in copies:
                copy(buffer, source)
            self._segment.launch(stream, launch)
            results = self._results.copied(copy)
        self.replays += 1
        return self._results.rebuilt(results, list(filter(backend.owns, given)))


class SizeGraphs:
    """The graphs of one listing, in one pool. The one that has gone longest unused makes room."""

    def __init__(
        self, body: Callable[..., Any], place: Placement, options: Options, report: Report
    ) -> None:
        self._counts = counts = SimpleNamespace(replays=0)  # so that the policy makes no cycle
        self.policy = options.new_policy(lambda: counts.replays)
        self.policy.is_modelled = place.has_modelled_costs
        self._new_pool = options.new_pool
        self._may_capture = True
        self._body, self._place, self._mode, self._report = body, place, options.mode, report
        self._graphs: dict[Hashable, SizeGraph] = {}
        self._met: dict[Hashable, None] = {}  # by thread, since libraries set up for each
        self._missed: set[Hashable] = set()  # the sizes whose captures failed a check, or warned
        self._pool: Pool | None = None
        self._executables = Executables()
        self._is_full = False
        self._lock = threading.RLock()
        pressure.add_holder(self)

    def freeze(self) -> None:
        self._may_capture = False

    def stats(self) -> Stats:
        replays = self._counts.replays
        counts = replays, replays, 0, 0, len(self._graphs), self.reserved_bytes, 0, 0
        saved, spent = self.policy.seconds_saved, self.policy.seconds_spent
        return Stats(*counts, reasons={}, seconds_saved=saved, seconds_spent=spent)

    def pools(self) -> set[Pool]:
        return set(filter(None, [self._pool]))

    def obstacle(self) -> Fallback | None:
        return None

    @property
    def reserved_bytes(self) -> int:
        return self._pool.reserved_bytes if self._pool else 0

    def run(self, given: Sequence[Any], insists: bool) -> tuple[Any, bool]:
        key = tuple(map(self._key_of, given))
        with self._lock:
            graph = self._graphs.pop(key, None)
            if not graph or graph.program.damage():
                if not (insists or self._is_due(key)):
                    return None, False
                if key in self._missed:
                    raise Miss
                self._missed.add(key)  # unless the capture passes the listing's checks
                # Python adds this global as code warns. Replays are silent, so such a size misses.
                self._body.__globals__.pop(_WARNED, None)
                graph = self._capture(given)
                if _WARNED not in self._body.__globals__:
                    self._missed.remove(key)
            if key not in self._missed:
                self._graphs[key] = graph
            start, results = self.policy.clock(), graph.replay(given)
            self._counts.replays += results is not None
            if graph.replays == 1:
                self.policy.note_replay_time(graph.nodes, self.policy.clock() - start)
            return results, results is not None

    def _key_of(self, value: Any) -> Hashable:
        if is_plain_type(type(value)):
            return token(value)
        layout = self._place.backend.layout(value)
        return layout[1:], layout.address % alignment_of(layout)

    def _is_due(self, key: Hashable) -> bool:
        """Return whether a size has had an eager call, and there is time and room for a graph."""
        case = threading.get_ident(), key
        if case in self._met:
            return self._may_capture and not self._is_full and self.policy.can_afford_capture()
        self._met[case] = None
        if len(self._met) > thresholds.MOST_SIZES:
            del self._met[next(iter(self._met))]
        return False

    def _capture(self, given: Sequence[Any]) -> SizeGraph:
        backend, device = self._place
        self._pool = self._pool or self._new_pool(backend, device)
        with self.policy.attempt(Attempt.CAPTURE, None), backend.semantics.sparing_caches():
            graph = SizeGraph(self._body, given, self._pool, self._mode, self._executables)
        self.policy.note_capture(None)
        self._report.captures += 1
        self._is_full = self._pool.reserved_bytes > thresholds.MOST_BYTES_FOR_SIZES
        if len(self._graphs) * max(graph.nodes, thresholds.LEAST_NODES) > thresholds.MOST_NODES:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def give_way(self, device: int) -> int:
        if not (self.can_give_way(device) and self._lock.acquire(blocking=False)):
            return 0
        try:
            freed, self._graphs, self._pool = self.reserved_bytes, {}, None
            self._met.clear()
            self._is_full = False
            return freed
        finally:
            self._lock.release()

    def can_give_way(self, device: int) -> bool:
        return self._may_capture and bool(self._graphs) and device == self._place.device
