"""Times each graph's first replay, from which the policy works out what later ones save."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from unigraph.backend import GpuDevice
from unigraph.driver.stopwatch import Stopwatch
from unigraph.runner.cache.entry import Ready
from unigraph.runner.policy import Policy


class Timings:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._running: deque[tuple[Stopwatch, int, int, float]] = deque()

    @contextmanager
    def first_replay(self, ready: Ready) -> Iterator[None]:
        program, clock = ready.executable.program, self._policy.clock
        device, start, watch = program.device, clock(), None
        if isinstance(device, GpuDevice):
            watch = Stopwatch(device.context, program.backend.stream_handle(device.index))
        yield
        ready.is_timed = True
        if not watch:  # a rehearsal saves nothing
            return
        operators = findings.operators if (findings := ready.warming.findings) else 0
        if program.has_breaks:  # the host's steps are part of every replay
            self._policy.note_replay_time(ready.nodes, clock() - start, operators)
            return
        watch.stop()
        self._running.append((watch, ready.nodes, operators, clock() - start))

    def collect(self) -> None:
        """Tell the policy of the replays that have finished."""
        for _ in range(len(self._running)):
            try:
                watch, nodes, operators, on_host = timing = self._running.popleft()
            except IndexError:  # another thread has taken it
                return
            if (seconds := watch.seconds()) is None:
                self._running.append(timing)
            else:  # a first replay takes the host much longer than later ones do
                self._policy.note_replay_time(nodes, seconds - on_host, operators)
